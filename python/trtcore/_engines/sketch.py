"""`Sketch`, on which a few layers are written as expressions, to stand in for one layer of a network."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base.dtypes import torch_dtype
from trtcore._engines.network import ABSENT, Layer


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A tensor of a sketch. Its `shape` has -1 for a size that changes, or that the sketch has not worked out."""

    sketch: "Sketch"
    tensor: int
    dtype: str
    shape: Sequence[int]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def then(self, kind: str, *others: "Value | None", **attributes: Any) -> "Value":
        """The result of a layer whose first input is this value, and which keeps its dtype and rank."""
        return self.sketch.add(kind, [self, *others], self.dtype, self.rank, **attributes)

    def elementwise(self, operation: str, other: "Value | float") -> "Value":
        dtype = "bool" if operation in ("LESS", "GREATER") else self.dtype
        return self.sketch.add("elementwise", [self, self.like(other)], dtype, self.rank, operation=operation)

    def unary(self, operation: str) -> "Value":
        return self.then("unary", operation=operation)

    def __add__(self, other: "Value | float") -> "Value":
        return self.elementwise("SUM", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.elementwise("SUB", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.elementwise("PROD", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.elementwise("LESS", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.elementwise("GREATER", other)

    def like(self, other: "Value | float") -> "Value":
        """A number as a constant of this value's dtype and rank. Another value is returned as it is."""
        return other if isinstance(other, Value) else self.sketch.constant(other, self.dtype, self.rank)

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        return self.sketch.add("select", [condition, self, self.like(otherwise)], self.dtype, self.rank)

    def to(self, dtype: str) -> "Value":
        return self if dtype == self.dtype else self.sketch.add("cast", [self], dtype, self.rank)

    def pick(self, axis: int, places: Sequence[int]) -> "Value":
        return self.then("gather", self.sketch.constant(places, "int32", 1), axis=axis)

    def sizes(self, *axes: int) -> "Value":
        """The sizes of these axes, or of all, as a vector."""
        sizes = self.sketch.add("shape", [self], "int64", 1)
        return sizes.pick(0, axes) if axes else sizes

    def view(self, *shape: int) -> "Value":
        return self.sketch.add("reshape", [self], self.dtype, len(shape), shape=list(shape))

    def reshape(self, *sizes: "Value | int") -> "Value":
        """This value in another shape, each of whose sizes is a number or a vector of one."""
        parts = [each if isinstance(each, Value) else self.sketch.constant(each, "int64", 1) for each in sizes]
        return self.sketch.add("reshape", [self, concat(parts, 0)], self.dtype, len(sizes))

    def reshape_as(self, other: "Value") -> "Value":
        return self.sketch.add("reshape", [self, other.sizes()], self.dtype, other.rank)

    def unsqueeze(self, axis: int) -> "Value":
        sizes = [self.sizes(each) for each in range(self.rank)]
        return self.reshape(*sizes[:axis], 1, *sizes[axis:])

    def places(self, axis: int) -> "Value":
        """The numbers 0, 1, ... along one of this value's axes, as a vector."""
        start, step = self.sketch.constant(0, "int32", 0), self.sketch.constant(1, "int32", 1)
        return self.sketch.add("linspace", [self.sizes(axis), start, step], "int32", 1)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0].then("concat", *parts[1:], axis=axis)


class Sketch:
    """The layers that are written to stand in for others, with their weights.

    Their tensors have numbers below ABSENT, and so differ from those of any network.
    """

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._layers: list[Layer] = []
        self._numbers = itertools.count(ABSENT - 1, -1)

    def add(self, kind: str, inputs: Sequence[Value | None], dtype: str, rank: int, **attributes: Any) -> Value:
        return self.add_many(kind, inputs, dtype, [rank], **attributes)[0]

    def add_many(
        self, kind: str, inputs: Sequence[Value | None], dtype: str, ranks: Sequence[int], **attributes: Any
    ) -> list[Value]:
        results = [Value(self, next(self._numbers), dtype, [-1] * rank) for rank in ranks]
        read = [ABSENT if each is None else each.tensor for each in inputs]
        self._layers.append(Layer(kind, read, [each.tensor for each in results], dtype, attributes, ""))
        return results

    def constant(self, numbers: Any, dtype: str, rank: int) -> Value:
        """A constant that holds one number or a list of them, along its last axis."""
        data, name = torch.tensor(numbers, dtype=torch_dtype(dtype), device="cpu").view(-1), f"%{len(self.weights)}"
        self.weights[name] = data.view(torch.uint8).numpy()
        return self.add("constant", [], dtype, rank, shape=[*[1] * (rank - 1), len(data)][:rank], weights=name)

    def take(self, result: Value, replaced: Layer) -> list[Layer]:
        """Hands over the layers so far, with `result` as the output of the layer that they replace."""
        layers, self._layers = self._layers, []
        for layer in layers:
            layer.outputs[:] = [replaced.outputs[0] if each == result.tensor else each for each in layer.outputs]
        return layers
