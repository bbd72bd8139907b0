"""`Program`: the engines for one capture of a model, with the PyTorch operators that run between them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name, torch_dtype
from trtcore._base.errors import InputError, restoring
from trtcore._runtime.casting import cast_input
from trtcore._runtime.operators import execute
from trtcore._runtime.recordable import (
    can_record,
    has_heavy_operator,
    is_harmless_on_zeros,
    may_use_cublas,
    wants_graphs,
)
from trtcore._runtime.recorder import Recorder
from trtcore._runtime.refusals import as_input_error
from trtcore._runtime.resumption import ENGINE_CALLS, prepare, resume
from trtcore._runtime.turns import turns_for
from trtcore._spec.signature import parsed, zeros
from trtcore._spec.structure import Structure

# The same operator, without a Python frame in front of it.
_execute_directly = execute._op
_MOST_ENDS = 256


class Program(torch.nn.Module):
    """A runnable graph of engines and PyTorch operators, for one capture of a model.

    `graph` maps a call's flat tensors to the leaves of `result`. `signature` says which calls the program takes.
    """

    def __init__(self, graph: torch.fx.GraphModule, signature: _C.Signature, result: Structure) -> None:
        super().__init__()
        self.graph = graph
        self.signature = signature
        # The operator takes text, which a warm call must not have to write.
        self._signature_text = signature.text()
        self.result = result
        self.device = torch.device(signature.device)
        engines = self._engine_nodes()
        # A program that is one engine is one operator call, without the graph around it.
        self.whole: tuple[torch.Tensor, list[int]] | None = None
        if len(engines) == 1 and parsed(engines[0].args[1]) == signature:
            results: Any = graph.graph.output_node().args[0]
            self.whole = getattr(graph, engines[0].args[0].target), [each.args[1] for each in results]
        # The sizes from data that calls have found too large for their engines, and whether to make room for them.
        self.outgrown: dict[str, int] = {}
        self.may_grow = True
        for node in (each for each in engines if each.target is resume):
            prepare(getattr(graph, node.args[-1].target), node.args[1], self.outgrown)
        # Placement may leave no engine at all.
        has_work = bool(engines) or (wants_graphs(signature) and has_heavy_operator(graph))
        self.recordable = self.device.type == "cuda" and has_work and can_record(graph)
        self.multiplies = may_use_cublas(graph)
        self._is_static = not signature.symbols
        self._inputs = [(each.name, torch_dtype(each.dtype)) for each in signature.inputs]
        self._casts, self._written = signature.cast_inputs, signature.written
        writes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        targets = (each.args[0] for each in writes)
        # The module's tensors that a call changes.
        self.state = [getattr(graph, each.target) for each in targets if each.op == "get_attr"]
        self._turns = turns_for(self.state)
        self._recorder = None
        if self.recordable and self.whole is None:
            self._recorder = Recorder(
                self.device, multiplies=self.multiplies, one_shape=self._is_static, side_by_side=not self.state
            )

    def _engine_nodes(self) -> list[Any]:
        return [node for node in self.graph.graph.nodes if node.target in ENGINE_CALLS]

    def engines(self) -> list[tuple[torch.Tensor, str]]:
        """The plan and the signature's text of each engine, in the report's order. ONNX Runtime's parts are omitted."""
        # A branch that the host chooses holds its own.
        graphs = (each for each in self.graph.modules() if isinstance(each, torch.fx.GraphModule))
        calls: list[Any] = [
            (graph, *node.args[:2]) for graph in graphs for node in graph.graph.nodes if node.target in ENGINE_CALLS
        ]
        return [(getattr(graph, plan.target), text) for graph, plan, text in calls if not parsed(text).host]

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Runs the program on a call's flat tensors, and returns the flat results."""
        if self.whole is not None:
            plan, picks = self.whole
            outputs = _execute_directly(plan, self._signature_text, tensors, ())
            return outputs if len(picks) == 1 == len(outputs) else [outputs[pick] for pick in picks]
        if not self._turns and not self._written:
            return self._run_split(tensors)
        self._require_writable(tensors)
        with self.turn():
            return self._run_split(tensors)

    def turn(self) -> contextlib.AbstractContextManager[Any]:
        """A context manager that keeps other threads and streams from changing the state, from this call on."""
        if len(self._turns) == 1:
            return self._turns[0].take()
        with contextlib.ExitStack() as stack:
            for each in self._turns:
                stack.enter_context(each.take())
            return stack.pop_all()

    def _require_writable(self, tensors: Sequence[torch.Tensor]) -> None:
        """Refuses an input that shares memory with the state, or that PyTorch forbids changing in place.

        Overlap within and between the inputs is left to the graph's own check.
        """
        state = {each.untyped_storage()._cdata for each in self.state}
        for at, ((name, _), x) in enumerate(zip(self._inputs, tensors, strict=False)):
            if state and x.layout == torch.strided and x.untyped_storage()._cdata in state:
                raise InputError(f"input '{name}' shares memory with the module's state. Pass a .clone() of it.")
            if at in self._written and x.is_inference() and not torch.is_inference_mode_enabled():
                raise InputError(
                    f"the model changes input '{name}' in place, but it was made under torch.inference_mode(). "
                    "Call under that mode too, or pass a .clone() of it."
                )

    def _run_split(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        if self._recorder is None:
            return self._run_graph(tensors)
        if self._casts and len(tensors) == len(self._inputs):
            # A CUDA graph cannot see whether the values fit.
            tensors = [cast_input(x, dtype, name) for x, (name, dtype) in zip(tensors, self._inputs, strict=True)]
        return self._recorder.call(self._run_graph, tensors)

    def _run_graph(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        # The types at every boundary are the captured graph's, whatever mode the caller is in.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            try:
                return self.graph.forward(*tensors)
            except (IndexError, ValueError, RuntimeError) as error:
                if (refusal := as_input_error(error, self.graph)) is None:
                    raise
                raise refusal from error

    def warm_up(self) -> None:
        """Runs each engine on zeros, once for each profile, and records what graphs it can. No state changes."""
        if self._recorder is not None and self._is_static and is_harmless_on_zeros(self.graph):
            with contextlib.suppress(InputError), restoring():
                self.run([zeros(binding, {}, self.device) for binding in self.signature.inputs])
                return
        runs = [(plan, text, each) for plan, text in self.engines() for each in _sizes_to_warm(parsed(text))]
        # A graph is recorded again if a later run has enlarged the scratch memory.
        for plan, text, symbols in runs + (runs[:-1] if self.device.type == "cuda" else []):
            call = parsed(text)
            inputs = [zeros(binding, symbols, call.device) for binding in call.inputs]
            # An engine that refuses zeros has run all the same.
            with contextlib.suppress(*([InputError] if call.checks else [])), restoring():
                execute(plan, text, inputs, [symbols[name] for name in call.passed])


def _sizes_to_warm(call: _C.Signature) -> list[dict[str, int]]:
    """The symbols' values at each optimum, and at one end of the range that no bucket serves, if there is one."""
    if call.padding is None:
        return call.optimal
    ends = itertools.product(*([(each.name, each.low), (each.name, each.high)] for each in call.symbols))
    tried = map(dict, itertools.islice(ends, _MOST_ENDS))
    return [each for each in tried if call.admits(each) and call.profile_for(each) == 0][:1] + call.optimal


def describe_tensors(tensors: Sequence[torch.Tensor]) -> list[tuple[str, list[int]]]:
    """The dtype and shape of each tensor, in the form that a signature checks.

    A symbolic size gives its example value, without being fixed to it.
    """
    return [
        (dtype_name(tensor.dtype), [size.node.hint if type(size) is torch.SymInt else size for size in tensor.shape])
        for tensor in tensors
    ]


@contextlib.contextmanager
def preserving(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Restores the tensors' values when the block ends."""
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)
