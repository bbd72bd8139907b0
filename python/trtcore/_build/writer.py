"""Writes the FX graph of a program."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._build.plan import Plan
from trtcore._dtypes import torch_dtype
from trtcore._files.cache import digest_of
from trtcore._files.graphs import graph_module
from trtcore._options import Placement
from trtcore._runtime.operators import check, execute
from trtcore._runtime.program import Program
from trtcore._runtime.signature import Signature, in_lane
from trtcore._structure import Structure

aten = torch.ops.aten
_LANE_DIGITS = 16


class ProgramWriter:
    def __init__(self, input_count: int, placement: Placement) -> None:
        self.graph = torch.fx.Graph()
        self.arguments = [self.graph.placeholder(f"input_{index}") for index in range(input_count)]
        self._root = torch.nn.Module()
        self._placement = placement

    def hold(self, kind: str, tensor: torch.Tensor) -> Node:
        name = f"{kind}_{len(self._root._buffers)}"
        self._root.register_buffer(name, tensor, persistent=False)
        return self.graph.get_attr(name)

    def hold_graph(self, module: torch.nn.Module) -> Node:
        name = f"subgraph_{len(self._root._modules)}"
        self._root.add_module(name, module)
        return self.graph.get_attr(name)

    def enter(self, call: Signature) -> tuple[str, list[Node]]:
        """Checks the call once. Gives its text, and the arguments in its dtypes and on the program's device."""
        text = call.text(self._placement)
        anchor = self.hold("anchor", torch.zeros(1, dtype=torch.uint8, device="cpu"))
        self.graph.call_function(check, (anchor, text, self.arguments))
        return text, [
            self.graph.call_function(aten.to.device, (argument, self._placement.device, torch_dtype(binding.dtype)))
            for argument, binding in zip(self.arguments, call.inputs, strict=True)
        ]

    def execute(self, plan: torch.Tensor, call: Signature, inputs: list[Node], sizes: Sequence[Any] = ()) -> list[Node]:
        arguments = self.hold("plan", plan), call.text(self._placement), inputs, list(sizes)
        return self.unpack(self.graph.call_function(execute, arguments), len(call.outputs))

    def unpack(self, call: Node, count: int) -> list[Node]:
        return [self.graph.call_function(operator.getitem, (call, index)) for index in range(count)]

    def finish(self, signature: str, result: Structure) -> Program:
        """Once the graph has its output."""
        self.graph.eliminate_dead_code(lambda node: node.is_impure() or node.target is aten.copy_.default)
        if len(engines := self.graph.find_nodes(op="call_function", target=execute)) > 1:
            lane = digest_of(*(Plan.unpack(getattr(self._root, each.args[0].target)).digest for each in engines))
            for each in engines:
                each.update_arg(1, in_lane(each.args[1], lane.hex()[:_LANE_DIGITS]))
        return Program(graph_module(self._root, self.graph), signature, result)
