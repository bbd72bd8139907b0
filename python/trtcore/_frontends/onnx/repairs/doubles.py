"""Removes float64 from inside a graph where other types give exactly the same result. Elsewhere it stays."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from trtcore._base.float_sizes import Inexpressible, fitted
from trtcore._base.sizes import evaluate
from trtcore._engines.onnx.graphs import T, results
from trtcore._frontends.onnx.repairs.rules import Replacement, Rule, Site
from trtcore._frontends.onnx.repairs.writing import Expr
from trtcore._frontends.onnx.spans import MOVING, Span, Spans

_ROUNDING = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
_CHOOSING = MOVING | {"Abs", "Clip", "Concat", "Max", "Min", "Neg", "Sign", "Where"}
# For each replacement type: the operators whose results it holds exactly, and the limit up to which both it and float64
# hold every whole number.
_EXACT = {
    T.INT64: (_CHOOSING | {"Add", "CumSum", "Mul", "Range", "ReduceSum", "Sub"}, 1 << 53),
    T.FLOAT: (_CHOOSING | _ROUNDING.keys(), 1 << 24),
}
_COMPARING = {"ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
# For one of these on float32 operands, rounding to float64 and then to float32 is the same as rounding once.
_ARITHMETIC: dict[str, Any] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Sqrt": np.sqrt}
_POINTWISE = _ARITHMETIC | _ROUNDING | {"Abs": np.abs, "Neg": np.negative, "Reciprocal": np.reciprocal}
_POINTWISE |= {"Identity": np.positive, "Max": np.maximum, "Min": np.minimum, "Pow": np.power}
_LONGEST_TABLE, _LONGEST_LOOKUP = 1 << 22, 1 << 16
_BINARY_PLACES = 1 << 10
_SIZE_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": lambda a, b: a.floor_div(b),
    "mod": lambda a, b: a.remainder(b),
    "min": lambda a, b: a.writer.Min(a, b),
    "max": lambda a, b: a.writer.Max(a, b),
}


def without_doubles(spans: Spans) -> Rule:
    """Returns the rule for nodes that take float64 and return another type.

    The rule rewrites the float64 nodes that lead to such a node in other types.
    """

    def rewrite(site: Site) -> Replacement:
        node = site.node
        if results(node)[0].dtype == T.DOUBLE:
            return None
        twins = _Twins(site, spans)
        if node.op_type != "Cast":
            return twins.again(node, T.INT64) or twins.again(node, T.FLOAT)
        value, to = site[0].value, T(site.attribute("to"))
        found = twins.exact(value, T.INT64) or twins.exact(value, T.FLOAT)
        if found is None and to == T.FLOAT and (source := _builder(value)) and source.op_type in _ARITHMETIC:
            found = twins.again(source, T.FLOAT)
        if found is None and to.is_integer() and (ratio := twins.ratio(value)):
            found = ratio[0] / ratio[1]
        if found is None and (to == T.FLOAT or to.is_integer()):
            found = twins.tabulated(value, to)
        return found and found.cast(to)

    return Rule(("Cast", *_COMPARING), "float64 is replaced by types that give the same result", rewrite, True)


def _builder(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    return None if node is None or node.domain or node.meta.get("refusal") else node


class _Twins:
    """Writes twins of float64 values: the same numbers in int64 or float32.

    Each method returns None where it cannot be exact.
    """

    def __init__(self, site: Site, spans: Spans) -> None:
        self._site = site
        self._spans = spans
        self.exact = functools.cache(self._exact)

    def again(self, node: ir.Node, dtype: T, first: Expr | None = None) -> Expr | None:
        """Writes the node again on the twins of its operands. `first`, if given, replaces the first operand."""
        inputs = [x and (self.exact(x, dtype) if x.dtype == T.DOUBLE else Expr(self._site, x)) for x in node.inputs]
        inputs[0] = first or inputs[0]
        if inputs.count(None) > node.inputs.count(None):
            return None
        return self._site.op(node.op_type, *inputs, **node.attributes)

    def _exact(self, value: ir.Value, dtype: T) -> Expr | None:
        site, node, (kinds, largest) = self._site, _builder(value), _EXACT[dtype]
        if value.const_value is not None:
            return self._constant(value.const_value.numpy(), dtype)
        if node is None or not node.inputs or (first := node.inputs[0]) is None or first.dtype is None:
            return None
        if node.op_type == "ConstantOfShape":
            fill = self._constant(node.attributes["value"].as_tensor().numpy().reshape(()), dtype)
            return fill and site.Expand(fill, Expr(site, first))
        if node.op_type == "Cast" and first.dtype.is_floating_point():
            if first.dtype == T.DOUBLE:
                return self.exact(first, dtype)
            return Expr(site, first).cast(dtype) if dtype == T.FLOAT else None
        if node.op_type == "Cast":
            return Expr(site, first).cast(dtype) if self._fits(first, largest) else None
        if dtype == T.FLOAT:
            found = self.again(node, dtype) if node.op_type in kinds else None
            if found is None and (whole := self.exact(value, T.INT64)) and self._fits(value, largest):
                return whole.cast(dtype)
            return found
        if node.op_type in ("Floor", "Ceil") and (ratio := self.ratio(first)):
            top, bottom, reach = ratio
            self._spans.known[value] = reach
            return top.floor_div(bottom) if node.op_type == "Floor" else -(-top).floor_div(bottom)
        if node.op_type in _ROUNDING:
            return self.tabulated(value, dtype)
        # Old exporters clamp int64 through float64. A number that float64 would round is beyond the limits either way.
        source = _builder(first) if node.op_type == "Clip" and self._fits(value, largest) else None
        if source and source.op_type == "Cast" and (raw := source.inputs[0]) is not None and raw.dtype == T.INT64:
            return self.again(node, dtype, Expr(site, raw))
        found = self.again(node, dtype) if node.op_type in kinds else None
        return found if found and self._fits(value, largest) else None

    def _fits(self, value: ir.Value, largest: int) -> bool:
        return max(map(abs, self._spans.of(value))) <= largest

    def _constant(self, array: np.ndarray, dtype: T) -> Expr | None:
        with np.errstate(all="ignore"):
            is_same = np.array_equal(array.astype(dtype.numpy()).astype(float), array)
        return self._site.constant(array, dtype) if is_same else None

    def ratio(self, value: ir.Value) -> tuple[Expr, Expr, Span] | None:
        """Returns two integers whose quotient lies between the same whole numbers as the value, and its bounds."""
        if (node := _builder(value)) is None or node.op_type not in ("Div", "Mul"):
            return None
        a, b = cast(
            list[ir.Value], sorted(node.inputs, key=lambda x: node.op_type == "Mul" and bool(x and x.const_value))
        )
        if (top := self.exact(a, T.INT64)) is None or not self._fits(a, 1 << 32):
            return None
        (low, high), (least, most) = self._spans.of(a), self._spans.of(b)
        if node.op_type == "Div":
            bottom = self.exact(b, T.INT64)
            return (top, bottom, (min(low, 0), max(high, 0))) if bottom and self._spans.of(b)[0] > 0 else None
        # A product with a fraction of few binary digits is not rounded.
        factor = b.const_value and self._constant(b.const_value.numpy() * _BINARY_PLACES, T.INT64)
        if not factor or least < 0 or most > _BINARY_PLACES:
            return None
        return top * factor, self._site.constant(_BINARY_PLACES), (min(low, 0) * most, max(high, 0) * most)

    def tabulated(self, value: ir.Value, dtype: T) -> Expr | None:
        """Writes a value from a table, if it is a pointwise function of one tensor of few possible integers.

        Sizes are such integers. The function is computed here for each of them.
        """
        site, node, sources = self._site, _builder(value), dict[ir.Value, np.ndarray]()
        computed: Any = functools.cache(lambda each: self._computed(each, sources, computed))
        with contextlib.suppress(Inexpressible, RecursionError), np.errstate(all="ignore"):
            table = computed(value)
            if not sources or (whole := self.exact(*sources, T.INT64)) is None:
                return None
            # A constant may add axes of size 1.
            whole = whole + site.constant(np.zeros(table.shape[:-1]))
            (points,), table = sources.values(), table.reshape(-1)
            if dtype == T.FLOAT and len(points) <= _LONGEST_LOOKUP:
                return site.Gather(site.constant(table, dtype), whole - int(points[0]))
            if dtype != T.FLOAT and (np.abs(table) < 1 << 53).all():
                real = computed(node.inputs[0]) if node and node.op_type in _ROUNDING else table
                size = fitted("n", points, table.astype(np.int64), real.reshape(-1))
                self._spans.known[value] = math.floor(table.min()), math.ceil(table.max())
                return whole * 0 + evaluate(size, {"n": whole}, _SIZE_OPERATORS)
        return None

    def _computed(self, value: Any, sources: dict[ir.Value, np.ndarray], operand: Callable[[Any], Any]) -> np.ndarray:
        """Computes a value with NumPy, along a last axis that runs through all integers its one source can hold."""
        if value.const_value is not None and value.const_value.size == 1:
            return value.const_value.numpy().astype(float)[..., None]
        if (node := _builder(value)) is None:
            raise Inexpressible
        if node.op_type in _POINTWISE and len(node.inputs) <= 2:
            return _POINTWISE[node.op_type](*map(operand, node.inputs))
        is_whole, (low, high) = self.exact(value, T.INT64) is not None, self._spans.of(value)
        if not is_whole or high - low > _LONGEST_TABLE or sources.keys() - {value}:
            raise Inexpressible
        return sources.setdefault(value, np.arange(low, high + 1)).astype(float)
