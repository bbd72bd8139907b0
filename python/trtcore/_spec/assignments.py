"""Handles the assignments that a model makes to its arguments, such as `batch["logits"] = ...` or `state[:] = ...`.

A captured call returns them as part of its result, and the compiled module makes them in the caller's containers.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._spec.structure import Constant, Container, Structure, mapped, opened, same_value


@dataclasses.dataclass
class Given:
    """A reference to one of the containers or tensors in a call's arguments, by its position among them."""

    index: int


@dataclasses.dataclass
class Assignments:
    """The result of a call that assigns to its arguments.

    `returned` is what the model returned. `items` holds the new items of each changed container, under that container's
    position among the arguments' parts.
    """

    returned: Any
    items: dict[int, dict[Any, Any]]

    def make(self, structures: Mapping[str, Structure], arguments: Mapping[str, Any]) -> Any:
        """Makes the assignments in the caller's containers, and returns what the model would return."""
        parts = [value for _, value in _parts(structures, arguments)]

        def resolved(value: Any) -> Any:
            return mapped(value, lambda each: parts[each.index] if type(each) is Given else each)

        for index, items in self.items.items():
            _fill(parts[index], resolved(items))
        return resolved(self.returned)


def observe(call: Callable[[], Any], structures: Mapping[str, Structure], arguments: Mapping[str, Any]) -> Any:
    """Runs `call` and returns its result, which is wrapped in `Assignments` if it assigned to its arguments."""
    parts = list(_parts(structures, arguments))
    before = {at: _items(value) for at, (structure, value) in enumerate(parts) if isinstance(structure, Container)}
    returned = call()
    for structure, value in parts:
        if isinstance(structure, Constant) and not same_value(structure.value, value):
            raise UnsupportedError(
                f"the model changes the {type(value).__name__} that it is given, which is baked in. Pass a tensor."
            )
    changed = {
        at: items for at, old in before.items() if _identities(items := _items(parts[at][1])) != _identities(old)
    }
    if not changed:
        return returned
    given = {id(value): Given(at) for at, (structure, value) in enumerate(parts) if not isinstance(structure, Constant)}
    return Assignments(*mapped((returned, changed), lambda each: given.get(id(each), each)))


def are_in(result: Structure | None) -> bool:
    """Says whether a result of this structure holds assignments."""
    return isinstance(result, Container) and result.type is Assignments


def require_none(result: Structure) -> Structure:
    """Returns the structure of a result, or raises UnsupportedError if it holds assignments.

    It is for the forms of a module that cannot make them, such as TorchScript.
    """
    if are_in(result):
        raise UnsupportedError(
            "the model assigns to the items of an argument, which only Python can do; compile a wrapper that gives "
            "it a copy, such as lambda batch: model(dict(batch))"
        )
    return result


def _parts(structures: Mapping[Any, Structure], values: Mapping[Any, Any]) -> Iterator[tuple[Structure, Any]]:
    for key, structure in structures.items():
        yield structure, values[key]
        if isinstance(structure, Container):
            yield from _parts(structure.children, _items(values[key]))


def _items(container: Any) -> dict[Any, Any]:
    return dict((opened(container) or (None, {}))[1])


def _identities(items: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in items.items()]


def _fill(container: Any, items: dict[Any, Any]) -> None:
    kind, old = (opened(container) or ("", {}))[0], _items(container)
    if isinstance(container, list | collections.deque):
        container.clear()
        container.extend(item for key, item in items.items() if isinstance(key, int))
    elif kind == "sequence":
        raise InputError("the model assigns to the items of an argument, which is a tuple here. Pass a list.")
    elif kind == "mapping":
        keeps_order = list(items)[: len(old)] == list(old)
        for key in () if keeps_order else old:
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for name in old.keys() - items.keys():
            object.__delattr__(container, name)
        for name, item in items.items():
            object.__setattr__(container, name, item)
