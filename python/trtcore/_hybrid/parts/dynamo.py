"""The back end for `torch.compile(model, backend="trtcore")`."""

import copy
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError, naming_errors, warn
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._engines import tensorrt as _tensorrt
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._frontends.pytorch.state.reachable import storage_of
from trtcore._frontends.pytorch.state.watch import trial_run
from trtcore._hybrid.accelerate.adaptive import MOST_COMPILES, Adaptive, Callee
from trtcore._hybrid.accelerate.calls import Axis, Sample
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._runtime.gradients import marked
from trtcore._spec.options import Location, Options, locate
from trtcore._spec.report import Report

# Dynamo traces sizes 0 and 1 separately.
_SMALLEST_SIZE = 2
# Comparing weights takes two more copies of them, so larger ones are inputs of the engine.
_MOST_BAKED_BYTES = 1 << 30
# The result of a call that no engine takes.
_MISSED = object()


def backend(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Returns the callable that runs one of Dynamo's graphs. `options` are those of `trtcore.compile`."""
    return graph_for(module, inputs, Options.parse(options or {}), options, mode)


def graph_for(module: torch.fx.GraphModule, inputs: Sequence[Any], settings: Options, given: Any, mode: Any) -> Any:
    """Does the work of `backend`. `given` is the user's own object of options, which all the model's graphs share."""
    if mode is not None:
        raise TypeError(f"mode={mode!r} belongs to Inductor; trtcore takes options={{...}}")
    devices = [each.device for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda]
    location = locate(settings.device, settings.executor, next(iter(devices), None))
    warn_of_reference_executor(settings, location)
    context = PartsContext(settings, Report(location.executor, _tensorrt.find().name))
    context.tally = Tally.shared(given, settings)
    # Unless this graph ends at a graph break, no later graph will match the options' entries that are left.
    is_last = not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
    return DynamoGraph(context, location, module, inputs, is_last)


class _Weights:
    """Copies of a graph's weights. No version counter sees a write through `.data`, so calls compare the bytes."""

    def __init__(self, positions: Sequence[int], inputs: Sequence[Any]) -> None:
        self.values = {position: inputs[position].detach().clone() for position in positions}
        by_dtype = sorted(positions, key=lambda position: str(inputs[position].dtype))
        self._groups = [list(group) for _, group in itertools.groupby(by_dtype, lambda at: inputs[at].dtype)]
        self._bytes = self._bytes_of(self.values)

    def _bytes_of(self, inputs: Any) -> list[torch.Tensor]:
        flatten = internals.flatten_dense_tensors
        return [flatten([inputs[position] for position in group]).view(torch.uint8) for group in self._groups]

    def match(self, inputs: Sequence[Any]) -> bool:
        return all(map(torch.equal, self._bytes_of(inputs), self._bytes))


class DynamoGraph:
    """One of Dynamo's graphs, compiled when it is first called. Its inputs are tensors, weights and sizes."""

    def __init__(
        self,
        context: PartsContext,
        location: Location,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        is_last: bool = False,
    ) -> None:
        self._context = context
        self._location = location
        self._is_last = is_last
        self._module = module
        self._lock = threading.Lock()
        self._compiled: tuple[Callee, Adaptive] | None = None
        self._weights: _Weights | None = None
        self._in_python = False
        nodes = module.graph.find_nodes(op="placeholder")
        examples = [node.meta["example_value"] for node in nodes]
        # Dynamo passes a Python float that may vary as a tensor.
        self._floats = {at for at, node in enumerate(nodes) if node.meta["grapharg"].pass_arg_as_tensor}
        self._plain, self._final_grad_mode = _plain_graph(module, self._floats)
        results: Any = module.graph.output_node().args[0]
        self._differentiable = [
            index
            for index, node in enumerate(results)
            if getattr(node.meta.get("example_value"), "requires_grad", False)
        ]
        self._fixed = [
            position
            for position, value in enumerate(inputs)
            if isinstance(value, torch.Tensor)
            and (isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type"))
            and value.device == location.device
            and value.numel() > 0
            and all(isinstance(size, int) for size in examples[position].shape)
        ]
        # The symbol of each dynamic axis, by the position of its tensor.
        self._symbols = {
            (position, axis): size.node.expr
            for position, example in enumerate(examples)
            for axis, size in enumerate(getattr(example, "shape", ()))
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        }
        shown = {symbol: axis for axis, symbol in self._symbols.items()}
        # Inputs that are sizes of other inputs.
        self._sizes: dict[int, Axis] = {
            position: shown[example.node.expr]
            for position, example in enumerate(examples)
            if isinstance(example, torch.SymInt) and example.node.expr in shown
        }
        self._passed: list[int] = []

    def __call__(self, *inputs: Any) -> Any:
        results: Any = _MISSED
        if not self._in_python:
            with self._lock, torch.no_grad():
                results = self._run([value.item() if at in self._floats else value for at, value in enumerate(inputs)])
        if results is _MISSED:
            return self._module(*inputs)
        if self._differentiable:
            # Otherwise, training across a graph break would silently skip the weights of this graph.
            sources = [torch.empty(0, requires_grad=True), *(x for x in inputs if isinstance(x, torch.Tensor))]
            marks = marked([results[index] for index in self._differentiable], sources)
            results = tuple(marks.get(id(each), each) for each in results)
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        return results

    def _run(self, inputs: Sequence[Any]) -> Any:
        if self._weights is not None and not self._weights.match(inputs):
            self._fixed, self._compiled = [], None
        try:
            callee, adaptive = self._compiled = self._compiled or self._start(inputs)
            args = [inputs[position] for position in self._passed]
            if (found := adaptive.find(args, {})) is None and adaptive.compiles < MOST_COMPILES:
                self._extend(callee, adaptive, args)
                found = adaptive.find(args, {})
        except UnsupportedError as error:
            if not self._context.options.fallback:
                raise
            self._in_python, self._compiled, self._weights = True, None, None
            self._context.leave_in_python("a graph of torch.compile", "", error)
            warn(f"a graph stays in PyTorch: {str(error).splitlines()[0]}")
            return _MISSED
        return _MISSED if found is None else found[0].run(*found[1:])

    def _extend(self, callee: Callee, adaptive: Adaptive, args: Sequence[Any]) -> None:
        sample, earlier = Sample.of(args, {}), list(adaptive.built)
        tensors = [at for at, value in zip(self._passed, args, strict=True) if isinstance(value, torch.Tensor)]
        sample.open_axes = {(tensors.index(at), axis): symbol for (at, axis), symbol in self._symbols.items()}
        if any(each.device != self._location.device for each in sample.tensors):
            raise UnsupportedError(f"it takes a tensor that is not on {self._location.device}")
        with torch.inference_mode(False), torch.no_grad(), naming_errors("compiling"):
            adaptive.extend(callee, [sample], _SMALLEST_SIZE)
        for built in adaptive.built:
            if built not in earlier:
                self._context.report.include(built.report)
                self._context.modules += [built.engine.module] if built.engine else []
        if self._is_last:
            self._context.tally.warn()

    def _start(self, inputs: Sequence[Any]) -> tuple[Callee, Adaptive]:
        device = self._location.device
        if torch.is_autocast_enabled(device.type):
            raise UnsupportedError("it runs under autocast; cast the model instead")
        if sum(inputs[position].nbytes for position in self._fixed) > _MOST_BAKED_BYTES:
            self._fixed = []
        written = self._written(inputs)
        with torch.inference_mode(False):
            self._weights = _Weights([position for position in self._fixed if position not in written], inputs)
        baked = self._weights.values
        self._passed = [at for at in range(len(inputs)) if at not in baked and at not in self._sizes]
        function = _Bound(self._plain, baked, self._passed, self._sizes)
        callee = Callee(function, set(map(storage_of, baked.values())), self._location)
        return callee, Adaptive(self._context, "", self._context.options)

    def _written(self, inputs: Sequence[Any]) -> set[int]:
        """Returns the positions of the weights that the graph changes, found by running it on copies."""
        with trial_run():
            copies = [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in inputs]
            self._plain(*copies)
        # Batch norm updates its statistics without raising their version counters.
        return {at for at in self._fixed if copies[at]._version or not torch.equal(copies[at], inputs[at])}


class _Bound(torch.nn.Module):
    """A Dynamo graph as a module that takes only the inputs at the positions `passed`.

    It supplies the others itself: the `baked` weights, and the `sizes` of other inputs.
    """

    def __init__(
        self,
        module: torch.fx.GraphModule,
        baked: Mapping[int, torch.Tensor],
        passed: Sequence[int],
        sizes: Mapping[int, Axis],
    ) -> None:
        super().__init__()
        self.graph = module
        self._baked, self._passed, self._sizes = list(baked), passed, sizes
        for position, value in baked.items():
            self.register_buffer(f"weight_{position}", value)

    def forward(self, *args: Any) -> Any:
        inputs = dict(zip(self._passed, args, strict=True))
        inputs |= {position: getattr(self, f"weight_{position}") for position in self._baked}
        inputs |= {position: inputs[tensor].shape[axis] for position, (tensor, axis) in self._sizes.items()}
        return self.graph(*(inputs[position] for position in range(len(inputs))))


def _plain_graph(module: torch.fx.GraphModule, floats: Set[int]) -> tuple[torch.fx.GraphModule, bool | None]:
    """Returns a copy of the graph that takes plain floats and never switches the grad mode.

    It also returns the grad mode that the original ends in, or None if the original does not set one.
    """
    graph, grad_mode = copy.deepcopy(module.graph), None
    inputs = graph.find_nodes(op="placeholder")
    for position in floats:
        for reader in [each for each in inputs[position].users if each.target == "item"]:
            reader.replace_all_uses_with(inputs[position])
            graph.erase_node(reader)
    for node in graph.find_nodes(op="call_function", target=internals.set_grad_enabled):
        grad_mode = bool(node.args[0])
        graph.erase_node(node)
    return torch.fx.GraphModule(module, graph), grad_mode
