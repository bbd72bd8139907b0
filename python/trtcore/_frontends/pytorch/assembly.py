"""Turns the segments of a `CoreGraph` into a program: an FX graph of engines and PyTorch operators."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._compiler.settings import Settings
from trtcore._compiler.stages import constant_of, run_stage
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.operators import OperatorWriter, Sizes
from trtcore._frontends.pytorch.parts import EnginePart, PlacedSegment, engine_part, is_whole, placed_segment
from trtcore._frontends.pytorch.spares import spare_for
from trtcore._runtime.program import Program
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.signature import solve

# An engine as it was built, and its plan.
Built = tuple[EnginePart, torch.Tensor]


class Assembly:
    """The writer of one capture's program. `state` has the buffers that calls change, which all programs share."""

    def __init__(self, core_graph: CoreGraph, settings: Settings, state: Mapping[str, torch.Tensor]) -> None:
        self._core_graph = core_graph
        self._options = settings.options
        self._location = location = settings.builder.location
        self._state = state
        self._capture = core_graph.variant.capture
        self._writer = ProgramWriter(len(self._capture.inputs), location)
        self._graph, self._arguments = self._writer.graph, self._writer.arguments
        # The program and its spares share one copy of each constant.
        self._constant = functools.cache(lambda value: core_graph.constants[value].to(location.device, copy=True))
        self._operators = OperatorWriter(core_graph, self._writer, self._constant)
        self._nodes, self._value = self._operators.nodes, self._operators.value
        self._steps = [self._converted(x, settings) if core_graph.needs_engine(x) else x for x in core_graph.segments]
        placed = [each for each in self._steps if isinstance(each, PlacedSegment)]
        self.placements = [entry for each in placed for entry in each.placements]
        stages = (x for each in self._steps for x in (each.stages if isinstance(each, PlacedSegment) else [each]))
        self.engines = [each for each in stages if isinstance(each, EnginePart)]

    def _converted(self, segment: _C.Segment, settings: Settings) -> EnginePart | PlacedSegment:
        placed = settings.placed and placed_segment(self._core_graph, segment, self._options, settings.placed)
        return placed or engine_part(self._core_graph, segment, self._options)

    def program(self, built: Sequence[Built]) -> Program:
        """Writes the program, given what was built for each of `engines`."""
        core_graph, remaining = self._core_graph, iter(built)
        if is_whole(core_graph) and not self.placements:
            signature = built[0][0].signature
            self._nodes |= zip((core_graph.values[x] for x in self._capture.inputs), self._arguments, strict=True)
        else:
            signature = self._enter()
        for step in self._steps:
            if isinstance(step, EnginePart):
                self._nodes |= self._add_engine(*next(remaining), self._value)
            elif isinstance(step, PlacedSegment):
                self._add_stages(step, remaining)
            else:
                for index in step.nodes:
                    self._operators.add(core_graph.nodes[index])
        self._leave()
        return self._writer.finish(signature, self._capture.result)

    def _enter(self) -> _C.Signature:
        written = [at for at, node in enumerate(self._capture.inputs) if node in self._capture.mutated]
        call = self._core_graph.variant.signature.replace(
            cast_inputs=self._options.cast_inputs, cuda_graphs=self._options.cuda_graphs, written=written
        )
        admitted = self._writer.enter(call)
        self._operators.symbols = solve(call, [Sizes(argument) for argument in self._arguments])
        self._nodes |= zip((self._core_graph.values[node] for node in self._capture.inputs), admitted, strict=True)
        for node, (name, _) in self._capture.held.items():
            if name in self._state:
                self._nodes[self._core_graph.values[node]] = self._writer.hold("state", self._state[name])
        return call

    def _add_engine(self, part: EnginePart, plan: torch.Tensor, node_of: Callable[[int], Node]) -> dict[int, Node]:
        call, inputs = part.signature, [node_of(value) for value in part.inputs]
        sizes = [self._operators.size(name) for name in call.passed]
        if part.resumed is None:
            results = self._writer.execute(plan, call, inputs, sizes)
        else:
            spare = spare_for(self._core_graph, part.resumed, call.passed, self._constant, self._location)
            results = self._writer.resume(plan, call, inputs, sizes, spare)
        return dict(zip(part.outputs, results, strict=True))

    def _add_stages(self, segment: PlacedSegment, built: Iterator[Built]) -> None:
        nodes = {value: self._value(value) for value in segment.inputs}

        def constant(graph: _C.Graph, value: int) -> Node:
            if value not in nodes:
                nodes[value] = self._writer.hold("constant", constant_of(graph, value, self._location.device))
            return nodes[value]

        def apply(graph: _C.Graph, node: _C.Node, target: Any, args: tuple[Any, ...], kwargs: Any) -> list[Node]:
            call, outputs = self._graph.call_function(target, args, kwargs), node.outputs
            call.meta.update(type=graph.dtype(outputs[0]) if len(outputs) == 1 else None, place=node.origin)
            return [call] if len(outputs) == 1 else self._writer.unpack(call, len(outputs))

        for stage in segment.stages:
            if isinstance(stage, EnginePart):
                nodes.update(self._add_engine(*next(built), nodes.__getitem__))
            else:
                nodes.update(
                    run_stage(stage, nodes, functools.partial(constant, stage), functools.partial(apply, stage))
                )
        self._nodes.update(zip(segment.outputs, map(nodes.__getitem__, segment.results), strict=True))

    def _leave(self) -> None:
        def owned(result: Any) -> Any:
            is_tensor = isinstance(result, Node) and isinstance(result.meta.get("val"), torch.Tensor)
            return (
                self._operators.owned(self._core_graph.values[result])
                if is_tensor
                else self._operators.argument(result)
            )

        def returned(result: Any, value: Any) -> Any:
            example = result.meta.get("val") if isinstance(result, Node) else None
            is_dense = isinstance(example, torch.Tensor) and example.layout == torch.strided
            return self._writer.result(value, example.dtype) if example is not None and is_dense else value

        outputs, count = self._capture.outputs, len(self._capture.mutated)
        values = [owned(result) for result in outputs]
        results = list(map(returned, outputs[count:], values[count:]))
        arguments = dict(zip(self._capture.inputs, self._arguments, strict=True))
        for node, value in zip(self._capture.mutated, values, strict=False):
            old = self._value(self._core_graph.values[node])
            self._writer.write(arguments.get(node, old), value, old)
        self._graph.output(results)
