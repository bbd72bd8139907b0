"""Writes the operators of a `CoreGraph` that run in PyTorch into an FX graph."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from trtcore._base.sizes import Size, evaluate
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.capture.requirements import require
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._runtime.encoding.graphs import result_type
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.report import describe_place

aten = torch.ops.aten


class OperatorWriter:
    """The writer of PyTorch's operators in one graph. `constant` gives the tensor to hold for a value of the core's.

    `nodes` has the node that each of the core's values has become, and `symbols` the one for each symbol.
    """

    def __init__(self, core_graph: CoreGraph, writer: ProgramWriter, constant: Callable[[int], torch.Tensor]) -> None:
        self._core_graph = core_graph
        self._writer = writer
        self._constant = constant
        self._views: set[int] = set()
        self.nodes: dict[int, Node] = {}
        self.symbols: dict[str, Proxy] = {}

    def value(self, value: int) -> Node:
        if value not in self.nodes:
            self.nodes[value] = self._writer.hold("constant", self._constant(value))
        return self.nodes[value]

    def owned(self, value: int) -> Node:
        """Returns a node for a value that shares no memory with an input, a constant or the state, as a view may."""
        node = self.value(value)
        return self._writer.graph.call_function(aten.clone.default, (node,)) if value in self._views else node

    def size(self, size: Size) -> Any:
        # FX takes the smaller of two proxies only if they have one tracer.
        tracer = GraphAppendingTracer(self._writer.graph)
        result = evaluate(
            size, {name: Proxy(x.node, tracer) if isinstance(x, Proxy) else x for name, x in self.symbols.items()}
        )
        return result.node if isinstance(result, Proxy) else result

    def argument(self, value: Any, reader: Node | None = None) -> Any:
        """Returns what stands in this graph for an argument of the captured node `reader`."""
        core_graph = self._core_graph
        if isinstance(value, torch.device):
            return self._writer.device
        if not isinstance(value, Node):
            return value
        if core_graph.reads_size(reader, value):
            return self.size(core_graph.sizes[value])
        if value.op == "get_attr":  # a branch or body of torch.cond and its kin
            return self._writer.hold_graph(core_graph.variant.capture.module.get_submodule(str(value.target)))
        ids = core_graph.values[value]
        return [self.value(each) for each in ids] if isinstance(ids, list) else self.value(ids)

    def call(self, node: Node, argument: Callable[[Any], Any]) -> Node:
        """Adds a call of a node's operator, with what `argument` gives for each of its arguments."""
        graph, (args, kwargs) = self._writer.graph, map_aggregate((node.args, node.kwargs), argument)
        if node.target is require:
            # An exported program cannot hold a truth that is read from a tensor, so the failures are counted.
            failures = graph.call_function(aten.sum.default, (graph.call_function(aten.logical_not.default, args[:1]),))
            count = graph.call_function(aten._local_scalar_dense.default, (failures,))
            count.meta["type"] = "int"
            holds = graph.call_function(operator.le, (count, 0))
            return graph.call_function(aten._assert_scalar.default, (holds, f"[trtcore.InputError] {args[1]}"))
        # Tensors from engines and callers need not have the strides that were traced, which a view relies on.
        is_view = node.target in (aten.view.default, aten._unsafe_view.default)
        target: Any = aten.reshape.default if is_view else node.target
        call = graph.call_function(target, args, kwargs)
        call.meta.update(type=result_type(node), place=describe_place(*place_of(node)))
        return call

    def add(self, node: Node, call: Node | None = None) -> None:
        """Adds one of the core graph's nodes, or takes `call` for it, and reads the sizes that it is the origin of."""
        call = call or self.call(node, lambda value: self.argument(value, node))
        values = self._core_graph.values[node]
        listed = values if isinstance(values, list) else [values]
        results = self._writer.unpack(call, len(values)) if isinstance(values, list) else [call]
        self.nodes.update(zip(listed, results, strict=True))
        if getattr(node.target, "is_view", False):
            self._views.update(listed)
        for name, (origin, result, axis) in self._core_graph.data.origins.items():
            if origin is node:
                source = results[result or 0]
                self.symbols[name] = Proxy(source) if axis is None else Sizes(source)[axis]


class Sizes:
    """The shape of a tensor in an FX graph. Indexing it adds a node that reads that size."""

    def __init__(self, tensor: Node) -> None:
        self._tensor = tensor

    def __getitem__(self, axis: int) -> Proxy:
        return Proxy(self._tensor.graph.call_function(aten.sym_size.int, (self._tensor, axis)))
