"""Makes ONNX nodes compute in another float type, by putting casts around them."""

import itertools
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T, results, subgraphs

# The result type of these operators does not follow an input's type, or is part of what they compute.
_FIXED = {"Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Range"}


def retype(model: ir.Model, nodes: Sequence[ir.Node], old: T, new: T, literal: bool = False) -> None:
    """Makes nodes, given in order, compute in `new` instead of `old`. Other nodes still get their results as `old`.

    By default it converts constants directly, and leaves out the casts between two retyped nodes. With `literal` it
    writes every cast, so that no rounding is skipped.
    """
    # Names are part of the cache's key, so they must not depend on what the process compiled before.
    names = (f"trtcore.{old.name}.{new.name}/{number}" for number in itertools.count())
    # Maps each value to the same value in the other type.
    twins: dict[ir.Value, ir.Value] = {}

    def converted(value: ir.Value, dtype: T) -> ir.Node:
        result = ir.Value(name=next(names), type=ir.TensorType(dtype), shape=value.shape)
        if value.const_value is None or literal:
            return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=result.name)
        tensor = ir.Tensor(value.const_value.numpy().astype(dtype.numpy()), dtype)
        return ir.node("Constant", [], {"value": tensor}, outputs=[result], name=result.name)

    for node in nodes:
        if (graph := node.graph) is None or not (inputs := _to_retype(node, model.opset_imports, old)):
            continue
        for index, value in inputs.items():
            if value not in twins or twins[value].graph is not graph:
                graph.insert_before(node, made := converted(value, new))
                twins[value] = made.outputs[0]
            node.replace_input_with(index, twins[value])
        for value in [each for each in results(node) if each.dtype == old]:
            graph.insert_after(node, back := converted(value, old))
            value.replace_all_uses_with(restored := back.outputs[0], replace_graph_outputs=True)
            back.replace_input_with(0, value)
            restored.name, value.name, value.type = value.name, restored.name, ir.TensorType(new)
            if not literal:
                twins[restored] = value


def _to_retype(node: ir.Node, opsets: Mapping[str, int], dtype: T) -> dict[int, ir.Value] | None:
    """Returns, by position, the inputs that must change type so that the node's results of `dtype` do.

    Returns None if the node cannot be retyped.
    """
    if not (floats := {at: x for at, x in enumerate(node.inputs) if x is not None and x.dtype == dtype}):
        return None
    if node.domain or node.op_type in _FIXED or subgraphs(node) or not onnx.defs.has(node.op_type, opsets[""]):
        return None
    if any(value is not None and not isinstance(value.type, ir.TensorType) for value in (*node.inputs, *results(node))):
        return None
    schema = onnx.defs.get_schema(node.op_type, opsets[""])

    def formal(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> onnx.defs.OpSchema.FormalParameter:
        return formals[min(index, len(formals) - 1)]

    outputs = [formal(schema.outputs, value.index() or 0) for value in results(node) if value.dtype == dtype]
    typed = {
        at: x
        for at, x in floats.items()
        if "tensor(float16)" in formal(schema.inputs, at).types and formal(schema.inputs, at).name != "roi"
    }
    kinds = {formal(schema.inputs, at).type_str for at in typed}
    return typed if all(each.type_str in kinds for each in outputs) else None
