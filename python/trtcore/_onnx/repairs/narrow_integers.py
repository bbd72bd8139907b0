"""Integers that engines take and return at most. In between they are held in wider ones, and wrap as they would."""

import onnx_ir as ir

from trtcore._onnx.graphs import T, subgraphs
from trtcore._onnx.repairs.rules import Replacement, Site, rule
from trtcore._onnx.repairs.writing import Expr

_WIDER = {T.UINT8: T.INT32, T.INT8: T.INT32, T.UINT16: T.INT32, T.INT16: T.INT32, T.UINT32: T.INT64}
_MEANING_IN_TYPE = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear", "ConstantOfShape"}
_WIDENED = "narrow integers are held in wider ones"


def _wrapped(x: Expr, dtype: T) -> Expr:
    wide = x.cast(T.INT64 if x.dtype == T.INT64 else _WIDER[dtype])
    if x.dtype == T.BOOL:
        return wide
    return ((wide - dtype.min).remainder(1 << dtype.bitwidth) + dtype.min).cast(_WIDER[dtype])


def _widest_source(x: Expr) -> Expr | None:
    """The same numbers, if casts made `x` from a type that engines compute in."""
    node = x.value.producer()
    if x.dtype not in _WIDER or node is None or node.op_type != "Cast" or (value := node.inputs[0]) is None:
        return None
    source = Expr(x.writer, value)
    if source.dtype in _WIDER:
        source = _widest_source(source) or _converted(source, _WIDER[source.dtype])
    return _wrapped(source, x.dtype)


def _converted(x: Expr, dtype: T) -> Expr:
    """TensorRT converts uint8 to and from floats only."""
    return (x.cast(T.FLOAT) if T.UINT8 in (x.dtype, dtype) and x.dtype != dtype else x).cast(dtype)


@rule("Cast", change=_WIDENED)
def cast(site: Site) -> Replacement:
    x, to = site[0], T(site.attribute("to"))
    if x.value.type is None or (x.dtype not in _WIDER and to not in _WIDER):
        return None
    source = _widest_source(x)
    if to not in _WIDER:
        needs_detour = x.dtype == T.UINT8 and to not in (T.FLOAT, T.FLOAT16)
        return source.cast(to) if source else _converted(x, to) if needs_detour else None
    if x.is_float or _is_only_cast(site.node.outputs[0]):
        return None
    return _converted(_wrapped(source or _converted(x, _WIDER.get(x.dtype, x.dtype)), to), to)


def _is_only_cast(value: ir.Value) -> bool:
    """Then its users will take its source instead."""
    return not value.is_graph_output() and not any(each.meta.get("refusal") for each in value.consumers())


@rule(change=_WIDENED)
def widen(site: Site) -> Replacement:
    node = site.node
    if not any(x is not None and x.dtype in _WIDER for x in node.inputs) or node.op_type in _MEANING_IN_TYPE:
        return None
    if node.domain or subgraphs(node) or not all(isinstance(x.type, ir.TensorType) for x in node.outputs if x.name):
        return None
    inputs = [x and x.cast(_WIDER.get(x.dtype, x.dtype)) for x in site.inputs]
    outputs = site.several(node.op_type, inputs, len(node.outputs), **node.attributes)
    dtypes = [each.dtype or T.INT64 for each in node.outputs]
    for each, dtype in zip(outputs, dtypes, strict=True):
        each.value.dtype = _WIDER.get(dtype, dtype)
    return [each.cast(dtype) for each, dtype in zip(outputs, dtypes, strict=True)]
