"""Finds the routes by which the user's code, run for a model's copy, still reaches the model itself.

A shared object, such as a global list or the owner of a hook, cannot be pointed at the copy. That does no harm while
the code only reads settings through it, or calls layers that have no state. The code is judged whether or not the
example runs it.
"""

import collections
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Hashable, Iterator, Set
from typing import Any

import torch

from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.state.authorship import ATTRIBUTE_TABLES, Path
from trtcore._frontends.pytorch.state.code import (
    Access,
    accesses_of,
    compares_identities,
    is_users_function,
    written_names,
)
from trtcore._frontends.pytorch.state.holders import CONTENTS, identity_of, keys_in
from trtcore._frontends.pytorch.state.loans import CONTAINERS, METHODS, PARTS, TABLES, Loan, end_of
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._spec.structure import same_value

# Code reaches what these hold without naming it.
_NAMELESS = (*CONTAINERS, *METHODS, weakref.ref)
_OF_LAYERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# A function gets these as arguments, so its code knows them by other names.
_PASSED = ("__defaults__", "__kwdefaults__", "args", "keywords")


def different_copy(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"trtcore needs a copy of this model, but the copy would act differently, since {cause}, or knows them by "
        "identity. Reach them from the module that is called, or use trtcore.accelerate."
    )


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What a call has done to the objects that a model reaches."""

    # The paths of the objects, attributes and tensors that it changed.
    changed: Set[Path] = frozenset()
    # By the id of each dict whose keys have the model's parts, those entries, with paths in place of the parts.
    entries: dict[int, dict[Hashable, list[Any]]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: Snapshot, written: Set[int]) -> "Footprint":
        """Reads it from a snapshot that was made before the call, given the storages that the call wrote to."""
        paths = {id(x): at for at, x in state.places.items() if isinstance(x, PARTS) and state.is_inside(at)}
        entries = collections.defaultdict[int, dict[Hashable, list[Any]]](dict)
        for table in state.each((dict, weakref.WeakKeyDictionary)):
            for key in [each for each in list(table) if not isinstance(each, str)]:
                if not paths.keys().isdisjoint(known := list(map(identity_of, keys_in([[key]])))):
                    leaves = Snapshot(table.get(key)).owned((torch.Tensor, int, float, str))
                    entries[id(table)][tuple(paths.get(each, each) for each in known)] = leaves
        return cls({*state.changed(), *state.assigned(), *state.tensors_in(written)}, entries)


class BackReferences:
    """The references to a model that a snapshot of its copy holds, given the footprint of one call of each."""

    def __init__(self, model: Snapshot, copied: Snapshot, of_model: Footprint, of_copy: Footprint) -> None:
        self._places, self._footprints = copied.places, (of_model, of_copy)
        self._functions = list(filter(is_users_function, copied.each(types.FunctionType)))
        self._written = {name for each in self._functions for name in written_names(each.__code__)}
        own, last_name = model.inside(), model.authorship().last_name
        self._written |= {last_name(at) for at in of_model.changed if at[:-1] in own}.difference(ATTRIBUTE_TABLES)
        changed = of_model.changed | {at for at in own if last_name(at) in self._written}
        holders = {at[:end] for at in changed for end in range(len(at) + 1)}
        self._changing = {id(model.places[at]) for at in holders if at in model.places}
        self._originals = {id(x): at for at, x in own.items() if isinstance(x, PARTS) or self._is_changing(x)}
        for shared in copied.inside().values():
            self._originals.pop(id(shared), None)
        self._paths = collections.defaultdict[int, list[Path]](list)
        for path, value in self._places.items():
            self._paths[id(value)].append(path)

    def loans(self) -> list[Loan]:
        """Returns what the copy reads from the model in place of its own.

        It raises UnsupportedError if a route there could make the copy act differently.
        """
        loans = []
        for path, value in self._places.items():
            is_key = self._has_original_as_key(value)
            if (is_key or identity_of(value) in self._originals) and not self._lies_behind_another(path):
                for name, code, access in self._accesses(path, set()):
                    if is_key or not self._is_harmless(value, code, access):
                        raise different_copy(f"code reaches the model's own objects through '{name}'")
                    has_weights = isinstance(self._end_of(value, access), PARTS)
                    loans.append(Loan(name, self._originals[id(value)], access.attributes, has_weights))
        return list(dict.fromkeys(loans))

    def _is_changing(self, value: Any) -> bool:
        return id(value) in self._changing and (isinstance(value, CONTAINERS) or hasattr(value, "__dict__"))

    def _has_original_as_key(self, value: Any) -> bool:
        keys = keys_in([value]) if isinstance(value, TABLES) else ()
        return not self._originals.keys().isdisjoint(map(identity_of, keys)) and not self._is_cache(value)

    def _is_cache(self, table: Any) -> bool:
        """Returns whether the model leaves a table as it is, and the copy fills in the same values for itself."""
        old, new = (each.entries.get(id(table), {}) for each in self._footprints)
        is_written = id(table) in self._changing
        return bool(old) and not is_written and all(key in new and _are_equal(x, new[key]) for key, x in old.items())

    def _lies_behind_another(self, path: Path) -> bool:
        holders = [self._places.get(path[:end]) for end in range(len(path))]
        is_inner_table = path[-1:] == ("data",) and isinstance(holders[-1], TABLES)
        return is_inner_table or any(id(each) in self._originals for each in holders)

    def _accesses(self, path: Path, seen: set[int]) -> Iterator[tuple[str, types.CodeType, Access]]:
        """Yields each access to what is at a path or to a container of it, with its name and its code."""
        if path[-1:] == (CONTENTS,) and path[:-1] not in self._places:  # a variable of a closure
            path = path[:-1]
        if not path or path[:-1] not in self._places:
            return
        route, name = list(path[:-1]), str(path[-1])
        while route and route[-1] in ATTRIBUTE_TABLES:
            route.pop()
        holder, is_attribute = self._places[tuple(route)], len(route) < len(path) - 1
        if isinstance(holder, _OF_LAYERS) or (not is_attribute and isinstance(holder, _NAMELESS)):
            routes = [] if id(holder) in seen else self._paths[id(holder)]
            for outer, code, _ in (x for at in routes for x in self._accesses(at, seen | {id(holder)})):
                yield outer, code, Access()
        elif name in _PASSED and isinstance(holder, types.FunctionType | functools.partial):
            receiver: Any = getattr(holder, "func", holder)
            if is_users_function(receiver := getattr(receiver, "__func__", receiver)):
                yield receiver.__name__, receiver.__code__, Access()
        else:
            for function in self._functions:
                accesses = accesses_of(name, function.__code__)
                yield from ((name, function.__code__, x) for x in accesses if _may_reach(function, x, holder))

    def _is_harmless(self, value: Any, code: types.CodeType, access: Access) -> bool:
        end = self._end_of(value, access)
        if type(value) is int or self._is_changing(end) or not self._written.isdisjoint(access.attributes):
            return False
        if isinstance(end, torch.nn.Module):
            return access.is_called
        return not (isinstance(end, torch.Tensor) and compares_identities(code))

    def _end_of(self, value: Any, access: Access) -> Any:
        return end_of(value, access.attributes, self._is_computed_from_state)

    def _is_computed_from_state(self, holder: Any, name: str) -> bool:
        getter = getattr(inspect.getattr_static(holder, name, None), "fget", None)
        return is_users_function(getter) and self._is_changing(holder)


def _are_equal(values: list[Any], others: list[Any]) -> bool:
    return len(values) == len(others) and all(map(same_value, values, others))


def _may_reach(function: types.FunctionType, access: Access, holder: Any) -> bool:
    """Returns whether an access may be to this holder's variable or attribute, and not to another of the same name."""
    if isinstance(holder, types.FunctionType) and access.owner is None:
        return function is holder
    if access.owner == "self" and not isinstance(holder, type):
        return any(each.__name__ in function.__qualname__.split(".") for each in type(holder).__mro__)
    return access.owner is not None
