"""Compares a compiled module with the original model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._base.accuracy import TF32_ROUNDING, Bounds, Comparison, Results, disturbed, first_objection, require_dtype
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import AccuracyError, Error, InputError, failed_on_examples, ignoring_warnings
from trtcore._base.modes import Drawing, Rehearsing
from trtcore._base.operators import is_random, named_arguments
from trtcore._base.progress import log
from trtcore._base.randomness import private_random_numbers
from trtcore._compiler.variations import check_varied
from trtcore._frontends.pytorch import dependence
from trtcore._frontends.pytorch.capture.export import CaptureError
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._runtime.module import CompiledModule, call_flat, contents_of, program_for
from trtcore._runtime.program import preserving
from trtcore._spec.assignments import are_in
from trtcore._spec.structure import describe

_NOISY_RUNS = 16
# A seed that the user's examples are unlikely to have been drawn with.
_SEED = 0x0015_E5ED

# A function that calls the model on the flat tensors of a call. It advances the capture's `changed_buffers`.
Original = Callable[[list[torch.Tensor]], Any]


class Pair:
    """A compiled module and its model, which are called with the same inputs and state and then compared.

    The state of both is restored afterwards.
    """

    # Whose results a message says that the module's differ from.
    _whose = "the model's"

    def __init__(
        self,
        fast: CompiledModule,
        graph: GraphRunner,
        original: Original,
        tensors: Sequence[torch.Tensor],
        bounds: Bounds,
    ) -> None:
        self._fast, self._graph, self._original, self._tensors, self._bounds = fast, graph, original, tensors, bounds
        capture = self._capture = graph.capture
        self._state = _state_of(fast, graph, tensors)
        self._random = dependence.downstream(capture, is_random)
        self._is_lowered = bool(fast.report.precision or fast.report.quantize)
        # No mode sees into the branches of torch.cond and similar operators.
        self._is_opaque = any(isinstance(x.target, internals.HigherOrderOperator) for x in capture.module.graph.nodes)
        self._reached_by = dependence.reached_by_floats(capture)
        self._lowered = dependence.lowerable(capture) if self._is_lowered else set()

    def verify(self) -> None:
        """Raises AccuracyError if the two differ by more than rounding, on the example or on varied inputs."""
        capture, tensors = self._capture, self._tensors
        # The largest sizes of a range are slow, and other values there show few faults that smaller sizes miss.
        sizes = self._graph.symbols(tensors)
        is_small = math.prod(sizes.values()) <= math.prod(capture.point.get(name, size) for name, size in sizes.items())
        with self._restoring():
            thorough = is_small or bool(capture.changed_buffers)
            check_varied(self._compare, tensors, self._fixed(), thorough=thorough, calibrated=self._is_lowered)

    def verify_call(self) -> None:
        """Compares the two on the example alone, without varying it."""
        with self._restoring():
            self._compare(self._tensors, False)

    def _fixed(self) -> set[int]:
        """Returns the positions of the inputs that are unsafe to vary."""
        return set(range(len(self._tensors))) if self._is_opaque else dependence.delicate_inputs(self._capture)

    def _is_compared(self, name: str, node: Node, got: torch.Tensor, want: torch.Tensor, by_chance: bool) -> bool:
        """Says whether a result's values are compared. `by_chance` says that it follows from different draws."""
        return not by_chance

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        own = contents_of(self._fast).state()
        # Varied inputs may well pass the range of a size from data.
        with (
            ignoring_warnings("trtcore: a size that depends on data"),
            torch.no_grad(),
            preserving([*self._capture.changed_buffers.values(), *own]),
        ):
            yield

    def _bounds_of(self, node: Node, is_lowered: bool = False) -> Bounds:
        dtypes, report = [dtype for dtype, nodes in self._reached_by.items() if node in nodes], self._fast.report
        if not (is_lowered or node in self._lowered):
            return self._bounds.narrowed(dtypes, None)
        return self._bounds.narrowed([*dtypes, torch_dtype(report.precision or "float32")], report.quantize)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Drawing]:
        drawing = Drawing()
        with contextlib.ExitStack() as modes:
            if self._graph.device.type != "cpu" and not self._is_opaque:
                modes.enter_context(Rehearsing())
            if self._random or not self._is_opaque:
                modes.enter_context(drawing if self._random and not self._is_opaque else private_random_numbers(0))
            yield drawing

    def _compare(self, tensors: Sequence[torch.Tensor], varied: bool) -> list[torch.Tensor]:
        """Calls both, raises AccuracyError if they differ, and returns the model's results.

        Raises InputError if the inputs are refused, and the state is then as before.
        """
        shapes = [tuple(tensor.shape) for tensor in tensors]
        # Each call starts from the model's state, so that a near-tie in one does not count against the next.
        before = {node: theirs.clone() for node, (theirs, _) in self._state.items()}
        for theirs, ours in self._state.values():
            ours.copy_(theirs)
        expected = None
        try:
            expected, their_draws = self._call_original(tensors)
            actual, our_draws = self._call_compiled(tensors)
        except InputError as error:
            for node, (theirs, _) in self._state.items():
                theirs.copy_(before[node])
            # torch.export takes two sizes from data to be equal where the model broadcasts one of them.
            if expected is not None and not varied and str(error).startswith("aten._assert_scalar"):
                raise CaptureError(f"torch.export assumes what does not hold for the example: {error}") from error
            raise
        if list(actual) != list(expected):
            raise AccuracyError(
                f"for shapes {shapes} the model returns {list(expected)}, but its capture {list(actual)}"
            )
        unspecified = set() if our_draws.repeats(their_draws) else self._random
        # Varied inputs serve to find faults, and do not decide how much precision is enough.
        strict = self._bounds.strict and not varied
        positions, comparisons = dict(zip(expected, self._outcome_positions(), strict=False)), {}
        for name, position in positions.items():
            require_dtype(name, actual[name], expected[name])
            node = self._capture.outputs[position]
            if self._is_compared(name, node, actual[name], expected[name], node in unspecified):
                bounds = dataclasses.replace(self._bounds_of(node), strict=strict and node not in unspecified)
                if (comparison := Comparison(actual[name], expected[name], bounds, varied)).objection:
                    comparisons[name] = comparison
        if found := first_objection(comparisons, functools.partial(self._noise, tensors, before, positions)):
            raise AccuracyError(f"for input shapes {shapes}, {found[0]} differs from {self._whose}: {found[1]}")
        return [expected[name] for name in positions]

    def _call_original(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, torch.Tensor], Drawing]:
        given = [each.to(self._graph.device, copy=True) for each in tensors]
        try:
            with self._guarded() as drawing:
                returned = self._original(given)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise failed_on_examples(error, tensors) from error
        return self._outcomes(given, returned, 0), drawing

    def _call_compiled(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, torch.Tensor], Drawing]:
        given = [each.to(self._fast.device, copy=True) for each in tensors]
        args, kwargs = contents_of(self._fast).form.unflatten(given)
        with self._guarded() if self._random else contextlib.nullcontext(Drawing()) as drawing:
            # Call it as the user would, unless that would carry out assignments that the model's side only lists.
            returned = call_flat(self._fast, given) if are_in(self._capture.result) else self._fast(*args, **kwargs)
        return self._outcomes(given, returned, 1), drawing

    def _outcomes(self, tensors: Sequence[torch.Tensor], returned: Any, side: int) -> dict[str, torch.Tensor]:
        """Returns, by name, the inputs and the state that the call changed, then the tensors that it returned."""
        capture = self._capture
        given = zip(capture.inputs, capture.bindings, tensors, strict=True)
        changeable = {node: (f"the new value of '{binding.name}'", tensor) for node, binding, tensor in given}
        for node, both in self._state.items():
            changeable[node] = f"the new state '{capture.held[node][0].removeprefix('model.')}'", both[side]
        leaves = [changeable[node] for node in capture.mutated]
        describe(returned, "output", leaves)
        return {name: leaf.to("cpu", copy=True) for name, leaf in leaves}

    def _outcome_positions(self) -> list[int]:
        values = [each.meta.get("val") if isinstance(each, Node) else None for each in self._capture.outputs]
        return [at for at, value in enumerate(values) if isinstance(value, torch.Tensor)]

    def _noise(
        self, tensors: Sequence[torch.Tensor], state: dict[Node, torch.Tensor], positions: dict[str, int]
    ) -> Iterator[tuple[Results, Results]]:
        """Yields results of runs with added noise, each paired with the results without noise.

        They show what rounding alone can do: near-ties flip, and cancellation amplifies errors.
        """
        generator, factors = torch.Generator(self._graph.device).manual_seed(_SEED), dependence.factors(self._capture)

        ranked: dict[Node, torch.Tensor] = {}

        def quietly(node: Node, result: Any) -> Any:
            return state.get(node, result)

        def noisily(node: Node, result: Any) -> Any:
            if any(map(dependence.ranks_integers, node.users)):
                ranked[node] = quietly(node, result)
            if dependence.ranks_integers(node):
                return _with_other_ties(node, ranked[node.all_input_nodes[0]], result, generator)
            if dependence.is_view(node):
                return result
            is_tf32 = node in factors and torch.float32 in dependence.dtypes_of([node])
            rounding = max(self._bounds_of(node, node in factors).rounding, TF32_ROUNDING * is_tf32)
            return internals.tree_map_only(
                torch.Tensor, lambda x: disturbed(x, rounding, generator), quietly(node, result)
            )

        def run(watch: Callable[[Node, Any], Any]) -> Results:
            with self._guarded():
                results = self._graph.run(tensors, watch)
            return {name: results[position].cpu() for name, position in positions.items()}

        # Noise is measured from the capture's own result, so that a fault in the capture does not excuse itself.
        quiet = None
        for _ in range(_NOISY_RUNS):
            try:
                quiet = quiet or run(quietly)
                noisy = run(noisily)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, IndexError, ValueError) as error:  # the noise made a value invalid
                log.debug("A run with rounding noise failed: %s", error)
                continue
            yield noisy, quiet


def _with_other_ties(node: Node, operand: torch.Tensor, result: Any, generator: torch.Generator) -> Any:
    """Returns the result of a sort or a top-k, with equal values in a random order."""
    if operand.dim() == 0:
        return result
    arguments = named_arguments(node)
    axis, descending = arguments["dim"], bool(arguments.get("descending") or arguments.get("largest"))
    shuffle = torch.rand(operand.shape, device=generator.device, generator=generator).argsort(axis).to(operand.device)
    values, order = operand.gather(axis, shuffle).sort(dim=axis, descending=descending, stable=True)
    return tuple(each.narrow(axis, 0, result[0].shape[axis]) for each in (values, shuffle.gather(axis, order)))


def _state_of(
    fast: CompiledModule, graph: GraphRunner, tensors: Sequence[torch.Tensor]
) -> dict[Node, tuple[torch.Tensor, torch.Tensor]]:
    """Returns the model's tensor and the compiled module's, for each buffer that a call changes."""
    capture = graph.capture
    if not (changed := [node for node in capture.mutated if node in capture.held]):
        return {}
    own = program_for(fast, tensors).state
    return {node: (capture.held[node][1], tensor) for node, tensor in zip(changed, own, strict=True)}
