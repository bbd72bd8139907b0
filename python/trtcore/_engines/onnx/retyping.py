"""Makes an ONNX node compute in another float type, by putting casts around it."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T, results, subgraphs
from trtcore._engines.onnx.names import fresh_name

# The result type of these operators does not follow an input's type, or is part of what they compute.
_FIXED = {"Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Range"}


def typed_with_results(node: ir.Node, opsets: Mapping[str, int], dtype: T) -> list[int] | None:
    """Returns the positions of the inputs that must change type so that the node's results of `dtype` do.

    Returns None if the node cannot be retyped.
    """
    if node.domain or node.op_type in _FIXED or subgraphs(node) or not onnx.defs.has(node.op_type, opsets[""]):
        return None
    if any(value is not None and not isinstance(value.type, ir.TensorType) for value in (*node.inputs, *results(node))):
        return None
    schema = onnx.defs.get_schema(node.op_type, opsets[""])

    def formal(formals: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> onnx.defs.OpSchema.FormalParameter:
        return formals[min(index, len(formals) - 1)]

    outputs = [formal(schema.outputs, value.index() or 0) for value in results(node) if value.dtype == dtype]
    floats = [at for at, x in enumerate(node.inputs) if x is not None and x.dtype == dtype]
    typed = [
        at
        for at in floats
        if "tensor(float16)" in formal(schema.inputs, at).types and formal(schema.inputs, at).name != "roi"
    ]
    kinds = {formal(schema.inputs, at).type_str for at in typed}
    return typed if all(each.type_str in kinds for each in outputs) else None


class Retyper:
    """Changes the float type in which the nodes of one model compute.

    By default it converts constants directly, and leaves out the casts between two retyped nodes. With `literal` it
    writes every cast, so that no rounding is skipped.
    """

    def __init__(self, model: ir.Model, literal: bool = False) -> None:
        self._literal = literal
        self._opsets = model.opset_imports
        # Maps each value to the same value in the other type.
        self._twins: dict[ir.Value, ir.Value] = {}

    def retype(self, node: ir.Node, old: T, new: T) -> None:
        """Makes a node compute in `new` instead of `old`. The nodes that read its results still get them as `old`.

        Call it on nodes in the graph's order.
        """
        if (graph := node.graph) is None or not any(value is not None and value.dtype == old for value in node.inputs):
            return
        if not (typed := typed_with_results(node, self._opsets, old)):
            return
        for index in typed:
            value = node.inputs[index]
            assert value is not None
            if value not in self._twins or self._twins[value].graph is not graph:
                graph.insert_before(node, made := self._made(value, new))
                self._twins[value] = made.outputs[0]
            node.replace_input_with(index, self._twins[value])
        for value in [each for each in results(node) if each.dtype == old]:
            readers = list(value.uses())
            graph.insert_after(node, back := self._made(value, old))
            restored = back.outputs[0]
            for reader, index in readers:
                reader.replace_input_with(index, restored)
            if value.is_graph_output():
                graph.outputs[:] = [restored if each is value else each for each in graph.outputs]
            restored.name, value.name, value.type = value.name, restored.name, ir.TensorType(new)
            if not self._literal:
                self._twins[restored] = value

    def _made(self, value: ir.Value, dtype: T) -> ir.Node:
        result = ir.Value(name=fresh_name(), type=ir.TensorType(dtype), shape=value.shape)
        if value.const_value is None or self._literal:
            node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=fresh_name())
        else:
            tensor = ir.Tensor(value.const_value.numpy().astype(dtype.numpy()), dtype)
            node = ir.node("Constant", [], {"value": tensor}, outputs=[result], name=fresh_name())
        return node
