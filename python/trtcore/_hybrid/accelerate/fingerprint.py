"""Describes all that a module's engines have baked in, in a form that can be compared between processes."""

import enum
import functools
import hashlib
import itertools
import numbers
import pathlib
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch

from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.boxes import ARRAYS, state_of
from trtcore._frontends.pytorch.state.code import is_installed, is_users_function
from trtcore._frontends.pytorch.state.holders import keys_of
from trtcore._frontends.pytorch.state.reachable import Reach, is_plain_data, name_of
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._spec.report import joined_path

# Maps the name of each thing that a module holds to a token, whose first letter is its kind.
# An attribute that is None or empty has the empty token, and compares like one that is absent.
Fingerprint = dict[str, str]
# A parameter or a buffer of a checkpoint, and any other tensor. Their tokens end with a space and a checksum.
WEIGHT, TENSOR = "w", "t"
# A number, a submodule, a text or an object of a module's own, and one inside such an object, as in a configuration.
NUMBER, MODULE, TEXT, NOTE = "n", "m", "x", "o"
# All the user's own code that a module reaches. Its name holds the release of Python, on which the token depends.
CODE = "c"
# Ends a token that may differ in another process although the module is the same, such as one of an address.
UNCOMPARABLE = "?"

_TABLES = ("__dict__", "_parameters", "_buffers", "_non_persistent_buffers_set")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_WRITTEN_OUT = (str, bytes, enum.Enum, slice, range, pathlib.PurePath, torch.device)


def name_at(path: Path) -> str:
    """Returns the name of a path. A key that is an object has its class's name, since its address would differ."""
    return name_of(tuple(key if isinstance(key, str | int) else _text_of(key) for key in path))


def attribute_at(path: Path) -> str:
    """Returns the name of the innermost attribute that a path leads through."""
    tables = [at for at, key in enumerate(path) if key in _TABLES]
    return name_at(path[: tables[-1] + 2] if tables else path)


def fingerprint_of(snapshot: Snapshot, checksums: Iterable[str]) -> Fingerprint:
    """Returns the fingerprint of a snapshot, given the checksums of its `tensors`."""
    by_tensor = dict(zip(map(id, snapshot.tensors), checksums, strict=True))
    found: Fingerprint = {}
    class_tokens: Any = functools.cache(lambda cls: (_methods_token(cls), _settings_token(cls, snapshot)))
    for path, value in snapshot.places.items():
        holder = snapshot.places.get(path[:-1])
        is_empty = value is None or (isinstance(value, dict | list | set) and not value)
        if is_empty and path[-2:-1] == ("__dict__",) and path[-1] not in _MODULE_INTERNALS:
            found[name_at(path)] = ""
        if (
            is_empty
            or (path and path[-1] in _TABLES)
            or isinstance(holder, set | frozenset)
            or "__class__" in path[-1:]
        ):
            continue
        if isinstance(value, torch.Tensor):
            token = f"{_tensor_kind(snapshot, path)}{value.dtype}{list(value.shape)} {by_tensor[id(value)]}"
        elif path[-1:] == ("_modules",):
            token = MODULE + _digest(list(value))
        elif len(path) > 1 and is_hook_table(path[-2]):
            token = NUMBER + _digest(_text_of(value))
        elif snapshot.reach[path] is Reach.OWNS or not callable(value) or _is_assigned(snapshot, path):
            token = _token(snapshot, path, value)
        else:
            continue
        name = name_at(_unnumbered(path))
        found[name] = found.get(name, "") + token
        if isinstance(value, dict) and snapshot.first_path(value) == path and not _is_internal_table(path):
            found |= _order_tokens(name, value)
        if is_plain_data(value) and not isinstance(value, set | frozenset):
            found[joined_path(name, "[numbers]")] = NUMBER + _digest(_items_of(value, texts=False))
        elif isinstance(value, torch.nn.Module):
            found[joined_path(name, "methods()")], found[joined_path(name, "class()")] = class_tokens(type(value))
    return found | {f"code for {sys.implementation.cache_tag}": _code_token(snapshot)}


def differences(old: Mapping[str, str], new: Mapping[str, str], caches: Set[str]) -> list[str]:
    """Returns the names whose tokens differ, except those of the attributes `caches` and their contents."""
    inside = tuple(f"{each}." for each in caches)
    names = (name for name in {**old, **new} if old.get(name, "") != new.get(name, ""))
    return [name for name in names if name not in caches and not name.startswith(inside)]


def kinds_at(name: str, *fingerprints: Mapping[str, str]) -> set[str]:
    """Returns the kinds that a name has in these fingerprints, with "" where it is absent."""
    return {each.get(name, "")[:1] for each in fingerprints}


def form_in(token: str) -> str:
    """Returns a tensor's token without its checksum."""
    return token.rpartition(" ")[0]


def bases_of(cls: type) -> list[type]:
    """Returns the class of a module and its bases, without those that every module has."""
    return [each for each in cls.__mro__ if each not in torch.nn.Module.__mro__]


def _is_internal_table(path: Path) -> bool:
    return bool(path) and path[-1] in _MODULE_INTERNALS


def _order_tokens(name: str, mapping: dict[Any, Any]) -> Fingerprint:
    """Returns tokens for the order of a dict. A key that is added at the end changes none of the others' tokens."""
    keys = list(map(_text_of, keys_of(mapping)))
    if is_plain_data(mapping):
        return {joined_path(name, "[order]"): NOTE + _digest(keys)}
    return {joined_path(name, f"{key}.[after]"): NOTE + _digest(x) for x, key in itertools.pairwise([None, *keys])}


def _code_token(snapshot: Snapshot) -> str:
    functions = ((path, x) for path, x in snapshot.places.items() if is_users_function(x))
    named = {(name_at(at) if snapshot.reach[at] is Reach.OWNS else "", _text_of(x)) for at, x in functions}
    return CODE + _digest(sorted(named))


def _methods_token(cls: Any) -> str:
    members = ((name, member) for base in bases_of(cls) for name, member in vars(base).items())
    codes = ((name, getattr(x, "fget", None) or getattr(x, "__func__", x)) for name, x in members if _is_method(x))
    return TEXT + _digest(sorted(f"{name} {_text_of(code)}" for name, code in codes))


def _settings_token(cls: Any, snapshot: Snapshot) -> str:
    """Returns a token for the plain attributes of a class that code reads, which an installed package has too."""
    members = ((name, x) for base in bases_of(cls) for name, x in vars(base).items() if not name.startswith("__"))
    plain = [(name, x) for name, x in members if isinstance(x, bool | int | float | str) and snapshot.uses(name)]
    return NUMBER + _digest(sorted(plain, key=repr)) if plain else ""


def _is_method(member: Any) -> bool:
    return isinstance(member, types.FunctionType | property | staticmethod | classmethod | functools.partialmethod)


def is_hook_table(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(("_forward_hooks", "_forward_pre_hooks"))


def _unnumbered(path: Path) -> Path:
    """Returns a path without the numbers of its hooks, which count all the hooks of a process."""
    return tuple("hook" if at and is_hook_table(path[at - 1]) else key for at, key in enumerate(path))


def _is_assigned(snapshot: Snapshot, path: Path) -> bool:
    """Says whether code is a hook or a global, rather than a member of a class, which differs between releases."""
    return snapshot.reach[path] is Reach.CALLS_BACK or not isinstance(snapshot.places.get(path[:-1]), type)


def _tensor_kind(snapshot: Snapshot, path: Path) -> str:
    if path[-2:-1] == ("_buffers",):
        return TENSOR if path[-1] in snapshot.places.get((*path[:-2], "_non_persistent_buffers_set"), ()) else WEIGHT
    return WEIGHT if path[-2:-1] == ("_parameters",) else TENSOR


def _token(snapshot: Snapshot, path: Path, value: Any) -> str:
    first = snapshot.first_path(value)
    is_code = isinstance(value, type | types.FunctionType | types.ModuleType)
    alias = "" if first in (None, path) or is_code or isinstance(value, tuple) else f"={name_at(first or ())}"
    if isinstance(value, torch.nn.Module):
        return MODULE + type(value).__name__ + alias
    if isinstance(value, numbers.Number | np.generic):
        return NUMBER + repr(value)
    if isinstance(value, ARRAYS):
        return NUMBER + _digest((getattr(value, "shape", ()), state_of(value)))
    is_comparable = True
    if isinstance(value, set | frozenset):
        text = str(sorted(map(_text_of, value)))
    elif is_plain_data(value):
        text = _items_of(value, texts=True)
    elif type(value) in (list, tuple) and all(isinstance(each, str | int | float) for each in value):
        text = _text_of(tuple(value))  # since JSON makes a list of a tuple
    else:
        is_opened = first is not None and (isinstance(value, dict | list | tuple) or hasattr(value, "__dict__"))
        is_named = is_opened or callable(value) or isinstance(value, (*_WRITTEN_OUT, torch.dtype))
        text = _text_of(value) + (alias if is_named else str(id(value)))
        is_comparable = is_named and not _varies_between_processes(value, snapshot.reach[path])
    holders = (snapshot.places.get(path[:at]) for at in reversed(range(len(path))))
    owner = next((each for each in holders if type(each).__module__ not in ("builtins", "collections")), None)
    is_note = snapshot.reach[path] is Reach.OWNS and not isinstance(owner, torch.nn.Module)
    return (NOTE if is_note else TEXT) + _digest(text) + ("" if is_comparable else UNCOMPARABLE)


def _varies_between_processes(value: Any, reach: Reach) -> bool:
    """Says whether this is a device, bytecode, or code that a library names, which differs between its releases."""
    if reach is not Reach.OWNS and (callable(value) or isinstance(value, types.ModuleType)):
        return True
    is_lambda = isinstance(value, types.FunctionType) and value.__name__ == "<lambda>"
    return is_lambda or is_users_function(value) or isinstance(value, torch.device)


def _items_of(data: Any, texts: bool) -> str:
    """Returns the texts in a long container of plain values, or else its other values, with their keys."""
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return str(sorted(repr(each) for each in items if isinstance(each[1], str) == texts and each[1] is not None))


def _text_of(value: Any) -> str:
    if isinstance(value, (*_WRITTEN_OUT, int, float, torch.dtype)):
        return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)
    if isinstance(value, types.FunctionType):
        code = value.__code__
        if is_installed(code.co_filename) and value.__name__ != "<lambda>":
            return f"{value.__module__} {value.__qualname__}"
        constants = [each for each in code.co_consts if not isinstance(each, types.CodeType | frozenset)]
        return f"{value.__qualname__} {code.co_code!r} {code.co_names} {constants}"
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if type(value) is tuple:
        return str(list(map(_text_of, value)))
    return type(value).__name__


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:12]
