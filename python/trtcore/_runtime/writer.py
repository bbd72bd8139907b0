"""Writes the FX graph of a program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtcore._base import _C
from trtcore._base.cache import digest_of
from trtcore._base.dtypes import torch_dtype
from trtcore._engines.plan import Plan
from trtcore._runtime.encoding.graphs import graph_module
from trtcore._runtime.operators import check, execute
from trtcore._runtime.program import Program
from trtcore._runtime.resumption import ENGINE_CALLS, resume
from trtcore._spec.options import Location
from trtcore._spec.signature import FLAG, located, parsed
from trtcore._spec.structure import Structure

aten = torch.ops.aten
_LANE_DIGITS = 16
_WITH_NAN = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class ProgramWriter:
    """A program's FX graph while it is being written. Both front ends build their programs with it."""

    def __init__(self, input_count: int, location: Location) -> None:
        self.graph = torch.fx.Graph()
        self.arguments = [self.graph.placeholder(f"input_{index}") for index in range(input_count)]
        self._root = torch.nn.Module()
        self._location = location
        self.device = location.device
        self._is_split = False
        # For each engine with checks, its flag and its results.
        self._checked: dict[Node, list[Node]] = {}

    def hold(self, kind: str, tensor: torch.Tensor) -> Node:
        """A node for a tensor that the program keeps, such as a plan or a constant."""
        name = f"{kind}_{len(self._root._buffers)}"
        self._root.register_buffer(name, tensor, persistent=False)
        return self.graph.get_attr(name)

    def hold_graph(self, module: torch.nn.Module) -> Node:
        """A node for a subgraph that the program keeps, such as a branch of torch.cond."""
        name = f"subgraph_{len(self._root._modules)}"
        self._root.add_module(name, module)
        return self.graph.get_attr(name)

    def enter(self, call: _C.Signature) -> list[Node]:
        """Adds the check of the whole call. Returns the arguments, in its dtypes and on the program's device."""
        self._is_split = True
        text = located(call, self._location).text()
        anchor = self.hold("anchor", torch.zeros(1, dtype=torch.uint8, device="cpu"))
        self.graph.call_function(check, (anchor, text, self.arguments))
        return [
            self.graph.call_function(aten.to.device, (argument, self._location.device, torch_dtype(binding.dtype)))
            for argument, binding in zip(self.arguments, call.inputs, strict=True)
        ]

    def execute(
        self, plan: torch.Tensor, call: _C.Signature, inputs: list[Node], sizes: Sequence[Any] = ()
    ) -> list[Node]:
        """Adds a call of an engine, and returns a node for each of its results."""
        gives_flag = self._is_split and bool(call.checks)
        if gives_flag:
            call = call.replace(outputs=[*call.outputs, FLAG])
        arguments = self.hold("plan", plan), located(call, self._location).text(), inputs, list(sizes)
        results = self.unpack(self.graph.call_function(execute, arguments), len(call.outputs))
        if gives_flag:
            self._checked[results.pop()] = results
        return results

    def resume(
        self, plan: torch.Tensor, call: _C.Signature, inputs: list[Node], sizes: Sequence[Any], spare: GraphModule
    ) -> list[Node]:
        """Adds a call of an engine over sizes from data. It needs no flag, since no CUDA graph can hold its program."""
        text = located(call, self._location).text()
        arguments = self.hold("plan", plan), text, inputs, list(sizes), self.hold_graph(spare)
        return self.unpack(self.graph.call_function(resume, arguments), len(call.outputs))

    # An engine that refuses a value raises at once. Inside a CUDA graph it cannot, and the rest of the program runs, so
    # what leaves the program goes through one of the next two. They come after the last engine.

    def result(self, value: Node, dtype: torch.dtype) -> Node:
        """The node to return to the caller for a value. Its floats are NaN if an engine refused the call."""
        # The runtime does this for an engine's own results.
        if all(value in results for results in self._checked.values()):
            return value
        if dtype in _WITH_NAN:
            return self.graph.call_function(aten.masked_fill.Scalar, (value, self._refused, torch.nan))
        # TorchScript would drop an engine that only checks, if no result read its flag.
        if dtype in _WHOLE and not all(self._checked.values()):
            return self.graph.call_function(aten.masked_fill.Scalar, (value, self._refused, 0))
        return value

    def write(self, destination: Node, value: Node, old: Node) -> None:
        """Adds a write to an input or to the state, which changes nothing if an engine refused the call.

        `old` is the destination's present value, on the program's device.
        """
        if self._checked:
            value = self.graph.call_function(aten.where.self, (self._refused, old, value))
        self.graph.call_function(aten.copy_.default, (destination, value))

    @functools.cached_property
    def _refused(self) -> Node:
        worst = functools.reduce(lambda a, b: self.graph.call_function(aten.maximum.default, (a, b)), self._checked)
        return self.graph.call_function(aten.gt.Scalar, (worst, 0))

    def unpack(self, call: Node, count: int) -> list[Node]:
        return [self.graph.call_function(operator.getitem, (call, index)) for index in range(count)]

    def subgraph(self) -> GraphModule:
        """The finished graph, for a program to hold. It must have its output by now."""
        self.graph.eliminate_dead_code(_has_effect)
        return graph_module(self._root, self.graph)

    def finish(self, signature: _C.Signature, result: Structure) -> Program:
        """The finished program. The graph must have its output by now."""
        self.graph.eliminate_dead_code(_has_effect)
        if len(engines := [node for node in self.graph.nodes if node.target in ENGINE_CALLS]) > 1:
            lane = digest_of(*(Plan.unpack(getattr(self._root, each.args[0].target)).digest for each in engines))
            for each in engines:
                each.update_arg(1, parsed(each.args[1]).replace(lane=lane.hex()[:_LANE_DIGITS]).text())
        return Program(graph_module(self._root, self.graph), located(signature, self._location), result)


def _has_effect(node: Node) -> bool:
    if node.target in ENGINE_CALLS:
        return bool(parsed(str(node.args[1])).checks)
    return node.is_impure() or node.target is aten.copy_.default
