"""Reads and writes the attributes and the items of any object, without running code of the user's."""

import collections
import contextlib
import contextvars
import functools
import json
import os
import sys
import threading
import weakref
from collections.abc import Collection, Iterable
from typing import Any

from trtcore._frontends.pytorch.state.code import spelled_from


class Environment:
    """The variables of `os.environ` whose names code could put together from some words.

    If the code `searches` the environment, a word in capitals may be only a part of a name, such as "APP_". The
    variables are read and set as one text, like a context variable.
    """

    def __init__(self, words: Collection[str], searches: bool) -> None:
        is_spelled, parts = spelled_from(words), [x for x in words if searches and x.isupper() and len(x) > 2]
        self._is_watched = functools.cache(lambda name: is_spelled(name) or any(each in name for each in parts))

    def get(self) -> str:
        # Values are compared by identity.
        return sys.intern(json.dumps({name: os.getenv(name) for name in self._names()}))

    def set(self, text: str) -> None:
        values = json.loads(text)
        for name in self._names() - values.keys():
            del os.environ[name]
        os.environ.update(values)

    def _names(self) -> list[str]:
        return sorted(filter(self._is_watched, os.environ))


class Overlay(dict[str, Any]):
    """The globals of a function in which a few names have other values. All others are read from the real globals."""

    def __init__(self, real: dict[str, Any]) -> None:
        # Python reads names such as `__builtins__` directly.
        super().__init__({name: each for name, each in real.items() if name.startswith("__")})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]

    @staticmethod
    def holding(scope: dict[str, Any], name: str) -> dict[str, Any]:
        """Returns the table from which a function with these globals reads a name."""
        return Overlay.holding(scope._real, name) if isinstance(scope, Overlay) and name not in scope else scope


_VARIABLES = (contextvars.ContextVar, Environment)
# These lead to what belongs to another object or to a thread, and have no attributes through which to get there.
INDIRECT = (weakref.ref, threading.local, *_VARIABLES)
# The name under which `own_attribute` gives the value of a weak reference or a variable.
CONTENTS = "cell_contents"
ABSENT = object()


def own_attribute(holder: Any, name: str) -> Any:
    """Returns an attribute, or `ABSENT`, without running a `__getattr__` of the user's."""
    if isinstance(holder, type):
        return vars(holder).get(name, ABSENT)
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the latter is an empty cell
        return _indirectly(holder, name) if isinstance(holder, INDIRECT) else ABSENT


def _indirectly(holder: Any, name: str) -> Any:
    if isinstance(holder, threading.local):
        return threading.local.__getattribute__(holder, name) if name == "__dict__" else ABSENT
    if name != CONTENTS:
        return ABSENT
    try:
        return weakref.ref.__call__(holder) if isinstance(holder, weakref.ref) else holder.get()
    except LookupError:
        return ABSENT


def reference_behind(proxy: Any) -> Any:
    """Returns a weak reference to what a weak proxy stands for, or None if that is gone."""
    with contextlib.suppress(ReferenceError):
        return weakref.ref(proxy.__repr__.__self__)
    return None


def assign(holder: Any, name: str, value: Any) -> None:
    """Sets an attribute to what `own_attribute` gave."""
    base: Any = type if isinstance(holder, type) else object
    if isinstance(holder, INDIRECT):
        # Only a variable can be given another value, and no context variable can be made unset again.
        if isinstance(holder, _VARIABLES) and value is not ABSENT:
            holder.set(value)
    elif value is ABSENT:
        base.__delattr__(holder, name)
    else:
        base.__setattr__(holder, name, value)


def identity_of(value: Any) -> int:
    """Returns the id of the object that a value stands for. An integer may be such an id itself."""
    return value if type(value) is int else id(value)


def keys_in(tables: Iterable[Iterable[Any]]) -> list[Any]:
    """Returns the keys of some tables. A tuple gives its items, and a weak reference its referent."""
    parts = (part for each in tables for key in list(each) for part in (key if type(key) is tuple else (key,)))
    return [each() if isinstance(each, weakref.ref) else each for each in parts]


def keys_of(mapping: dict[Any, Any]) -> list[Any]:
    """Returns the keys of a dict in their order."""
    return list(_base_of(mapping).keys(mapping))


def items_of(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Returns a plain copy of a dict."""
    return dict(_base_of(mapping).items(mapping))


def _base_of(mapping: dict[Any, Any]) -> Any:
    """Returns the class through which to read a dict, since a subclass may load its items when they are asked for."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def differs(live: Any, saved: Any) -> bool:
    """Returns whether a container holds other objects than its copy, or holds them in another order."""
    if isinstance(saved, dict):
        return keys_of(live) != list(saved) or any(dict.get(live, key) is not value for key, value in saved.items())
    return live != saved if isinstance(saved, set) else [*map(id, live)] != [*map(id, saved)]


def new_entries(live: dict[Any, Any], saved: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the entries in which a dict differs from its copy, with `ABSENT` for one that is gone."""
    now = dict.fromkeys(saved, ABSENT) | items_of(live)
    return {key: item for key, item in now.items() if item is not saved.get(key, ABSENT)}


def restore_items(live: Any, saved: Any) -> None:
    """Restores a container's contents. A dict is not cleared first, since other threads may be reading it."""
    if not isinstance(saved, dict):
        live.clear()
        (live.update if isinstance(saved, set) else live.extend)(saved)
        return
    base = _base_of(live)
    stays = [key for key in base.keys(live) if key in saved]
    for key in [key for key in base.keys(live) if key not in saved or stays != list(saved)]:
        base.__delitem__(live, key)
    for key, value in saved.items():
        base.__setitem__(live, key, value)


def remove_item(live: Any, item: Any) -> bool:
    """Takes an object out of a list, a set or a deque, and returns whether it was still there."""
    with contextlib.suppress(LookupError, ValueError):
        if isinstance(live, set):
            live.remove(item)
        else:
            del live[[*map(id, live)].index(id(item))]
        return True
    return False


def restore_entry(live: dict[Any, Any], key: Any, value: Any) -> None:
    """Gives a key of a dict its earlier value, which may be `ABSENT`."""
    with contextlib.suppress(KeyError):  # another thread has removed it
        if value is ABSENT:
            _base_of(live).__delitem__(live, key)
        else:
            _base_of(live).__setitem__(live, key, value)
