"""The forms that TensorRT builds and then computes wrongly. csrc/network/workarounds.h describes each."""

import onnx_ir as ir

from trtcore._onnx.graphs import T
from trtcore._onnx.repairs.rules import Replacement, Site, rule
from trtcore._onnx.repairs.writing import Expr, Writer

_AVOIDED = "a form that TensorRT computes wrongly is avoided"
_FUSED_AFTER_CONVOLUTION = {"Add", "BatchNormalization", "Div", "Mul", "Reshape", "Sub"}
_FUSED_AFTER_CONVOLUTION |= {"Clip", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}
_SPARE_COLUMNS = 8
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
    if sum(_comes_from_convolution(each.value) for each in terms) < 2 or terms[0].value.dtype != T.FLOAT:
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
    wide = site.MatMul(a, site.Pad(b, [0] * (2 * b.rank - 1) + [_SPARE_COLUMNS]))
    return site.Slice(wide, [0], [b.size(-1)], [-1])


@rule("Gelu", change=_AVOIDED)
def half_gelu(site: Site) -> Replacement:
    return site.again(site[0].widened()).cast(T.FLOAT16) if site[0].dtype == T.FLOAT16 else None


def read_elements_of_inputs(graph: ir.Graph) -> None:
    """Makes the first output depend on the elements of each input of changing shape that only gives its shape."""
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
