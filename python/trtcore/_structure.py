"""The nesting around tensors in arguments and results: containers, dataclasses and plain objects."""

import collections
import dataclasses
import enum
import functools
import reprlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trtcore._errors import InputError, UnsupportedError
from trtcore._input import Input

_LEAF_TYPES = (torch.Tensor, Input, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE_TYPES = (type, enum.Enum, torch.nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
# Marks a class that was made for a loaded file, because the process lacked the one that the file names.
STAND_IN = "__trtcore_stand_in__"


@dataclasses.dataclass(frozen=True)
class Leaf:
    """The place of a tensor, or of a number that depends on the call."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """A value that was baked in."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Container:
    """`kind` is "sequence", "mapping" or "object", whose keys are positions, keys or attribute names."""

    kind: str
    type: type
    children: dict[Any, "Structure"]


Structure = Leaf | Constant | Container


def named_results(names: list[str]) -> Structure:
    """One tensor alone, or several in a dict."""
    return Leaf() if len(names) == 1 else Container("mapping", dict, dict.fromkeys(names, Leaf()))


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> list[str]:
    """The attributes that the class keeps outside a `__dict__`."""
    owners = (each for each in cls.__mro__ if "__slots__" in vars(each))
    return [name for each in owners for name, item in vars(each).items() if type(item) is types.MemberDescriptorType]


def _open(value: Any) -> tuple[str, Mapping[Any, Any]] | None:
    if isinstance(value, tuple | list):
        return "sequence", dict(enumerate(value))
    if isinstance(value, Mapping):
        return "mapping", value
    if isinstance(value, _OPAQUE_TYPES):
        return None
    if hasattr(value, "__dict__"):
        return "object", vars(value)
    if dataclasses.is_dataclass(value):
        return "object", {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def child_path(path: str, kind: str, key: Any) -> str:
    return f"{path}.{key}" if kind == "object" else f"{path}[{key!r}]"


def describe(value: Any, path: str, leaves: list[tuple[str, Any]], parents: tuple[int, ...] = ()) -> Structure:
    """The structure of `value`. Its leaves are appended to `leaves`, each with its path."""
    if isinstance(value, _LEAF_TYPES):
        leaves.append((path, value))
        return Leaf()
    opened = _open(value)
    if opened is None:
        return Constant(value.copy() if isinstance(value, np.ndarray) else value)
    if id(value) in parents:
        raise UnsupportedError(f"'{path}' contains itself; pass and return tensors in containers without cycles")
    kind, items = opened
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
    """A fresh value of this structure, around the next leaves."""
    if isinstance(structure, Leaf):
        return next(leaves)
    if isinstance(structure, Constant):
        return structure.value
    cls: Any = structure.type
    items = {key: rebuild(child, leaves) for key, child in structure.children.items()}
    if structure.kind == "sequence":
        return cls(*items.values()) if hasattr(cls, "_make") else cls(list(items.values()))
    if structure.kind == "mapping":
        if issubclass(cls, collections.defaultdict):
            return cls(None, items)
        return cls(**items) if dataclasses.is_dataclass(structure.type) else cls(items)
    instance = cls.__new__(cls)
    for name, item in items.items():
        object.__setattr__(instance, name, item)
    return instance


def match(structure: Structure, value: Any, path: str, tensors: list[torch.Tensor]) -> None:
    """Appends the tensors of an argument, or raises InputError if it has another structure."""
    if isinstance(structure, Leaf):
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"input '{path}' must be a tensor, but is {type(value).__name__}. Convert it with torch.as_tensor."
            )
        tensors.append(value)
    elif isinstance(structure, Constant):
        if not _same(structure.value, value):
            raise InputError(
                f"argument '{path}' was {_brief(structure.value)} when compiling and is baked in, but is now "
                f"{_brief(value)}. Pass the same value, or compile again with the new one."
            )
    else:
        kind, items = _open(value) or (None, {})
        other_class = kind == "object" and not _same_class(structure.type, type(value))
        if kind != structure.kind or other_class or set(items) != set(structure.children):
            raise InputError(
                f"argument '{path}' must be {_outline(structure.type, structure.kind, structure.children)}, but is "
                f"{_outline(type(value), kind, items)}. Pass it as when compiling, or compile again."
            )
        for key, child in structure.children.items():
            match(child, items[key], child_path(path, structure.kind, key), tensors)


def _same_class(baked: type, given: type) -> bool:
    return baked is given or (hasattr(baked, STAND_IN) and baked.__name__ == given.__name__)


def _same(baked: Any, value: Any) -> bool:
    if baked is value:
        return True
    if not _same_class(type(baked), type(value)):
        return False
    if isinstance(baked, enum.Enum):
        return bool(baked.value == value.value)
    if isinstance(baked, np.ndarray):
        return baked.dtype == value.dtype and np.array_equal(baked, value)
    return bool(baked == value or (baked != baked and value != value))


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, torch.Tensor) else reprlib.repr(value)


def _outline(cls: type, kind: str | None, items: Mapping[Any, Any]) -> str:
    if kind is None or issubclass(cls, torch.Tensor):
        return f"a {cls.__name__}"
    return f"a {cls.__name__} of {len(items)}" if kind == "sequence" else f"a {cls.__name__} with {list(items)}"
