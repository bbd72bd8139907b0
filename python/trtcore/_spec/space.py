"""The shapes that a module must take, and example tensors for any of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import InputError
from trtcore._base.sizes import Size, evaluate, substituted
from trtcore._spec.input import Input
from trtcore._spec.signature import printable

# A value for every symbol.
Point = dict[str, int]
# Why calls cannot be joined if `ShapeSpace.batch` finds none.
NO_BATCH = "its inputs do not share a first axis that has a range, and that is tied to no other axis"


class Axis(NamedTuple):
    """An axis with a range: axis `index` of the input at position `input`, whose size is `multiple * symbol`."""

    input: int
    index: int  # type: ignore[assignment]
    symbol: str
    multiple: int


@dataclasses.dataclass(frozen=True)
class ShapeSpace:
    """All the input shapes that a module must take.

    Each axis in `bindings` is a fixed size, a symbol's name, or a multiple of a symbol. In the last case the symbol
    counts the steps, so every value in its range stands for a valid size.
    """

    specs: Sequence[Input]
    bindings: Sequence[_C.Binding]
    symbols: Sequence[_C.Symbol]

    @classmethod
    def of(cls, leaves: Sequence[tuple[str, Any]]) -> "ShapeSpace":
        """The space for the tensors and Inputs of a call, each given with its path in the arguments."""
        specs = [_spec(path, leaf) for path, leaf in leaves]
        profiles = max((len(spec.opt_shapes) for spec in specs), default=1)
        named: dict[str, tuple[_C.Symbol, str]] = {}
        symbols: dict[str, _C.Symbol] = {}
        bindings = []
        for (path, _), spec in zip(leaves, specs, strict=True):
            if len(spec.opt_shapes) not in (1, profiles):
                raise InputError(f"'{path}' has {len(spec.opt_shapes)} opt_shapes, where another input has {profiles}")
            shape: list[Size] = []
            for axis, name in enumerate(spec.names):
                low, high, step = spec.min_shape[axis], spec.max_shape[axis], spec.multiple_of[axis]
                optimal = [each[axis] // step for each in spec.opt_shapes] * (profiles // len(spec.opt_shapes))
                own = _C.Symbol(f"d{len(symbols)}", low // step, high // step, optimal)
                sizes = f"{low}..{high}" + (f" in steps of {step}" if step > 1 and low < high else "")
                symbol, others = (own, sizes) if name is None else named.setdefault(name, (own, sizes))
                if others != sizes:
                    raise InputError(
                        f"axis {axis} of '{path}' is named '{name}' and has the range {sizes}, but "
                        f"another axis of that name has {others}. Give them one range."
                    )
                if low < high:
                    symbols[symbol.name] = symbol
                shape.append(f"mul({step},{symbol.name})" if low < high else low)
            bindings.append(_C.Binding(printable(path), dtype_name(spec.dtype), shape))
            if bindings[-1].dtype != dtype_name(spec.dtype):
                raise InputError(f"input '{path}' is {spec.dtype}, which trtcore does not take. Cast it first.")
        return cls(specs, bindings, list(symbols.values()))

    def optimal_points(self) -> list[Point]:
        """The symbols' values in each optimisation profile."""
        count = len(self.symbols[0].optimal) if self.symbols else 1
        return [{symbol.name: symbol.optimal[index] for symbol in self.symbols} for index in range(count)]

    def shapes(self, point: Mapping[str, Any]) -> list[list[Any]]:
        """The shape of each input when the symbols have these values."""
        return [[evaluate(size, point) for size in binding.shape] for binding in self.bindings]

    def axes(self) -> list[Axis]:
        """The axes that have a range, in the order of the inputs."""
        return [
            Axis(at, index, name, evaluate(size, {name: 1}))
            for at, binding in enumerate(self.bindings)
            for index, size in enumerate(binding.shape)
            for name in _C.size_symbols(size)
        ]

    def batch(self) -> _C.Symbol | None:
        """The symbol that is the size of every input's first axis and of no other axis, if there is one."""
        axes = self.axes()
        name = axes[0].symbol if axes else None
        firsts = [Axis(at, 0, str(name), 1) for at in range(len(self.bindings))]
        is_shared = [each for each in axes if each.symbol == name] == firsts
        return next((each for each in self.symbols if each.name == name), None) if is_shared else None

    def point_of(self, tensors: Sequence[torch.Tensor]) -> Point:
        """The symbols' values in a call with these tensors."""
        return {each.symbol: tensors[each.input].shape[each.index] // each.multiple for each in self.axes()}

    def merged(self, same: Mapping[str, str]) -> "ShapeSpace":
        """The space in which each symbol that is a key of `same` is replaced by the symbol that it maps to."""
        bindings = [each.replace(shape=[substituted(size, same) for size in each.shape]) for each in self.bindings]
        return ShapeSpace(self.specs, bindings, [symbol for symbol in self.symbols if symbol.name not in same])

    def within(self, signature: _C.Signature) -> "ShapeSpace":
        """The space with the same examples, and the ranges of a compiled module's signature."""
        return ShapeSpace(self.specs, signature.inputs, signature.symbols)

    def examples(self, point: Point, device: torch.device) -> list[torch.Tensor]:
        """Example inputs for these values of the symbols: new contiguous tensors, with the same values every time."""
        generator = torch.Generator().manual_seed(0)
        shapes = self.shapes(point)
        return [_example(spec, shape, generator).to(device) for spec, shape in zip(self.specs, shapes, strict=True)]


def _spec(path: str, leaf: Any) -> Input:
    if isinstance(leaf, Input):
        return leaf
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or leaf.is_meta:
        raise InputError(f"input '{path}' must be a dense tensor that holds values, or a trtcore.Input")
    return Input(example=leaf)


def _example(spec: Input, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    if spec.example is None:
        return torch.randn(shape, generator=generator, device="cpu").to(spec.dtype)
    tensor = spec.example.detach().as_subclass(torch.Tensor)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            # Repeats or crops, so that token ids and indices stay real ones.
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor.to(spec.dtype, copy=True, memory_format=torch.contiguous_format)
