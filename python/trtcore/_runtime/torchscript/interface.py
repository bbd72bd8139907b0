"""Writes the typed `forward` of a scripted module, with the model's arguments and results in TorchScript's types."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator
from types import GenericAlias
from typing import Any

import torch

from trtcore._base.errors import UnsupportedError
from trtcore._runtime.torchscript.source import is_identifier, literal, tuple_of
from trtcore._spec.call import CallForm
from trtcore._spec.structure import STAND_IN, Constant, Leaf, Structure, child_path

_PRIMITIVES = (bool, int, float, str)


class Interface:
    """The source code, in `text`, of the module class `Compiled`.

    That class has the buffers `home`, `held_0`, `held_1` and so on, and needs the names in `classes` to be in scope.
    """

    def __init__(self, form: CallForm, result: Structure, held: int) -> None:
        self.classes: dict[str, type] = {}
        self._checks: list[str] = []
        self._ordered = form.order is not None
        self._tensors: list[str] = []
        names = self._parameter_names(form)
        # The body is in a method of its own, where no argument of the model's can hide a builtin.
        local = {name: f"a{index}" for index, name in enumerate(names)}
        types, defaults = {}, {}
        for name, structure in form.arguments.items():
            if name in local:
                types[name], defaults[name] = self._parameter(name, structure, local[name], name in form.optional)
        for index in form.contiguous:
            loose = f"not {self._tensors[index]}.is_contiguous()"
            self._checks.append(_refusal(loose, "the model depends on an input's memory layout; pass it contiguous"))
        for name in itertools.dropwhile(lambda name: not defaults[name], names):
            if not defaults[name]:  # Python allows no required parameter after one with a default
                types[name], defaults[name] = f"Optional[{types[name]}]", " = None"
                self._checks.insert(0, _refusal(f"{local[name]} is None", f"argument '{name}' is missing"))
        public = {name: re.sub(r"\[(\d+)\]$", r"_\1", name) for name in names} | form.identifiers()
        for name in public.values():
            if not is_identifier(name):
                raise UnsupportedError(f"'{name}' is not a name that TorchScript allows for an argument")
        buffers = ", ".join(f"self.held_{index}" for index in range(held))
        lists = (f"annotate(List[Tensor], [{items}])" for items in (", ".join(self._tensors), buffers))
        leaves = (f"leaves[{index}]" for index in itertools.count())
        self.text = "\n".join(
            [
                "class Compiled(torch.nn.Module):",
                f"    def forward(self, {', '.join(f'{public[n]}: {types[n]}{defaults[n]}' for n in names)}):",
                f"        return self.call({', '.join(public.values())})",
                f"    def call(self, {', '.join(f'{local[name]}: {types[name]}' for name in names)}):",
                *self._checks,
                f"        leaves = run({', '.join(lists)}, self.home)",
                f"        return {self._result(result, leaves, 'output')[0]}\n",
            ]
        )

    @staticmethod
    def _parameter_names(form: CallForm) -> list[str]:
        keywords = [name for name in form.arguments if name not in form.positional]
        by_position = [name for name in keywords if name in form.given[: form.positional_count]]
        return list(dict.fromkeys([*form.positional, *by_position, *keywords]))

    def _parameter(self, name: str, structure: Structure, variable: str, optional: bool) -> tuple[str, str]:
        """Returns a parameter's type annotation, and the text of its default if it has one."""
        primitive = isinstance(structure, Constant) and type(structure.value) in _PRIMITIVES
        if primitive and optional:
            return self._argument(structure, variable, name), f" = {literal(structure.value)}"  # type: ignore[union-attr]
        if optional:
            self._checks.append(_refusal(f"{variable} is not None", f"argument '{name}' is baked in; leave it out"))
            return "Optional[Tensor]", " = None"
        return self._argument(structure, variable, name), ""

    def _argument(self, structure: Structure, expression: str, path: str) -> str:
        """Returns an argument's type annotation, and collects its tensors and the checks on its other parts."""
        if isinstance(structure, Leaf):
            self._tensors.append(expression)
            return "Tensor"
        if isinstance(structure, Constant):
            value = structure.value
            if value is not None and type(value) not in _PRIMITIVES:
                raise UnsupportedError(f"argument '{path}' is a {type(value).__name__}, which TorchScript cannot take")
            differs = f"{expression} is not None" if value is None else f"{expression} != {literal(value)}"
            self._checks.append(_refusal(differs, f"argument '{path}' was {value!r} when compiling and is baked in"))
            return "Optional[Tensor]" if value is None else type(value).__name__
        if structure.kind == "object" or issubclass(structure.type, collections.deque):
            raise UnsupportedError(f"argument '{path}' is a {structure.type.__name__}, which TorchScript cannot take")
        count = len(structure.children)
        if not issubclass(structure.type, tuple):
            self._checks.append(_refusal(f"len({expression}) != {count}", f"argument '{path}' must have {count} items"))
        if structure.kind == "mapping" and self._ordered and count > 1:
            reordered = f"list({expression}.keys()) != [{', '.join(map(literal, structure.children))}]"
            self._checks.append(_refusal(reordered, f"the keys of '{path}' must come in the order that was compiled"))
        types = [
            self._argument(child, f"{expression}[{literal(key)}]", child_path(path, structure.kind, key))
            for key, child in structure.children.items()
        ]
        if issubclass(structure.type, tuple):
            return f"Tuple[{', '.join(types) or '()'}]"
        keys = {type(key).__name__ for key in structure.children} or {"str"}
        if len(set(types)) > 1 or len(keys) > 1:
            raise UnsupportedError(f"argument '{path}' holds items of several types, which TorchScript cannot take")
        item = types[0] if types else "Tensor"
        return f"List[{item}]" if structure.kind == "sequence" else f"Dict[{keys.pop()}, {item}]"

    def _result(self, structure: Structure, leaves: Iterator[str], path: str) -> tuple[str, Any]:
        """Returns the expression that builds a result, and its type on the assumption that every leaf is a tensor."""
        if isinstance(structure, Leaf):
            return next(leaves), torch.Tensor
        if isinstance(structure, Constant):
            return literal(structure.value), type(structure.value)
        cls, children = structure.type, structure.children
        parts = [self._result(child, leaves, child_path(path, structure.kind, key)) for key, child in children.items()]
        items, types = [item for item, _ in parts], [each for _, each in parts]
        common = Any if len(set(types)) > 1 else types[0] if types else torch.Tensor
        if structure.kind == "mapping":
            key = type(next(iter(children), ""))
            entries = f"{{{', '.join(f'{literal(name)}: {item}' for name, item in zip(children, items, strict=True))}}}"
            typed = f"annotate(Dict[{key.__name__}, Any], {entries})" if common is Any else entries
            return typed, GenericAlias(dict, (key, common))
        if issubclass(cls, list):
            entries = f"[{', '.join(items)}]"
            return f"annotate(List[Any], {entries})" if common is Any else entries, GenericAlias(list, common)
        is_record = dataclasses.is_dataclass(cls) or hasattr(cls, STAND_IN)
        if (structure.kind == "object" and not is_record) or issubclass(cls, collections.deque):
            raise UnsupportedError(f"'{path}' is a {cls.__name__}, which TorchScript cannot return")
        fields = list(children) if structure.kind == "object" else getattr(cls, "__match_args__", None)
        if not fields:
            return tuple_of(items), GenericAlias(tuple, tuple(types))
        alias = self._named_tuple(cls.__name__, dict(zip(fields, types, strict=True)))
        return f"{alias}({', '.join(items)})", self.classes[alias]

    def _named_tuple(self, name: str, fields: dict[str, Any]) -> str:
        if not all(is_identifier(each) for each in (name, *fields)) or any(each[0] == "_" for each in fields):
            raise UnsupportedError(f"{name} has a field with a name that TorchScript does not allow")
        for alias, known in self.classes.items():
            if (known.__name__, list(known.__annotations__.items())) == (name, list(fields.items())):
                return alias
        alias = f"Result{len(self.classes)}"
        taken = any(known.__name__ == name for known in self.classes.values())
        self.classes[alias] = collections.namedtuple(name + alias if taken else name, fields)
        self.classes[alias].__annotations__ = fields
        return alias


def _refusal(condition: str, message: str) -> str:
    return f"        if {condition}:\n            raise ValueError({message!r})"
