"""Modes under which `verify` runs PyTorch: one keeps bad values from the GPU, and one repeats random numbers."""

import collections
import contextlib
import re
import zlib
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.randomness import private_random_numbers

_CPU = torch.device("cpu")
# Kernels that assert on the values of floats, and pointwise ones that refuse some integers.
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
    """A mode that first tries on the CPU each operator that could refuse its values.

    There it raises, where a GPU's kernel would assert and leave the process without its GPU.
    """

    # Their branches and bodies run as they are.
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        if _CHECKS_FLOATS.search(func._schema.name):
            func(*internals.tree_map(_on_cpu, args), **internals.tree_map(_on_cpu, kwargs))
        elif func.namespace == "aten" and _checks_integers(func, _tensors_in(args, kwargs)):
            with contextlib.suppress(NotImplementedError):  # such as cuDNN's own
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
    """Only the shape of a table matters, and memory that nothing touches is free."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return torch.empty(value.shape, dtype=torch.float32, device=_CPU)
    return torch.float32 if isinstance(value, torch.dtype) and value.is_floating_point else _on_cpu(value)


class Drawing(internals.TorchDispatchMode):
    """A mode that draws random numbers on the CPU, from a seed that the kind and size of the draw decide.

    So two forms of a model get the same numbers on any devices, if they make the same draws.
    """

    def __init__(self) -> None:
        super().__init__()
        self._draws = collections.Counter[str]()
        self._is_repeatable = True

    def repeats(self, other: "Drawing") -> bool:
        """Whether numbers were drawn, and the other drew them too."""
        alike = all(other._draws[kind] == count for kind, count in self._draws.items())
        return alike and bool(self._draws) and self._is_repeatable and other._is_repeatable

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._schema.name
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        # These draw only for dropout, and have other kernels on each device.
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
        if not all(map(torch.equal, _tensors_in(drawn), _tensors_in(draw()))):  # it takes no generator
            self._is_repeatable = False
        if name.endswith("_"):
            return args[0].copy_(drawn)
        return internals.tree_map_only(torch.Tensor, lambda each: each.to(device), drawn)


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """As eager PyTorch computes it on the CPU."""
    chance = 1 if train is False else 1 - p
    kept = torch.empty_like(x).bernoulli_(chance)
    return x * (kept / (chance or 1)), kept.bool()
