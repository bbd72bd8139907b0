"""Finds the nodes that TensorRT refuses, by building them."""

import bisect
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from trtcore._base import _C
from trtcore._base.errors import BuildError
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._engines.building import build_engine
from trtcore._engines.onnx.graphs import operands, results, subgraphs, type_name
from trtcore._frontends.onnx.partition import Dependencies, Refusals, Segment
from trtcore._frontends.onnx.pieces import Cutter, Piece

_MOST_COMPARED_ELEMENTS = 16
_UNKNOWN = "TensorRT's parser has no such operator"


class Trials:
    """Trial builds of parts of a graph, which find the nodes that TensorRT refuses."""

    def __init__(self, builder: PlanBuilder, graph: ir.Graph, cutter: Cutter, refusals: Refusals) -> None:
        self._builder = builder
        self._graph = graph
        self._cutter = cutter
        self.needs = Dependencies(graph, refusals)
        self._reasons: dict[Any, str | None] = {}

    def refused(self, segment: Segment) -> Refusals:
        """Returns the segment's nodes that fail to build alone, with the reasons.

        A node that takes the result of a failing repeated node is not tried.
        """
        refusals: Refusals = {}
        untried: set[ir.Node | None] = set()
        for node in self._with_repeated(segment):
            if untried.intersection(value.producer() for value in operands(node)):
                reason = None
            elif (reason := self._alone(node)) is None:
                continue
            if reason is not None:
                refusals[node] = reason
            if self.needs.is_repeated(node):
                untried.add(node)
        return refusals

    def first_failure(self, segment: Segment, error: BuildError) -> Refusals:
        """Returns the node at which the segment stops building. Raises BuildError if no node is to blame."""
        nodes = [node for node in segment.nodes if not node.meta.get("output")]
        # A limit on the workspace is no fault of a node's.
        settings = dataclasses.replace(self._builder.settings, workspace_bytes=None)

        def fails(last: int) -> bool:
            return self._reason(self._cut(nodes[: last + 1]), settings) is not None

        index = bisect.bisect_left(range(len(nodes)), True, key=fails)
        if index == len(nodes):
            raise BuildError(f"{self._builder.tensorrt.name} failed to build the engine: {error}") from None
        return {nodes[index]: f"TensorRT fails on it together with the nodes before it: {_brief(str(error))}"}

    def _with_repeated(self, segment: Segment) -> list[ir.Node]:
        needed = set(segment.nodes)
        for node in reversed(self._graph):
            if node in needed:
                sources = (value.producer() for value in operands(node))
                needed.update(each for each in sources if each is not None and self.needs.is_repeated(each))
        return [node for node in self._graph if node in needed]

    def _alone(self, node: ir.Node) -> str | None:
        """Builds the node alone, and returns the reason if TensorRT refuses it."""
        if any(self._cutter.sizes(value) is None for value in self.needs.of([node])) or not all(
            each.type for each in results(node)
        ):
            known = node.domain == "" and self._builder.tensorrt.parses(node.op_type)
            return None if known else _UNKNOWN
        key = self._likeness(node)
        if key not in self._reasons:
            # A limit on the workspace is no fault of the node's.
            settings = dataclasses.replace(self._builder.settings, optimization_level=0, workspace_bytes=None)
            self._reasons[key] = self._reason(self._cut([node]), settings)
        return self._reasons[key]

    def _likeness(self, node: ir.Node) -> Any:
        """Returns a key that is equal for nodes that TensorRT cannot tell apart."""
        if subgraphs(node) or any(self.needs.is_repeated(each) for each in node.predecessors()):
            return node

        def likeness(value: ir.Value) -> Any:
            tensor = value.const_value
            if tensor is None:
                return value.dtype, str(self._cutter.sizes(value))
            return value.dtype, tuple(tensor.shape), tensor.size > _MOST_COMPARED_ELEMENTS or tensor.tobytes()

        inputs = tuple(value and likeness(value) for value in node.inputs)
        return node.op_identifier(), repr(dict(node.attributes)), inputs, tuple(each.index() for each in results(node))

    def _cut(self, nodes: Sequence[ir.Node]) -> Piece | None:
        """Returns the nodes as a piece to build, or None if it would begin or end at a quantised value."""
        inside = set(nodes)
        read = {value for node in nodes for value in operands(node)}
        inputs = [value for value in self.needs.of(nodes) if value.producer() not in inside]
        loose = [value for node in nodes for value in results(node) if value not in read]
        outputs = [value for value in loose if _C.fits_engine(type_name(value))]
        is_whole = outputs and all(_C.fits_engine(type_name(value)) for value in inputs)
        return self._cutter.for_engine(inputs, outputs) if is_whole else None

    def _reason(self, piece: Piece | None, settings: Any) -> str | None:
        tensorrt, device = self._builder.tensorrt, self._builder.location.device
        try:
            if piece is not None:
                build_engine(tensorrt, piece.network, settings, device)
        except BuildError as error:
            return _brief(str(error))
        return None


def _brief(message: str) -> str:
    """Shortens TensorRT's message by removing the failed conditions and the places in its own source code."""
    if re.search(r"^false$|Op type \S+ is not supported|No importer|Plugin not found", message):
        return _UNKNOWN
    message = re.sub(r"Assertion failed: .*?: |\S+::\S+: Error Code \d+: [\w ]+ \(| In \w+ at \S+", "", message)
    return " ".join("; ".join(re.findall(r'&& "(.*?)"', message) or [message]).split())
