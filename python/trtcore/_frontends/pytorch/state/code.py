"""Finds the attributes and the globals that a function's code names."""

import dataclasses
import dis
import functools
import itertools
import os
import re
import site
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trtcore._base.errors import is_library_file

_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_INSTALLED = ("<frozen ", *(os.path.join(each, "") for each in _FOLDERS))
ADDING = {"add", "append", "appendleft", "extend", "extendleft", "insert", "setdefault", "update"}
_CHANGING = ADDING | {"clear", "discard", "move_to_end", "pop", "popitem", "popleft", "remove", "rotate", "sort"}

_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_AFTER_A_KEY = ("CALL", "LOAD_CONST", "LOAD_SMALL_INT", "PRECALL")


@dataclasses.dataclass(frozen=True)
class Names:
    """The attribute names and the global names that a function uses."""

    attributes: frozenset[str]
    globals: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Access:
    """A place where code reads a variable or an attribute, with the further attributes that it takes from that."""

    # The name of what the attribute is taken from, which may be empty, or None for a variable.
    owner: str | None = None
    attributes: tuple[str, ...] = ()
    is_called: bool = False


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
    return texts_in(*codes).union(*(part.co_names for code in codes for part in _with_inner(code)))


def texts_in(*codes: types.CodeType) -> set[str]:
    constants = [each for code in codes for part in _with_inner(code) for each in part.co_consts]
    for each in constants:
        constants += each if isinstance(each, tuple | frozenset) else ()
    return {each for each in constants if isinstance(each, str)}


@functools.lru_cache(maxsize=4096)
def changed_by(code: types.CodeType) -> frozenset[str]:
    """Returns the attributes that a function assigns. If it changes any container, that is all which it names."""
    if is_library_file(code.co_filename):
        return frozenset()
    words, steps = words_in(code), _instructions(code)
    if words & _CHANGING or any(each.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR") for each in steps):
        return frozenset((*words, *code.co_freevars))
    return frozenset(words & {"setattr"} | {x.argval for x in steps if x.opname in ("STORE_ATTR", "DELETE_ATTR")})


@functools.lru_cache(maxsize=4096)
def written_names(code: types.CodeType) -> frozenset[str]:
    """Returns the attributes that a function assigns, or changes by a subscript or by a method such as `add_`."""
    steps = _instructions(code)
    subscripted = (x for x, store in zip(steps, steps[2:], strict=False) if store.opname == "STORE_SUBSCR")
    names = {each.argval for each in subscripted if each.opname == "LOAD_ATTR"}
    for step, after in itertools.pairwise(steps):
        if after.opname in ("STORE_ATTR", "DELETE_ATTR"):
            names.add(after.argval)
        elif step.opname == "LOAD_ATTR" and after.opname in _OF_ATTRIBUTES:
            names |= {step.argval} if after.argval in _CHANGING or re.fullmatch(".*[^_]_", after.argval) else set()
    return frozenset(names)


def assigns_globals(code: types.CodeType) -> bool:
    return any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in _instructions(code))


def accesses_of(name: str, code: types.CodeType) -> Iterator[Access]:
    """Yields each place where a function reads a global, a variable of its closure or an attribute of this name."""
    steps = _instructions(code) if name in names_in(code).attributes or name in code.co_freevars else []
    for at, step in enumerate(steps):
        if step.argval == name and step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", *_OF_ATTRIBUTES):
            chain = [step, *itertools.takewhile(_takes_attribute, steps[at + 1 :])]
            owner = _operands(steps[at - 1])[-1] if _takes_attribute(step) else None
            is_called = chain[-1].opname == "LOAD_METHOD" or "NULL" in chain[-1].argrepr
            yield Access(owner, tuple(each.argval for each in chain[1:]), is_called)


def _takes_attribute(step: dis.Instruction) -> bool:
    return step.opname in _OF_ATTRIBUTES


def methods_of(name: str, code: types.CodeType) -> set[str]:
    """Returns the methods that a function calls on what it knows by a name, or on a local that it sets to that."""
    if name not in names_in(code).attributes and name not in code.co_freevars:
        return set()
    aliases, methods = {name}, set()
    for step, after in itertools.pairwise(_instructions(code)):
        if step.opname.startswith(("LOAD", "STORE_FAST_LOAD")) and _operands(step)[-1] in aliases:
            aliases |= set(_operands(after)[:1] if after.opname.startswith("STORE_FAST") else ())
            methods |= {after.argval} if _takes_attribute(after) else set()
    return methods


def single_words(*values: Any) -> set[str]:
    """Returns the texts among some values, without prose such as a docstring, which would spell nearly any name."""
    return {each for each in values if isinstance(each, str) and " " not in each}


def spelled_from(words: Iterable[str]) -> Callable[[str], bool]:
    """Returns a test of whether code could put a name together from some words, as in `f"APP_{key.upper()}"`."""
    known = _syllables(" ".join(words))
    return lambda name: set() < _syllables(name) <= known


def _syllables(text: str) -> set[str]:
    return set(re.findall("[a-z]+", text.lower()))


@functools.lru_cache(maxsize=4096)
def computes_keys(name: str, code: types.CodeType) -> bool:
    """Returns whether a function does more with the table of this name than to look up constants in it."""
    steps = _instructions(code)
    loads = (at for at, x in enumerate(steps) if x.opname.startswith("LOAD") and x.opname != "LOAD_CONST")
    return not all(_looks_up_constant(steps[at + 1 :]) for at in loads if _operands(steps[at])[-1] == name)


def _looks_up_constant(steps: Sequence[dis.Instruction]) -> bool:
    """Returns whether some steps begin with `["key"]`, `.get("key")` or `.get("key", 0)`."""
    if steps[0].argval == "get":
        return steps[1].opname == "LOAD_CONST" and steps[2].opname.startswith(_AFTER_A_KEY)
    return steps[0].opname == "LOAD_CONST" and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [each for part in _with_inner(code) for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]


def _operands(step: dis.Instruction) -> list[str]:
    """Returns the names in an instruction. From Python 3.13 on, one may stand for two steps."""
    return step.argrepr.split(", ") if "FAST" in step.opname else [str(step.argval)]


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
