"""Names classes and functions in saved files, and finds them again without importing the user's code."""

import collections
import contextlib
import enum
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from trtcore._spec.assignments import Assignments, Given
from trtcore._spec.structure import STAND_IN

# Importing runs code, so it is done for these libraries alone.
_IMPORTED = ("collections", "torch", "torchvision", "transformers", "diffusers")
# The names of trtcore's own classes in files do not depend on where the package keeps them.
_OWN = {"trtcore:Assignments": Assignments, "trtcore:Given": Given}
_BASES: dict[str, Any] = {
    "sequence": (tuple, list, collections.deque),
    "mapping": (dict, collections.UserDict),
    "object": object,
}


def name_of(thing: Any) -> str:
    own = next((name for name, cls in _OWN.items() if cls is thing), None)
    return own or f"{thing.__module__}:{thing.__qualname__}"


def look_up(name: str) -> Any:
    """Returns the class or function that `name_of` gave this name, or None if this process does not have it."""
    if name in _OWN:
        return _OWN[name]
    module, _, path = name.partition(":")
    if module.partition(".")[0] in _IMPORTED and "__main__" not in module:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def container_class(name: str, kind: str, fields: list[str] | None) -> type:
    """Returns the container class of this name, or a stand-in if this process has none that fits.

    `fields` lists the fields of a named tuple, and is None for any other class.
    """
    found = look_up(name)
    fits = isinstance(found, type) and issubclass(found, _BASES[kind]) and not hasattr(found, "__del__")
    if fits and fields == fields_of(found):
        return found
    module, _, path = name.partition(":")
    plain = {"sequence": tuple, "mapping": _Record, "object": _Object}[kind]
    base = plain if fields is None else collections.namedtuple("Fields", fields, rename=True)
    return type(path.rpartition(".")[2], (base,), {"__module__": module, "__qualname__": path, STAND_IN: True})


def fields_of(cls: type) -> list[str] | None:
    return list(cls._fields) if hasattr(cls, "_make") else None  # type: ignore[attr-defined]


def enum_member(name: str, member: str, value: Any) -> enum.Enum:
    """Returns the member of the named enum that has this value, or a stand-in if this process lacks it."""
    found = look_up(name)
    if isinstance(found, enum.EnumMeta):
        with contextlib.suppress(ValueError):
            return found(value)
    module, _, path = name.partition(":")
    stand_in: Any = enum.Enum(path.rpartition(".")[2], {member: value}, module=module, qualname=path)  # type: ignore[misc]
    setattr(stand_in, STAND_IN, True)
    return stand_in[member]


class _Record(dict[Any, Any]):
    """A stand-in mapping whose items can also be read as attributes, as in the outputs of most models."""

    def __getattr__(self: Mapping[Any, Any], name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Object:
    """A stand-in for a plain object or dataclass whose class this process lacks."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
