"""Lets ONNX nodes be written as Python expressions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
import onnx_ir as ir

from trtcore._engines.network import WRITTEN_FOR
from trtcore._engines.onnx.graphs import T
from trtcore._engines.onnx.names import fresh_name

# A size is a number where it is known, else an int64 scalar.
Size = Union[int, "Expr"]

_BOOLEAN = {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
_COUNTING = {"ArgMax", "ArgMin", "Shape", "Size"}


class UnrepairableError(Exception):
    """Raised by a rule when its node must stay out of engines. The message is the reason."""


class Writer:
    """Collects new ONNX nodes: `writer.Gather(x, places, axis=1)` adds a Gather node and returns its output.

    A number among the inputs has the dtype of the operands, and a list of sizes becomes an int64 vector.
    """

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __getattr__(self, op_type: str) -> Callable[..., "Expr"]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> "Expr":
        operands = [each for each in inputs[op_type == "Where" :] if isinstance(each, Expr)]
        dtype = operands[0].dtype if operands else T.INT64
        (result,) = self.several(op_type, [self._expr(each, dtype) for each in inputs], 1, **attributes)
        result.value.dtype = T.BOOL if op_type in _BOOLEAN else T.INT64 if op_type in _COUNTING else dtype
        return result

    def several(self, op_type: str, inputs: Sequence["Expr | None"], count: int, **attributes: Any) -> list["Expr"]:
        """Adds a node with `count` outputs and returns them. They have no dtypes yet."""
        values = [None if each is None else each.value for each in inputs]
        outputs = [ir.Value(name=fresh_name()) for _ in range(count)]
        self.nodes.append(ir.node(op_type, values, attributes, outputs=outputs, name=fresh_name()))
        return [Expr(self, each) for each in outputs]

    def name_after(self, replaced: ir.Node) -> None:
        """Names the new nodes after the node that they replace.

        Profiling then finds the user's node, and a second compile has the same key in the cache.
        """
        for number, node in enumerate(self.nodes):
            node.name = f"{replaced.name}{WRITTEN_FOR}{number}"
            for value in node.outputs:
                value.name = f"{node.name}:{value.index()}"

    def parameter(self, dtype: T, shape: Sequence[int | None]) -> "Expr":
        """Returns a new input for the body of a loop."""
        return Expr(self, ir.Value(name=fresh_name(), type=ir.TensorType(dtype), shape=ir.Shape(shape)))

    def constant(self, data: Any, dtype: T = T.INT64) -> "Expr":
        tensor = ir.Tensor(np.asarray(data).astype(dtype.numpy()), dtype)
        (result,) = self.several("Constant", [], 1, value=tensor)
        result.value.dtype, result.value.shape, result.value.const_value = dtype, tensor.shape, tensor
        return result

    def scalar(self, size: "float | Expr", dtype: T = T.INT64) -> "Expr":
        return size.cast(dtype) if isinstance(size, Expr) else self.constant(size, dtype)

    def iota(self, length: Size, axis: int = 0, rank: int = 1) -> "Expr":
        """Returns a tensor that counts from zero along one axis. Its other axes have size 1."""
        counting = self.Range(0, length, 1)
        return counting if rank == 1 else self.Reshape(counting, [length if at == axis else 1 for at in range(rank)])

    def full(self, shape: Sequence[Size], fill: float, dtype: T) -> "Expr":
        return self.Expand(self.constant(fill, dtype), list(shape))

    def vector(self, sizes: Sequence[Size]) -> "Expr":
        if not any(isinstance(each, Expr) for each in sizes):
            return self.constant(sizes)
        return self.Concat(*(self.Unsqueeze(self.scalar(each), [0]) for each in sizes), axis=0)

    def _expr(self, given: Any, dtype: T) -> "Expr | None":
        if given is None or isinstance(given, Expr):
            return given
        return self.vector(given) if isinstance(given, list) else self.constant(given, dtype)


def _binary(op_type: str, swapped: bool = False) -> Callable[["Expr", Any], "Expr"]:
    return lambda a, b: a.writer.op(op_type, *((b, a) if swapped else (a, b)))


class Expr:
    """An ONNX value whose Python operators add nodes to a `Writer`.

    A value that a writer made knows its dtype, but only casts and constants know their shape.
    """

    def __init__(self, writer: Writer, value: ir.Value) -> None:
        self.writer = writer
        self.value = value

    @property
    def dtype(self) -> T:
        if self.value.dtype is None:
            raise UnrepairableError(f"the type of '{self.value.name}' is unknown")
        return self.value.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point()

    @property
    def rank(self) -> int:
        return len(self.known_shape)

    @property
    def known_shape(self) -> list[int | None]:
        if self.value.shape is None:
            raise UnrepairableError(f"the rank of '{self.value.name}' is unknown")
        return [size if isinstance(size, int) else None for size in self.value.shape]

    @property
    def shape(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Size:
        known = self.known_shape[axis]
        return self.writer.Gather(self.writer.Shape(self), axis % self.rank) if known is None else known

    @property
    def array(self) -> np.ndarray | None:
        """The value's elements if it is a constant, and otherwise None."""
        return None if self.value.const_value is None else self.value.const_value.numpy()

    def cast(self, dtype: T) -> "Expr":
        if dtype == self.dtype:
            return self
        if self.array is not None:
            return self.writer.constant(self.array, dtype)
        result = self.writer.Cast(self, to=int(dtype))
        result.value.dtype, result.value.shape = dtype, self.value.shape
        return result

    def widened(self) -> "Expr":
        """Returns the value cast to float32."""
        return self.cast(T.FLOAT)

    def floor_div(self, divisor: Any) -> "Expr":
        """Divides by a positive divisor and rounds down. ONNX's own division rounds towards zero."""
        quotient = self / divisor
        return quotient - (quotient * divisor > self).cast(self.dtype)

    def remainder(self, divisor: Any) -> "Expr":
        return self - self.floor_div(divisor) * divisor

    def __neg__(self) -> "Expr":
        return self.writer.Neg(self)

    def __invert__(self) -> "Expr":
        return self.writer.Not(self)

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __lt__, __gt__, equals = _binary("Less"), _binary("Greater"), _binary("Equal")
    __and__, __or__ = _binary("And"), _binary("Or")


def volume(sizes: Sequence[Any]) -> Size:
    return math.prod(sizes)


def lowest(dtype: T) -> float:
    return -math.inf if dtype.is_floating_point() else int(dtype.min)


def highest(dtype: T) -> float:
    return math.inf if dtype.is_floating_point() else int(dtype.max)
