"""Wraps every kind of PyTorch model in one form: a module from flat tensors to flat results."""

import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx.traceback import annotate, preserve_node_meta

from trtcore._base.errors import InputError, ignoring_warnings, is_library_file
from trtcore._base.kinds import COMPILED_KINDS, Kind, kind_of
from trtcore._base.progress import silenced
from trtcore._frontends.pytorch.capture.encoders import rebound
from trtcore._frontends.pytorch.capture.program_inputs import own_inputs, with_ranges
from trtcore._frontends.pytorch.capture.trace import Supervising, Trace
from trtcore._frontends.pytorch.isolation import stand_in, with_attributes
from trtcore._frontends.pytorch.state.boxes import GENERATORS
from trtcore._frontends.pytorch.state.reachable import name_of
from trtcore._frontends.pytorch.state.snapshot import SYMBOLIC, TRACED, Snapshot, global_hooks
from trtcore._frontends.pytorch.state.study import Places, StateError, is_like
from trtcore._frontends.pytorch.torchscript.mirror import mirrored
from trtcore._spec.call import CallForm
from trtcore._spec.space import Point, ShapeSpace
from trtcore._spec.structure import Constant, Structure, describe, mapped, within

SOURCE_KEY = "trtcore_source"
CAST_KEY = "trtcore_cast"
MAY_COPY_KEY = "trtcore_may_copy"


class FlatModel(torch.nn.Module):
    """A model as a function from flat tensors to flat results, which leaves no Python object changed.

    Tensors that the model carries from call to call are buffers of `carried`, and are updated in place.
    """

    # The prefix that the names of the model's submodules and buffers have inside a FlatModel.
    PREFIX = "model"

    def __init__(self, target: Callable[..., Any], form: CallForm, is_copy: bool) -> None:
        super().__init__()
        owner = target if isinstance(target, torch.nn.Module) else getattr(target, "__self__", None)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self._function = None if target is self.model else target
        self.form = form
        # Whether the model is trtcore's own copy, with buffers of its own.
        self.is_copy = is_copy
        self.marks_casts = False
        self.carried = torch.nn.Module()
        # Where the model holds each buffer of `carried`.
        self.state: list[Places] = []
        self.is_captured = self.keeps_caches = False
        # These notes are in an object of their own, since export undoes changes to attributes and their containers.
        self.trace = Trace()

    @property
    def target(self) -> Any:
        """The callable that a call goes to: the module, a method of it, or a function."""
        return self._modules["model"] if self._function is None else self._function

    @property
    def function(self) -> Any:
        """The function whose parameters a call's arguments are bound to."""
        return self.target.forward if self._function is None else self._function

    def snapshot(self) -> Snapshot:
        """Returns a snapshot of all that the model, the callbacks among its arguments and global hooks can reach."""
        return Snapshot(self.target, [*self.callbacks(), *global_hooks()])

    def callbacks(self, defaults: bool = True) -> list[Any]:
        """Returns the functions, modules and random generators among the call's arguments, and their defaults."""
        structures = (each for name, each in self.form.arguments.items() if defaults or name in self.form.given)
        parts = (part for structure in structures for part in within(structure))
        values = (each.value for each in parts if isinstance(each, Constant))
        return [each for each in values if callable(each) or isinstance(each, GENERATORS)]

    def carry(self, state: Sequence[Places]) -> None:
        """Makes a buffer in `carried` for each tensor of the model's state."""
        now = self.snapshot().places
        self.state = list(state)
        for index, places in enumerate(state):
            self.carried.register_buffer(str(index), now[places[0]].detach().clone())

    def name_in_model(self, name: str) -> str:
        """Converts the name that export gave a tensor to its name in the model."""
        holder, _, index = name.partition(".")
        if holder != "carried":
            return name
        names = [name_of(places[0]) for places in self.state]
        own = names[int(index)]
        return f"{self.PREFIX}.{own}" if names.count(own) == 1 else f"{self.PREFIX}.{own}.{index}"

    def observe(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Calls the model once, without carrying its state or undoing its changes."""
        target: Any = self.model if self._function is None else rebound(self._function)
        return self.form.observe(target, tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        def traced(start: Snapshot) -> Any:
            with _Annotating(self.trace, start.storages(), self.marks_casts):
                returned = self.observe(tensors)
            self.form.tighten(absent=self.trace.lacked)
            self.trace.changed |= bool(start.changed())
            if self.trace.changed and any(each.node.hint is None for each in self.snapshot().each(SYMBOLIC)):
                raise StateError("it keeps a Python number that it has read from a tensor")
            return returned

        leaves: list[tuple[str, Any]] = []
        self.trace.result = _require_plain(describe(self._carrying(traced), "output", leaves))
        return tuple(leaf for _, leaf in leaves)

    def call_eagerly(self, tensors: list[torch.Tensor]) -> Any:
        return self._carrying(lambda _: self.observe(tensors))

    def _carrying(self, call: Callable[[Snapshot], Any]) -> Any:
        """Makes a call with the carried buffers put into the model, and copies the new state back into them."""
        before, buffers = self.snapshot(), [getattr(self.carried, str(at)) for at in range(len(self.state))]
        try:
            for places, buffer in zip(self.state, buffers, strict=True):
                for path in places:
                    before.put(path, buffer)
            returned = call(self.snapshot() if buffers else before)
            after = self.snapshot().places if buffers else {}
        finally:
            before.restore_objects()
        assigned = []
        for (path, *_), buffer in zip(self.state, buffers, strict=True):
            if not is_like(after.get(path), buffer):
                raise StateError(f"a call gives '{name_of(path)}' another shape or type")
            assigned += [] if after[path] is buffer else [(buffer, after[path].clone())]
        if assigned:
            # A result may be the old state.
            returned = mapped(returned, lambda each: each.clone() if isinstance(each, torch.Tensor) else each)
        for buffer, value in assigned:
            buffer.copy_(value)
        return returned


def _require_plain(result: Structure) -> Structure:
    """Returns `result`, or raises StateError if it has a traced value inside an object that a call cannot rebuild."""
    for value in (part.value for part in within(result) if isinstance(part, Constant)):
        if isinstance(value, Iterator) or Snapshot(value).each(TRACED):
            raise StateError(f"it returns a {type(value).__name__}, whose contents cannot be compiled")
    return result


class _Annotating(Supervising):
    """A `Supervising` mode that also marks each traced operator with the user's line that led to it."""

    def __init__(self, trace: Trace, held: Set[int], marks_casts: bool) -> None:
        super().__init__(trace, held)
        self._marks_casts = marks_casts

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of torch.cond, where there are no frames
            return func(*args, **kwargs)
        self.note_question(func, sys._getframe(1))
        with preserve_node_meta(), annotate({SOURCE_KEY: calling_line()}):
            result = super().__torch_function__(func, classes, args, kwargs)
            # A call that returns its input would leave no node in the graph, so an alias is added to carry the mark.
            if func is torch.Tensor.contiguous and result is args[0]:
                mark = {MAY_COPY_KEY: True}
            elif self._marks_casts and (cast := _cast_to_float32(func, [*args, *kwargs.values()])):
                mark = {CAST_KEY: cast}  # type: ignore[dict-item]
            else:
                return result
            with annotate(mark):
                return torch.ops.aten.alias(result)


def calling_line() -> str:
    """Returns the innermost line of the user's code that led to the current `__torch_function__` call.

    If there is none, it returns the line in a library layer's `forward`.
    """
    frame: Any = sys._getframe(2)
    layer = ""
    while frame is not None and frame.f_code is not FlatModel.observe.__code__:
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if not is_library_file(frame.f_code.co_filename):
            return line
        layer = layer or (line if frame.f_code.co_name == "forward" else "")
        frame = frame.f_back
    return layer


def _cast_to_float32(function: Any, arguments: list[Any]) -> str | None:
    """Returns the name of the `_C.Cast` that a call is, or None if the call is not a cast to float32."""
    if function is torch.Tensor.float:
        return "WIDENS"
    names_type = function in (torch.Tensor.to, torch.Tensor.type) and any(each is torch.float32 for each in arguments)
    restores = function is torch.Tensor.type_as and arguments[1].dtype == torch.float32
    return "WIDENS_OR_RESTORES" if names_type else "RESTORES" if restores else None


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """A model with the call to compile it for. `device` is where it is traced and run eagerly."""

    flat: FlatModel
    space: ShapeSpace
    device: torch.device
    # Whether only trtcore makes the call, and so always with plain tensors of its own.
    is_internal: bool = False

    @classmethod
    def of(cls, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, private: bool = False) -> "ModelCall":
        """Makes a ModelCall from the arguments of `compile`.

        A model that is `private` belongs to trtcore already, and is not copied.
        """
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise InputError(
                f"kwargs must be a mapping, not {type(kwargs).__name__}. Several positional arguments go in one tuple: "
                "compile(model, (a, b))."
            )
        if isinstance(model, str | os.PathLike):
            model = load_model(os.fspath(model))
        if isinstance(model, torch.export.ExportedProgram):
            is_bare = inputs is None and kwargs is None
            inputs, kwargs = own_inputs(model) if is_bare else with_ranges(model, _positional(inputs), kwargs or {})
            model = model.module()
        original = model = mirrored(model)
        model = model if private else stand_in(model)
        if isinstance(model, torch.jit.ScriptModule):
            raise InputError(
                "this ScriptModule has no single `forward`; compile a module that calls the method you want"
            )
        if not callable(model) or isinstance(model, type):
            raise InputError(
                f"model must be a module, a function or an ExportedProgram, not {type(model).__name__}. "
                + _instead_of(model)
            )
        if inputs is None and kwargs is None:
            raise InputError("compile needs example inputs: trtcore.compile(model, (x,)), or kwargs={...}")

        function = model.forward if isinstance(model, torch.nn.Module) else model
        form, leaves = CallForm.of(function, _positional(inputs), kwargs or {})
        flat, space = FlatModel(model, form, is_copy=model is not original), ShapeSpace.of(leaves)
        if any(map(torch.nn.parameter.is_lazy, itertools.chain(flat.parameters(), flat.buffers()))):
            raise InputError("the model has lazy layers with no weights yet; call it once before compiling")
        examples = (spec.example for spec in space.specs if spec.example is not None)
        first = next(itertools.chain(flat.parameters(), flat.buffers(), examples), None)
        if first is not None and first.is_meta:
            raise InputError("the model's weights are on the meta device; load them before compiling")
        return cls(flat, space, torch.device("cpu") if first is None else first.device)

    @property
    def has_subclasses(self) -> bool:
        return any(_is_subclass(spec.example) for spec in self.space.specs)

    def examples(self, point: Point, device: torch.device | None = None) -> list[torch.Tensor]:
        """Returns example tensors for a point, with the classes and attributes of the user's where the shapes match."""
        pairs = zip(self.space.specs, self.space.examples(point, device or self.device), strict=True)
        return [_dressed(plain, spec.example) for spec, plain in pairs]

    def module_paths(self) -> list[str]:
        """Returns the paths of the model's submodules."""
        modules = () if self.flat.model is None else self.flat.model.named_modules(remove_duplicate=False)
        return [path for path, _ in modules if path]

    def attributes(self) -> dict[str, Any]:
        """Returns the attributes that pipelines read from a model: `dtype`, and `config` if it has one."""
        model: Any = self.flat.model
        tensors = itertools.chain(self.flat.parameters(), self.flat.buffers(), self.space.specs)
        dtype = next((each.dtype for each in tensors if each.dtype.is_floating_point), torch.float32)  # type: ignore[attr-defined]
        return {"dtype": dtype} | ({"config": model.config} if hasattr(model, "config") else {})


def _instead_of(model: Any) -> str:
    if isinstance(model, type):
        return f"Pass an instance, such as {model.__name__}().eval()."
    if isinstance(model, Mapping):
        return "For a checkpoint, build the model, call its load_state_dict, and pass the model."
    if isinstance(model, torch.Tensor):
        return "The model comes first: compile(model, inputs)."
    return "For an object that holds modules, use trtcore.accelerate."


def _is_subclass(example: torch.Tensor | None) -> bool:
    return example is not None and type(example) not in (torch.Tensor, torch.nn.Parameter)


def _dressed(plain: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
    if own is None or own.shape != plain.shape:
        return plain
    return own.to(plain.device).clone() if _is_subclass(own) else with_attributes(plain, own)


def _positional(inputs: Any) -> Any:
    return () if inputs is None else inputs if type(inputs) in (tuple, list) else (inputs,)


def load_model(path: str) -> Any:
    """Loads a ScriptModule or an ExportedProgram from a file."""
    if (found := kind_of(path)) in COMPILED_KINDS:
        raise InputError(f"'{path}' is compiled already ({found.value}); load it instead")
    is_script = found is Kind.SCRIPT
    try:
        if is_script:
            with ignoring_warnings(".*torch.jit.load"):
                return torch.jit.load(path, map_location=None if torch.cuda.is_available() else "cpu")
        # PyTorch logs a traceback before it raises, and warns of a path that does not end in .pt2.
        with open(path, "rb") as file, silenced("torch.export", "torch._export"):
            return torch.export.load(file)
    except Exception as error:
        kind = "TorchScript" if is_script else "an exported program"
        raise InputError(f"'{path}' does not load as {kind}: {str(error).strip().splitlines()[0]}") from error
