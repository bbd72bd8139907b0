"""Repairs narrow integer types, which an engine can at most take and return.

Inside the engine they are held in wider types, and wrap around as the narrow type would.
"""

import onnx
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T, results, subgraphs
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr

_WIDER = {T.UINT8: T.INT32, T.INT8: T.INT32, T.UINT16: T.INT32, T.INT16: T.INT32, T.UINT32: T.INT64}
_MEANING_IN_TYPE = {"BitCast", "Cast", "CastLike", "DequantizeLinear", "EyeLike", "QuantizeLinear"}
_WIDENED = "narrow integers are held in wider ones"


def _wrapped(x: Expr, dtype: T) -> Expr:
    wide = x.cast(T.INT64 if x.dtype == T.INT64 else _WIDER[dtype])
    if x.dtype == T.BOOL:
        return wide
    return ((wide - dtype.min).remainder(1 << dtype.bitwidth) + dtype.min).cast(_WIDER[dtype])


def _widest_source(x: Expr) -> Expr | None:
    """Returns the numbers of `x` in a wider type, if `x` was cast from a type that engines compute in."""
    node = x.value.producer()
    if x.dtype not in _WIDER or node is None or node.op_type != "Cast" or (value := node.inputs[0]) is None:
        return None
    source = Expr(x.writer, value)
    if source.dtype in _WIDER:
        source = _widest_source(source) or _converted(source, _WIDER[source.dtype])
    return _wrapped(source, x.dtype)


def _converted(x: Expr, dtype: T) -> Expr:
    """Casts `x`, through float32 if either type is uint8, which TensorRT converts only to and from floats."""
    return (x.cast(T.FLOAT) if T.UINT8 in (x.dtype, dtype) and x.dtype != dtype else x).cast(dtype)


@rule("Cast", change=_WIDENED, once=False)
def cast_from_narrow(site: Site) -> Replacement:
    x, to = site[0], T(site.attribute("to"))
    if x.value.dtype not in _WIDER:
        return None
    if (source := _widest_source(x)) is not None:
        return source.cast(to)
    return _converted(x, to) if x.dtype == T.UINT8 and to not in (T.FLOAT, T.FLOAT16, T.UINT8) else None


@rule("Cast", change=_WIDENED)
def cast_to_narrow(site: Site) -> Replacement:
    x, to = site[0], T(site.attribute("to"))
    if to not in _WIDER or x.value.dtype in (None, T.FLOAT, T.FLOAT16) or _is_only_cast(site.node.outputs[0]):
        return None
    return _converted(_wrapped(x.cast(_WIDER.get(x.dtype, x.dtype)), to), to)


@rule("ConstantOfShape", change=_WIDENED)
def fill(site: Site) -> Replacement:
    if (value := site.attribute("value")) is None or value.dtype not in _WIDER:
        return None
    return site.Expand(site.constant(value.numpy().item(), _WIDER[value.dtype]), site[0]).cast(value.dtype)


def _is_only_cast(value: ir.Value) -> bool:
    """Returns whether the value's users will read the source of its cast instead, so that it is not needed itself."""
    return not value.is_graph_output() and not any(each.meta.get("refusal") for each in value.consumers())


def _takes_wider(site: Site) -> bool:
    """Returns whether the operator also accepts the wider types in place of its narrow integer inputs."""
    node, version = site.node, site.opsets[""]
    if not onnx.defs.has(node.op_type, version) or not all(isinstance(x.type, ir.TensorType) for x in results(node)):
        return False
    formals = onnx.defs.get_schema(node.op_type, version).inputs
    return all(
        f"tensor({_WIDER[x.dtype].name.lower()})" in formals[min(at, len(formals) - 1)].types
        for at, x in enumerate(node.inputs)
        if x is not None and x.dtype in _WIDER
    )


@rule(change=_WIDENED)
def widen(site: Site) -> Replacement:
    node = site.node
    if not any(x is not None and x.dtype in _WIDER for x in node.inputs) or node.op_type in _MEANING_IN_TYPE:
        return None
    if node.domain or subgraphs(node) or not _takes_wider(site):
        return None
    inputs = [x and x.cast(_WIDER.get(x.dtype, x.dtype)) for x in site.inputs]
    outputs = site.several(node.op_type, inputs, len(node.outputs), **node.attributes)
    dtypes = [each.dtype or T.INT64 for each in node.outputs]
    for each, dtype in zip(outputs, dtypes, strict=True):
        each.value.dtype = _WIDER.get(dtype, dtype)
    return [each.cast(dtype) for each, dtype in zip(outputs, dtypes, strict=True)]
