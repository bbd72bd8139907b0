"""A program: engines, and the PyTorch operators between them, for one capture of a model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcore._dtypes import dtype_name
from trtcore._errors import restoring
from trtcore._runtime.operators import execute
from trtcore._runtime.recordable import can_record, is_harmless_on_zeros, may_use_cublas
from trtcore._runtime.recorder import Recorder
from trtcore._runtime.signature import parsed, zeros
from trtcore._structure import Structure

# The same operator, without a Python frame in front of it.
_execute_directly = execute._op


class Program(torch.nn.Module):
    """`graph` maps the call's flat tensors to the leaves of `result`. `signature` says which calls it takes."""

    def __init__(self, graph: torch.fx.GraphModule, signature: str, result: Structure) -> None:
        super().__init__()
        self.graph = graph
        self.signature = signature
        self.result = result
        self.device = torch.device(parsed(signature).device)
        engines = self._engine_nodes()
        # A program that is one engine is one operator call, without the graph around it.
        self.whole: tuple[torch.Tensor, list[int]] | None = None
        if len(engines) == 1 and engines[0].args[1] == signature:
            results: Any = graph.graph.output_node().args[0]
            self.whole = getattr(graph, engines[0].args[0].target), [each.args[1] for each in results]
        self.recordable = self.device.type == "cuda" and bool(engines) and can_record(graph)
        self.multiplies = may_use_cublas(graph)
        self._is_static = not parsed(signature).symbols
        self._recorder = None
        if self.recordable and self.whole is None:
            self._recorder = Recorder(self.device, multiplies=self.multiplies, one_shape=self._is_static)

    def _engine_nodes(self) -> list[Any]:
        return self.graph.graph.find_nodes(op="call_function", target=execute)

    def engines(self) -> list[tuple[torch.Tensor, str]]:
        """The plan and the signature of each, in the report's order. Parts for ONNX Runtime are left out."""
        calls = [node.args for node in self._engine_nodes()]
        return [(getattr(self.graph, plan.target), text) for plan, text, *_ in calls if not parsed(text).host]

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        if self.whole is not None:
            plan, picks = self.whole
            outputs = _execute_directly(plan, self.signature, tensors, ())
            return outputs if len(picks) == 1 == len(outputs) else [outputs[pick] for pick in picks]
        return self._run_graph(tensors) if self._recorder is None else self._recorder.call(self._run_graph, tensors)

    def _run_graph(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        # The types at every boundary are the captured graph's, whatever mode the caller is in.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.graph.forward(*tensors)

    def warm_up(self) -> None:
        """Runs each engine on zeros, once for each profile, and records what graphs it can. No state changes."""
        with restoring():
            if self._recorder is not None and self._is_static and is_harmless_on_zeros(self.graph):
                self.run([zeros(binding, {}, self.device) for binding in parsed(self.signature).inputs])
                return
            engines = self.engines()
            # Engines record their graphs again if a later one has enlarged the scratch memory.
            for plan, text in engines + engines[:-1]:
                call = parsed(text)
                for symbols in call.optimal:
                    inputs = [zeros(binding, symbols, call.device) for binding in call.inputs]
                    execute(plan, text, inputs, [symbols[name] for name in call.passed])


def describe_tensors(tensors: Sequence[torch.Tensor]) -> list[tuple[str, list[int]]]:
    """What a signature checks. A symbolic size gives its example, without being fixed to it."""
    return [
        (dtype_name(tensor.dtype), [size.node.hint if type(size) is torch.SymInt else size for size in tensor.shape])
        for tensor in tensors
    ]


@contextlib.contextmanager
def preserving(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Puts the tensors' values back afterwards."""
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)


def preserving_random_state(*devices: torch.device) -> contextlib.AbstractContextManager[None]:
    """Of the CPU and of these devices."""
    return torch.random.fork_rng(list({each.index for each in devices if each.type == "cuda"}))
