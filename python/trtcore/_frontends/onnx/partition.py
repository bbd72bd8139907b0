"""Divides a prepared model between engines and ONNX Runtime."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import onnx
import onnx_ir as ir

from trtcore._base import _C
from trtcore._engines.building import FROM_DATA
from trtcore._engines.onnx.graphs import (
    SIZED_BY_DATA,
    T,
    is_random,
    operands,
    results,
    subgraphs,
    torch_dtype_of,
    type_name,
    within,
)

# The parser ignores an attribute that it does not know, so one from after this opset is refused.
LAST_KNOWN_OPSET = 23
_ONLY_INSIDE = (T.FLOAT8E4M3FN, T.INT4, T.FLOAT4E2M1)

Refusals = dict[ir.Node, str]


@dataclasses.dataclass(frozen=True)
class Segment:
    """A run of nodes that becomes one engine, or one model for ONNX Runtime.

    `nodes` leaves out the nodes that compute from constants and shapes alone: each segment repeats those it needs.
    """

    engine: bool
    nodes: Sequence[ir.Node]
    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]


def evident_refusal(node: ir.Node, opsets: Mapping[str, int]) -> str | None:
    """Returns the reason why a node cannot be in an engine, if that is known without trying to build it."""
    for each in within(node):
        if reason := each.meta.get("refusal"):
            return reason
        if each.op_type in SIZED_BY_DATA:
            return FROM_DATA
        if each.op_type == "RoiAlign":
            return "it needs a plugin, and TensorRT-RTX 1.6.1 aborts over that where there is a GPU"
        if later := later_attributes(each, opsets):
            return f"TensorRT's parser does not know its attribute '{later[0]}'"
        for value in (*each.inputs, *results(each)):
            if value is not None and value.type is not None and not _fits_engine(value):
                return f"TensorRT has no {type_name(value)}"
    for value in (*operands(node), *node.outputs):
        if value.dtype == T.UINT8 and value.const_value is None and 0 in (value.shape or ()):
            return "TensorRT-RTX 1.6.1 never finishes building a cast of an empty uint8 tensor"
        if value.dtype in _ONLY_INSIDE and (_is_port(value) or not node.op_type.endswith("uantizeLinear")):
            return f"TensorRT has {type_name(value)} only on its way to a DequantizeLinear"
    return "it draws random numbers, which an engine would repeat in every call" if is_random(node) else None


def later_attributes(node: ir.Node, opsets: Mapping[str, int]) -> list[str]:
    """Returns the node's attributes that ONNX added after the last opset that TensorRT's parser knows."""
    if node.domain or opsets[""] <= LAST_KNOWN_OPSET or not onnx.defs.has(node.op_type, LAST_KNOWN_OPSET):
        return []
    known = onnx.defs.get_schema(node.op_type, LAST_KNOWN_OPSET).attributes
    # `round_mode` applies only to a type that engines lack, so it is safe to ignore.
    return [name for name in node.attributes if name not in known and name != "round_mode"]


def _is_port(value: ir.Value) -> bool:
    return value.is_graph_input() or any(node.meta.get("output") for node in value.consumers())


def _fits_engine(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and (value.dtype in _ONLY_INSIDE or _C.fits_engine(type_name(value)))


def spread(graph: ir.Graph, refusals: Refusals) -> Refusals:
    """Extends `refusals` by the nodes that take a tensor whose size depends on data, since engines need a bound."""
    spreading = dict(refusals)
    unbounded: set[ir.Value] = set()
    for node in graph:
        if unbounded.intersection(operands(node)):
            spreading.setdefault(node, FROM_DATA)
        if spreading.get(node) == FROM_DATA or (
            node in spreading and (subgraphs(node) or unbounded.intersection(operands(node)))
        ):
            unbounded.update(value for value in node.outputs if value.shape is None or not value.shape.is_static())
    return spreading


class Dependencies:
    """The values that each node needs from other segments, looking through the nodes that segments repeat."""

    def __init__(self, graph: ir.Graph, refusals: Refusals) -> None:
        # For a repeated node, the tensors whose shapes it needs.
        self._repeated: dict[ir.Node, list[ir.Value]] = {}
        for node in graph:
            reads = [] if node.op_type in ("Shape", "Size") else operands(node)
            is_derived = all(value.is_initializer() or value.producer() in self._repeated for value in reads)
            if is_derived and node not in refusals and not node.meta.get("output"):
                self._repeated[node] = self.of([node])

    def is_repeated(self, node: ir.Node) -> bool:
        return node in self._repeated

    def of(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """Returns the values that the nodes read, with a repeated node's result replaced by the tensors it needs."""
        read = (value for node in nodes for value in operands(node) if not value.is_initializer())
        return list(dict.fromkeys(each for value in read for each in self._repeated.get(value.producer(), [value])))  # type: ignore[arg-type]


def divide(graph: ir.Graph, refusals: Refusals) -> tuple[list[Segment], Refusals]:
    """Divides a graph, and returns the segments in running order with all the nodes that are left to ONNX Runtime."""
    while True:
        refusals = spread(graph, refusals)
        segments = _segments(graph, refusals)
        if not (more := _stranded(segments, refusals)):
            return segments, refusals
        refusals = more | refusals


def _segments(graph: ir.Graph, refusals: Refusals) -> list[Segment]:
    needs = Dependencies(graph, refusals)
    nodes = [node for node in graph if not needs.is_repeated(node)]
    values = [*graph.inputs, *(value for node in nodes for value in node.outputs)]
    core = _C.Graph()
    ids = {value: core.add_opaque("") for value in values}
    in_engine: dict[ir.Node, bool] = {}
    for node in nodes:
        arguments = {"inputs": [("value", ids[value]) for value in needs.of([node])]}
        core.add_node(node.op_type, arguments, [ids[value] for value in node.outputs], "", "", False)
        # The node that names an output stays with the one that computes it.
        source = operands(node)[0].producer() if node.meta.get("output") else None
        in_engine[node] = in_engine.get(source, node not in refusals)  # type: ignore[arg-type]
    core.outputs = [ids[value] for value in graph.outputs]
    segments = [
        Segment(
            each.engine,
            [nodes[at] for at in each.nodes],
            [values[at] for at in each.inputs],
            [values[at] for at in each.outputs],
        )
        for each in core.partition(list(in_engine.values()), None)
    ]
    return [segment for segment in segments if segment.outputs]


def _stranded(segments: Sequence[Segment], refusals: Refusals) -> Refusals:
    """Returns nodes that must leave their engine, because a value that only ONNX Runtime can hold would cross it."""
    born = {value: index for index, segment in enumerate(segments) for value in segment.outputs}
    for index, segment in enumerate(segments):
        for value in segment.inputs:
            can_cross = _C.fits_engine(type_name(value)) if segment.engine else torch_dtype_of(value) is not None
            if value not in born or value.type is None or (can_cross and value.dtype not in _ONLY_INSIDE):
                continue
            reason = f"'{value.name}' is {type_name(value)}, which cannot pass between an engine and ONNX Runtime"
            nodes = [node for each in segments[born[value] + 1 : index] if each.engine for node in each.nodes]
            nodes += [value.producer(), *(node for node in segment.nodes if value in operands(node))]  # type: ignore[list-item]
            if more := {node: reason for node in nodes if node not in refusals}:
                return more
    return {}
