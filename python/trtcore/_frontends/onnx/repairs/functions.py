"""Repairs operators that ONNX defines as a function of other operators, by inlining that definition."""

from typing import Any

import onnx
import onnx.inliner
import onnx_ir as ir

from trtcore._frontends.onnx.partition import LAST_KNOWN_OPSET, later_attributes
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr

# The parser's own attention misreads bool masks, and refuses most other forms.
_ALWAYS = {"Attention"}


@rule(change="its definition in ONNX is written out", once=False)
def expand(site: Site) -> Replacement:
    node, opsets = site.node, site.opsets
    if node.domain not in opsets or not onnx.defs.has(node.op_type, opsets[node.domain], node.domain):
        return None
    is_new = node.domain or not onnx.defs.has(node.op_type, LAST_KNOWN_OPSET) or later_attributes(node, opsets)
    if not (site.refused or is_new or node.op_type in _ALWAYS):
        return None
    if (body := _definition(node, opsets)) is None:
        return None
    outputs, nodes = {value.name: value for value in body.outputs}, list(body)
    body.outputs.clear()
    for value in body.inputs:
        value.replace_all_uses_with(node.inputs[int(str(value.name)[1:])])  # type: ignore[arg-type]
    body.remove(nodes)
    site.nodes += nodes
    return [Expr(site, x) if (x := outputs.get(f"o{at}")) else None for at in range(len(node.outputs))]


def _definition(node: ir.Node, opsets: dict[str, int]) -> ir.Graph | None:
    """Returns ONNX's definition of the node as a graph, whose inputs are named i0, i1... and outputs o0, o1..."""
    schema: Any = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    inputs = [x and ir.Value(name=f"i{at}", type=x.type, shape=x.shape) for at, x in enumerate(node.inputs)]
    outputs = [ir.Value(name=x.name and f"o{at}", type=x.type) for at, x in enumerate(node.outputs)]
    # The inliner of onnx 1.23 does not fill in defaults.
    defaults = {name: ir.from_proto(x.default_value) for name, x in schema.attributes.items() if x.default_value.name}
    alone = ir.node(node.op_type, inputs, {**defaults, **node.attributes}, domain=node.domain, outputs=outputs)
    graph = ir.Graph(
        [x for x in inputs if x], [x for x in outputs if x.name], nodes=[alone], opset_imports=opsets, name="alone"
    )
    try:
        proto = onnx.inliner.inline_selected_functions(
            ir.to_proto(ir.Model(graph, ir_version=onnx.IR_VERSION)),
            [(node.domain, node.op_type)],
            inline_schema_functions=True,
        )
    except Exception:  # it raises several unrelated classes for forms that have no definition
        return None
    return None if any(each.op_type == node.op_type for each in proto.graph.node) else ir.from_proto(proto).graph
