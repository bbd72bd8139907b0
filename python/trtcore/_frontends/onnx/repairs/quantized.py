"""Repairs quantised operators as float arithmetic, since TensorRT has no unsigned ones and no zero points."""

import math

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, UnrepairableError, rule
from trtcore._frontends.onnx.repairs.writing import Expr

_IN_FLOATS = "computed in float32"
_INTEGERS = (T.UINT8, T.INT8, T.UINT16, T.INT16, T.INT32)
# Sums of this many products of bytes are exact in float32.
_MOST_EXACT_TERMS = 2**24 // 255**2


def _is_symmetric(node: ir.Node) -> bool:
    scale, zero = (*node.inputs, None)[1:3]
    is_zero = zero is None or (zero.const_value is not None and not zero.const_value.numpy().any())
    return is_zero and scale is not None and scale.const_value is not None and not node.meta.get("refused")


def _suits_layer(node: ir.Node) -> bool:
    """Returns whether a node is a DequantizeLinear that TensorRT has kernels for.

    That is one of int8 weights, or one that follows a QuantizeLinear and feeds only matrix multiplications.
    """
    x, users = node.inputs[0], node.outputs[0].consumers()
    if node.op_type != "DequantizeLinear" or x is None or x.dtype != T.INT8 or not _is_symmetric(node):
        return False
    if node.attributes.get_int("block_size") or node.outputs[0].is_graph_output():
        return False
    if x.const_value is not None:
        return all(each.op_type in ("MatMul", "Gemm", "Conv") for each in users)
    source = x.producer()
    is_paired = source is not None and source.op_type == "QuantizeLinear" and _is_symmetric(source)
    is_alone = len(x.uses()) == 1 and not x.is_graph_output()
    return is_paired and is_alone and all(each.op_type in ("MatMul", "Gemm") for each in users)


def _spread(site: Site, parameter: Expr | None, axis: int, rank: int) -> Expr:
    """Returns a scale or a zero point in float32, shaped to broadcast against the node's first input."""
    if parameter is None:
        return site.constant(0, T.FLOAT)
    wide = parameter.cast(T.FLOAT)
    if block := site.attribute("block_size"):
        return site.Gather(wide, site.iota(site[0].size(axis)) / block, axis=axis)
    if all(size == 1 for size in parameter.known_shape):
        return site.Reshape(wide, [])
    return site.Reshape(wide, [-1] + [1] * (rank - axis % rank - 1)) if parameter.rank == 1 else wide


def _saturated(site: Site, steps: Expr, zero: Expr, dtype: T) -> Expr:
    return site.Clip(site.Round(steps) + zero, dtype.min, dtype.max).cast(dtype)


@rule("QuantizeLinear", change=_IN_FLOATS)
def quantize(site: Site) -> Replacement:
    result, axis = site.node.outputs[0], site.attribute("axis", 1)
    if result.dtype not in _INTEGERS or (result.uses() and all(map(_suits_layer, result.consumers()))):
        return None
    scale, zero = (_spread(site, site.optional(index), axis, site[0].rank) for index in (1, 2))
    # The quotient is rounded to the scale's type first.
    steps = (site[0].cast(T.FLOAT) / scale).cast(T(site.attribute("precision") or site[1].dtype)).cast(T.FLOAT)
    return _saturated(site, steps, zero, result.dtype)


@rule("DequantizeLinear", change=_IN_FLOATS)
def dequantize(site: Site) -> Replacement:
    x = site[0]
    if (x.dtype not in _INTEGERS and x.array is None) or _suits_layer(site.node):
        return None
    if x.dtype in (T.FLOAT8E4M3FN, T.INT4, T.FLOAT4E2M1) and _is_symmetric(site.node):
        return None
    scale, zero = (_spread(site, site.optional(index), site.attribute("axis", 1), x.rank) for index in (1, 2))
    return ((x.cast(T.FLOAT) - zero) * scale).cast(T(site.attribute("output_dtype") or site[1].dtype))


@rule("DynamicQuantizeLinear", change=_IN_FLOATS)
def quantize_dynamically(site: Site) -> Replacement:
    x = site[0]
    low, high = site.Min(site.ReduceMin(x, keepdims=0), 0), site.Max(site.ReduceMax(x, keepdims=0), 0)
    scale = site.Where(high.equals(low), 1, (high - low) / 255)
    zero = site.Round(site.Clip(-low / scale, 0, 255))
    return _saturated(site, x / scale, zero, T.UINT8), scale, zero.cast(T.UINT8)


def _sums(site: Site, operands: tuple[int, int], zeros: tuple[int, int]) -> Expr:
    """Writes the node's matrix multiplication or convolution in float32, after subtracting the zero points.

    `operands` and `zeros` are positions among the node's inputs.
    """
    is_convolution = "Conv" in site.node.op_type
    axes = (1, 0) if is_convolution else (-2, -1)
    a, b = (
        site[operand].cast(T.FLOAT) - _spread(site, site.optional(zero), axis, site[operand].rank)
        for operand, zero, axis in zip(operands, zeros, axes, strict=True)
    )
    return site.op("Conv" if is_convolution else "MatMul", a, b, **site.node.attributes)


@rule("MatMulInteger", "ConvInteger", change=_IN_FLOATS)
def integer_product(site: Site) -> Replacement:
    sizes = site[1].known_shape[1:] if site.node.op_type == "ConvInteger" else site[0].known_shape[-1:]
    result = site.node.outputs[0]
    becomes_float = not result.is_graph_output() and all(
        each.op_type == "Cast" and T(each.attributes["to"].as_int()).is_floating_point() for each in result.consumers()
    )
    if not becomes_float and math.prod(size or math.inf for size in sizes) > _MOST_EXACT_TERMS:
        raise UnrepairableError("TensorRT has no integer products, and float32 cannot hold these sums exactly")
    return site.Round(_sums(site, (0, 1), (2, 3))).cast(T.INT32)


@rule("QLinearMatMul", "QLinearConv", change=_IN_FLOATS)
def quantized_product(site: Site) -> Replacement:
    if site[7].dtype not in _INTEGERS:
        return None
    sums, rank = _sums(site, (0, 3), (2, 5)), max(site[0].rank, 2)
    rows, columns = (1, 1) if site.node.op_type == "QLinearConv" else (-2, -1)
    scale = _spread(site, site[1], rows, rank) * _spread(site, site[4], columns, rank)
    steps = (sums + _spread(site, site.optional(8), 1, rank)) * (scale / _spread(site, site[6], rows, rank))
    return _saturated(site, steps, _spread(site, site[7], rows, rank), site[7].dtype)
