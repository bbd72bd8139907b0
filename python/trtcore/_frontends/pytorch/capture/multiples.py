"""Tells tracing that a size is a multiple of a number, by giving it the size as a product.

A guard that `n % 8 == 0` leaves every size computed from `n` a nest of divisions, which is slow to trace and brings
further guards. The size `8 * k` stays linear. Export makes symbols only for the axes of inputs, so each such `k` is
the length of one more input, a counter, which the model never sees and which is removed from the graph afterwards.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._spec.space import Axis, Point, ShapeSpace


class Counters:
    """The counters of one trace: one for each symbol that is traced as dynamic and counts in steps above 1."""

    def __init__(self, space: ShapeSpace, point: Point) -> None:
        self._inputs = len(space.bindings)
        self._axes: dict[str, list[Axis]] = {}
        for axis in space.axes():
            if axis.multiple > 1 and point[axis.symbol] > 1:
                self._axes.setdefault(axis.symbol, []).append(axis)
        self._lowest = {each.name: each.low for each in space.symbols}
        self.examples = [torch.empty(point[name], device="cpu") for name in self._axes]

    @contextlib.contextmanager
    def tying(self, flat: torch.nn.Module) -> Iterator[None]:
        """Ties the axes to their counters at the start of a trace, and keeps the counters from the model."""

        def tie(_: Any, fakes: tuple[Any, ...]) -> tuple[Any, ...]:
            for (name, axes), counter in zip(self._axes.items(), fakes[self._inputs :], strict=True):
                internals.check(counter.shape[0] >= self._lowest[name])
                for axis in axes:
                    internals.check(fakes[axis.input].shape[axis.index] == axis.multiple * counter.shape[0])
            return fakes[: self._inputs]

        with flat.register_forward_pre_hook(tie):
            yield

    def remove(self, inputs: Sequence[Node]) -> list[Node]:
        """Erases the counters among a graph's inputs, and returns the other inputs."""
        for (axis, *_), counter in zip(self._axes.values(), inputs[self._inputs :], strict=True):
            graph, tensor = counter.graph, inputs[axis.input]
            for length in list(counter.users):
                with graph.inserting_before(length):
                    size = graph.call_function(torch.ops.aten.sym_size.int, (tensor, axis.index))
                size.meta["val"] = tensor.meta["val"].shape[axis.index]
                length.target, length.args = operator.floordiv, (size, axis.multiple)
            graph.erase_node(counter)
        return list(inputs[: self._inputs])
