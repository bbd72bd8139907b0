"""Finds bounds on the whole numbers that a value of an ONNX graph can hold."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T

# The smallest and the largest number.
Span = tuple[int, int]

# The operators whose results hold only elements of their first input.
MOVING = {"Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "ReduceMax", "ReduceMin", "Reshape"}
MOVING |= {"Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
ANY_SIZE = (0, 1 << 31)
_CORNERS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Max": max,
    "Min": min,
}
_WIDEST = (-(1 << 64), 1 << 64)


class Spans:
    """Works out the span of each value of a graph: the smallest and the largest number that it can hold.

    `sizes` gives the span of each axis of a tensor. Callers may add spans that they found themselves to `known`.
    """

    def __init__(self, sizes: Callable[[ir.Value], Sequence[Span] | None]) -> None:
        self.sizes = sizes
        self.known: dict[ir.Value, Span] = {}

    def of(self, value: ir.Value | None) -> Span:
        """Returns a value's span, found by following the graph backwards through integers and float64."""
        if value is None or not isinstance(value.type, ir.TensorType):
            return _WIDEST
        if value not in self.known:
            dtype = value.type.dtype
            limits = (int(dtype.min), int(dtype.max)) if dtype.is_integer() else (0, 1) if dtype == T.BOOL else _WIDEST
            found = self._derived(value) if dtype.is_integer() or dtype == T.DOUBLE else None
            self.known[value] = found if found and limits[0] <= found[0] and found[1] <= limits[1] else limits
        return self.known[value]

    def _derived(self, value: ir.Value) -> Span | None:
        if value.const_value is not None:
            array = value.const_value.numpy()
            return (
                (math.floor(array.min()), math.ceil(array.max())) if array.size and np.isfinite(array).all() else None
            )
        if (node := value.producer()) is None or node.domain or not node.inputs or (first := node.inputs[0]) is None:
            return None
        kind, inputs = node.op_type, node.inputs
        if kind == "Shape":
            start, end = node.attributes.get_int("start"), node.attributes.get_int("end")
            return _hull((self.sizes(first) or [])[start:end] or [ANY_SIZE])
        if kind == "Gather" and inputs[1] and (at := inputs[1].const_value) is not None and at.size == 1:
            shape = first.producer()
            if shape and shape.op_type == "Shape" and (measured := shape.inputs[0]) and (sizes := self.sizes(measured)):
                chosen = sizes[shape.attributes.get_int("start") : shape.attributes.get_int("end")]
                return _hull(chosen[at.numpy().item() :][:1] or chosen)
        if kind in MOVING or kind == "Cast":
            return self.of(first)
        if kind in ("Concat", "Where"):
            return _hull([self.of(each) for each in inputs[kind == "Where" :]])
        if kind in _CORNERS and len(inputs) == 2:
            ends = [_CORNERS[kind](*pair) for pair in itertools.product(*map(self.of, inputs))]
            return min(ends), max(ends)
        if kind == "Range":
            (start, latest), (_, limit), (step, _) = map(self.of, inputs)
            return (start, max(latest, limit - 1)) if step > 0 else _hull([self.of(first), self.of(inputs[1])])
        if kind not in ("Abs", "Clip", "CumSum", "Div", "Neg", "ReduceSum"):
            return None
        low, high = self.of(first)
        if kind == "Clip":
            floor, ceiling = (*inputs[1:], None, None)[:2]
            floors, ceilings = self.of(floor), self.of(ceiling) if ceiling else (_WIDEST[1],) * 2
            return min(max(low, floors[0]), ceilings[0]), min(max(high, floors[1] if floor else high), ceilings[1])
        if kind in ("CumSum", "ReduceSum"):
            count = min(math.prod(most for _, most in self.sizes(first) or [_WIDEST]), 1 << 40)
            return min(low, 0) * count, max(high, 0) * count
        if kind == "Div" and value.dtype == T.DOUBLE:
            return None
        is_natural = kind == "Abs" or (kind == "Div" and min(low, self.of(inputs[1])[0]) >= 0)
        return 0 if is_natural else -max(-low, high), max(-low, high)


def _hull(spans: Sequence[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)
