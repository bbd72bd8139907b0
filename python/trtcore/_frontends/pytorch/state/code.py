"""Finds the attributes and the globals that a function's code names."""

import dataclasses
import dis
import functools
import itertools
import os
import site
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from trtcore._base.errors import is_library_file

_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_INSTALLED = ("<frozen ", *(os.path.join(each, "") for each in _FOLDERS))
_ADDING = {"add", "append", "appendleft", "extend", "extendleft", "insert", "setdefault", "update"}
_CHANGING = _ADDING | {"clear", "discard", "move_to_end", "pop", "popitem", "popleft", "remove", "rotate", "sort"}


@dataclasses.dataclass(frozen=True)
class Names:
    """The attribute names and the global names that a function uses."""

    attributes: frozenset[str]
    globals: frozenset[str]


def is_installed(file: str) -> bool:
    """Returns whether a file comes with Python or with an installed package.

    The globals of such a file are caches and registries, and not a model's state.
    """
    return file.startswith(_INSTALLED) or is_library_file(file)


def is_users_function(value: Any) -> bool:
    """Returns whether a value is a function that the user wrote."""
    if not isinstance(value, types.FunctionType):
        return False
    # The methods that `dataclass` writes have no file.
    is_generated = value.__code__.co_filename == "<string>" and value.__name__.startswith("__")
    return not is_generated and not is_installed(value.__code__.co_filename)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Returns the names that a function uses, including those of the functions that it defines."""
    if is_library_file(code.co_filename):
        return Names(frozenset(), frozenset())
    parts = list(_with_inner(code))
    names = frozenset(name for part in parts for name in part.co_names)
    if is_installed(code.co_filename):
        return Names(names, names)
    instructions = (each for part in parts for each in dis.get_instructions(part))
    return Names(names, frozenset(each.argval for each in instructions if each.opname.endswith("_GLOBAL")))


def words_in(*codes: types.CodeType) -> set[str]:
    """Returns all by which functions could look up an attribute: their names, and their texts, as for `getattr`."""
    parts = (part for code in codes for part in _with_inner(code))
    return {word for part in parts for word in (*part.co_names, *part.co_consts) if isinstance(word, str)}


@functools.lru_cache(maxsize=4096)
def changed_by(code: types.CodeType) -> frozenset[str]:
    """Returns the attributes that a function assigns. If it changes any container, that is all which it names."""
    if is_library_file(code.co_filename):
        return frozenset()
    words, steps = words_in(code), [each for part in _with_inner(code) for each in dis.get_instructions(part)]
    if words & _CHANGING or any(each.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for each in steps):
        return frozenset(words)
    return frozenset(words & {"setattr"} | {x.argval for x in steps if x.opname in ("STORE_ATTR", "DELETE_ATTR")})


def may_consume(code: types.CodeType, name: str, is_queue: bool) -> bool:
    """Returns whether a function may use up the items of a queue or a sequence, and not just keep a window in it."""
    words, taking = names_in(code).attributes, {"get", "get_nowait"} if is_queue else {"pop", "popleft"}
    if words.isdisjoint(taking) or (name not in words and name not in code.co_freevars):
        return False
    steps = itertools.pairwise(each for part in _with_inner(code) for each in dis.get_instructions(part))
    following = [after for step, after in steps if step.argval == name]
    methods = {each.argval for each in following if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if is_queue:
        return bool(methods & taking) or any(each.opname.startswith("STORE_FAST") for each in following)
    return bool(methods & taking) and not methods & _ADDING


@functools.lru_cache(maxsize=4096)
def compares_identities(code: types.CodeType) -> bool:
    """Returns whether a function may ask if two tensors are the same one, or share their memory."""
    if is_library_file(code.co_filename):
        return False
    for part in _with_inner(code):
        # Reading the bytes is much faster than `dis.get_instructions`.
        steps = [name for each in part.co_code[::2] if (name := dis.opname[each]) not in ("CACHE", "EXTENDED_ARG")]
        compared = {operand for operand, step in itertools.pairwise(steps) if step == "IS_OP"}
        if compared - {"LOAD_CONST", "LOAD_GLOBAL"} or not {"id", "data_ptr", "is_set_to"}.isdisjoint(part.co_names):
            return True
    return False


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
