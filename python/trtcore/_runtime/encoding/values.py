"""Writes baked-in values, structures and call forms as JSON, and reads them back."""

import contextlib
import dataclasses
import enum
import math
import pathlib
import reprlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trtcore._base.errors import LoadError, UnsupportedError
from trtcore._runtime.encoding.classes import container_class, enum_member, fields_of, look_up, name_of
from trtcore._spec.call import CallForm
from trtcore._spec.structure import Constant, Container, Leaf, Structure, child_path, describe, rebuild

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


@dataclasses.dataclass(frozen=True, eq=False)
class _Unavailable:
    """A placeholder for a saved value that this process does not have. It equals no other value."""

    text: str

    def __repr__(self) -> str:
        return self.text


def encode(value: Any, special: Callable[[Any], Any] = lambda value: None) -> Any:
    """Converts a value to JSON data. A type that JSON lacks becomes an object with one key, which is its tag.

    `special` is asked first about every value, and may return that object itself.
    """

    def each(items: Any) -> list[Any]:
        return [encode(item, special) for item in items]

    if (tagged := special(value)) is not None:
        return tagged
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    for tag, cls in _COLLECTIONS.items():
        if type(value) is cls:
            return {tag: each(value)}
    match value:
        case enum.Enum():
            return {"enum": [name_of(type(value)), str(value.name), encode(value.value)]}
        case np.ndarray() | np.generic() if value.dtype.kind in "biufcSU":
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [value.dtype.str, shape, value.tobytes().hex()]}
        case list():
            return each(value)
        case dict():
            return {"dict": [each(item) for item in value.items()]}
        case float():
            return {"float": repr(float(value))}
        case complex():
            return {"complex": each((value.real, value.imag))}
        case bytes():
            return {"bytes": value.hex()}
        case slice() | range():
            return {type(value).__name__: each((value.start, value.stop, value.step))}
        case types.EllipsisType():
            return {"ellipsis": None}
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {"torch": str(value).removeprefix("torch.")}
        case torch.device():
            return {"device": str(value)}
        case pathlib.Path():
            return {"path": str(value)}
        case type() | types.FunctionType() | types.BuiltinFunctionType() if look_up(name_of(value)) is value:
            return {"named": name_of(value)}
        case _Unavailable():
            return {"unavailable": value.text}
    raise UnsupportedError(f"{reprlib.repr(value)}, a {type(value).__name__}, has no form in a file")


def decode(data: Any, special: dict[str, Callable[[Any], Any]] | None = None) -> Any:
    """Rebuilds a value from the result of `encode`. `special` maps tags to functions that read them."""
    if isinstance(data, list):
        return [decode(item, special) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    read = (special or {}).get(tag) or _COLLECTIONS.get(tag) or _READERS[tag]
    return read(spelled_out(decode(content, special)))


def spelled_out(parts: Any) -> Any:
    """Returns `parts`, but refuses a range in the place of a list, since its few bytes could stand for any length."""
    if isinstance(parts, range):
        raise LoadError("it is malformed: a range stands in the place of a list")
    return parts


def _torch_constant(name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), _TORCH_CONSTANTS):
        raise LoadError(f"this PyTorch has no torch.{name}")
    return found


def _numpy(dtype: str, shape: list[int] | None, digits: str) -> Any:
    flat = np.frombuffer(bytearray.fromhex(digits), dtype)
    return flat[0] if shape is None else flat.reshape(spelled_out(shape))


_READERS: dict[str, Callable[[Any], Any]] = {
    "enum": lambda parts: enum_member(*parts),
    "numpy": lambda parts: _numpy(*parts),
    "dict": lambda pairs: dict(map(spelled_out, pairs)),
    "float": float,
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "slice": lambda parts: slice(*parts),
    "range": lambda parts: range(*parts),
    "ellipsis": lambda _: ...,
    "torch": _torch_constant,
    "device": torch.device,
    "path": pathlib.Path,
    "named": lambda name: look_up(name) or _Unavailable(name),
    "unavailable": _Unavailable,
}


def encode_structure(structure: Structure, path: str) -> Any:
    if isinstance(structure, Leaf):
        return None
    if isinstance(structure, Constant):
        try:
            return {"constant": encode(structure.value)}
        except UnsupportedError as error:
            raise UnsupportedError(
                f"'{path}' cannot be saved: {error}. Compile a wrapper that neither takes nor returns it."
            ) from None
    children = [
        [encode(key), encode_structure(child, child_path(path, structure.kind, key))]
        for key, child in structure.children.items()
    ]
    cls = structure.type
    return {"kind": structure.kind, "class": name_of(cls), "fields": fields_of(cls), "children": children}


def decode_structure(data: Any) -> Structure:
    if data is None:
        return Leaf()
    if "constant" in data:
        return Constant(decode(data["constant"]))
    children = {decode(key): decode_structure(child) for key, child in data["children"]}
    return Container(data["kind"], container_class(data["class"], data["kind"], data["fields"]), children)


def encode_form(form: CallForm) -> dict[str, Any]:
    def argument(name: str, structure: Structure) -> Any:
        try:
            return encode_structure(structure, name)
        except UnsupportedError:
            if name not in form.optional:
                raise
            with contextlib.suppress(UnsupportedError):
                default, leaves = rebuild(structure, iter(())), list[tuple[str, Any]]()
                if dataclasses.is_dataclass(default) and (parts := describe(default, name, leaves)) and not leaves:
                    return encode_structure(parts, name)
            return {"constant": {"unavailable": "the model's default"}}

    return {
        "positional": form.positional,
        "star": form.star,
        "arguments": [[name, argument(name, structure)] for name, structure in form.arguments.items()],
        "optional": sorted(form.optional),
        "given": form.given,
        "positional_count": form.positional_count,
        "order": form.order,
        "contiguous": list(form.contiguous),
        "hidden_defaults": [list(pair) for pair in form.hidden_defaults],
        "absent": list(form.absent),
    }


def decode_form(data: dict[str, Any]) -> CallForm:
    arguments = {name: decode_structure(structure) for name, structure in data["arguments"]}
    given, rules = (data["given"], data["positional_count"]), (data.get("order"), tuple(data.get("contiguous", ())))
    hidden = tuple((name, value) for name, value in data.get("hidden_defaults", ()))
    absent = tuple(map(str, data.get("absent", ())))
    return CallForm(data["positional"], data["star"], arguments, set(data["optional"]), *given, *rules, hidden, absent)
