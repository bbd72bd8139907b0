"""Builds a compiled module from an ONNX model: repairs it, divides it between engines and ONNX Runtime, builds it."""

import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch

from trtcore._base import _C
from trtcore._base.errors import BuildError, UnsupportedError
from trtcore._base.progress import Step
from trtcore._compiler.precision.treatments import BY_HAND, BY_SEARCH
from trtcore._compiler.settings import Settings
from trtcore._engines.building import output_shapes
from trtcore._engines.onnx.graphs import operands, origin, torch_dtype_of, type_name, within
from trtcore._engines.plan import Plan, host_plan
from trtcore._frontends.onnx.checks import guard_operands
from trtcore._frontends.onnx.inputs import input_dtype
from trtcore._frontends.onnx.partition import Refusals, Segment, divide, evident_refusal
from trtcore._frontends.onnx.pieces import Cutter, Piece
from trtcore._frontends.onnx.precision import lower
from trtcore._frontends.onnx.preparation import name_ports, prepared, simplify, unname_outputs
from trtcore._frontends.onnx.repairs import mark_refused, repair
from trtcore._frontends.onnx.rows import why_rows_may_mix
from trtcore._frontends.onnx.selection import is_named
from trtcore._frontends.onnx.spans import Spans
from trtcore._frontends.onnx.sums import overflow, widen_convolutions
from trtcore._frontends.onnx.survey import fill_in_ranks
from trtcore._frontends.onnx.trials import Trials
from trtcore._runtime.contents import Contents
from trtcore._runtime.drivers.onnx_runtime import Session
from trtcore._runtime.module import CompiledModule
from trtcore._runtime.program import Program
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.call import CallForm
from trtcore._spec.report import ComputedIn, EngineInfo, Fallback, Padding, Place, Repair, Report, listing, operations
from trtcore._spec.signature import built_with, located
from trtcore._spec.space import ShapeSpace
from trtcore._spec.structure import named_results


class Assembly:
    """A prepared copy of an ONNX model, from which one report or one compiled module is made.

    Both `report` and `module` change the copy, so each instance serves one call. `peaks` are the largest magnitudes
    that calibration measured.
    """

    def __init__(self, model: ir.Model, space: ShapeSpace, peaks: Mapping[str, float]) -> None:
        self._space = space
        self._peaks = peaks
        self._inputs = [str(value.name) for value in model.graph.inputs]
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._written_out = [
            Repair(*origin(node), "the model's own function, written out")
            for node in model.graph
            if node.op_identifier() in model.functions
        ]
        self.model = prepared(model.clone(), self._space.bindings)
        if fill_in_ranks(self.model, self._space):
            simplify(self.model)
        self._not_batchable = why_rows_may_mix(self.model.graph, space)
        self._dtypes = {origin(node): ComputedIn(type_name(node.outputs[0])) for node in self.model.graph}
        for value in self.model.graph.outputs:
            input_dtype(value)

    def _begin(self, settings: Settings, step: Step) -> None:
        self._options, self._builder, self._pinned, self._step = (
            settings.options,
            settings.builder,
            settings.pinned,
            step,
        )
        report = self._builder.new_report()
        self._report = dataclasses.replace(report, fallback_runtime="ONNX Runtime", repairs=self._written_out)
        self._report.not_batchable = self._not_batchable
        self._call = _C.Signature(
            self._space.bindings, symbols=self._space.symbols, cast_inputs=self._options.cast_inputs
        )
        # The operator and name of each top-level node that run_in_torch names, or that contains one that it names.
        self._asked_for: set[tuple[str, str]] = set()
        for outer in self.model.graph:
            for node in (each for each in within(outer) if is_named(each, self._options.run_in_torch)):
                node.meta["refusal"] = "run_in_torch names it"
                self._asked_for.add(origin(outer))

    def dtypes(self) -> set[torch.dtype | None]:
        """Returns the dtypes of all values in the model, with None for a type that PyTorch lacks."""
        return {
            torch_dtype_of(value) for node in self.model.graph.all_nodes() for value in (*operands(node), *node.outputs)
        }

    def report(self, settings: Settings, step: Step) -> Report:
        """Builds the engines and returns only the report."""
        self._begin(settings, step)
        self._divide()
        return self._report

    def module(self, settings: Settings, step: Step) -> CompiledModule:
        """Builds the engines and returns the compiled module."""
        self._begin(settings, step)
        parts = self._divide()
        self._require_fallbacks([piece for piece, plan in parts if plan.host])
        location, graph = self._builder.location, self.model.graph
        dtypes = [dtype for value in (*graph.inputs, *graph.outputs) if (dtype := input_dtype(value)).is_floating_point]
        attributes = {"dtype": next(iter(dtypes), torch.float32), "device": location.device}
        form = CallForm.of_tensors(self._inputs)
        return CompiledModule(
            Contents(form, located(self._call, location), (self._program(parts),), self._report), attributes
        )

    def _kept(self, node: ir.Node) -> str | None:
        """Returns the reason why a node stays in float32, if there is one."""
        if is_named(node, self._options.keep_fp32):
            return BY_HAND
        if Place(*origin(node), "") in self._pinned:
            return BY_SEARCH
        return overflow(node, self._options.precision, self._peaks)

    def _divide(self) -> list[tuple[Piece, Plan]]:
        """Divides the model into the largest engines that build, and returns each piece with its plan.

        When an engine fails to build, this finds the nodes at fault and starts again.
        """
        graph, found = self.model.graph, Refusals()
        pins = widen_convolutions(self.model, self._kept)
        self._dtypes |= {(each.op, each.module): ComputedIn("float32") for each in pins}
        if self._options.lowers:
            self._report.pins, self._dtypes = lower(self.model, self._options, self._peaks, self._kept)
        self._report.pins = list(dict.fromkeys(pins + self._report.pins))
        if guard_operands(graph, self._space.symbols) or pins or self._options.lowers:
            simplify(self.model)
        self._repair()
        while True:
            evident = {node: reason for node in graph if (reason := evident_refusal(node, graph.opset_imports))}
            segments, refusals = divide(graph, evident | {node: found[node] for node in graph if node in found})
            trials, parts, refused = Trials(self._builder, graph, self._cutter, refusals), {}, Refusals()
            for index, segment in enumerate(segments):
                try:
                    parts[index] = self._part(segment, index)
                except BuildError as error:
                    self._step("Looking for the nodes that TensorRT refuses")
                    refused |= trials.refused(segment) or ({} if refused else self._blame(trials, segment, error))
            if not refused:
                self._describe(segments, parts, refusals)
                return list(parts.values())
            found |= refused
            if mark_refused(refused):
                self._repair()

    def _blame(self, trials: Trials, segment: Segment, error: BuildError) -> Refusals:
        """Chooses the nodes to take out of a segment that fails to build although none of its nodes fails alone."""
        unknown = {value for value in segment.inputs if not self._is_known(value)}
        readers = [node for node in segment.nodes if unknown.intersection(trials.needs.of([node]))]
        return {node: "the shape of an input is unknown" for node in readers} or trials.first_failure(segment, error)

    def _is_known(self, value: ir.Value) -> bool:
        return value.type is not None and self._cutter.sizes(value) is not None

    def _repair(self) -> None:
        self._step("Repairing")
        unname_outputs(self.model.graph)
        repairs = repair(self.model, Spans(Cutter(self.model, self._space).bounds))
        self._report.repairs += [each for each in repairs if each not in self._report.repairs]
        if fill_in_ranks(self.model, self._space):
            simplify(self.model)
        name_ports(self.model, self._inputs, self._outputs)
        self._cutter = Cutter(self.model, self._space)

    def _part(self, segment: Segment, index: int) -> tuple[Piece, Plan]:
        if not segment.engine:
            piece = self._cutter.for_host(segment.inputs, segment.outputs)
            return piece, host_plan(piece.network)
        if not all(map(self._is_known, segment.inputs)):
            raise BuildError("the shapes of its inputs are unknown")
        self._step(f"Building an engine ({len(segment.nodes)} nodes)")
        piece = self._cutter.for_engine(segment.inputs, segment.outputs)
        shapes = output_shapes(self._builder.tensorrt, piece.network, self._builder.location.device)
        outputs = [each.replace(shape=shape) for each, shape in zip(piece.signature.outputs, shapes, strict=False)]
        signature = built_with(piece.signature.replace(outputs=outputs), self._options)
        return dataclasses.replace(piece, signature=signature), self._builder.plan(piece.network)

    def _describe(
        self, segments: Sequence[Segment], parts: Mapping[int, tuple[Piece, Plan]], refusals: Refusals
    ) -> None:
        for index, (piece, plan) in parts.items():
            if not plan.host:
                nodes = [node for node in segments[index].nodes if not node.meta.get("output")]
                ports = piece.signature.describe_engine()
                own = [
                    (Place(*place, ""), self._dtypes.get(place, ComputedIn("")))
                    for place in dict.fromkeys(map(origin, nodes))
                ]
                self._report.operations += operations(own, len(self._report.engines))
                if piece.signature.symbols:
                    self._report.padding.append(Padding(len(self._report.engines), [], "ONNX models are not padded"))
                self._report.engines.append(EngineInfo(len(own), len(nodes), *ports, len(plan.engine)))
        reasons: dict[tuple[str, str], str] = {}
        for node in self.model.graph:
            if node in refusals and not (node.meta.get("output") and any(node.predecessors())):
                reasons.setdefault(origin(node), refusals[node])
        self._report.fallbacks = [Fallback(op, reason, name, "") for (op, name), reason in reasons.items()]

    def _require_fallbacks(self, pieces: Sequence[Piece]) -> None:
        refused = [each for each in self._report.fallbacks if (each.op, each.module) not in self._asked_for]
        problem = f"{len(refused)} of the model's nodes cannot run in TensorRT"
        if refused and not self._options.fallback:
            raise UnsupportedError(f"fallback=False, but {problem}:{listing(refused, None)}")
        try:
            for piece in pieces:
                Session(piece.network)
        except UnsupportedError as error:
            raise UnsupportedError(f"{problem}:{listing(refused, None)}\n{error}") from None

    def _program(self, parts: Sequence[tuple[Piece, Plan]]) -> Program:
        graph, location = self.model.graph, self._builder.location
        writer = ProgramWriter(len(graph.inputs), location)
        if len(parts) == 1 and not parts[0][1].host:
            # A single engine checks the call's inputs itself.
            (piece, plan), call = parts[0], self._call
            inputs = [
                each.replace(bound=value in piece.inputs) for each, value in zip(call.inputs, graph.inputs, strict=True)
            ]
            own = piece.signature
            call = built_with(call.replace(inputs=inputs, outputs=own.outputs, checks=own.checks), self._options)
            parts = [(dataclasses.replace(piece, inputs=graph.inputs, signature=call), plan)]
            arguments = writer.arguments
        else:
            call, arguments = self._call, writer.enter(self._call)
        nodes = dict(zip(graph.inputs, arguments, strict=True))
        for piece, plan in parts:
            results = writer.execute(
                plan.pack(self._builder.cache), piece.signature, [nodes[each] for each in piece.inputs]
            )
            nodes.update(zip(piece.outputs, results, strict=True))
        outputs = zip(self._outputs, graph.outputs, strict=True)
        by_name = {name: writer.result(nodes[value], input_dtype(value)) for name, value in outputs}
        writer.graph.output(list(by_name.values()))
        return writer.finish(call, named_results(list(by_name)))
