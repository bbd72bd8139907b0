"""Runs a copy of a model in Python, with engines in place of the outermost submodules that export.

A call that no engine covers runs in Python and is recorded. Once the model has returned, the recorded calls
are compiled from the outside in.
"""

import contextlib
import dataclasses
import fnmatch
import glob
import inspect
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, UnsupportedError, failed_on_examples
from trtcore._frontends.pytorch.state.snapshot import Opaque, Snapshot, global_hooks
from trtcore._frontends.pytorch.state.watch import Watch, trial_run
from trtcore._hybrid.parts.adaptive import MISSED, MOST_COMPILES, Adaptive, PartsContext, Sample
from trtcore._spec.options import Options

# The options that hold globs of module paths.
_SELECTIONS = ("run_in_torch", "keep_fp32")
_ACTIVE_IN_TRAINING = (internals.Dropout, internals.BatchNorm)


@dataclasses.dataclass
class _Call:
    """A recorded call of a part, with the calls of other parts that it made."""

    part: "_Part"
    sample: Sample
    state: Snapshot
    inner: list["_Call"]


class _Part(Opaque):
    """A callable that replaces one submodule's `forward`. The submodule's hooks and attributes stay as they are."""

    def __init__(self, tree: "ModuleTree", path: str, module: torch.nn.Module) -> None:
        self._tree = tree
        self.path = path
        self.module = module
        self.__wrapped__ = module.forward
        self.engines: Adaptive | None = None
        # A snapshot of the weights and attributes that the engines have baked in.
        self.state: Snapshot | None = None
        self.in_python = False
        # Whether its first axis has been seen to depend on data.
        self.open_batch = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tree = self._tree
        if self.in_python or tree.compiling or torch.is_autocast_enabled(tree.device.type) or torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        if self.engines is not None and self.state is not None:
            if not self.state.unchanged():
                self.give_up("its attributes or weights change between calls")
                return self.__wrapped__(*args, **kwargs)
            if (result := self.engines.run(args, kwargs)) is not MISSED:
                return result
            if self.engines.compiles >= MOST_COMPILES:
                with tree.bypassing():
                    return self.__wrapped__(*args, **kwargs)
        return self._record(args, kwargs)

    def give_up(self, reason: str | Exception) -> None:
        """Leaves this part in Python from now on, and reports the reason."""
        self.in_python, self.engines = True, None
        self._tree.context.leave_in_python(f"{type(self.module).__name__}.forward", self.path, reason)

    def _record(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = Snapshot((args, kwargs))
        if any(callable(each) and not isinstance(each, type) for each in arguments.owned()):
            self.give_up("it takes a module or a function as an argument")
        elif any(each._forward_hooks or each._forward_pre_hooks for each in list(self.module.modules())[1:]):
            self.give_up("a module inside it has a hook")
        elif any(each.device != self._tree.device for each in arguments.owned(torch.Tensor)):
            self.give_up(f"it takes a tensor that is not on {self._tree.device}")
        if self.in_python or any(each.is_nested or each.numel() == 0 for each in arguments.owned(torch.Tensor)):
            with contextlib.nullcontext() if self.in_python else self._tree.bypassing():
                return self.__wrapped__(*args, **kwargs)

        # The submodule's own hooks run around the engines, so they are not baked in.
        state = Snapshot(self.module, without=(self.module._forward_hooks, self.module._forward_pre_hooks))
        call = _Call(self, Sample.of(args, kwargs), state, [])
        self.open_batch |= self._tree.watch.sizes_follow_data
        if self.open_batch:
            call.sample.open_axes = {(index, 0): "batch" for index in range(len(call.sample.tensors))}
        with self._tree.recording(call):
            result = self.__wrapped__(*args, **kwargs)
        if arguments.changed():
            self.give_up("it changes the objects that it is given")
        elif not call.state.unchanged():
            self.give_up("a call changes its attributes, buffers or globals")
        return result


class ModuleTree:
    """A model whose submodules' `forward` methods are replaced by parts that compile themselves.

    It changes `model`, which must be a private copy. `entry` is the method to call, or the model itself.
    """

    def __init__(self, context: PartsContext, model: torch.nn.Module, entry: Any) -> None:
        self.context = context
        self.device = context.location.device
        self.compiling = False
        self.watch = Watch(Snapshot(model).storages())
        self._model = model
        self._entry = entry
        self._recorded: list[_Call] = []
        # Capturing a part swaps its weights for a while, and the model's Python may have state of its own.
        self._lock = threading.RLock()
        self._parts = list(self._install("", model, {model}))

    def _install(self, prefix: str, parent: torch.nn.Module, seen: set[torch.nn.Module]) -> Iterator[_Part]:
        for name, module in parent.named_children():
            path = prefix + name
            if module in seen or next(itertools.chain(module.parameters(), module.buffers()), None) is None:
                continue
            seen.add(module)
            if any(isinstance(each, str) and fnmatch.fnmatch(path, each) for each in self.context.options.run_in_torch):
                self.context.leave_in_python(f"{type(module).__name__}.forward", path, "run_in_torch names it")
                continue
            vars(module)["forward"] = part = _Part(self, path, module)
            yield part
            yield from self._install(path + ".", module, seen)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock, torch.no_grad():
            self._recorded = []
            result = self._entry(*args, **kwargs)
            recorded, self._recorded = self._recorded, []
            self._compile(recorded)
            return result

    def prepare(self, calls: Sequence[tuple[list[Any], dict[str, Any]]]) -> None:
        """Compiles the parts that these calls reach, and leaves no trace of them in the model."""
        with trial_run(), Snapshot(self._model, global_hooks()).undoing(), self.watch.undoing():
            for args, kwargs in calls:
                self._try_example(args, kwargs)
            recorded, self._recorded = self._recorded, []
            self._compile(recorded)

    def has_attribute(self, name: str) -> bool:
        """Returns whether the model has such an attribute, other than a method, which would bypass the tree."""
        return hasattr(self._model, name) and not inspect.ismethod(getattr(self._model, name))

    @contextlib.contextmanager
    def changing(self) -> Iterator[torch.nn.Module]:
        """Yields the model between two calls. A part whose weights or attributes change is compiled again."""
        with self._lock:
            try:
                yield self._model
            finally:
                for part in self._parts:
                    if part.state is not None and not part.state.unchanged():
                        part.engines = part.state = None

    def warm_up(self) -> None:
        for part in self._parts:
            if part.engines is not None:
                part.engines.warm_up()

    def _try_example(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        for path, module in self._model.named_modules():
            if isinstance(module, _ACTIVE_IN_TRAINING) and module.training and getattr(module, "p", 1):
                raise InputError(f"'{path}' is in training mode; call `.eval()` on the model before compiling")
        try:
            with self.watch:
                self._entry(*args, **kwargs)
        except Exception as error:
            hint = (
                " It is in training mode; call `.eval()` on it first."
                if getattr(self._model, "training", False)
                else ""
            )
            raise failed_on_examples(error, Sample.of(args, kwargs).tensors, hint) from error

    @contextlib.contextmanager
    def recording(self, call: _Call) -> Iterator[None]:
        outer, self._recorded = self._recorded, call.inner
        try:
            yield
            outer.append(call)
        finally:
            self._recorded = outer

    @contextlib.contextmanager
    def bypassing(self) -> Iterator[None]:
        """Makes every part run as plain Python within the context."""
        before, self.compiling = self.compiling, True
        try:
            yield
        finally:
            self.compiling = before

    def _compile(self, calls: list[_Call]) -> None:
        while calls:
            for part in dict.fromkeys(call.part for call in calls):
                if not part.in_python:
                    self._compile_part(part, [call for call in calls if call.part is part])
            calls = [inner for call in calls if call.part.in_python for inner in call.inner]

    def _compile_part(self, part: _Part, calls: list[_Call]) -> None:
        if not all(call.state.unchanged() for call in calls) or calls[0].state.storages() & self.watch.written:
            part.give_up("its attributes or weights change between calls")
            return
        state = part.state = calls[0].state
        if part.engines is None:
            part.engines = Adaptive(
                self.context, part.__wrapped__, state.storages(), part.path, self._options_for(part)
            )
        try:
            with self.bypassing():
                part.engines.extend([call.sample for call in calls])
        except UnsupportedError as error:
            part.give_up(error)

    def _options_for(self, part: _Part) -> Options:
        """Returns the options, with module paths made relative to the part."""
        paths = [path for path, _ in self._model.named_modules(remove_duplicate=False)]
        inside = [path for path, _ in part.module.named_modules(remove_duplicate=False) if path]

        def relative(entry: Any) -> list[Any]:
            if not isinstance(entry, str) or not fnmatch.filter(paths, entry):
                return [entry]
            return [glob.escape(path) for path in inside if fnmatch.fnmatch(f"{part.path}.{path}", entry)]

        options = self.context.options
        changes: dict[str, Any] = {
            name: [each for entry in getattr(options, name) for each in relative(entry)] for name in _SELECTIONS
        }
        return dataclasses.replace(options, **changes)
