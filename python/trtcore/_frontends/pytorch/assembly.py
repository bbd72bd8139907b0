"""Turns the segments of a `CoreGraph` into a program: an FX graph of engines and PyTorch operators."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate

from trtcore._base import _C
from trtcore._base.errors import BuildError
from trtcore._base.sizes import Size, evaluate
from trtcore._engines.network import Network
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.padding import size_bindings, with_padding
from trtcore._runtime.encoding.graphs import result_type
from trtcore._runtime.program import Program
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.options import Location, Options
from trtcore._spec.report import EngineInfo, describe_place
from trtcore._spec.signature import built_with, printable, solve
from trtcore._spec.structure import leaf_paths

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class EnginePart:
    """The network and signature of an engine that is yet to be built.

    `inputs` and `outputs` are the numbers of the core graph's values, in the signature's order.
    """

    network: Network
    signature: _C.Signature
    inputs: list[int]
    outputs: list[int]
    operators: int
    # The signature before padding, and why an engine whose shapes change has no buckets.
    original: _C.Signature
    why_unpadded: str

    def unpadded(self, why: str) -> "EnginePart":
        return dataclasses.replace(self, network=self.network.unpadded(), signature=self.original, why_unpadded=why)

    def info(self, size_bytes: int | None) -> EngineInfo:
        return EngineInfo(self.operators, len(self.network.layers), *self.signature.describe_engine(), size_bytes)


def is_whole(core_graph: CoreGraph) -> bool:
    """Whether the program is one engine that takes the call's tensors and returns all its results."""
    capture = core_graph.variant.capture
    if [segment.engine for segment in core_graph.segments] != [True] or capture.mutated:
        return False
    given = {core_graph.values[node] for node in capture.inputs}
    results = capture.outputs
    return set(core_graph.segments[0].inputs) <= given and all(each in core_graph.values for each in results)


def engine_part(core_graph: CoreGraph, segment: _C.Segment, options: Options) -> EnginePart:
    """Converts one segment of the graph to TensorRT's layers, and works out its signature."""
    core, capture, call = core_graph.core, core_graph.variant.capture, core_graph.variant.signature
    given = {core_graph.values[node]: binding for node, binding in zip(capture.inputs, call.inputs, strict=True)}
    results = capture.outputs
    names = {
        core_graph.values.get(node): printable(path)
        for node, path in zip(results[len(capture.mutated) :], leaf_paths(capture.result, "output"), strict=True)
    }
    taken = {binding.name for binding in call.inputs}

    def binding(value: int) -> _C.Binding:
        if value in given:
            return given[value].replace(bound=value in segment.inputs and core.is_bound(value))
        name = names.get(value, f"%{value}")
        return _C.Binding(
            f"{name}%{value}" if name in taken else name, core.dtype(value), core.shape(value), core.is_bound(value)
        )

    converted = core.to_network(segment, core_graph.limits)
    size_inputs = size_bindings(converted)
    whole = is_whole(core_graph)
    values = list(given) if whole else segment.inputs
    inputs, outputs = [binding(each) for each in values], [binding(each) for each in segment.outputs]
    if whole:
        signature = call.replace(inputs=inputs, cast_inputs=options.cast_inputs)
    else:
        used = {
            name for each in (*inputs, *size_inputs, *outputs) for size in each.shape for name in _C.size_symbols(size)
        }
        symbols = [symbol for symbol in call.symbols if symbol.name in used]
        signature = _C.Signature(inputs, symbols=symbols, passed=[symbol.name for symbol in symbols])
    checks = list(map(printable, converted.checks))
    signature = built_with(signature.replace(outputs=outputs, size_inputs=size_inputs, checks=checks), options)
    network, padded, why = with_padding(converted, signature, core_graph, options)
    return EnginePart(network, padded, values, segment.outputs, len(core_graph.places(segment)), signature, why)


def _built(part: EnginePart, make_plan: Callable[[EnginePart], torch.Tensor]) -> tuple[EnginePart, torch.Tensor]:
    """Returns the part that was built, which is the unpadded one if TensorRT refuses its buckets, and its plan."""
    try:
        return part, make_plan(part)
    except BuildError as error:
        if part.signature.padding is None:
            raise
        part = part.unpadded(str(error))
    return part, make_plan(part)


class Assembly:
    """The writer of one capture's program. `state` has the buffers that calls change, which all programs share."""

    def __init__(
        self, core_graph: CoreGraph, options: Options, location: Location, state: Mapping[str, torch.Tensor]
    ) -> None:
        self._core_graph = core_graph
        self._options = options
        self._location = location
        self._state = state
        self._capture = core_graph.variant.capture
        self._writer = ProgramWriter(len(self._capture.inputs), location)
        self._graph, self._arguments = self._writer.graph, self._writer.arguments
        self._nodes: dict[int, Node] = {}
        self._symbols: dict[str, Proxy] = {}
        self._views: set[int] = set()

    def program(self, make_plan: Callable[[EnginePart], torch.Tensor]) -> Program:
        """Writes the program. `make_plan` builds each engine."""
        core_graph = self._core_graph
        signature = self._enter() if not is_whole(core_graph) else None
        if signature is None:
            self._nodes = dict(
                zip((core_graph.values[node] for node in self._capture.inputs), self._arguments, strict=True)
            )
        for segment in core_graph.segments:
            if segment.engine:
                part, plan = _built(engine_part(core_graph, segment, self._options), make_plan)
                self._add_engine(part, plan)
                signature = signature or part.signature
            else:
                for index in segment.nodes:
                    self._add_operator(core_graph.nodes[index])
        self._leave()
        assert signature is not None
        return self._writer.finish(signature, self._capture.result)

    def _enter(self) -> _C.Signature:
        written = [at for at, node in enumerate(self._capture.inputs) if node in self._capture.mutated]
        call = self._core_graph.variant.signature.replace(cast_inputs=self._options.cast_inputs, written=written)
        admitted = self._writer.enter(call)
        self._symbols = solve(call, [_Sizes(argument) for argument in self._arguments])
        self._nodes = dict(zip((self._core_graph.values[node] for node in self._capture.inputs), admitted, strict=True))
        for node, (name, _) in self._capture.held.items():
            if name in self._state:
                self._nodes[self._core_graph.values[node]] = self._writer.hold("state", self._state[name])
        return call

    def _value(self, value: int) -> Node:
        if value not in self._nodes:
            constant = self._core_graph.constants[value].to(self._location.device, copy=True)
            self._nodes[value] = self._writer.hold("constant", constant)
        return self._nodes[value]

    def _size(self, size: Size) -> Any:
        result = evaluate(size, self._symbols)
        return result.node if isinstance(result, Proxy) else result

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self._location.device
        if not isinstance(value, Node):
            return value
        if value in self._core_graph.sizes:
            return self._size(self._core_graph.sizes[value])
        if value.op == "get_attr":  # a branch or body of torch.cond and its kin
            return self._writer.hold_graph(self._capture.module.get_submodule(str(value.target)))
        ids = self._core_graph.values[value]
        return [self._value(each) for each in ids] if isinstance(ids, list) else self._value(ids)

    def _unpack(self, call: Node, values: list[int]) -> None:
        self._nodes.update(zip(values, self._writer.unpack(call, len(values)), strict=True))

    def _add_engine(self, part: EnginePart, plan: torch.Tensor) -> None:
        inputs = [self._value(value) for value in part.inputs]
        sizes = [self._size(name) for name in part.signature.passed]
        self._nodes.update(zip(part.outputs, self._writer.execute(plan, part.signature, inputs, sizes), strict=True))

    def _add_operator(self, node: Node) -> None:
        # Tensors from engines and callers need not have the strides that were traced, which a view relies on.
        target: Any = (
            aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
        )
        args, kwargs = map_aggregate((node.args, node.kwargs), self._argument)
        call = self._graph.call_function(target, args, kwargs)
        call.meta.update(type=result_type(node), place=describe_place(*place_of(node)))
        values = self._core_graph.values[node]
        if isinstance(values, list):
            self._unpack(call, values)
        else:
            self._nodes[values] = call
        if getattr(node.target, "is_view", False):
            self._views.update(values if isinstance(values, list) else [values])

    def _leave(self) -> None:
        def owned(result: Any) -> Any:
            node = self._argument(result)
            # A view may share memory with an input, a constant or the state.
            borrowed = isinstance(result, Node) and self._core_graph.values.get(result) in self._views
            return self._graph.call_function(aten.clone.default, (node,)) if borrowed else node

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


class _Sizes:
    """The shape of a tensor in an FX graph. Indexing it adds a node that reads that size."""

    def __init__(self, tensor: Node) -> None:
        self._tensor = tensor

    def __getitem__(self, axis: int) -> Proxy:
        return Proxy(self._tensor.graph.call_function(aten.sym_size.int, (self._tensor, axis)))
