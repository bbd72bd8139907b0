"""Captures a model, at one point of its shape space, as a functional graph of ATen operators."""

import contextlib
import dataclasses
import gc
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
import torch.fx.experimental._config as fx_config
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx import Node

from trtcore import _tracing
from trtcore._capture.assumptions import unrecorded_guards
from trtcore._capture.decompositions import decomposition_table
from trtcore._capture.expressions import Translator
from trtcore._capture.model import FlatModel, Subject
from trtcore._capture.nodes import module_of, named_arguments, op_name
from trtcore._capture.recurrent import restore_operators, standing_in
from trtcore._capture.selection import Selection
from trtcore._capture.slices import sized_slices
from trtcore._capture.space import Point, ShapeSpace
from trtcore._capture.storage import pin_layouts
from trtcore._errors import Error, InputError, UnsupportedError
from trtcore._progress import silenced
from trtcore._runtime.signature import Binding
from trtcore._sizes import Size, is_equal
from trtcore._structure import Structure


@dataclasses.dataclass
class Capture:
    """A graph whose outputs are first the new values of `mutated`, then the leaves of `result`."""

    module: torch.fx.GraphModule
    result: Structure
    point: Point
    # The placeholders of the call's tensors, and their dtypes and shapes.
    inputs: list[Node]
    bindings: list[Binding]
    # The other placeholders, with their names in the model and their values.
    held: dict[Node, tuple[str, torch.Tensor]]
    # The placeholders that the model changes in place.
    mutated: list[Node]
    # The graph is right where each of these is not 0.
    guards: list[Size]
    translator: Translator
    # By the name of a node, the largest finite magnitude that calibration saw in each of its results.
    peaks: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> list[Any]:
        results: Any = self.module.graph.output_node().args[0]
        return list(results)

    @property
    def changed_buffers(self) -> dict[str, torch.Tensor]:
        return dict(self.held[node] for node in self.mutated if node in self.held)


class CaptureError(UnsupportedError):
    """torch.export cannot trace the model."""


def capture(subject: Subject, point: Point, in_torch: Selection) -> Capture:
    space = subject.space
    examples = space.examples(point, subject.device)
    # Sizes 0 and 1 broadcast and squeeze differently, so a capture made at one of them is for it alone.
    dynamic = tuple(
        {
            axis: torch.export.Dim.AUTO
            for axis, size in enumerate(each.shape)
            if isinstance(size, str) and point[size] > 1
        }
        for each in space.bindings
    )
    try:
        oblivious = fx_config.patch(backed_size_oblivious=any(dynamic))  # type: ignore[attr-defined]
        with _tracing.lock, _without_gc(), torch.no_grad(), _quiet(), _without_cudnn(), sized_slices(), oblivious:
            shapes = (dynamic,) if any(dynamic) else None
            with standing_in():
                traced = torch.export.export(subject.flat, tuple(examples), dynamic_shapes=shapes, strict=False)
            _refuse_training(subject.flat, traced.graph)
            pin_layouts(traced.graph_module, [spec.example for spec in space.specs])
            program = traced.run_decompositions(decomposition_table(in_torch.operators))
            if any(spec.kind.name == "TOKEN" for spec in program.graph_signature.input_specs):
                program = _remove_effect_tokens(program)  # Operators run in the graph's order without them.
    except Error:
        raise
    except Exception as error:
        cause = str(error).strip().split("\n\n")[0]
        raise CaptureError(f"torch.export cannot capture the model: {type(error).__name__}: {cause}") from error

    restore_operators(program.graph_module)
    inputs, held = _placeholders(program)
    names = _name_symbols(inputs, space)
    ranges = {
        each.name + suffix: (0 if suffix else each.low, each.high) for each in space.symbols for suffix in ("", "_part")
    }
    translator = Translator(names, ranges)
    bindings = [
        dataclasses.replace(binding, shape=[_input_size(translator, size) for size in node.meta["val"].shape])
        for binding, node in zip(space.bindings, inputs, strict=True)
    ]
    guards = _guards([traced.graph, program.graph], inputs, names, translator) + _agreements(space, bindings)
    if 0 in guards:
        raise CaptureError("at these sizes the model indexes past the end of a tensor")
    mutated = _mutated(program, inputs, held)
    return Capture(
        program.graph_module, subject.flat.result, point, inputs, bindings, held, mutated, guards, translator
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export warns and logs about its own internals, which a user of trtcore cannot act on."""
    logs = silenced("torch._export", "torch.export", "torch.fx", "torch._subclasses")
    # When it fails on data, it also prints the graph so far.
    with logs, warnings.catch_warnings(), mock.patch("torch.export._trace.print", create=True):
        warnings.filterwarnings("ignore", message=r"(?!trtcore: )")
        yield


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Tracing makes millions of objects, and Python's collector would spend a third of the time looking at them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """So that a model gives the same operators on every device."""
    # The public attribute refuses assignment once PyTorch's test tools have frozen its flags.
    enabled = torch.backends.cudnn.enabled
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


def _refuse_training(flat: FlatModel, graph: torch.fx.Graph) -> None:
    if flat.model is None or not any(module.training for module in flat.model.modules()):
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
                f"'{module_of(node) or type(flat.model).__name__}' is in training mode and runs "
                f"{op_name(node.target)}; call `.eval()` on the model before compiling"
            )


def _placeholders(
    program: torch.export.ExportedProgram,
) -> tuple[list[Node], dict[Node, tuple[str, torch.Tensor]]]:
    inputs, held = [], {}
    values: dict[Any, Any] = program.state_dict | program.constants
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            inputs.append(node)
        elif isinstance(values.get(spec.target), torch.Tensor):
            held[node] = str(spec.target), values[spec.target].detach()
        else:
            raise UnsupportedError(f"the model holds '{spec.target}', which is not a tensor and cannot be compiled")
    return inputs, held


def _mutated(program: torch.export.ExportedProgram, inputs: list[Node], held: dict[Node, Any]) -> list[Node]:
    given = {node.name: node for node in inputs}
    owned = {name: node for node, (name, _) in held.items()}
    return [
        (given if spec.kind.name == "USER_INPUT_MUTATION" else owned)[str(spec.target)]
        for spec in program.graph_signature.output_specs
        if spec.kind.name != "USER_OUTPUT"
    ]


def _name_symbols(inputs: Sequence[Node], space: ShapeSpace) -> dict[Any, str]:
    """Names each of export's symbols after the first axis that has it."""
    axes = [
        (size.node.expr, name)
        for node, binding in zip(inputs, space.bindings, strict=True)
        for size, name in zip(node.meta["val"].shape, binding.shape, strict=True)
        if isinstance(size, torch.SymInt)
    ]
    names: dict[Any, str] = {}
    for expression, name in sorted(axes, key=lambda axis: not axis[0].is_Symbol):
        for symbol in expression.free_symbols:
            names.setdefault(symbol, str(name) if expression.is_Symbol else f"{name}_part")
    return names


def _input_size(translator: Translator, size: Any) -> Size:
    translated = translator.size(size)
    if translated is None:
        raise UnsupportedError(f"the model ties an input's size to {size}, which cannot be checked; fix that size")
    return translated


def _agreements(space: ShapeSpace, bindings: Sequence[Binding]) -> list[Size]:
    """Axes that share a name agree, even if export gave them different expressions."""
    first: dict[Size, Size] = {}
    pairs = (
        zip(stated.shape, found.shape, strict=True) for stated, found in zip(space.bindings, bindings, strict=True)
    )
    return [
        is_equal(first[name], size) for pair in pairs for name, size in pair if first.setdefault(name, size) != size
    ]


def _guards(
    graphs: Sequence[torch.fx.Graph], inputs: Sequence[Node], names: dict[Any, str], translator: Translator
) -> list[Size]:
    """Everything that tracing assumed about the sizes. An ExportedProgram's range constraints omit most of it."""
    if not names:
        return []
    environment = inputs[0].meta["val"].fake_mode.shape_env
    assumed = [guard.expr for guard in environment.guards]
    assumed += [each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts]
    for symbol in names:
        bounds = environment.var_to_range[symbol]
        assumed += [symbol >= bounds.lower] + ([symbol <= bounds.upper] if bounds.upper.is_Integer else [])

    guards = []
    for expression in (each.xreplace(environment.replacements) for each in assumed):
        expression = environment.replace(expression) if expression.free_symbols else expression
        if not expression.free_symbols <= names.keys():
            continue  # It is about data, and stays in the graph as an assertion.
        guard = translator.size(expression)
        hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
        # One that cannot be expressed is only known to hold at the sizes that were traced.
        pins = [translator.size(sympy.Eq(symbol, hints[symbol])) for symbol in expression.free_symbols if guard is None]
        guards += pins or [guard]
    guards += [guard for graph in graphs for guard in unrecorded_guards(graph, translator)]
    return [guard for guard in dict.fromkeys(guards) if guard not in (None, 1)]
