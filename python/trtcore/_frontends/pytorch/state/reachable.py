"""Finds all the Python objects that a model can reach, and records what each of them holds."""

import collections
import contextlib
import enum
import functools
import gc
import logging
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np
import torch

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.state.authorship import ATTRIBUTE_TABLES, Authorship, Path
from trtcore._frontends.pytorch.state.boxes import BOXES, CHANNELS, GENERATORS, MEMOIZED, state_of
from trtcore._frontends.pytorch.state.code import (
    computes_keys,
    is_installed,
    is_users_function,
    names_in,
    single_words,
    words_in,
)
from trtcore._frontends.pytorch.state.holders import (
    CONTENTS,
    INDIRECT,
    Environment,
    Overlay,
    items_of,
    keys_in,
    own_attribute,
    reference_behind,
)
from trtcore._frontends.pytorch.state.opaque import Interposed, Opaque, is_added
from trtcore._spec.structure import slots_of


class Reach(enum.IntEnum):
    """The route by which the model reaches a value."""

    # Through attributes and containers, or within a module that its code names. The value is the model's own.
    OWNS = 0
    # Through the closures, globals and classes of its code.
    NAMES = 1
    # Through a hook or a callback, which someone else has given it.
    CALLS_BACK = 2


ATOMS = (str, int, float, bool, type(None))
_CLOSED = (
    Opaque,
    enum.Enum,
    logging.Logger,
    internals.OperatorBase,
    internals.OpOverloadPacket,
    torch.fx.Graph,
    torch.fx.Node,
    torch.jit.ScriptModule,
)
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_COLLECTIONS = (list, set, collections.deque)
# These show the contents of a dict that is held elsewhere.
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Hook tables that every module has, and that no call reads.
_UNREAD = {name for name in vars(torch.nn.Module()) if "backward" in name or "state_dict" in name}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_RANDOM_MODULES = ("random", "numpy", "numpy.random")
# Methods that run without being named.
_IMPLIED = ("forward", "__call__", "__getitem__", "__setitem__", "__getattr__", "__iter__", "__enter__", "__exit__")
_ENVIRONMENT = frozenset(("environ", "getenv"))
_LONG = 64


class _Scope:
    """An object that presents the globals of a function as its attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


class Reachable:
    """A record of all objects that a model, or any other root, can reach, and of what each of them holds now.

    `callbacks` are further roots, which the model does not own. The objects in `without` are not looked into.
    """

    def __init__(self, root: Any, callbacks: Iterable[Any] = (), without: Iterable[Any] = ()) -> None:
        self.places: dict[Path, Any] = {}
        self.reach: dict[Path, Reach] = {}
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._attributes: list[tuple[Any, str, Any]] = []
        self._boxes: list[tuple[Any, Any]] = []
        # The path of each object that was looked into, by its id.
        self._seen: dict[int, Path | None] = dict.fromkeys(map(id, without))
        self._queues = [collections.deque[tuple[Path, Any]]() for _ in Reach]
        # Objects that are not the model's own are followed only through the names that its code uses.
        self._used = set(_IMPLIED)
        self._unused = collections.defaultdict[str, list[Any]](list)
        self._scopes: dict[int, _Scope] = {}
        # What weak tables refer to, so that no entry vanishes meanwhile and looks like a change.
        self._kept_alive: list[Any] = []
        self._put: list[Path] = []

        self._queues[Reach.OWNS].append(((), root))
        self._queues[Reach.CALLS_BACK].extend((("callbacks", at), each) for at, each in enumerate(callbacks))
        with internals.DisableTorchFunction():
            self._visit_queued()
            self._visit_environment()
            self.tensors = self.each(torch.Tensor)
            self._tracked = [each for each in self.tensors if type(each) in _PLAIN and _is_tracked(each)]

    def each(self, kind: Any) -> list[Any]:
        """Returns the reachable objects of a class, once each."""
        return list({id(value): value for value in self.places.values() if isinstance(value, kind)}.values())

    def owned(self, kind: Any = object) -> list[Any]:
        """Returns the objects of a class that the root owns."""
        return [each for at, each in self.places.items() if self.reach[at] is Reach.OWNS and isinstance(each, kind)]

    def is_inside(self, path: Path) -> bool:
        """Returns whether a path leads only through objects that the model owns, and through no code.

        The tables of hooks belong to the model, but the hooks do not.
        """
        return all(self.reach.get(path[:end]) is Reach.OWNS for end in range(len(path), -1, -1))

    def inside(self) -> dict[Path, Any]:
        return {at: each for at, each in self.places.items() if self.is_inside(at)}

    def code(self) -> list[types.CodeType]:
        """Returns the code of each reachable function."""
        return [each.__code__ for each in self.each(types.FunctionType)]

    def users_code(self) -> list[types.CodeType]:
        """Returns the code of each reachable function that the user wrote."""
        return [each.__code__ for each in self.each(types.FunctionType) if is_users_function(each)]

    def storages(self) -> set[int]:
        return set(map(storage_of, self._tracked))

    def tensors_in(self, storages: Set[int]) -> list[Path]:
        found = {id(each) for each in self._tracked if storage_of(each) in storages}
        return [at for at, each in self.places.items() if id(each) in found]

    def iterators(self) -> list[Path]:
        """Returns the paths of Python's own iterators and generators, whose position can be neither read nor set."""
        found = (path for path, value in self.places.items() if isinstance(value, Iterator))
        return [path for path in found if type(self.places[path]).__module__ in ("builtins", "itertools")]

    def uses(self, name: str) -> bool:
        """Returns whether any of the code that was reached names an attribute."""
        return name in self._used

    def first_path(self, value: Any) -> Path | None:
        """Returns the path under which an object's contents are listed, if they are."""
        return self._seen.get(id(value))

    def keys(self) -> list[Any]:
        """Returns the keys of all dicts and sets."""
        return keys_in(each for each in self._contents if isinstance(each, dict | set))

    def authorship(self) -> Authorship:
        return Authorship(self.places, self.is_inside, self.code(), self._put)

    def _visit_queued(self) -> None:
        while (reach := next((each for each in Reach if self._queues[each]), None)) is not None:
            self._visit(*self._queues[reach].popleft(), reach)

    def _visit_environment(self) -> None:
        """If the user's code reads the environment, watches the variables that it or the model's texts can name."""
        if self._used.isdisjoint(_ENVIRONMENT):
            return
        words = words_in(*(code := self.users_code()))
        if not (readers := _ENVIRONMENT & words):
            return
        words = single_words(*words, *self.each(str), *self.keys())
        searches = any(computes_keys("environ", each) for each in code)
        self._watch(("os", min(readers)), Environment(words, searches), CONTENTS, Reach.NAMES)
        self._visit_queued()

    def _visit(self, path: Path, value: Any, reach: Reach) -> None:
        if path and is_added(path[-1], value):
            return
        if type(value) in weakref.ProxyTypes:  # which passes for its referent, and raises once that is gone
            value = reference_behind(value)
        if isinstance(value, Interposed):
            value = value.__wrapped__
        if reach is Reach.NAMES and isinstance(value, torch.nn.Module):
            reach = Reach.OWNS
        self.places[path], self.reach[path] = value, reach
        if type(value) in ATOMS or id(value) in self._seen or isinstance(value, _CLOSED):
            return
        if isinstance(value, torch.Tensor):
            # PyTorch and other libraries keep notes on tensors, so only the attributes that code names count.
            for name in list(vars(value)) if type(value) in _PLAIN else ():
                self._once_used(name, self._watch, path, value, name, reach)
            return
        self._seen[id(value)] = path
        if isinstance(value, CHANNELS):
            self._once_named(path, self._save_box, value)
        elif isinstance(value, _WEAK_TABLES):
            self._once_named(path, self._visit_weak_table, path, value, reach)
        elif isinstance(value, BOXES):
            self._save_box(value)
            self._follow(path, [("__wrapped__", own_attribute(value, "__wrapped__"))], reach)
            if isinstance(value, np.ndarray) and value.dtype == object:
                self._follow(path, enumerate(value.flat), reach)
            if type(value) not in BOXES:
                self._visit_object(path, value, reach)
        elif isinstance(value, INDIRECT):
            self._visit_indirect(path, value, max(reach, Reach.NAMES))
        elif isinstance(value, _CODE):
            self._visit_code(path, value, reach)
        else:
            self._visit_items(path, value, reach)
            if type(value).__module__ not in ("builtins", "collections") or _has_attributes(value):
                self._visit_object(path, value, reach)

    def _follow(self, path: Path, items: Iterable[tuple[Any, Any]], reach: Reach) -> None:
        self._queues[reach].extend(((*path, key), item) for key, item in items)

    def _save(self, container: Any, contents: Any) -> None:
        self._containers.append(container)
        self._contents.append(contents)

    def _save_box(self, box: Any) -> None:
        self._boxes.append((box, state_of(box)))

    def _visit_weak_table(self, path: Path, table: Any, reach: Reach) -> None:
        self._kept_alive.append(list(table if isinstance(table, weakref.WeakSet) else table.items()))
        self._follow(path, [("data", table.data)], reach)

    def _visit_items(self, path: Path, value: Any, reach: Reach) -> None:
        if isinstance(value, dict):
            self._save(value, items := items_of(value))
            reach = Reach.CALLS_BACK if path and path[-1] in _HOOKS else reach
            if type(value) is not dict or not is_plain_data(items):
                self._follow(path, ((key, item) for key, item in items.items() if key not in _UNREAD), reach)
            keys = (key for key in items if type(key) not in ATOMS and not isinstance(key, torch.Tensor))
            self._follow(
                path, ((f"key {at}", x) for at, x in enumerate(keys) if _has_attributes(x) and not callable(x)), reach
            )
        elif isinstance(value, memoryview):
            with contextlib.suppress(ValueError):  # it has been released
                self._follow(path, [("obj", value.obj)], reach)
        elif isinstance(value, _VIEWS):
            self._follow(path, enumerate(gc.get_referents(value)), reach)
        elif isinstance(value, _COLLECTIONS):
            # Only the copy is walked, since another thread may change the container meanwhile.
            self._save(value, value := next(kind for kind in _COLLECTIONS if isinstance(value, kind))(value))
        if isinstance(value, (*_COLLECTIONS, tuple, frozenset)) and not is_plain_data(value):
            self._follow(path, enumerate(value), reach)

    def _visit_object(self, path: Path, value: Any, reach: Reach) -> None:
        self._follow(path, [("__class__", type(value))], max(reach, Reach.NAMES))
        for name in slots_of(type(value)):
            self._watch(path, value, name, reach)
        if not isinstance(attributes := own_attribute(value, "__dict__"), dict):
            return
        if reach is Reach.OWNS or isinstance(value, torch.nn.Module):
            self._follow(path, [("__dict__", attributes)], reach)
            return
        self._seen[id(attributes)] = path
        self._save(attributes, saved := dict(attributes))
        for name, item in saved.items():
            self._once_used(name, self._follow, path, [(name, item)], reach)

    def _visit_indirect(self, path: Path, value: Any, reach: Reach) -> None:
        name = "__dict__" if isinstance(value, threading.local) else CONTENTS
        # PyTorch's layers hold weak references for their own books, and a child may hold one to a large parent.
        self._once_named(path, self._watch, path, value, name, reach)

    def _visit_code(self, path: Path, value: Any, reach: Reach) -> None:
        named = max(reach, Reach.NAMES)
        match value:
            case types.FunctionType():
                self._visit_function(path, value, named)
            case types.MethodType() | types.BuiltinMethodType():
                self._follow(path, [(name, getattr(value, name, None)) for name in ("__self__", "__func__")], reach)
            case functools.partial():
                self._follow(
                    path, [(name, getattr(value, name)) for name in ("func", "args", "keywords", "__dict__")], reach
                )
            case types.ModuleType() if _is_followed(value):
                for name in list(vars(value)):
                    self._once_used(name, self._visit_global, path, vars(value), name, named)
            case type() if value.__module__.partition(".")[0] not in ("builtins", "torch", "trtcore"):
                self._follow(path, enumerate(value.__bases__), named)
                for name in vars(value):
                    self._once_used(name, self._visit_member, path, value, name, named)

    def _visit_function(self, path: Path, function: types.FunctionType, reach: Reach) -> None:
        names = names_in(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch((*path, name), cell, "cell_contents", reach)
        if not is_installed(function.__code__.co_filename):
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                self._watch(path, function, name, reach)
            # A notebook's autoreload replaces the code of a function in place.
            self._attributes.append((function, "__code__", function.__code__))
        for name in sorted(names.globals):
            self._visit_global(path, Overlay.holding(function.__globals__, name), name, reach)
        fresh = sorted(names.attributes - self._used)
        self._used.update(fresh)
        for step, arguments in (each for name in fresh for each in self._unused.pop(name, ())):
            step(*arguments)

    def _visit_global(self, path: Path, scope: dict[str, Any], name: str, reach: Reach) -> None:
        if not is_installed(scope.get("__file__") or ""):
            self._watch(path, self._scopes.setdefault(id(scope), _Scope(scope)), name, reach)
        elif isinstance(value := scope.get(name), types.ModuleType | MEMOIZED) or _draws(value):
            self._follow(path, [(name, value)], reach)

    def _visit_member(self, path: Path, cls: type, name: str, reach: Reach) -> None:
        member = vars(cls).get(name)
        code = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(code, types.FunctionType | MEMOIZED):
            self._follow(path, [(name, code)], reach)
        elif not name.startswith("__") and not is_installed(_file_of(cls)):
            self._watch(path, cls, name, reach)

    def _once_used(self, name: str, step: Any, *arguments: Any) -> None:
        """Calls `step` now if some code seen so far uses the name, and otherwise once some does."""
        if name in self._used:
            step(*arguments)
        else:
            self._unused[name].append((step, arguments))

    def _once_named(self, path: Path, step: Any, *arguments: Any) -> None:
        """Calls `step` once some code uses the innermost attribute that a path leads through."""
        tables = [at for at, key in enumerate(path[:-1]) if key == "__dict__"]
        if self.reach[path] is Reach.OWNS and tables:
            self._once_used(str(path[tables[-1] + 1]), step, *arguments)
        else:
            step(*arguments)

    def _watch(self, path: Path, holder: Any, name: str, reach: Reach) -> None:
        self._seen.setdefault(id(holder), (*path, name))
        self._attributes.append((holder, name, value := own_attribute(holder, name)))
        self._follow(path, [(name, value)], reach)


def name_of(path: Path) -> str:
    """Returns the name of a path, as `state_dict` would write it."""
    return ".".join(str(key) for key in path if key not in (*ATTRIBUTE_TABLES, "__self__", "cell_contents"))


def is_plain_data(value: Any) -> bool:
    """Returns whether a value is a long container of numbers and text, like a vocabulary. Its items get no paths."""
    if type(value) not in (dict, tuple, frozenset, *_COLLECTIONS) or len(value) < _LONG:
        return False
    return set(map(type, value.values() if type(value) is dict else value)).issubset(ATOMS)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_attributes(value: Any) -> bool:
    return isinstance(attributes := own_attribute(value, "__dict__"), dict) and bool(attributes)


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_inference()


def _file_of(cls: type) -> str:
    return getattr(sys.modules.get(cls.__module__), "__file__", None) or ""


def _is_followed(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return module.__name__ in _RANDOM_MODULES or (file is not None and not is_installed(file))


def _draws(value: Any) -> bool:
    """Returns whether the value is a method of a random generator, such as `random.random`."""
    return isinstance(own_attribute(value, "__self__"), GENERATORS)
