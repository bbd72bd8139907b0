"""Describes the nesting around the tensors in arguments and results: containers, dataclasses and plain objects."""

import collections
import copy
import dataclasses
import enum
import functools
import math
import reprlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._spec.input import Input

_LEAF_TYPES = (torch.Tensor, Input, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE_TYPES = (type, enum.Enum, torch.nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
# Baked-in values of these types can be changed in place, so they are copied when stored and when handed out.
_MUTABLE_TYPES = (np.ndarray, set, bytearray)
# Marks a stand-in class, which is made when a loaded file names a class that this process lacks.
STAND_IN = "__trtcore_stand_in__"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """A position in a structure that holds a tensor, or a number that depends on the call."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that was baked in."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Container:
    """A value that holds other values.

    `kind` is "sequence", "mapping" or "object", and the keys of `children` are then positions, keys or attribute names.
    The children of a deque end with the key "maxlen".
    """

    kind: str
    type: type
    children: dict[Any, "Structure"]


Structure = Leaf | Constant | Container


def named_results(names: list[str]) -> Structure:
    """Returns the structure of a result with these outputs: a bare tensor for one, or a dict for several."""
    return Leaf() if len(names) == 1 else Container("mapping", dict, dict.fromkeys(names, Leaf()))


def slots_of(cls: type) -> list[str]:
    """Returns the names of the attributes that a class keeps in `__slots__`."""
    return _slots_of(cls)


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: Any) -> list[str]:
    owners = (each for each in cls.__mro__ if "__slots__" in vars(each))
    return [name for each in owners for name, item in vars(each).items() if type(item) is types.MemberDescriptorType]


def opened(value: Any) -> tuple[str, Mapping[Any, Any]] | None:
    """Returns the kind and the items of a container, or None for any other value."""
    if isinstance(value, collections.deque):
        return "sequence", {**dict(enumerate(value)), "maxlen": value.maxlen}
    if isinstance(value, tuple | list):
        return "sequence", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "mapping", value
    if isinstance(value, (*_OPAQUE_TYPES, *_LEAF_TYPES)):
        return None
    if hasattr(value, "__dict__") and not slots_of(type(value)):
        return "object", vars(value)
    # Paths, fractions and other hashable values with slots can be compared as they are, so they are not opened.
    if dataclasses.is_dataclass(value) or (slots_of(type(value)) and type(value).__hash__ in (None, object.__hash__)):
        slots = {name: getattr(value, name) for name in slots_of(type(value)) if hasattr(value, name)}
        return "object", getattr(value, "__dict__", {}) | slots
    return ("object", vars(value)) if hasattr(value, "__dict__") else None


def child_path(path: str, kind: str, key: Any) -> str:
    return f"{path}.{key}" if kind == "object" else f"{path}[{key!r}]"


def describe(value: Any, path: str, leaves: list[tuple[str, Any]], parents: tuple[int, ...] = ()) -> Structure:
    """Returns the structure of `value`, and appends its leaves to `leaves`, each with its path."""
    if isinstance(value, _LEAF_TYPES):
        leaves.append((path, value))
        return Leaf()
    if (contents := opened(value)) is None:
        return Constant(_unshared(value))
    if id(value) in parents:
        raise UnsupportedError(f"'{path}' contains itself; pass and return tensors in containers without cycles")
    kind, items = contents
    inner = (*parents, id(value))
    children = {key: describe(item, child_path(path, kind, key), leaves, inner) for key, item in items.items()}
    return Container(kind, type(value), children)


def leaf_paths(structure: Structure, path: str) -> Iterator[str]:
    if isinstance(structure, Leaf):
        yield path
    elif isinstance(structure, Container):
        for key, child in structure.children.items():
            yield from leaf_paths(child, child_path(path, structure.kind, key))


def rebuild(structure: Structure, leaves: Iterator[Any]) -> Any:
    """Builds a new value of this structure, taking its leaves from the iterator."""
    if isinstance(structure, Leaf):
        return next(leaves)
    if isinstance(structure, Constant):
        return _unshared(structure.value)
    items = {key: rebuild(child, leaves) for key, child in structure.children.items()}
    return _built(structure.kind, structure.type, items)


def mapped(value: Any, swap: Callable[[Any], Any], arrange: Callable[[dict[Any, Any]], Any] = dict) -> Any:
    """Returns a copy of a nested value in which each part is replaced by `swap(part)`.

    A container that `swap` returns unchanged is opened and mapped in turn. `arrange` may reorder each mapping's items.
    """
    if (swapped := swap(value)) is not value or (contents := opened(value)) is None:
        return swapped
    kind, items = contents[0], {key: mapped(item, swap, arrange) for key, item in contents[1].items()}
    return _built(kind, type(value), arrange(items) if kind == "mapping" else items)


def within(structure: Structure) -> Iterator[Structure]:
    """Yields the structure and every structure nested in it."""
    yield structure
    for child in structure.children.values() if isinstance(structure, Container) else ():
        yield from within(child)


def _unshared(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, _MUTABLE_TYPES) else value


def _built(kind: str, cls: Any, items: dict[Any, Any]) -> Any:
    if kind == "sequence":
        if issubclass(cls, collections.deque):
            *elements, maxlen = items.values()
            return cls(elements, maxlen)
        return cls(*items.values()) if hasattr(cls, "_make") else cls(list(items.values()))
    if kind == "mapping":
        if issubclass(cls, collections.defaultdict):
            return cls(None, items)
        return cls(**items) if hasattr(cls, "__dataclass_fields__") else cls(items)
    instance = cls.__new__(cls)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def match(structure: Structure, value: Any, path: str, tensors: list[torch.Tensor], ordered: bool = False) -> None:
    """Appends an argument's tensors to `tensors`, or raises InputError if it does not have this structure.

    With `ordered`, the keys of a mapping must also come in the same order.
    """
    if isinstance(structure, Leaf):
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"input '{path}' must be a tensor, but is {type(value).__name__}. Convert it with torch.as_tensor."
            )
        tensors.append(value)
    elif isinstance(structure, Constant):
        if not same_value(structure.value, value):
            raise InputError(
                f"argument '{path}' was {_brief(structure.value)} when compiling and is baked in, but is now "
                f"{_brief(value)}. Pass the same value, or compile again with the new one."
            )
    else:
        kind, items = opened(value) or (None, {})
        other_class = kind == "object" and not _same_class(structure.type, type(value))
        if kind != structure.kind or other_class or set(items) != set(structure.children):
            raise InputError(
                f"argument '{path}' must be {_outline(structure.type, structure.kind, structure.children)}, but is "
                f"{_outline(type(value), kind, items)}. Pass it as when compiling, or compile again."
            )
        if ordered and kind == "mapping":
            require_order(f"the keys of '{path}'", list(structure.children), list(items))
        for key, child in structure.children.items():
            match(child, items[key], child_path(path, structure.kind, key), tensors, ordered)


def require_order(what: str, compiled: list[Any], given: list[Any]) -> None:
    if given != compiled:
        raise InputError(
            f"the model's result depends on the order of {what}, which was {compiled} when compiling and is now "
            f"{given}. Pass them in that order, or compile again."
        )


def _same_class(baked: type, given: type) -> bool:
    return baked is given or (hasattr(baked, STAND_IN) and baked.__name__ == given.__name__)


def same_value(baked: Any, value: Any) -> bool:
    """Says whether a value equals a baked-in one exactly: the types must match, NaN equals NaN, and -0.0 is not 0.0."""
    if baked is value:
        return True
    if not _same_class(type(baked), type(value)):
        return False
    if isinstance(baked, enum.Enum):
        return bool(baked.value == value.value)
    if isinstance(baked, np.ndarray):
        return (baked.dtype, baked.shape, baked.tobytes()) == (value.dtype, value.shape, value.tobytes())
    if isinstance(baked, torch.Tensor):  # a parameter's default
        return (baked.dtype, baked.device) == (value.dtype, value.device) and torch.equal(baked, value)
    if isinstance(baked, float | np.floating) and baked == value:
        return math.copysign(1, baked) == math.copysign(1, value)
    return bool(baked == value or (baked != baked and value != value))


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)


def _outline(cls: type, kind: str | None, items: Mapping[Any, Any]) -> str:
    if kind is None or issubclass(cls, torch.Tensor):
        return f"a {cls.__name__}"
    count = sum(isinstance(key, int) for key in items)
    return f"a {cls.__name__} of {count}" if kind == "sequence" else f"a {cls.__name__} with {list(items)}"
