"""Makes the hooks and callbacks of a model's copy refer to the copy, where they referred to the model."""

import collections
import enum
import functools
import types
import weakref
from typing import Any

import torch

from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.code import assigns_globals, is_installed, names_in
from trtcore._frontends.pytorch.state.holders import CONTENTS, Overlay, own_attribute
from trtcore._frontends.pytorch.state.snapshot import Snapshot

# Programs do not change these, so another that holds the copies can take the place of one.
_CARRIERS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, tuple, weakref.ref)
_CONSTANTS = (str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device, type, types.ModuleType)


def has_own_contents(value: Any) -> bool:
    """Returns whether a value and its copy could come to differ."""
    return not isinstance(value, (*_CARRIERS, *_CONSTANTS))


class Redirection:
    """Replaces each function, method, partial, tuple and weak reference that leads to an object of the model's.

    `copies` is the memo of the deep copy, which must be made between the constructor and `finish`.
    """

    def __init__(self, reached: Snapshot, own: set[int], copies: dict[int, Any]) -> None:
        self._reached, self._copies = reached, copies
        self._leading = {id(x) for x in reached.each(object) if id(x) in own and has_own_contents(x)}
        self._leading -= {key for key, each in copies.items() if id(each) == key}
        held = {id(each): set(map(id, _held_by(each))) for each in reached.each(_CARRIERS)}
        while found := {key for key in held.keys() - self._leading if not held[key].isdisjoint(self._leading)}:
            self._leading |= found
        self._functions = [each for each in reached.each(types.FunctionType) if id(each) in self._leading]
        self._cells = collections.defaultdict[int, types.CellType](types.CellType)
        copies |= {id(each): self._blank_twin(each) for each in self._functions}

    def finish(self, duplicate: Any) -> None:
        for function in self._functions:
            self._fill(self._copies[id(function)], function)
        # `deepcopy` skips the hooks, and does not look into weak references, built-in methods or a method's function.
        original = self._reached
        carriers = {at: x for at, x in original.places.items() if id(x) in self._leading and isinstance(x, _CARRIERS)}
        if stale := [at for at in carriers if _is_replaced(original, at) and self._is_known(carriers[at])]:
            reached = Snapshot(duplicate)
            for path in filter(reached.places.__contains__, stale):
                value = self._redirected(carriers[path])
                # `deepcopy` has replaced a weak proxy by an object.
                was_proxy = isinstance(value, weakref.ref) and not isinstance(reached.places[path], weakref.ref)
                reached.put(path, weakref.proxy(value()) if was_proxy else value)

    def _is_known(self, value: Any) -> bool:
        """Returns whether the memo has all the copies that a value needs. A class's `__deepcopy__` may bypass it."""
        if isinstance(value, _CARRIERS) and not isinstance(value, types.FunctionType):
            return all(map(self._is_known, _held_by(value)))
        return id(value) not in self._leading or id(value) in self._copies

    def _redirected(self, value: Any) -> Any:
        if id(value) not in self._leading:
            return value
        match value:
            case types.MethodType():
                return types.MethodType(self._redirected(value.__func__), self._redirected(value.__self__))
            case types.BuiltinMethodType():
                return getattr(self._redirected(value.__self__), value.__name__)
            case functools.partial():
                arguments = map(self._redirected, (value.func, *value.args))
                twin = functools.partial.__new__(type(value), *arguments, **self._table(value.keywords))
                twin.__dict__ = self._table(vars(value))
                return twin
            case tuple():
                return getattr(type(value), "_make", type(value))(list(map(self._redirected, value)))
            case weakref.ref():
                return weakref.ref(self._redirected(value()))
        return self._copies.get(id(value), value)

    def _table(self, table: dict[str, Any]) -> dict[str, Any]:
        """Returns a table with its values redirected, or the same one if that changes none."""
        moved = {name: self._redirected(each) for name, each in table.items() if id(each) in self._leading}
        return table | moved if moved else table

    def _blank_twin(self, function: types.FunctionType) -> types.FunctionType:
        """Returns a copy of a function that has empty places for what must be redirected."""
        leads = self._leading.__contains__
        cells = (self._cells[id(x)] if leads(id(own_attribute(x, CONTENTS))) else x for x in function.__closure__ or ())
        scope = function.__globals__
        if any(map(leads, map(id, _globals_of(function).values()))):
            scope = Overlay(scope)
        twin = types.FunctionType(function.__code__, scope, function.__name__, None, tuple(cells))
        twin.__qualname__, twin.__module__ = function.__qualname__, function.__module__
        return twin

    def _fill(self, twin: types.FunctionType, function: types.FunctionType) -> None:
        for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
            if new is not old:
                new.cell_contents = self._redirected(old.cell_contents)
        leading = {name: each for name, each in _globals_of(function).items() if id(each) in self._leading}
        twin.__globals__.update(self._table(leading))
        twin.__defaults__ = function.__defaults__ and tuple(map(self._redirected, function.__defaults__))
        twin.__kwdefaults__ = function.__kwdefaults__ and self._table(function.__kwdefaults__)
        twin.__dict__ = self._table(vars(function))


def _is_replaced(reached: Snapshot, path: Path) -> bool:
    """Returns whether the copy has a place of its own for a carrier that the memo has no twin of."""
    if not path or isinstance(reached.places[path], types.FunctionType) or not reached.is_inside(path[:-1]):
        return False
    return not isinstance(reached.places[path[:-1]], (set, frozenset, *_CARRIERS))


def _held_by(carrier: Any) -> list[Any]:
    match carrier:
        case types.FunctionType():
            tables = _globals_of(carrier), carrier.__kwdefaults__ or {}, vars(carrier)
            cells = (own_attribute(each, CONTENTS) for each in carrier.__closure__ or ())
            return [*cells, *(carrier.__defaults__ or ()), *(each for table in tables for each in table.values())]
        case types.MethodType():
            return [carrier.__func__, carrier.__self__]
        case types.BuiltinMethodType():
            return [carrier.__self__]
        case functools.partial():
            return [carrier.func, *carrier.args, *carrier.keywords.values()]
        case weakref.ref():
            return [carrier()]
    return list(carrier)


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the globals of a function that can be redirected. One that assigns any must keep its real globals."""
    code, scope = function.__code__, function.__globals__
    if is_installed(code.co_filename) or assigns_globals(code):
        return {}
    return {name: Overlay.holding(scope, name).get(name) for name in names_in(code).globals}
