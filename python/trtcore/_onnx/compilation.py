"""The way of an ONNX model, from its file to a verified module."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from trtcore._accuracy import Bounds
from trtcore._build.engine import output_shapes
from trtcore._build.maker import Maker, warn_of_reference_executor
from trtcore._build.plan import Plan, host_plan
from trtcore._build.writer import ProgramWriter
from trtcore._call import CallForm
from trtcore._errors import BuildError, InputError, UnsupportedError
from trtcore._module import CompiledModule
from trtcore._onnx.graphs import origin, torch_dtype_of
from trtcore._onnx.inputs import input_dtype, shape_space
from trtcore._onnx.partition import Refusals, Segment, divide, evident_refusal
from trtcore._onnx.pieces import Cutter, Piece
from trtcore._onnx.preparation import name_ports, prepared, simplify, unname_outputs, with_constant_initializers
from trtcore._onnx.reading import read
from trtcore._onnx.repairs import mark_refused, repair
from trtcore._onnx.session import Session
from trtcore._onnx.survey import fill_in_ranks
from trtcore._onnx.trials import Trials
from trtcore._onnx.verify import Original
from trtcore._options import Options
from trtcore._progress import Step
from trtcore._report import EngineInfo, Fallback, Repair, Report, listing
from trtcore._runtime.program import Program
from trtcore._runtime.signature import Signature
from trtcore._structure import Container, Leaf

_PINNED = "run_in_torch names it"


class OnnxCompilation:
    def __init__(self, source: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options, step: Step) -> None:
        self._options = options
        self._step = step
        self._maker = Maker(options, None)
        self._report = dataclasses.replace(self._maker.new_report(), fallback_runtime="ONNX Runtime")
        step("Reading the model")
        model = read(source)
        with_constant_initializers(model)
        self._inputs = [str(value.name) for value in model.graph.inputs]
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._space = shape_space(model.graph.inputs, inputs, kwargs, options.dims)
        self._call = Signature(self._space.bindings, symbols=self._space.symbols, cast_inputs=options.cast_inputs)
        self._original = Original(model, self._space)
        self._report.repairs += [
            Repair(*origin(node), "the model's own function, written out") for node in model.graph if node.op_identifier() in model.functions
        ]
        self._model = prepared(model, self._space.bindings)
        if fill_in_ranks(self._model, self._space):
            simplify(self._model)
        for value in self._model.graph.outputs:
            input_dtype(value)
        _pin(self._model.graph, options.run_in_torch)

    def explanation(self) -> Report:
        """TensorRT tells what it refuses only when it builds, so this builds too."""
        self._divide()
        self._report.engines = [dataclasses.replace(each, size_bytes=None) for each in self._report.engines]
        return self._report

    def module(self) -> CompiledModule:
        parts = self._divide()
        self._require_fallbacks([piece for piece, plan in parts if plan.host])
        placement, graph = self._maker.placement, self._model.graph
        form = CallForm(self._inputs, None, dict.fromkeys(self._inputs, Leaf()), set(), self._inputs, len(self._inputs))
        dtypes = [dtype for value in (*graph.inputs, *graph.outputs) if (dtype := input_dtype(value)).is_floating_point]
        attributes = {"dtype": next(iter(dtypes), torch.float32), "device": placement.device}
        fast = CompiledModule(form, self._call.text(placement), [self._program(parts)], self._report, attributes)
        if self._options.verify:
            inside = (torch_dtype_of(value) for node in graph.all_nodes() for value in node.outputs)
            bounds = Bounds(dtype for dtype in inside if dtype is not None)
            for point in self._original.trials():
                self._step(f"Verifying for shapes {self._space.shapes(point)}")
                self._original.verify(fast, point, bounds)
        warn_of_reference_executor(self._options, placement)
        return fast

    def _divide(self) -> list[tuple[Piece, Plan]]:
        """Builds the largest engines that it can. Where one fails, it finds the nodes at fault and starts again."""
        graph, found = self._model.graph, Refusals()
        self._repair()
        while True:
            evident = {node: reason for node in graph if (reason := evident_refusal(node, graph.opset_imports))}
            segments, refusals = divide(graph, evident | {node: found[node] for node in graph if node in found})
            trials, parts, refused = Trials(self._maker, graph, self._cutter, refusals), {}, Refusals()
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
        """For a segment in which no node fails alone."""
        unknown = {value for value in segment.inputs if not self._is_known(value)}
        readers = [node for node in segment.nodes if unknown.intersection(trials.needs.of([node]))]
        return {node: "the shape of an input is unknown" for node in readers} or trials.first_failure(segment, error)

    def _is_known(self, value: ir.Value) -> bool:
        return value.type is not None and self._cutter.sizes(value) is not None

    def _repair(self) -> None:
        self._step("Repairing")
        unname_outputs(self._model.graph)
        self._report.repairs += [each for each in repair(self._model) if each not in self._report.repairs]
        if fill_in_ranks(self._model, self._space):
            simplify(self._model)
        name_ports(self._model, self._inputs, self._outputs)
        self._cutter = Cutter(self._model, self._space)

    def _part(self, segment: Segment, index: int) -> tuple[Piece, Plan]:
        if not segment.engine:
            piece = self._cutter.for_host(segment.inputs, segment.outputs)
            return piece, host_plan(piece.network)
        if not all(map(self._is_known, segment.inputs)):
            raise BuildError("the shapes of its inputs are unknown")
        self._step(f"Building an engine ({len(segment.nodes)} nodes)")
        piece = self._cutter.for_engine(segment.inputs, segment.outputs)
        shapes = output_shapes(self._maker.tensorrt, piece.network, self._maker.placement.device)
        outputs = [dataclasses.replace(each, shape=shape) for each, shape in zip(piece.signature.outputs, shapes, strict=True)]
        signature = dataclasses.replace(piece.signature, outputs=outputs, cuda_graphs=self._options.cuda_graphs)
        return dataclasses.replace(piece, signature=signature), self._maker.plan(piece.network)

    def _describe(self, segments: Sequence[Segment], parts: Mapping[int, tuple[Piece, Plan]], refusals: Refusals) -> None:
        for index, (piece, plan) in parts.items():
            if not plan.host:
                nodes = [node for node in segments[index].nodes if not node.meta.get("output")]
                ports = piece.signature.describe_engine()
                self._report.engines.append(EngineInfo(len(set(map(origin, nodes))), len(nodes), *ports, len(plan.engine)))
        reasons: dict[tuple[str, str], str] = {}
        for node in self._model.graph:
            if node in refusals and not (node.meta.get("output") and any(node.predecessors())):
                reasons.setdefault(origin(node), refusals[node])
        self._report.fallbacks = [Fallback(op, reason, name, "") for (op, name), reason in reasons.items()]

    def _require_fallbacks(self, pieces: Sequence[Piece]) -> None:
        refused = [each for each in self._report.fallbacks if each.reason != _PINNED]
        problem = f"{len(refused)} of the model's nodes cannot run in TensorRT"
        if refused and not self._options.fallback:
            raise UnsupportedError(f"fallback=False, but {problem}:{listing(refused, None)}")
        try:
            for piece in pieces:
                Session(piece.network)
        except UnsupportedError as error:
            raise UnsupportedError(f"{problem}:{listing(refused, None)}\n{error}") from None

    def _program(self, parts: Sequence[tuple[Piece, Plan]]) -> Program:
        graph, placement = self._model.graph, self._maker.placement
        writer = ProgramWriter(len(graph.inputs), placement)
        if len(parts) == 1 and not parts[0][1].host:
            # One engine makes the checks itself.
            (piece, plan), call = parts[0], self._call
            inputs = [dataclasses.replace(each, bound=value in piece.inputs) for each, value in zip(call.inputs, graph.inputs, strict=True)]
            call = dataclasses.replace(call, inputs=inputs, outputs=piece.signature.outputs, cuda_graphs=self._options.cuda_graphs)
            parts = [(dataclasses.replace(piece, inputs=graph.inputs, signature=call), plan)]
            text, arguments = call.text(placement), writer.arguments
        else:
            text, arguments = writer.enter(self._call)
        nodes = dict(zip(graph.inputs, arguments, strict=True))
        for piece, plan in parts:
            results = writer.execute(plan.pack(self._maker.cache), piece.signature, [nodes[each] for each in piece.inputs])
            nodes.update(zip(piece.outputs, results, strict=True))
        by_name = {name: nodes[value] for name, value in zip(self._outputs, graph.outputs, strict=True)}
        writer.graph.output(list(by_name.values()))
        return writer.finish(text, Leaf() if len(by_name) == 1 else Container("mapping", dict, dict.fromkeys(by_name, Leaf())))


def _pin(graph: ir.Graph, entries: Sequence[Any]) -> None:
    nodes = list(graph.all_nodes())
    for entry in entries:
        named = [node for node in nodes if entry in (node.op_type, node.name) or fnmatch.fnmatchcase(str(node.name), str(entry))]
        if not named:
            nearest = difflib.get_close_matches(str(entry), {str(each) for node in nodes for each in origin(node)}, n=1)
            raise InputError(
                f"run_in_torch: {entry!r} is neither an operator nor the name of a node that the model computes."
                + "".join(f" Did you mean '{each}'?" for each in nearest)
            )
        for node in named:
            node.meta["refusal"] = _PINNED
