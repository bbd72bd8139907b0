"""Captures a model, at one point of its shape space, as a functional graph of ATen operators."""

import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdRef

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.errors import Error, InputError, UnsupportedError, ignoring_warnings
from trtcore._base.operators import named_arguments, op_name
from trtcore._base.progress import silenced
from trtcore._base.randomness import without_rewinding
from trtcore._base.sizes import Size
from trtcore._frontends.pytorch.capture.decompositions import decomposition_table
from trtcore._frontends.pytorch.capture.expressions import Translator
from trtcore._frontends.pytorch.capture.guards import TracedSizes
from trtcore._frontends.pytorch.capture.layouts import inputs_read_by_layout
from trtcore._frontends.pytorch.capture.model import FlatModel, ModelCall
from trtcore._frontends.pytorch.capture.multiples import Counters
from trtcore._frontends.pytorch.capture.narrowing import narrow
from trtcore._frontends.pytorch.capture.nodes import module_of
from trtcore._frontends.pytorch.capture.python_numbers import with_symbolic_numbers
from trtcore._frontends.pytorch.capture.quantized import restore_signed_products
from trtcore._frontends.pytorch.capture.recurrent import restore_operators
from trtcore._frontends.pytorch.capture.selection import Selection
from trtcore._frontends.pytorch.capture.slices import sized_slices
from trtcore._frontends.pytorch.capture.stand_ins import counts_from_zero, standing_in
from trtcore._frontends.pytorch.capture.storage import fix_layouts
from trtcore._frontends.pytorch.state.study import StateError
from trtcore._spec import assignments as _assignments
from trtcore._spec.space import Point
from trtcore._spec.structure import Structure


class Observed(NamedTuple):
    """The values that calls have given a size that depends on data."""

    typical: int
    largest: int


@dataclasses.dataclass
class Capture:
    """A model recorded as a graph at one point of its shape space, with the guards under which it is right.

    The graph's outputs are first the new values of `mutated`, then the leaves of `result`.
    """

    module: torch.fx.GraphModule
    result: Structure
    point: Point
    # The placeholders of the call's tensors, and their dtypes and shapes.
    inputs: list[Node]
    bindings: list[_C.Binding]
    # The other placeholders, with their names in the model and their values.
    held: dict[Node, tuple[str, torch.Tensor]]
    # The placeholders that the model changes in place.
    mutated: list[Node]
    # The graph is right where each of these is not 0.
    guards: list[Size]
    translator: Translator
    # For each node's name, the largest finite magnitude that calibration saw in each of its results.
    peaks: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The values seen of each size that depends on data, by its symbol's name.
    observed: Mapping[str, Observed] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> list[Any]:
        results: Any = self.module.graph.output_node().args[0]
        return list(results)

    @property
    def changed_buffers(self) -> dict[str, torch.Tensor]:
        return dict(self.held[node] for node in self.mutated if node in self.held)


class CaptureError(UnsupportedError):
    """Raised when torch.export cannot trace the model.

    It fails in the same way at all sizes that meet the conditions in `region`.
    """

    def __init__(self, message: str, region: Sequence[Size] | None = None) -> None:
        super().__init__(message)
        self.region = region


@with_symbolic_numbers
def capture(call: ModelCall, point: Point, in_torch: Selection) -> Capture:
    """Captures the model at the sizes of `point`. The operators in `in_torch` are not decomposed."""
    space, flat = call.space, call.flat
    flat.trace.reset()
    examples = space.examples(point, call.device)
    # Sizes 0 and 1 broadcast and squeeze differently, so a capture made at one of them is for it alone.
    dynamic: list[dict[int, Any]] = [{} for _ in examples]
    for axis in space.axes():
        dynamic[axis.input] |= {axis.index: torch.export.Dim.AUTO} if point[axis.symbol] > 1 else {}
    sizes, counters = TracedSizes(space, point), Counters(space, point)
    dynamic += [{0: torch.export.Dim.AUTO} for _ in counters.examples]
    try:
        oblivious = internals.fx_config.patch(backed_size_oblivious=any(dynamic))
        with (
            _tracing.lock,
            _without_gc(),
            _forgetting(flat),
            torch.no_grad(),
            _quiet(),
            _without_cudnn(),
            sized_slices(),
            counts_from_zero(),
            oblivious,
        ):
            shapes = (tuple(dynamic),) if any(dynamic) else None
            with flat.snapshot().undoing(), standing_in(), counters.tying(flat), sizes.watching(flat):
                traced = torch.export.export(flat, (*examples, *counters.examples), dynamic_shapes=shapes, strict=False)
            _refuse_training(flat, traced.graph)
            _require_layouts(call, traced)
            fix_layouts(traced.graph_module)
            with without_rewinding():
                program = traced.run_decompositions(decomposition_table(in_torch.operators, traced.graph_module))
            if any(spec.kind.name == "TOKEN" for spec in program.graph_signature.input_specs):
                program = internals.remove_effect_tokens(program)  # Operators run in the graph's order without them.
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().split("\n\n")[0]
        message = f"torch.export cannot capture the model: {type(error).__name__}: {cause}"
        raise CaptureError(message, sizes.region()) from error

    restore_signed_products(program.graph)
    restore_operators(program.graph_module)
    inputs, held = _placeholders(program, flat)
    inputs = counters.remove(inputs)
    mutated = _mutated(program, inputs, held)
    with (
        _tracing.lock,
        internals.fx_config.patch(backed_size_oblivious=any(dynamic)),
        sized_slices(),
        counts_from_zero(),
    ):
        narrow(program.graph, [*inputs, *mutated], in_torch)
    constants = {node: value for node, (_, value) in held.items() if node not in mutated}
    if (fault := sizes.read(inputs, [traced.graph, program.graph], constants)) is not None:
        raise CaptureError(f"at these sizes the model {fault}", sizes.region())
    module, result = program.graph_module, flat.trace.result
    assert result is not None
    return Capture(module, result, point, inputs, sizes.bindings, held, mutated, sizes.guards, sizes.translator)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences export's warnings and logs about its own internals, which a user of trtcore cannot act on."""
    logs = silenced("torch._export", "torch.export", "torch.fx", "torch._subclasses")
    # When it fails on data, it also prints the graph so far.
    with logs, ignoring_warnings(r"(?!trtcore: )"), mock.patch.object(internals.export_trace, "print", create=True):
        yield


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Turns off Python's garbage collector, which would spend a third of the time on tracing's millions of objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _forgetting(flat: FlatModel) -> Iterator[None]:
    """Drops the weak references that export keeps to the model's tensors for good.

    `Module.to` and `load_state_dict` swap some tensors, such as quantised ones, and refuse one that has any.
    """
    tensors = [*flat.parameters(), *flat.buffers()]
    earlier = {id(each): each for tensor in tensors for each in weakref.getweakrefs(tensor)}
    try:
        yield
    finally:
        for each in (each for tensor in tensors for each in weakref.getweakrefs(tensor)):
            if isinstance(each, WeakIdRef) and each.__callback__ is not None and id(each) not in earlier:
                each.__callback__(each)  # takes it out of its table


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """Turns off cuDNN, so that a model gives the same operators on every device."""
    # The public attribute refuses assignment once PyTorch's test tools have frozen its flags.
    enabled = torch.backends.cudnn.enabled
    internals.set_cudnn_enabled(False)
    try:
        yield
    finally:
        internals.set_cudnn_enabled(enabled)


def _refuse_training(flat: FlatModel, graph: torch.fx.Graph) -> None:
    # A frozen TorchScript module has no such attribute.
    if not any(getattr(module, "training", False) for module in flat.snapshot().each(torch.nn.Module)):
        return
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        arguments = named_arguments(node)
        drops = arguments.get("dropout_p") or (
            arguments.get("train") and (arguments.get("p") or arguments.get("dropout"))
        )
        if drops or (arguments.get("training") and arguments.get("running_mean") is not None):
            raise InputError(
                f"'{module_of(node) or _label(flat.target)}' is in training mode and runs "
                f"{op_name(node.target)}; call `.eval()` on the model before compiling"
            )


def _label(target: Any) -> str:
    return str(getattr(target, "__qualname__", type(target).__name__))


def _require_layouts(call: ModelCall, traced: torch.export.ExportedProgram) -> None:
    """Requires the inputs whose memory layout matters to be contiguous, since examples are traced as contiguous."""
    sensitive = {node.name for node in inputs_read_by_layout(traced.graph)}
    indices = [at for at, name in enumerate(traced.graph_signature.user_inputs) if name in sensitive]
    carried = [at for at, name in traced.graph_signature.inputs_to_buffers.items() if name.startswith("carried.")]
    if sensitive.intersection(carried) or (indices and _assignments.are_in(call.flat.trace.result)):
        raise StateError("what it does depends on the memory layout of a tensor that it keeps between calls")
    for index in indices:
        if (example := call.space.specs[index].example) is not None and not example.is_contiguous():
            name = call.space.bindings[index].name
            raise StateError(f"what it does depends on the memory layout of '{name}', which is not contiguous")
    call.flat.form.tighten(contiguous=indices)


def _placeholders(
    program: torch.export.ExportedProgram, flat: FlatModel
) -> tuple[list[Node], dict[Node, tuple[str, torch.Tensor]]]:
    inputs, held = [], {}
    values: dict[Any, Any] = program.state_dict | program.constants
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            inputs.append(node)
        elif isinstance(values.get(spec.target), torch.Tensor):
            held[node] = flat.name_in_model(str(spec.target)), values[spec.target].detach()
        else:
            kind = type(values.get(spec.target)).__name__
            raise StateError(f"it passes a {kind} to an operator, and an engine can hold only tensors")
    return inputs, held


def _mutated(program: torch.export.ExportedProgram, inputs: list[Node], held: dict[Node, Any]) -> list[Node]:
    given = {node.name: node for node in inputs}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    owned = {str(targets[node.name]): node for node in held}
    return [
        (given if spec.kind.name == "USER_INPUT_MUTATION" else owned)[str(spec.target)]
        for spec in program.graph_signature.output_specs
        if spec.kind.name != "USER_OUTPUT"
    ]
