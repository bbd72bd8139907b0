"""Finds the modules inside any object, and hears of those that are made later."""

import collections
import contextlib
import dataclasses
import functools
import logging
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.state.code import is_installed, names_in
from trtcore._frontends.pytorch.state.opaque import Opaque
from trtcore._frontends.pytorch.state.reachable import is_plain_data
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import joined_path
from trtcore._spec.structure import slots_of

_CLOSED = (str, int, float, type, types.ModuleType, torch.Tensor, logging.Logger, Opaque)
_COMPILED = (CompiledModule, torch.jit.ScriptModule)
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) | {"forward"}


@dataclasses.dataclass
class Inventory:
    """The modules inside an object by their paths, nearest first, and the paths that hold None.

    A module that is reached in several ways is listed under each, and its contents under the first.
    """

    modules: dict[str, torch.nn.Module] = dataclasses.field(default_factory=dict)
    vacant: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, root: Any) -> "Inventory":
        found, seen, queue = cls(), dict[int, Any](), collections.deque([("", root)])
        while queue:
            path, value = queue.popleft()
            if value is None:
                found.vacant.add(path)
            elif not issubclass(type(value), (*_CLOSED, *_COMPILED)):
                if issubclass(type(value), torch.nn.Module):
                    found.modules.setdefault(path, value)
                if id(value) not in seen:
                    seen[id(value)] = value
                    queue.extend((joined_path(path, str(key)), item) for key, item in _contents(value))
        return found

    def may_get(self, path: str) -> bool:
        """Says whether a path leads through a place that is still None."""
        return any(f"{path}.".startswith(f"{each}.") for each in self.vacant)


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the named things that an object holds, without running any of its code."""
    cls = type(value)
    if cls is types.MethodType:
        return [("", value.__self__)]
    if cls is functools.partial:
        return [("", value.func), *enumerate(value.args), *value.keywords.items()]
    if cls is types.FunctionType:
        return [] if is_installed(value.__code__.co_filename) else _named_by(value).items()
    found: list[tuple[Any, Any]] = []
    if issubclass(cls, dict) and not is_plain_data(value):
        found += [(key if isinstance(key, str | int) else at, x) for at, (key, x) in enumerate(dict.items(value))]
    elif issubclass(cls, list | tuple | set | collections.deque) and not is_plain_data(value):
        found += enumerate(value)
    for name in slots_of(cls):
        with contextlib.suppress(AttributeError):
            found.append((name, object.__getattribute__(value, name)))
    with contextlib.suppress(AttributeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if issubclass(cls, torch.nn.Module):
            found += attributes.get("_modules", {}).items()
            attributes = {name: item for name, item in attributes.items() if name not in _MODULE_INTERNALS}
        found += attributes.items()
    return found


def _named_by(function: types.FunctionType) -> Mapping[str, Any]:
    code, scope = function.__code__, function.__globals__
    named = {name: scope[name] for name in sorted(names_in(code).globals) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            named[name] = cell.cell_contents
    return named


Listener = Callable[[torch.nn.Module], None]
_listeners: list[weakref.WeakMethod[Listener]] = []
_listening = threading.RLock()
_call_module = internals.call_module


def _announcing(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        for reference in tuple(_listeners):
            if (listener := reference()) is not None:
                listener(module)
    return _call_module(module, *args, **kwargs)


def listen(listener: Listener, wanted: bool) -> None:
    """Starts or stops calling a method before every call of any module, for as long as its object lives.

    A global hook would come too late, since PyTorch has looked up `forward` by then. So PyTorch's own function is
    wrapped while anyone listens.
    """
    with _listening:
        _listeners[:] = [each for each in _listeners if each() not in (None, listener)]
        if wanted:
            _listeners.append(weakref.WeakMethod(listener, lambda _: listen(_nobody, False)))
        setattr(torch.nn.Module, _call_module.__name__, _announcing if _listeners else _call_module)


def _nobody(module: torch.nn.Module) -> None:
    """A listener that is never added. Removing it clears away those whose objects have died."""
