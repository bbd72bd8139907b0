"""Joins the two modules of a model whose input switches between branches that one engine cannot hold.

A merged decoder is such a model. It is compiled once for each value of that input, and the host runs one of the two.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._runtime.contents import Contents
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.options import Location
from trtcore._spec.report import Repair, Report


def switching_node(model: ir.Model, recipe: Recipe) -> ir.Node | None:
    """Returns an `If` whose condition is an input, and whose branches have been found to give different shapes."""
    reading = torch.ops.aten._local_scalar_dense.default
    graphs = (capture.module.graph for capture in recipe.captures)
    names = {place_of(node).module for graph in graphs for node in graph.find_nodes(op="call_function", target=reading)}
    branches = (node for node in model.graph if node.op_type == "If" and node.name in names)
    return next((node for node in branches if node.inputs[0] in model.graph.inputs), None)


def joined_report(reports: Sequence[Report], node: ir.Node) -> Report:
    report = copy.deepcopy(reports[0])
    report.include(reports[1])
    own = Repair(node.op_type, node.name or "", "each branch is an engine, and the host chooses one")
    report.repairs = list(dict.fromkeys([own, *reports[0].repairs, *reports[1].repairs]))
    report.not_batchable = "an input chooses a branch for the whole call"
    return report


def joined(sides: Sequence[Contents], position: int, report: Report, location: Location) -> Contents:
    """Returns contents that run the first side if the input at `position` is true, and otherwise the second."""
    writer, call = ProgramWriter(len(sides[0].signature.inputs), location), sides[0].signature
    inputs, programs = writer.enter(call), [side.programs[0] for side in sides]
    branches = [writer.hold_graph(program.graph) for program in programs]
    chosen = writer.graph.call_function(torch.ops.higher_order.cond, (inputs[position], *branches, tuple(inputs)))
    results: Any = programs[0].graph.graph.output_node().args[0]
    writer.graph.output(writer.unpack(chosen, len(results)))
    rebuilder = _SwitchRebuilder(sides, position, location)
    return Contents(sides[0].form, call, (writer.finish(call, programs[0].result),), report, rebuilder)


@dataclasses.dataclass(frozen=True)
class _SwitchRebuilder:
    """The rebuilder of a joined module. Each side is one engine for all its sizes, so only the weights can change."""

    sides: Sequence[Any]
    position: int
    location: Location
    captures_late = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SwitchRebuilder":
        return self

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        return {}

    @property
    def weights(self) -> Any:
        return self.sides[0].rebuilder.weights

    def with_weights(self, contents: Contents, weights: Mapping[str, torch.Tensor], refit: bool) -> Contents:
        # A side refuses a weight that only the other reads, unless it is given all.
        whole = {**self.weights.checked(self.weights.checkpoint()), **weights}
        sides = [side.rebuilder.with_weights(side, whole, refit) for side in self.sides]
        return joined(sides, self.position, contents.report, self.location)

    def _unchanged(self, contents: Contents, *_: Any, **__: Any) -> Contents:
        return contents

    with_sizes = with_all_sizes = with_room = unplaced = _unchanged
