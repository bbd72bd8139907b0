"""Makes float16 matrix multiplications sum in float32, and convolutions too where they come near overflow."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import onnx_ir as ir
import torch

from trtcore._base import _C
from trtcore._compiler.precision.treatments import LARGEST_HALF_SUM, overflowing_sum
from trtcore._engines.onnx.graphs import T, origin
from trtcore._engines.onnx.retyping import Retyper
from trtcore._frontends.onnx.repairs.writing import Expr, Writer
from trtcore._spec.report import Pin

_RECURRENT = {"GRU", "LSTM", "RNN"}
_PRODUCTS = {"Einsum", "Gemm", "MatMul"} | _RECURRENT
_SUMS = "%sums"


def widen_products(model: ir.Model) -> None:
    """Puts casts to and from float32 around each float16 matrix multiplication and recurrent layer.

    TensorRT then drops the casts and sums in float32. Call this only after the last folding of the graph.
    """
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _PRODUCTS or (given := node.inputs[0]) is None:
            continue
        Retyper(model, literal=True).retype(node, T.FLOAT16, T.FLOAT)
        if node.op_type in _RECURRENT and (wide := node.inputs[0]) is not None and wide is not given:
            # TensorRT-RTX 1.6.1 fails to build a recurrence whose sequence comes straight from a cast.
            steps = Expr(writer := Writer(), wide)
            node.replace_input_with(0, writer.Max(steps, steps).value)
            node.prepend(writer.nodes)


def widen_thin_products(model: ir.Model, shapes: Callable[[ir.Value], Iterable[list[int]]]) -> None:
    """Computes in float32 each float16 multiplication whose terms TensorRT would round in spite of casts.

    `shapes` gives those that a value has in the profiles that may take a single shape.
    """
    for node in list(model.graph.all_nodes()):
        operands = [each for each in node.inputs if each is not None][: 2 if node.op_type == "Gemm" else None]
        if node.op_type not in _PRODUCTS - _RECURRENT or operands[0].dtype != T.FLOAT16 or len(operands) != 2:
            continue
        if any(_is_thin(node, *pair) for pair in zip(*map(shapes, operands), strict=False)):
            Retyper(model).retype(node, T.FLOAT16, T.FLOAT)
            # With an operator between the cast and the product, TensorRT keeps the cast.
            wide = Expr(writer := Writer(), cast(ir.Value, node.inputs[0]))
            node.replace_input_with(0, writer.Max(wide, wide).value)
            node.prepend(writer.nodes)


def _is_thin(node: ir.Node, a: list[int], b: list[int]) -> bool:
    if node.op_type == "MatMul":
        return _C.is_thin_product([1, *a], b if len(b) > 1 else [*b, 1], False)
    if node.op_type == "Gemm":
        return _C.is_thin_product(
            a[:: -1 if node.attributes.get_int("transA") else 1], b, bool(node.attributes.get_int("transB"))
        )
    given, _, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    left, right = (
        # The axes of an ellipsis are named by their distance from its end.
        dict(zip(labels.replace("...", "76543210"[8 - len(shape) + len(labels) - 3 :]), shape, strict=True))
        for labels, shape in zip(given.split(","), (a, b), strict=True)
    )
    summed = {axis for axis in left.keys() & right.keys() if axis.isalpha() and axis not in result}
    stack, rows, terms, columns = (
        math.prod((left | right)[axis] for axis in axes)
        for axes in (
            left.keys() & right.keys() - summed,
            left.keys() - right.keys(),
            summed,
            right.keys() - left.keys(),
        )
    )
    return _C.is_thin_product([stack, rows, terms], [stack, terms, columns], False)


def part_deconvolutions_from_casts(graph: ir.Graph) -> None:
    """Separates each float32 deconvolution from a following cast to a half type.

    TensorRT-RTX 1.6.1 may fail to load a float32 deconvolution that a narrowing cast is fused into.
    """
    for node in list(graph.all_nodes()):
        if node.op_type != "Cast" or node.attributes.get_int("to") not in (T.FLOAT16, T.BFLOAT16):
            continue
        if (wide := node.inputs[0]) is None or (source := wide.producer()) is None:
            continue
        if source.op_type == "ConvTranspose" and wide.dtype == T.FLOAT:
            writer = Writer()
            half = writer.Unsqueeze(Expr(writer, wide) * 0.5, [0])
            node.replace_input_with(0, writer.ReduceSum(writer.Concat(half, half, axis=0), [0], keepdims=0).value)
            node.prepend(writer.nodes)


def _convolved_type(node: ir.Node) -> T | None:
    return node.inputs[0].dtype if node.op_type in ("Conv", "ConvTranspose") and node.inputs[0] else None


def sums_of_magnitudes(graph: ir.Graph, writer: Writer) -> dict[str, Expr]:
    """Writes what each convolution would give if no terms cancelled, and returns those by their keys in the peaks."""
    sums = {}
    for node in graph:
        if node.domain or _convolved_type(node) not in (T.FLOAT, T.FLOAT16):
            continue
        total = writer.op(
            node.op_type, *(x and writer.Abs(Expr(writer, x).widened()) for x in node.inputs), **node.attributes
        )
        # TensorRT folds a batch norm into the weights.
        for norm in node.outputs[0].consumers():
            if norm.op_type == "BatchNormalization" and node.outputs[0].shape is not None:
                scale, _, _, variance = (Expr(writer, x).widened() for x in norm.inputs[1:] if x)
                gain = writer.Abs(scale) / writer.Sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
                total = total * writer.Reshape(writer.Max(gain, 1), [-1] + [1] * (len(node.outputs[0].shape) - 2))
        sums[f"{node.name}{_SUMS}"] = total
    return sums


def overflow(node: ir.Node, precision: torch.dtype | None, peaks: Mapping[str, float]) -> str | None:
    """Returns the reason why a convolution that would sum in float16 must not, if there is one."""
    dtype = _convolved_type(node)
    if dtype != T.FLOAT16 and not (dtype == T.FLOAT and precision == torch.float16):
        return None
    if (peak := peaks.get(f"{node.name}{_SUMS}")) is None:
        return "its sums could not be measured, and in float16 they might overflow"
    return overflowing_sum(peak) if peak >= LARGEST_HALF_SUM else None


def widen_convolutions(model: ir.Model, kept: Callable[[ir.Node], str | None]) -> list[Pin]:
    """Makes the model's own float16 convolutions compute in float32, where `kept` gives a reason."""
    pins = []
    for node in list(model.graph.all_nodes()):
        if _convolved_type(node) == T.FLOAT16 and (reason := kept(node)):
            Retyper(model).retype(node, T.FLOAT16, T.FLOAT)
            pins.append(Pin(origin(node)[0], reason, origin(node)[1], ""))
    return pins
