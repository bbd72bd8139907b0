"""Lets a trace go on past Python that branches on data, as `if boxes.numel() == 0` or `if x.isinf().any()` does.

The trace takes the branch of an ordinary count, or the one that the example took, and the graph asserts that. So it is
for callers that can answer in another way when the assertion fails.
"""

import collections
import contextlib
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.errors import is_library_file
from trtcore._frontends.pytorch.capture.model import FlatModel

_ORDINARY_COUNT = 24


class Branches(TorchFunctionMode):
    """A mode that notes which way each line of code goes when it branches on the value of a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._taken = collections.defaultdict[tuple[types.CodeType, int], set[bool]](set)

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.__bool__:
            self._at(sys._getframe(1)).add(result)
        return result

    def always(self, frame: types.FrameType) -> bool | None:
        """Returns the way that a frame's line went, unless it went both ways, as the test of a loop does, or none."""
        return next(iter(taken)) if len(taken := self._at(frame)) == 1 else None

    def _at(self, frame: types.FrameType) -> set[bool]:
        return self._taken[frame.f_code, frame.f_lineno]


@contextlib.contextmanager
def presuming(model: torch.nn.Module, branches: Branches) -> Iterator[None]:
    """Presumes ordinary counts, and these branches, in this thread's traces of a model."""
    thread, decide, truth_of = threading.get_ident(), SymNode.guard_bool, internals.FakeTensor.__bool__

    def is_in_model() -> bool:
        # What is presumed once the model has returned might not be asserted.
        codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
        return threading.get_ident() == thread and FlatModel.observe.__code__ in codes

    def presume_value(tensor: Any) -> bool:
        if not is_in_model() or (outcome := branches.always(sys._getframe(1))) is None:
            return truth_of(tensor)
        torch.ops.aten._assert_async.msg(tensor.bool() if outcome else tensor.logical_not(), "another branch")
        return outcome

    def presume(condition: SymNode, *place: Any) -> bool:
        try:
            return decide(condition, *place)
        except GuardOnDataDependentSymNode:
            if not is_in_model() or (outcome := _ordinary_outcome(condition)) is None:
                raise
        internals.check(torch.SymBool(condition if outcome else condition.sym_not()))
        return outcome

    with _tracing.lock, mock.patch.object(SymNode, "guard_bool", presume), contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(internals.FakeTensor, "__bool__", presume_value))
        for forward in {type(each).forward for each in model.modules()}:
            scope = getattr(forward, "__globals__", {"len": len})
            if "len" not in scope and not is_library_file(forward.__code__.co_filename):
                scope["len"] = _length
                patches.callback(scope.pop, "len", None)
        yield


def _length(value: Any) -> Any:
    """Stands in for `len`, which Python lets give only a fixed number."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _ordinary_outcome(condition: Any) -> bool | None:
    """Returns the condition's value for ordinary counts, or None if it is about anything else."""
    expression, ranges, counts = condition.expr, condition.shape_env.var_to_range, {}
    if set(free_unbacked_symbols(expression)) != expression.free_symbols:
        return None
    # No two counts are presumed equal.
    for count, symbol in enumerate(sorted(expression.free_symbols, key=str), _ORDINARY_COUNT):
        low, high = ranges[symbol].lower, ranges[symbol].upper
        if not symbol.is_integer or low < 0 or high <= 1:
            return None
        counts[symbol] = max(low, min(count, high - 1))
    return bool(expression.subs(counts))
