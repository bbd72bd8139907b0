"""Workarounds for patterns that TensorRT builds and then computes wrongly.

Those without an explanation here are explained in csrc/network/workarounds.h.
"""

from typing import Any, cast

import numpy as np
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr, Writer

_AVOIDED = "a form that TensorRT computes wrongly is avoided"
_FUSED_AFTER_CONVOLUTION = {"Add", "BatchNormalization", "Div", "Mul", "Reshape", "Sub"}
_FUSED_AFTER_CONVOLUTION |= {"Clip", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}
_BEFORE_ROUNDING = {"Add", "Cast", "Clip", "Identity", "Max", "Min", "Mul", "Sub"}
_MOST_BEFORE_ROUNDING = 6
_SPARE = 8
_MOST_RANK = 8


def _comes_from_convolution(value: ir.Value) -> bool:
    if (node := value.producer()) is None:
        return False
    if node.op_type in ("Conv", "ConvTranspose"):
        return True
    computed = [each for each in node.inputs if each is not None and each.const_value is None]
    return node.op_type in _FUSED_AFTER_CONVOLUTION and len(computed) == 1 and _comes_from_convolution(computed[0])


@rule("Add", "Sum", change=_AVOIDED)
def sum_of_convolutions(site: Site) -> Replacement:
    terms = [each for each in site.inputs if each is not None]
    if sum(_comes_from_convolution(each.value) for each in terms) < 2:
        return None
    if (
        any(x.value.shape is None or x.known_shape != terms[0].known_shape for x in terms)
        or terms[0].rank >= _MOST_RANK
    ):
        return None
    if None in terms[0].known_shape:
        # Sizes that are not known may still broadcast.
        shape = site.Max(*(site.Shape(each) for each in terms))
        terms = [site.Expand(each, shape) for each in terms]
    return site.ReduceSum(site.Concat(*(site.Unsqueeze(each, [0]) for each in terms), axis=0), [0], keepdims=0)


@rule("MatMul", change=_AVOIDED)
def product_of_squares(site: Site) -> Replacement:
    a, b = site[0], site[1]
    if any(x.array is not None or x.value.shape is None or x.rank < 2 for x in (a, b)):
        return None
    assert a.value.shape is not None and b.value.shape is not None
    sides = {str(side) for side in (*a.value.shape[-2:], *b.value.shape[-2:])}
    if len(sides) > 1 or sides == {"1"}:
        return None
    wide = site.MatMul(a, site.Pad(b, [0] * (2 * b.rank - 1) + [_SPARE]))
    return site.Slice(wide, [0], [b.size(-1)], [-1])


@rule("Conv", change=_AVOIDED, once=False)
def lookalike_convolution(site: Site) -> Replacement:
    node, groups = site.node, site.attribute("group", 1)
    if groups == 1 or (shape := site[0].value.shape) is None or shape.is_static() or node.graph is None:
        return None
    family, window = _family_and_window(node)
    others = (_family_and_window(each) for each in node.graph if each.op_type == "Conv")
    if next(its for kin, its in others if kin == family) == window:
        return None

    def extended(x: Expr | None, axis: int, extra: int) -> Expr | None:
        if x is None or x.array is None:
            return x and site.Pad(x, [0, extra], None, [axis])
        return site.constant(np.pad(x.array, [(0, extra * (at == axis)) for at in range(x.rank)]), x.dtype)

    filters, depth = cast(list[int], site[1].known_shape[:2])
    weights = [extended(each, 0, _SPARE * filters // groups) for each in site.inputs[1:]]
    wide = site.again(extended(site[0], 1, _SPARE * depth), *weights, group=groups + _SPARE)
    return site.Slice(wide, [0], [filters], [1])


def _family_and_window(node: ir.Node) -> tuple[Any, list[Any]]:
    kernel = list((node.inputs[1] and node.inputs[1].shape) or ())
    strides = list(node.attributes.get_ints("strides") or [1] * len(kernel[2:]))
    return (node.attributes.get_int("group"), kernel[:2], strides), kernel[2:]


def _is_rounded(value: ir.Value, reach: int) -> bool:
    return any(
        each.op_type == "Round"
        or (reach and each.op_type in _BEFORE_ROUNDING and _is_rounded(each.outputs[0], reach - 1))
        for each in value.consumers()
    )


@rule("Div", change=_AVOIDED)
def quotient_for_rounding(site: Site) -> Replacement:
    result = site.node.outputs[0]
    if not _is_rounded(result, _MOST_BEFORE_ROUNDING) or not site[0].is_float:
        return None
    if result.shape is not None and result.shape == site[1].value.shape:
        return None
    return site[0] / site.Where(site.IsNaN(site[0]), site[0], site[1])


@rule("Trilu", change=_AVOIDED)
def upper_triangle(site: Site) -> Replacement:
    """Writes an upper Trilu as a mask, since the parser's own form gives wrong elements."""
    if not site.attribute("upper", 1):
        return None
    x, diagonal = site[0], site.optional(1)
    first_columns = site.iota(x.size(-2), 0, 2) + (0 if diagonal is None else diagonal)
    below = site.iota(x.size(-1), 1, 2) < first_columns
    return site.And(~below, x) if x.dtype == T.BOOL else site.Where(below, 0, x)


@rule("Pad", change=_AVOIDED)
def wrapped_after_cropping(site: Site) -> Replacement:
    """Crops before a wrapping Pad, since the parser wraps around elements that negative padding should remove."""
    pads = site[1].array
    if site.attribute("mode") != "wrap" or pads is None or (pads >= 0).all():
        return None
    cropped = site.Pad(site[0], np.minimum(pads, 0).tolist(), None, site.optional(3))
    return site.again(cropped, np.maximum(pads, 0).tolist(), None, site.optional(3))


@rule("GlobalLpPool", change=_AVOIDED)
def global_norm(site: Site) -> Replacement:
    """Takes the absolute value before a GlobalLpPool, since the parser leaves that out."""
    return site.again(site.Abs(site[0]))


@rule("Gelu", change=_AVOIDED)
def half_gelu(site: Site) -> Replacement:
    return site.again(site[0].widened()).cast(T.FLOAT16) if site[0].dtype == T.FLOAT16 else None


def read_elements_of_inputs(graph: ir.Graph) -> None:
    """Makes the first output depend on the elements of each dynamic input of which the graph reads only the shape."""
    for value in graph.inputs:
        only_measured = all(each.op_type in ("Shape", "Size") for each in value.consumers())
        if value.shape is None or value.shape.is_static() or not only_measured or value.is_graph_output():
            continue
        writer, old = Writer(), graph.outputs[0]
        some = writer.ReduceMax(Expr(writer, value).cast(T.FLOAT).cast(T.INT32), keepdims=0)
        # No square is 2, even where it wraps, but TensorRT does not know that.
        never, result = (some * some).equals(2), Expr(writer, old)
        wide = result.cast(T.FLOAT) if result.dtype in (T.UINT8, T.INT8, T.BOOL) else result
        graph.outputs[0] = writer.Where(never, 0, wide).cast(result.dtype).value
        graph.extend(writer.nodes)
