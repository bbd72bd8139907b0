"""Tells whether two eager calls compute the same function of their inputs, whatever values they were given."""

import collections
import copy
import enum
import re
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdRef

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.boxes import BOXES, state_of
from trtcore._frontends.pytorch.state.reachable import Reach, is_plain_data
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.watch import written_by

# The number given to every tensor that an earlier call computed from its inputs.
_LEFT_OVER = -1
# A constant that is computed for another length may differ in its last bits.
_CONSTANT_TOLERANCE = 1e-6
_READS_ONLY_SHAPE = re.compile(r"aten\.(new_\w+|\w+_like)\.default")


class Lineage(internals.TorchDispatchMode):
    """A mode that numbers each tensor by how it was computed from a call's inputs.

    Equal computations get equal numbers. A tensor that depends on no input is numbered by its values, since a cached
    one is as good as a fresh one. `weights` are known not to change, and are not compared. Constants must be equal if
    `exact` is set, and otherwise only close.
    """

    supports_higher_order_operators = True

    def __init__(self, weights: Sequence[torch.Tensor], exact: bool = False) -> None:
        super().__init__()
        self._tolerance = 0.0 if exact else _CONSTANT_TOLERANCE
        self._numbers: dict[Hashable, int] = {}
        self._fixed = {_memory(each): self._number(("weight", at)) for at, each in enumerate(weights)}
        self._varying: dict[Hashable, int] = {}
        self._constants = collections.defaultdict[Hashable, list[torch.Tensor]](list)
        self._draws = 0
        # The numbers of the computations that the call has read out of tensors into Python.
        self.read: set[int] = set()

    def begin(self, inputs: Sequence[torch.Tensor]) -> None:
        """Starts a new call. No two of the inputs may share memory."""
        self._varying = dict.fromkeys(self._varying, _LEFT_OVER)
        self._varying.update({_memory(each): self._number(("input", at)) for at, each in enumerate(inputs)})
        self._draws, self.read = 0, set()

    def __torch_dispatch__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = internals.tree_leaves((args, kwargs))
        memories = {_memory(each) for each in leaves if isinstance(each, torch.Tensor)}
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not draws and (memories.isdisjoint(self._varying) or _READS_ONLY_SHAPE.match(str(func))):
            return func(*args, **kwargs)
        self._draws += draws
        operands = (self._of(each) if isinstance(each, torch.Tensor) else repr(each) for each in leaves)
        number = self._number((func, draws and self._draws, *operands))
        result = func(*args, **kwargs)
        made = [each for each in internals.tree_leaves(result) if isinstance(each, torch.Tensor)]
        if result is not None and not made:
            self.read.add(number)
        changed = [*written_by(func, args, kwargs), *(each for each in made if _memory(each) not in memories)]
        self._varying.update({_memory(each): self._number((number, at)) for at, each in enumerate(changed)})
        return result

    def describe(self, state: Snapshot, reach: Reach = Reach.OWNS) -> dict[Path, Any]:
        """Returns the value at each path within this reach, in a form that `==` compares."""
        return {path: self._essence(value) for path, value in state.places.items() if state.reach[path] <= reach}

    def _essence(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._of(value)
        if isinstance(value, BOXES):
            return state_of(value)
        if is_plain_data(value):
            return copy.copy(value)
        holds_others = isinstance(value, tuple | list | set | frozenset | dict | collections.deque | weakref.ref)
        has_identity = type(value).__eq__ is object.__eq__ or callable(value) or hasattr(value, "__dict__")
        if type(value) in (bool, int, float, complex):  # `==` would take 1 for 1.0, and no NaN for another
            return repr(value)
        if (holds_others or has_identity) and not isinstance(value, enum.Enum | type | torch.dtype):
            return type(value)
        return value if value == value else "NaN"

    def _number(self, computation: Hashable) -> int:
        return self._numbers.setdefault(computation, len(self._numbers))

    def _of(self, tensor: torch.Tensor) -> Hashable:
        memory = _memory(tensor)
        origin = self._varying.get(memory, self._fixed.get(memory))
        if tensor.layout != torch.strided or tensor.is_nested:
            return origin
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if origin is not None:
            return origin, view
        key = tensor.shape, tensor.dtype, tensor.device
        alike = self._constants[key]
        at = next((at for at, each in enumerate(alike) if _is_close(each, tensor, self._tolerance)), len(alike))
        if at == len(alike):
            alike.append(tensor.clone())
        return key, at


def _memory(tensor: torch.Tensor) -> Hashable:
    """Returns a key for the tensor's memory, which other memory never gets, even after this one is freed."""
    if tensor.layout == torch.strided:
        return StorageWeakRef(tensor.untyped_storage())
    return WeakIdRef(tensor)


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    if a.dtype not in (torch.float32, torch.float64, torch.complex64):
        return torch.equal(a, b)
    return torch.allclose(a, b, rtol=tolerance, atol=0, equal_nan=True)
