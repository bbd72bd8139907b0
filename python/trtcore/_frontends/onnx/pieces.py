"""Cuts pieces out of a prepared ONNX model, each with the signature of its call."""

import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from trtcore._base import _C
from trtcore._base.sizes import evaluate
from trtcore._engines.network import OnnxNetwork, Port, port_for
from trtcore._engines.onnx.graphs import downstream, is_sized_by_data, type_name
from trtcore._engines.onnx.names import renumber_fresh_names
from trtcore._engines.onnx.storage import network_of
from trtcore._frontends.onnx.checks import add_flag
from trtcore._frontends.onnx.preparation import OPSET
from trtcore._frontends.onnx.repairs.stacks import stack_products
from trtcore._frontends.onnx.repairs.workarounds import read_elements_of_inputs
from trtcore._frontends.onnx.spans import Span
from trtcore._frontends.onnx.sums import part_deconvolutions_from_casts, widen_products, widen_thin_products
from trtcore._frontends.onnx.survey import observe
from trtcore._spec.signature import FLAG, printable
from trtcore._spec.space import ShapeSpace

_LONG = 1 << 10
_UNBOUNDED = 1 << 40


@dataclasses.dataclass(frozen=True)
class Piece:
    """A part of an ONNX model that runs as one engine, or in ONNX Runtime.

    `inputs` and `outputs` are values of the whole model. The signature's outputs have open sizes.
    """

    inputs: Sequence[ir.Value]
    outputs: Sequence[ir.Value]
    network: OnnxNetwork
    signature: _C.Signature


class Cutter:
    """The maker of one model's pieces. It knows the sizes of the values at which they are cut."""

    def __init__(self, model: ir.Model, space: ShapeSpace) -> None:
        self._model = model
        self._space = space
        ends = [{symbol.name: getattr(symbol, end) for symbol in space.symbols} for end in ("low", "high")]
        self._points = [ends[0], *space.optimal_points(), ends[1]] if space.symbols else [{}]
        self._named = {size for each in space.bindings for size in each.shape}
        self._seen: Mapping[ir.Value, list[list[int]]] | None = None

    def sizes(self, value: ir.Value) -> list[tuple[int, ...]] | None:
        """The sizes of each axis, if known: with the smallest inputs, in each profile, and with the largest inputs."""
        if (inferred := self._inferred(value)) is not None:
            return inferred
        if self._seen is None:
            lacking = [
                each
                for node in self._model.graph
                for each in node.outputs
                if each.uses() and self._inferred(each) is None
            ]
            self._seen = observe(self._model, self._space, lacking, self._points)
        shapes = self._seen.get(value)
        return None if shapes is None or len({len(each) for each in shapes}) > 1 else list(zip(*shapes, strict=True))

    def bounds(self, value: ir.Value) -> list[Span] | None:
        """The least and the greatest size of each axis, or None if they are unknown or depend on data."""
        graph = self._model.graph
        if self._inferred(value) is None and value.producer() in downstream(graph, filter(is_sized_by_data, graph)):
            return None
        sizes = self.sizes(value)
        return None if sizes is None else [(min(each), max(each)) for each in sizes]

    def _inferred(self, value: ir.Value) -> list[tuple[int, ...]] | None:
        if value.shape is None or not all(isinstance(size, int) or size.value in self._named for size in value.shape):
            return None
        shape = [size if isinstance(size, int) else str(size.value) for size in value.shape]
        return [tuple(evaluate(size, at) for at in self._points) for size in shape]

    def _optimal_shapes(self, value: ir.Value) -> list[list[int]]:
        """The value's shape at each optimum. An axis whose size is not known there counts as long."""

        def at(size: int | ir.SymbolicDim, point: Mapping[str, int]) -> int:
            if isinstance(size, int):
                return size
            return evaluate(str(size.value), point) if size.value in self._named else _LONG

        points = self._space.optimal_points() if value.shape is not None else []
        return [[at(size, point) for size in value.shape or ()] for point in points]

    def for_engine(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Piece:
        """The piece between these values, for TensorRT to build."""
        own = dict(zip(self._model.graph.inputs, self._space.bindings, strict=True))
        symbols = {symbol.name: symbol for symbol in self._space.symbols}
        bindings = []
        for index, value in enumerate(inputs):
            if value in own:
                bindings.append(own[value])
                continue
            shape: list[int | str] = []
            for axis, sizes in enumerate(self.sizes(value) or ()):
                name = f"i{index}_{axis}"
                symbols[name] = _C.Symbol(name, min(sizes), max(sizes), sizes[1:-1])
                shape.append(sizes[0] if min(sizes) == max(sizes) else name)
            bindings.append(_C.Binding(printable(str(value.name)), type_name(value), shape))
        names = {name for each in bindings for size in each.shape for name in _C.size_symbols(size)}
        used = [symbol for name, symbol in symbols.items() if name in names]
        return self._cut(inputs, outputs, _C.Signature(bindings, symbols=used))

    def for_host(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> Piece:
        """The piece between these values, for ONNX Runtime on the CPU. It takes any sizes."""
        bindings = [
            _C.Binding(
                printable(str(value.name)),
                type_name(value),
                [f"i{index}_{axis}" for axis in range(len(value.shape or ()))],
            )
            for index, value in enumerate(inputs)
        ]
        symbols = [_C.Symbol(str(name), 0, _UNBOUNDED, [1]) for binding in bindings for name in binding.shape]
        return self._cut(inputs, outputs, _C.Signature(bindings, symbols=symbols, host=True))

    def _cut(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], call: _C.Signature) -> Piece:
        graph = ir.convenience.extract(self._model.graph, inputs, outputs)
        results = [
            _C.Binding(printable(str(value.name)), type_name(value), [_C.OPEN_SIZE] * len(value.shape or ()))
            for value in outputs
        ]
        if not call.host:
            widen_thin_products(ir.Model(graph, ir_version=self._model.ir_version), self._optimal_shapes)
        if not call.host and graph.opset_imports[""] >= OPSET:
            stack_products(graph)
            RemoveUnusedNodesPass()(ir.Model(graph, ir_version=self._model.ir_version))
        if not call.host:
            widen_products(ir.Model(graph, ir_version=self._model.ir_version))
            part_deconvolutions_from_casts(graph)
        problems = add_flag(graph)
        ports = [*results, FLAG] if problems else results
        renumber_fresh_names(graph)
        # `extract` gives the initializers in any order, which would change the cache's key.
        for name in sorted(graph.initializers):
            graph.register_initializer(graph.initializers.pop(name))
        for node in graph.all_nodes():
            for value in node.outputs:
                value.shape = None if node.graph is graph else value.shape
        for value, binding in zip(graph.inputs, call.inputs, strict=True):
            value.shape = ir.Shape(binding.shape)
        if not call.host:
            # An engine may return uint8, but not pass it on, even to an Identity.
            IdentityEliminationPass()(ir.Model(graph, ir_version=self._model.ir_version))
            _separate_outputs(graph)
            read_elements_of_inputs(graph)
        for value, binding in zip((*graph.inputs, *graph.outputs), (*call.inputs, *ports), strict=True):
            value.name = binding.name
        model = ir.Model(graph, ir_version=self._model.ir_version)
        NameFixPass()(model)
        RemoveUnusedOpsetsPass()(model)
        network = network_of(
            graph,
            model.ir_version,
            [port_for(index, binding, call.symbols) for index, binding in enumerate(call.inputs)],
            [Port(index, binding.name, binding.dtype, [], [], []) for index, binding in enumerate(ports)],
        )
        return Piece(inputs, outputs, network, call.replace(outputs=results, checks=list(map(printable, problems))))


def _separate_outputs(main: ir.Graph) -> None:
    """Gives each output of a graph a value of its own.

    With onnx-ir 1.0, removing identities may make one value two outputs, of which only one would be written.
    """
    for graph in (main, *main.subgraphs()):
        for index, value in enumerate(graph.outputs):
            if value in graph.outputs[:index]:
                graph.outputs[index] = copy = ir.Value(name=f"{value.name}/{index}", type=value.type, shape=value.shape)
                graph.append(ir.node("Identity", [value], outputs=[copy], name=copy.name))
