"""float64 in the middle of a graph. Where it reaches an input or an output, the model means it, and it stays."""

import numpy as np
import onnx_ir as ir

from trtcore._onnx.graphs import T, origin, subgraphs

# These give whole numbers for whole numbers. Exporters use float64 for them where an old opset lacks int64.
_EXACT = {
    "Abs",
    "Add",
    "Cast",
    "Clip",
    "Concat",
    "CumSum",
    "Equal",
    "Expand",
    "Gather",
    "Greater",
    "GreaterOrEqual",
    "Identity",
    "Less",
    "LessOrEqual",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "ReduceMax",
    "ReduceMin",
    "ReduceSum",
    "Reshape",
    "Slice",
    "Squeeze",
    "Sub",
    "Transpose",
    "Unsqueeze",
    "Where",
}


def narrow(graph: ir.Graph) -> list[tuple[tuple[str, str], str]]:
    """Gives the origin of each node that it changed, and how."""
    changes, seen = [], set[ir.Value]()
    for start in [value for node in graph.all_nodes() for value in node.outputs]:
        if start.dtype != T.DOUBLE or start in seen:
            continue
        values, nodes = _region(start)
        seen.update(values)
        if (dtype := _substitute(values, nodes)) is not None:
            _retype(values, dtype)
            changes += [
                (origin(node), f"float64 is held in {'int64' if dtype == T.INT64 else 'float32'}") for node in nodes
            ]
    return changes


def _region(start: ir.Value) -> tuple[list[ir.Value], list[ir.Node]]:
    """The float64 values that must have one type, and the nodes that touch them."""
    values, nodes = [start], dict[ir.Node, None]()
    for value in values:
        for node in (value.producer(), *value.consumers()):
            if node is not None and node not in nodes:
                nodes[node] = None
                values += [x for x in {*node.inputs, *node.outputs} if x and x.dtype == T.DOUBLE and x not in values]
    return values, list(nodes)


def _substitute(values: list[ir.Value], nodes: list[ir.Node]) -> T | None:
    if any(value.is_graph_input() or value.is_graph_output() for value in values):
        return None
    if any(node.meta.get("refusal") or node.domain or subgraphs(node) or node.op_type == "BitCast" for node in nodes):
        return None
    constants = [value.const_value.numpy() for value in values if value.const_value is not None]
    sources = [node.inputs[0] for node in nodes if node.op_type == "Cast" and node.outputs[0] in values]
    from_integers = bool(sources) and all(x and x.dtype and not x.dtype.is_floating_point() for x in sources)
    is_whole = all(np.all((each == np.floor(each)) & (np.abs(each) < 2**63)) for each in constants)
    if from_integers and is_whole and all(node.op_type in _EXACT for node in nodes):
        return T.INT64
    sizes = [np.abs(each[np.isfinite(each) & (each != 0)]) for each in constants]
    return T.FLOAT if all(np.all((each <= T.FLOAT.max) & (each >= T.FLOAT.tiny)) for each in sizes) else None


def _retype(values: list[ir.Value], dtype: T) -> None:
    for value in values:
        value.type = ir.TensorType(dtype)
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(dtype.numpy()), name=value.name)
        if (node := value.producer()) is None:
            continue
        for name in {"to", "dtype", "output_datatype"} & node.attributes.keys():
            node.attributes.add(ir.AttrInt64(name, int(dtype)))
        if node.op_type == "ConstantOfShape":
            fill = node.attributes["value"].as_tensor().numpy().astype(dtype.numpy())
            node.attributes.add(ir.AttrTensor("value", ir.tensor(fill)))
