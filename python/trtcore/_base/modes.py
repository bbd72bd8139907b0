"""Dispatch modes under which verification runs PyTorch.

One keeps invalid values away from the GPU, and the other makes random numbers repeatable.
"""

import collections
import contextlib
import re
import zlib
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.randomness import private_random_numbers

_CPU = torch.device("cpu")
# Operators whose kernels assert on float values, and elementwise operators that refuse some integers.
_CHECKS_FLOATS = re.compile(r"^aten::(_assert_async|binary_cross_entropy)$")
_DIVIDES = re.compile(r"::(div|floor_divide|remainder|fmod)_?$")
_INDEX_ARGUMENTS = {"index", "indices", "target", "targets", "repeats", "offsets", "sorter"}
_INDEXES = re.compile(r"masked_scatter|one_hot|bincount")


def _tensors_in(*values: Any) -> list[torch.Tensor]:
    return [each for each in internals.tree_leaves(values) if isinstance(each, torch.Tensor)]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_CPU, copy=True, memory_format=torch.contiguous_format)
    return _CPU if isinstance(value, torch.device) else value


class Rehearsing(internals.TorchDispatchMode):
    """A dispatch mode that first tries on the CPU each operator that could refuse its input values.

    On the CPU such an operator raises. On a GPU its kernel would assert, after which the process cannot use the GPU.
    """

    # Control-flow operators pass through, and the operators in their branches and bodies are not tried.
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        if _CHECKS_FLOATS.search(func._schema.name):
            func(*internals.tree_map(_on_cpu, args), **internals.tree_map(_on_cpu, kwargs))
        elif func.namespace == "aten" and _checks_integers(func, _tensors_in(args, kwargs)):
            with contextlib.suppress(NotImplementedError):  # cuDNN's operators, for example, have no CPU kernel
                func(*internals.tree_map(_stand_in, args), **internals.tree_map(_stand_in, kwargs))
        return func(*args, **kwargs)


def _checks_integers(operator: Any, tensors: list[torch.Tensor]) -> bool:
    integers = [not each.is_floating_point() for each in tensors]
    if not any(integers) or any(each.layout != torch.strided or each.is_nested for each in tensors):
        return False
    schema = operator._schema
    if _DIVIDES.search(schema.name):
        return all(integers)
    indexes = any(each.name in _INDEX_ARGUMENTS and "Tensor" in str(each.type) for each in schema.arguments)
    return indexes or bool(_INDEXES.search(schema.name))


def _stand_in(value: Any) -> Any:
    """Returns an argument for the trial on the CPU, in which a float tensor is replaced by an uninitialised one.

    Only the shape of a lookup table matters to the trial, and memory that is never touched costs nothing.
    """
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return torch.empty(value.shape, dtype=torch.float32, device=_CPU)
    return torch.float32 if isinstance(value, torch.dtype) and value.is_floating_point else _on_cpu(value)


class Drawing(internals.TorchDispatchMode):
    """A dispatch mode that draws random numbers on the CPU, seeded by the operator and the shape of each draw.

    Two forms of a model that make the same draws therefore get the same numbers, on any devices.
    """

    def __init__(self) -> None:
        super().__init__()
        self._draws = collections.Counter[str]()
        self._is_repeatable = True

    def repeats(self, other: "Drawing") -> bool:
        """Says whether this run drew random numbers, and the other run drew the same ones."""
        alike = all(other._draws[kind] == count for kind, count in self._draws.items())
        return alike and bool(self._draws) and self._is_repeatable and other._is_repeatable

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        # These operators draw numbers only for dropout, and have different kernels on each device.
        if re.search("attention|rnn|lstm|gru", name) or kwargs.get("generator") is not None:
            given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
            self._is_repeatable &= not (given.get("dropout_p") or given.get("train") or given.get("generator"))
            return func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default:
            with self:
                return _dropout(*args, **kwargs)
        tensors = _tensors_in(args, kwargs)
        device = kwargs.get("device") or (tensors[0].device if tensors else _CPU)
        sizes = list(tensors[0].shape) if tensors else [each for each in args if isinstance(each, list)]
        self._draws[kind := f"{re.sub('_functional|_$', '', name)}{sizes}"] += 1

        def draw() -> Any:
            with private_random_numbers(zlib.crc32(f"{kind}{self._draws[kind]}".encode())):
                return func(*internals.tree_map(_on_cpu, args), **internals.tree_map(_on_cpu, kwargs))

        drawn = draw()
        if not all(map(torch.equal, _tensors_in(drawn), _tensors_in(draw()))):  # it ignores the generator
            self._is_repeatable = False
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return internals.tree_map_only(torch.Tensor, lambda each: each.to(device), drawn)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Computes `native_dropout` as eager PyTorch computes dropout on the CPU."""
    chance = 1 if train is False else 1 - p
    kept = torch.empty_like(x).bernoulli_(chance)
    return x * (kept / (chance or 1)), kept.bool()
