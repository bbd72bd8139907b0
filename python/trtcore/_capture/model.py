"""Brings every kind of model to one form: a module from flat tensors to flat results."""

import dataclasses
import itertools
import os
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from trtcore._call import CallForm
from trtcore._capture.program_inputs import own_inputs, with_ranges
from trtcore._capture.space import ShapeSpace
from trtcore._errors import InputError, is_library_file, warn
from trtcore._files.kinds import COMPILED_KINDS, Kind, kind_of
from trtcore._progress import silenced
from trtcore._structure import Structure, describe, match
from trtcore._torchscript.mirror import mirrored

SOURCE_KEY = "trtcore_source"
CAST_KEY = "trtcore_cast"


class FlatModel(torch.nn.Module):
    """Calls the model as `form` says. After a call, `result` has the structure of what it returned."""

    # How the names of the model's submodules and buffers begin here.
    PREFIX = "model"

    def __init__(self, function: Callable[..., Any], form: CallForm) -> None:
        super().__init__()
        owner = function if isinstance(function, torch.nn.Module) else getattr(function, "__self__", None)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self._function = None if function is self.model else function
        self.form = form
        self.marks_casts = False
        # In an object of its own, since export undoes changes to attributes and their containers.
        self._last = types.SimpleNamespace()

    @property
    def result(self) -> Structure:
        return self._last.result

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        args, kwargs = self.form.unflatten(tensors)
        with _SourceLines(self.marks_casts):
            returned = (self._function or self.model)(*args, **kwargs)  # type: ignore[misc]
        self._warn_of_changed_containers([*args, *kwargs.values()], tensors)
        leaves: list[tuple[str, Any]] = []
        self._last.result = describe(returned, "output", leaves)
        return tuple(leaf for _, leaf in leaves)

    def call_eagerly(self, tensors: list[torch.Tensor]) -> Any:
        args, kwargs = self.form.unflatten(tensors)
        return (self._function or self.model)(*args, **kwargs)  # type: ignore[misc]

    def _warn_of_changed_containers(self, values: list[Any], tensors: tuple[torch.Tensor, ...]) -> None:
        for name, value in zip(self.form.given, values, strict=True):
            found: list[torch.Tensor] = []
            try:
                match(self.form.arguments[name], value, name, found)
                if {id(each) for each in found} <= {id(each) for each in tensors}:
                    continue
            except InputError:
                pass
            warn(f"the model assigns to items of its argument '{name}'; the compiled module leaves them as they were")


class _SourceLines(TorchFunctionMode):
    """Marks each traced operator with the innermost line of the user's that led to it."""

    def __init__(self, marks_casts: bool) -> None:
        super().__init__()
        self._marks_casts = marks_casts

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of torch.cond, where there are no frames
            return func(*args, **kwargs)
        with preserve_node_meta(), annotate({SOURCE_KEY: calling_line()}):
            result = func(*args, **kwargs)
            if not (self._marks_casts and (cast := _cast_to_float32(func, [*args, *kwargs.values()]))):
                return result
            # A cast that changes nothing would leave no trace.
            with annotate({CAST_KEY: cast}):
                return torch.ops.aten.alias(result)


def calling_line() -> str:
    """In a `__torch_function__`, the innermost line of the user's that led to it."""
    chosen = sys._getframe(2)
    frame: Any = chosen
    while frame is not None and frame.f_code not in (FlatModel.forward.__code__, FlatModel.call_eagerly.__code__):
        if not is_library_file(frame.f_code.co_filename):
            chosen = frame
            break
        frame = frame.f_back
    return f"{chosen.f_code.co_filename}:{chosen.f_lineno}"


def _cast_to_float32(function: Any, arguments: list[Any]) -> str | None:
    """The name of a `_C.Cast`."""
    if function is torch.Tensor.float:
        return "WIDENS"
    names_type = function in (torch.Tensor.to, torch.Tensor.type) and any(each is torch.float32 for each in arguments)
    restores = function is torch.Tensor.type_as and arguments[1].dtype == torch.float32
    return "WIDENS_OR_RESTORES" if names_type else "RESTORES" if restores else None


@dataclasses.dataclass(frozen=True)
class Subject:
    """A model with the call to compile it for. `device` is where it is traced and run eagerly."""

    flat: FlatModel
    space: ShapeSpace
    device: torch.device

    @classmethod
    def of(cls, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> "Subject":
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise InputError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
        if isinstance(model, str | os.PathLike):
            model = load_model(os.fspath(model))
        if isinstance(model, torch.export.ExportedProgram):
            is_bare = inputs is None and kwargs is None
            inputs, kwargs = own_inputs(model) if is_bare else with_ranges(model, _positional(inputs), kwargs or {})
            model = model.module()
        model = mirrored(model)
        if isinstance(model, torch.jit.ScriptModule):
            raise InputError(
                "this ScriptModule has no single `forward`; compile a module that calls the method you want"
            )
        if not callable(model) or isinstance(model, type):
            raise InputError(f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}")
        if inputs is None and kwargs is None:
            raise InputError("compile needs example inputs: trtcore.compile(model, (x,)), or kwargs={...}")

        function = model.forward if isinstance(model, torch.nn.Module) else model
        form, leaves = CallForm.of(function, _positional(inputs), kwargs or {})
        flat, space = FlatModel(model, form), ShapeSpace.of(leaves)
        examples = (spec.example for spec in space.specs if spec.example is not None)
        first = next(itertools.chain(flat.parameters(), flat.buffers(), examples), None)
        if first is not None and first.is_meta:
            raise InputError("the model's weights are on the meta device; load them before compiling")
        return cls(flat, space, torch.device("cpu") if first is None else first.device)

    def attributes(self) -> dict[str, Any]:
        """What pipelines read from a model."""
        model: Any = self.flat.model
        tensors = itertools.chain(self.flat.parameters(), self.flat.buffers(), self.space.specs)
        dtype = next((each.dtype for each in tensors if each.dtype.is_floating_point), torch.float32)  # type: ignore[attr-defined]
        return {"dtype": dtype} | ({"config": model.config} if hasattr(model, "config") else {})


def _positional(inputs: Any) -> Any:
    return () if inputs is None else inputs if type(inputs) in (tuple, list) else (inputs,)


def load_model(path: str) -> Any:
    """A ScriptModule or an ExportedProgram."""
    if (found := kind_of(path)) in COMPILED_KINDS:
        raise InputError(f"'{path}' is compiled already ({found.value}); load it instead")
    is_script = found is Kind.SCRIPT
    try:
        if is_script:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=".*torch.jit.load")
                return torch.jit.load(path, map_location=None if torch.cuda.is_available() else "cpu")
        # PyTorch logs a traceback before it raises, and warns of a path that does not end in .pt2.
        with open(path, "rb") as file, silenced("torch.export", "torch._export"):
            return torch.export.load(file)
    except Exception as error:
        kind = "TorchScript" if is_script else "an exported program"
        raise InputError(f"'{path}' does not load as {kind}: {str(error).strip().splitlines()[0]}") from error
