"""Runs a captured graph in PyTorch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._base.sizes import evaluate
from trtcore._frontends.pytorch.capture.coverage import Variant
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._runtime.program import describe_tensors
from trtcore._spec.signature import solve
from trtcore._spec.structure import rebuild

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)

# A function that gets each node and its result, and returns the result to continue with.
Watcher = Callable[[Node, Any], Any]


@dataclasses.dataclass(frozen=True)
class GraphRunner:
    """Runs one variant's captured graph in PyTorch. `device` is where the graph was traced."""

    variant: Variant
    device: torch.device

    @property
    def capture(self) -> Capture:
        return self.variant.capture

    def takes(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self.variant.signature.accepts(describe_tensors(tensors))

    def symbols(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        """Returns the value that each of the signature's symbols has for these tensors."""
        return solve(self.variant.signature, [tensor.shape for tensor in tensors])

    def run(self, tensors: Sequence[torch.Tensor], watch: Watcher = lambda node, result: result) -> Sequence[Any]:
        """Runs the graph and returns its flat outputs, without changing any tensor."""
        capture = self.capture
        given = {node: tensor for node, (_, tensor) in capture.held.items()}
        given.update(zip(capture.inputs, (tensor.to(self.device) for tensor in tensors), strict=True))
        symbols = self.symbols(tensors)

        class Watched(torch.fx.Interpreter):
            """An interpreter that passes the result of each node through `watch`."""

            def run_node(self, node: Node) -> Any:
                if node.target is torch.sym_int and not node.args:  # a size that only its expression gives
                    return evaluate(capture.translator.size(node.meta["val"]) or 0, symbols)
                result = super().run_node(node)
                return result if node.op == "output" else watch(node, result)

            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                # A kernel's result may have another memory layout than tracing assumed.
                return super().call_function(aten.reshape.default if target in _VIEWS else target, args, kwargs)

        arguments = [given[node] for node in capture.module.graph.find_nodes(op="placeholder")]
        with torch.no_grad():
            return Watched(capture.module).run(*arguments, enable_io_processing=False)

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Runs the graph like a call of the model, which changes inputs and the capture's buffers in place."""
        given = {node: tensor for node, (_, tensor) in self.capture.held.items()}
        given.update(zip(self.capture.inputs, tensors, strict=True))
        results = self.run(tensors)
        if self.capture.mutated:  # a result may be a view of what is about to change
            results = internals.tree_map_only(torch.Tensor, torch.clone, results)
        for node, value in zip(self.capture.mutated, results, strict=False):
            given[node].copy_(value)
        return rebuild(self.capture.result, iter(results[len(self.capture.mutated) :]))
