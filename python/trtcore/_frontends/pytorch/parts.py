"""Converts the segments of a `CoreGraph` into the networks and signatures of engines."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch.fx import Node

from trtcore._base import _C
from trtcore._base.errors import BuildError
from trtcore._compiler.operator_times import OWN_KERNELS
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._compiler.settings import Timing
from trtcore._compiler.stages import ports_of
from trtcore._engines.network import Network
from trtcore._engines.plan import Plan
from trtcore._frontends.pytorch.capture.nodes import NAME_KEY, mark_of
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.padding import size_bindings, with_padding
from trtcore._spec.options import Options
from trtcore._spec.report import ComputedIn, EngineInfo, Place, Placement, describe_place
from trtcore._spec.signature import built_with, printable
from trtcore._spec.structure import leaf_paths

Bindings = list[_C.Binding]
Places = list[tuple[Place, ComputedIn]]


@dataclasses.dataclass(frozen=True)
class EnginePart:
    """The network and signature of an engine that is yet to be built.

    `inputs` and `outputs` are the numbers of the core graph's values, in the signature's order.
    """

    network: Network
    signature: _C.Signature
    inputs: list[int]
    outputs: list[int]
    places: Places
    # The signature before padding, and why an engine whose shapes change has no buckets.
    original: _C.Signature
    why_unpadded: str
    # The engine's segment, if it has sizes that depend on data.
    resumed: _C.Segment | None = None

    def unpadded(self, why: str) -> "EnginePart":
        return dataclasses.replace(self, network=self.network.unpadded(), signature=self.original, why_unpadded=why)

    def info(self, size_bytes: int | None) -> EngineInfo:
        return EngineInfo(len(self.places), len(self.network.layers), *self.signature.describe_engine(), size_bytes)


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
    core, capture, call = core_graph.core, core_graph.variant.capture, core_graph.call_for(segment)
    # No call is more likely to have the optimal value of a size from data than any other.
    options = dataclasses.replace(options, specialize=False) if segment.data_sizes else options
    given = {core_graph.values[node]: binding for node, binding in zip(capture.inputs, call.inputs, strict=True)}
    results = capture.outputs
    names = {
        core_graph.values.get(node): printable((isinstance(node, Node) and mark_of(node, NAME_KEY)) or path)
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

    converted = core_graph.optimized(segment).to_network(core_graph.limits, call.optimal if options.specialize else [])
    size_inputs = size_bindings(converted)
    whole = is_whole(core_graph)
    values = list(given) if whole else segment.inputs
    inputs, outputs = [binding(each) for each in values], [binding(each) for each in segment.outputs]
    if whole:
        signature = call.replace(inputs=inputs, cast_inputs=options.cast_inputs)
        signature = signature.replace(outputs=outputs, size_inputs=size_inputs)
    else:
        read = segment.data_sizes | core_graph.symbols_read(segment) if segment.data_sizes else set()
        signature = _inner_signature(call, inputs, outputs, size_inputs, read)
    part = _part(core_graph, converted, signature, call, options, values, segment.outputs, core_graph.places(segment))
    return dataclasses.replace(part, resumed=segment) if segment.data_sizes else part


def _inner_signature(
    call: _C.Signature, inputs: Bindings, outputs: Bindings, size_inputs: Bindings, also_read: set[str]
) -> _C.Signature:
    """Returns the signature of one of a program's engines, which is passed the symbols that it needs."""
    used = {name for each in (*inputs, *size_inputs, *outputs) for size in each.shape for name in _C.size_symbols(size)}
    symbols = [symbol for symbol in call.symbols if symbol.name in used | also_read]
    signature = _C.Signature(inputs, symbols=symbols, passed=[symbol.name for symbol in symbols])
    return signature.replace(outputs=outputs, size_inputs=size_inputs)


def _part(
    core_graph: CoreGraph,
    converted: _C.Network,
    signature: _C.Signature,
    call: _C.Signature,
    options: Options,
    inputs: list[int],
    outputs: list[int],
    places: Places,
) -> EnginePart:
    signature = built_with(signature.replace(checks=list(map(printable, converted.checks))), options)
    network, padded, why = with_padding(converted, signature, call, core_graph)
    return EnginePart(network, padded, inputs, outputs, places, signature, why)


def built(builder: PlanBuilder, part: EnginePart) -> tuple[EnginePart, Plan | BuildError]:
    """Returns the part that was built, which is the unpadded one if TensorRT refuses its buckets, and its plan.

    For an engine over sizes from data, whose ranges are only trtcore's guess, it returns the error in place of raising.
    """
    builder = builder.specializing(False) if part.resumed else builder
    try:
        return part, builder.plan(part.network)
    except BuildError as error:
        if part.signature.padding is not None:
            return built(builder, part.unpadded(str(error)))
        if part.resumed is None:
            raise
        return part, error


@dataclasses.dataclass(frozen=True)
class PlacedSegment:
    """A segment whose heaviest operators run outside TensorRT, as engines and the graphs between them.

    `inputs` and `outputs` are the core graph's values, and `results` are the stages' own numbers for those outputs.
    """

    stages: list[EnginePart | _C.Graph]
    inputs: list[int]
    outputs: list[int]
    results: list[int]
    placements: list[Placement]


def placed_segment(
    core_graph: CoreGraph, segment: _C.Segment, options: Options, placed: Mapping[str, Timing]
) -> PlacedSegment | None:
    """Divides a segment around the operators with these keys. Returns None if it has none of them."""
    graph = core_graph.optimized(segment)
    chosen = [] if segment.data_sizes else [*{x.node: x for x in _C.candidates(graph) if x.key in placed}.values()]
    if not chosen:
        return None
    divided, places, nodes = _C.place(graph, set(placed)), core_graph.places(segment), graph.nodes
    stages = divided.stages
    by_origin = {describe_place(*place): place for place, _ in places}
    placements = [
        Placement(*by_origin[nodes[x.node].origin], "trtcore" if x.kind in OWN_KERNELS else "PyTorch", *placed[x.key])
        for x in chosen
    ]
    outside = {nodes[each.node].origin for each in chosen}
    shares = _shares([each for each in places if describe_place(*each[0]) not in outside], stages)
    parts = [
        _stage_part(core_graph, each.graph, share, options) if each.engine else each.graph
        for each, share in zip(stages, shares, strict=True)
    ]
    return PlacedSegment(parts, segment.inputs, segment.outputs, divided.outputs, placements)


def _shares(places: Places, stages: Sequence[_C.Stage]) -> list[Places]:
    """Returns the operators of each stage. One that has left no node goes with the operator before it."""
    engines = [at for at, each in enumerate(stages) if each.engine]
    homes = {node.origin: at for at in reversed(engines) for node in stages[at].graph.nodes}
    shares, home = [Places() for _ in stages], next(iter(engines), 0)
    for each in places:
        shares[home := homes.get(describe_place(*each[0]), home)].append(each)
    return shares


def _stage_part(core_graph: CoreGraph, graph: _C.Graph, places: Places, options: Options) -> EnginePart:
    call = core_graph.variant.signature
    converted = graph.to_network(core_graph.limits, call.optimal if options.specialize and call.symbols else [])
    signature = _inner_signature(call, *ports_of(graph), size_bindings(converted), set())
    return _part(core_graph, converted, signature, call, options, graph.inputs, graph.outputs, places)
