"""Writes the spare of an engine over sizes that depend on data: the same operators, for PyTorch to run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy

from trtcore._base import _C
from trtcore._base.sizes import evaluate
from trtcore._frontends.pytorch.capture.requirements import protect_fallbacks
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.operators import OperatorWriter
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.options import Location

aten = torch.ops.aten


def spare_for(
    core_graph: CoreGraph,
    segment: _C.Segment,
    symbols: Sequence[str],
    constant: Callable[[int], torch.Tensor],
    location: Location,
) -> GraphModule:
    """Returns a graph that takes a segment's inputs and then the values of `symbols`, and gives its outputs."""
    writer = ProgramWriter(len(segment.inputs) + len(symbols), location)
    operators = OperatorWriter(core_graph, writer, constant)
    operators.nodes = dict(zip(segment.inputs, writer.arguments, strict=False))
    operators.symbols = dict(zip(symbols, map(Proxy, writer.arguments[len(segment.inputs) :]), strict=True))
    nodes = [core_graph.nodes[at] for at in segment.nodes]
    for value in _idle_constants(core_graph, segment, nodes):
        weight = core_graph.constants[value]
        blank = writer.hold("constant", torch.zeros((), dtype=weight.dtype, device=location.device))
        operators.nodes[value] = writer.graph.call_function(aten.expand.default, (blank, list(weight.shape)))

    # The engine has its own value checks, so those that PyTorch's operators need go into a copy of the graph.
    copies: dict[Node, Node] = {}
    torch.fx.Graph().graph_copy(core_graph.variant.capture.module.graph, copies)
    originals = {copy: node for node, copy in copies.items()}
    protect_fallbacks(map(copies.__getitem__, nodes), lambda x, *ends: core_graph.is_within(originals.get(x), *ends))
    checks: dict[Node, Node] = {}

    def argument(value: Any) -> Any:
        if not isinstance(value, Node):
            return operators.argument(value)
        return checks[value] if value in checks else operators.argument(originals[value])

    for node in nodes:
        first = copies[node]
        while first.prev not in originals:
            first = first.prev
        while first is not copies[node]:
            checks[first], first = operators.call(first, argument), first.next
        operators.add(node, operators.call(first, argument))
    writer.graph.output([operators.owned(value) for value in segment.outputs])
    return writer.subgraph()


def _idle_constants(core_graph: CoreGraph, segment: _C.Segment, nodes: Sequence[Node]) -> list[int]:
    """Returns the float constants whose values the spare never needs, so that it holds no copy of an expert's weights.

    That is so if the spare runs only for a size of 0, and they go only into results that are then empty.
    """
    name, *others = segment.data_sizes
    if others or not core_graph.data.is_covered(name):
        return []

    def is_emptied(node: Node) -> bool:
        if not isinstance(example := node.meta.get("val"), torch.Tensor):
            return False
        sizes = (core_graph.data.translator.size(each) or 1 for each in example.shape)
        return any(_C.size_symbols(size) == {name} and evaluate(size, {name: 0}) == 0 for size in sizes)

    def constants(readers: Sequence[Node]) -> set[int]:
        values = (core_graph.values.get(each) for node in readers for each in node.all_input_nodes)
        return {each for each in values if isinstance(each, int) and each in core_graph.constants}

    idle = constants(nodes) - constants([node for node in nodes if not is_emptied(node)])
    return sorted(value for value in idle if core_graph.constants[value].is_floating_point())
