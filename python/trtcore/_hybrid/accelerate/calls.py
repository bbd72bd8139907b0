"""Samples of a function's calls, and the ranges of sizes that are guessed from them."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from trtcore._base.errors import InputError
from trtcore._frontends.pytorch.isolation import with_attributes
from trtcore._spec.input import Input
from trtcore._spec.structure import Structure, describe, match, rebuild

# An axis that is known to vary gets at least this range, however short it is now.
_LEAST_ROOM = 8
# The sides of images are taken to go in steps of a power of two, up to this one.
_LARGEST_STEP = 32

# An axis of a call: the index of a tensor, and the index of the axis in that tensor.
Axis = tuple[int, int]
Shapes = tuple[torch.Size, ...]


@dataclasses.dataclass
class Sample:
    """The arguments of one call, as a structure and its flat tensors.

    `shapes` are those of the call, of which `tensors` may hold only a corner, or another call's values. `open_axes`
    gives a label to each axis that is known to vary. Axes with the same label are equal in every call.
    """

    structure: Structure
    tensors: list[torch.Tensor]
    shapes: Shapes
    open_axes: Mapping[Axis, Hashable] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Sample":
        leaves: list[tuple[str, Any]] = []
        structure = describe((list(args), dict(kwargs)), "arguments", leaves)
        return cls(structure, [leaf for _, leaf in leaves], tuple(leaf.shape for _, leaf in leaves))

    def call(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the call's positional and keyword arguments, with `leaves` in place of its tensors."""
        return rebuild(self.structure, iter(leaves))

    @property
    def is_whole(self) -> bool:
        return self.shapes == tuple(each.shape for each in self.tensors)

    def filled(self) -> list[torch.Tensor]:
        """Returns new tensors of the call's shapes, in which its values are repeated as far as needed."""
        filled = []
        for given, shape in zip(self.tensors, self.shapes, strict=True):
            tensor = given
            for axis, size in enumerate(shape):
                if size != tensor.shape[axis]:
                    tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
            filled.append(with_attributes(tensor.detach().clone(), given))
        return filled

    def is_like(self, other: "Sample") -> bool:
        """Says whether two calls differ only in the sizes and values of their tensors."""
        if [_kind(each) for each in self.tensors] != [_kind(each) for each in other.tensors]:
            return False
        try:
            match(self.structure, other.call(other.tensors), "arguments", found := list[torch.Tensor]())
        except InputError:
            return False
        return list(map(id, found)) == list(map(id, other.tensors))


def _kind(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.dim(), tensor.device


def _is_side(tensor: torch.Tensor, axis: int) -> bool:
    """Says whether an axis looks like a side of an image or a volume."""
    return tensor.dim() >= 4 and axis >= 2 and tensor.is_floating_point()


def varies_in_sides(sample: Sample, seen: Sequence[Shapes]) -> bool:
    """Says whether calls of these shapes have images of several sizes."""
    axes = ((at, axis) for at, x in enumerate(sample.tensors) for axis in range(x.dim()) if _is_side(x, axis))
    return any(len({shapes[at][axis] for shapes in seen}) > 1 for at, axis in axes)


def ranges(sample: Sample, seen: Sequence[Shapes], smallest: int, roomy: bool, stepped: bool) -> list[Input]:
    """Returns Inputs whose ranges hold every shape seen. Axes that have always been equal are taken to stay so.

    With `roomy`, an axis that has varied reaches beyond the sizes seen. With `stepped`, the sides of images keep to
    the steps that they have gone in, which spares a model that halves them many captures.
    """
    specs = []
    for index, tensor in enumerate(sample.filled()):
        lows, highs, names, steps = [], [], [], []
        for axis in range(tensor.dim()):
            sizes = [shapes[index][axis] for shapes in seen]
            low, high, label = min(sizes), max(sizes), sample.open_axes.get((index, axis))
            is_stepped = stepped and label is None and low < high and _is_side(tensor, axis)
            step = math.gcd(_LARGEST_STEP, *sizes) if is_stepped else 1
            if label is not None or (roomy and low < high):
                half = low // 2 + -(low // 2) % step
                low = min(low, smallest if label is not None or axis == 0 else max(half, smallest, step))
                high = max(2 * high, 0 if label is None else _LEAST_ROOM)
            lows.append(low)
            highs.append(high)
            steps.append(step)
            names.append(f"{label} {sizes} {low} {step}" if low < high else None)
        specs.append(Input(min_shape=lows, max_shape=highs, example=tensor, names=names, multiple_of=steps))
    return specs
