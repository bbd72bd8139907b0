"""Notices and undoes changes to the Python state that a model can reach."""

import collections
import contextlib
import copy
import types
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.boxes import ARRAYS, refill, state_of
from trtcore._frontends.pytorch.state.holders import (
    assign,
    differs,
    items_of,
    new_entries,
    own_attribute,
    restore_items,
)
from trtcore._frontends.pytorch.state.reachable import ATOMS, Reach, Reachable, name_of
from trtcore._frontends.pytorch.state.restoring import SparingRestorer
from trtcore._frontends.pytorch.state.threads import OtherThreads
from trtcore._spec.structure import same_value

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
TRACED = (internals.FakeTensor, *SYMBOLIC)


class Snapshot(Reachable):
    """A record of what a root can reach, with which its later state can be compared, and to which it can return."""

    def __init__(self, root: Any, callbacks: Iterable[Any] = (), without: Iterable[Any] = ()) -> None:
        self._others = OtherThreads()
        super().__init__(root, callbacks, without)

    def changed(self) -> list[Path]:
        """Returns the paths of the objects whose contents have changed. Writes to tensors do not count."""
        holders = [live for live, saved in zip(self._containers, self._contents, strict=True) if differs(live, saved)]
        holders += [holder for holder, name, value in self._attributes if own_attribute(holder, name) is not value]
        holders += [box for box, contents in self._boxes if state_of(box) != contents]
        return [self._seen[id(each)] or () for each in holders]

    def unchanged(self) -> bool:
        """Returns whether all objects hold equal values. It is fast enough for every call.

        Writes to tensors do not count, and neither do memoised functions and generators, which other code advances.
        """
        return (
            _C.hold_the_same(self._containers, self._contents)
            and all(
                (now := own_attribute(holder, name)) is value or (type(value) in ATOMS and same_value(value, now))
                for holder, name, value in self._attributes
            )
            and all(state_of(box) == contents for box, contents in self._boxes if isinstance(box, ARRAYS))
        )

    def assigned(self) -> dict[Path, Any]:
        """Returns the new value of each entry and attribute that has been replaced, and each other changed object."""
        found: dict[Path, Any] = {}
        for live, saved in zip(self._containers, self._contents, strict=True):
            if (live or saved) and differs(live, saved):
                path = self._seen[id(live)] or ()
                if not isinstance(saved, dict):
                    found[path] = live
                    continue
                found |= {(*path, key): item for key, item in new_entries(live, saved).items()}
        for holder, name, value in self._attributes:
            if own_attribute(holder, name) is not value:
                found[(*(self._seen[id(holder)] or ()), name)] = own_attribute(holder, name)
        arrays = (box for box, contents in self._boxes if isinstance(box, ARRAYS) and state_of(box) != contents)
        return found | {self._seen[id(box)] or (): box for box in arrays}

    def accept_contents(self) -> None:
        """Takes what the containers hold now as unchanged. Their new items are not looked into."""
        for at, (live, saved) in enumerate(zip(self._containers, self._contents, strict=True)):
            if (live or saved) and differs(live, saved):
                self._contents[at] = items_of(live) if isinstance(saved, dict) else type(saved)(live)

    def restore_objects(self) -> None:
        """Restores attributes, containers and boxes, except for other threads' changes and for writes to tensors."""
        attributes = [(x, name, value) for x, name, value in self._attributes if own_attribute(x, name) is not value]
        containers = [each for each in zip(self._containers, self._contents, strict=True) if differs(*each)]
        boxes = [(box, contents) for box, contents in self._boxes if state_of(box) != contents]
        changes: tuple[Iterable[Any], ...] = attributes, containers, boxes
        steps: Any = assign, restore_items, refill
        if any(changes) and self._others.have_run():
            sparing = SparingRestorer(self.authorship(), lambda each: self.first_path(each) or (), _is_traced)
            steps = sparing.assign, sparing.restore_items, sparing.refill
        for restore, of_kind in zip(steps, changes, strict=True):
            for change in of_kind:
                restore(*change)

    @contextlib.contextmanager
    def undoing(self) -> Iterator["Snapshot"]:
        """On exit, restores the objects to the snapshot, and gives each tensor back the memory that it had."""
        for path in self.authorship().consumed() if self._others.are_in_users_code else ():
            raise UnsupportedError(
                f"the model takes items from '{name_of(path)}', which other threads may use, so compiling could not "
                "put them back. Compile before you start the threads, or pass the items as arguments."
            )
        with internals.DisableTorchFunction():
            views = [each.data for each in self._tracked]
        try:
            for path in self.iterators():
                self._use_copy_of_iterator(path)
            yield self
        finally:
            self.restore_objects()
            for tensor, view in zip(self._tracked, views, strict=True):
                if geometry_of(tensor) != geometry_of(view):
                    tensor.data = view

    def _use_copy_of_iterator(self, path: Path) -> None:
        if self.reach[path] is not Reach.OWNS or isinstance(self.places[path], types.GeneratorType):
            raise UnsupportedError(
                f"the model reads the iterator '{name_of(path)}', from which compiling would take items for good. "
                "Pass its values as an argument instead."
            )
        self.put(path, copy.deepcopy(self.places[path]))

    def put(self, path: Path, value: Any) -> None:
        """Changes what the model holds at a path. `restore_objects` undoes it."""
        holder, key = self.places[path[:-1]], path[-1]
        self.places[path] = value
        self._put.append(path)
        if isinstance(holder, tuple):
            items = [value if index == key else item for index, item in enumerate(holder)]
            self.put(path[:-1], getattr(type(holder), "_make", type(holder))(items))
        elif isinstance(holder, dict | list | collections.deque):
            holder[key] = value  # type: ignore[index]
        else:
            assign(holder, str(key), value)


def _is_traced(value: Any) -> bool:
    """Returns whether a value is, or holds, a tensor or a number of the tracer's."""
    return type(value) not in ATOMS and bool(Snapshot(value).owned(TRACED))


def global_hooks() -> list[Any]:
    """Returns the hooks that PyTorch runs around every module."""
    return [*internals.global_forward_pre_hooks.values(), *internals.global_forward_hooks.values()]


def geometry_of(tensor: torch.Tensor) -> Hashable:
    """Returns all that tells one view of memory from another: address, shape, strides and dtype."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
