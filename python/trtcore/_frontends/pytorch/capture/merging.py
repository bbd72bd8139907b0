"""Merges two captures that compute the same, so that one engine can serve both.

Many guards choose between paths that compute the same: a copy where strides differ, or a flag that another condition
overrides. The graphs are compared with the second's sizes put into the first, and without anything that only
concerns memory layout.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.operators import aten_name, is_random, op_name
from trtcore._base.sizes import Size, is_equal, substituted
from trtcore._frontends.pytorch.capture.export import Capture

_RESHAPES = {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "alias"}
# These operators change nothing if they keep the shape.
_CUTS = {"expand", "slice"}


def merged(first: Capture, second: Capture) -> Capture | None:
    """Returns `first` with guards that also admit the calls of `second`, or None if the two captures differ."""
    pairs = zip(first.bindings, second.bindings, strict=True)
    axes = [axis for own, other in pairs for axis in zip(own.shape, other.shape, strict=True)]
    sizes = {own: other for own, other in axes if isinstance(own, str) and own.isidentifier()}
    if any(substituted(own, sizes) != other or not _C.size_symbols(other) <= sizes.keys() for own, other in axes):
        return None
    numbers: dict[Hashable, int] = {}
    if _Fingerprint(first, sizes, numbers).of_graph() != _Fingerprint(second, {}, numbers).of_graph():
        return None
    if repr(first.result) != repr(second.result) or not _same_tensors(first, second):
        return None
    also = [*second.guards, *(is_equal(own, other) for own, other in sizes.items() if own != other)]
    return dataclasses.replace(first, guards=[f"max({_all(first.guards)},{_all(also)})"])


def _all(conditions: Sequence[Size]) -> Size:
    return functools.reduce(lambda a, b: f"min({a},{b})", conditions, "1")


def _same_tensors(first: Capture, second: Capture) -> bool:
    theirs = dict(second.held.values())
    return all(
        name in theirs and (value.is_set_to(theirs[name]) or torch.equal(value, theirs[name]))
        for node, (name, value) in first.held.items()
        if node.users
    )


class _Fingerprint:
    """Numbers each value of a capture by what it computes. Fingerprints that share `numbers` can be compared."""

    def __init__(self, capture: Capture, sizes: Mapping[str, Size], numbers: dict[Hashable, int]) -> None:
        self._capture = capture
        self._sizes = sizes
        self._numbers = numbers
        # For each node, a key for its value, and a number for its elements in row-major order, whatever their shape.
        self._values: dict[Node, Hashable] = {}
        self._elements: dict[Node, int] = {}

    def of_graph(self) -> Hashable:
        effects = []
        for node in self._capture.module.graph.nodes:
            example = node.meta.get("val")
            if isinstance(example, torch.SymInt | torch.SymBool | int) and self._size(example) is not None:
                self._values[node] = self._size(example)
            elif node.op != "output":
                self._elements[node] = self._elements_of(node)
                self._values[node] = self._elements[node], self._type(example)
                if is_random(node):
                    effects.append(self._values[node])
        return self._argument([*self._capture.outputs, *self._capture.mutated]), tuple(effects)

    def _elements_of(self, node: Node) -> int:
        key: Hashable
        if node.op == "placeholder":
            key = self._capture.held[node][0] if node in self._capture.held else self._capture.inputs.index(node)
        elif node.op != "call_function" or "as_strided" in op_name(node.target):
            key = node  # equal to nothing else
        elif self._only_reshapes(node):
            return self._elements[node.all_input_nodes[0]]
        else:
            key = node.target, self._argument(node.args), self._argument(sorted(node.kwargs.items()))
        return self._numbers.setdefault(key, len(self._numbers))

    def _only_reshapes(self, node: Node) -> bool:
        if (kind := aten_name(node)) not in _RESHAPES | _CUTS or node.target is torch.ops.aten.view.dtype:
            return False
        return kind in _RESHAPES or self._type(node.meta["val"]) == self._type(node.all_input_nodes[0].meta["val"])

    def _size(self, size: Any) -> Size | None:
        translated = self._capture.translator.size(size)
        return None if translated is None else substituted(translated, self._sizes)

    def _type(self, example: Any) -> Hashable:
        if isinstance(example, tuple | list):
            return tuple(map(self._type, example))
        return (example.dtype, *map(self._size, example.shape)) if isinstance(example, torch.Tensor) else None

    def _argument(self, value: Any) -> Hashable:
        if isinstance(value, tuple | list):
            return tuple(map(self._argument, value))
        if isinstance(value, Node):
            return self._values[value]
        return value if type(value) is int else repr(value)
