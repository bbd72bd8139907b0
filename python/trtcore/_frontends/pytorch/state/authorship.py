"""Tells a trial call's changes from those of other threads, which must not be undone.

Nothing records who wrote to an object, so this goes by where the object is and by what the model's code can do to it.
"""

import collections
import dataclasses
import queue
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from trtcore._frontends.pytorch.state.boxes import BOXES, MEMOIZED
from trtcore._frontends.pytorch.state.code import ADDING, changed_by, methods_of, names_in
from trtcore._frontends.pytorch.state.holders import CONTENTS
from trtcore._frontends.pytorch.state.threads import QUEUES, is_for_threads

# The keys and attribute names that lead from the root to a value.
Path = tuple[Hashable, ...]
ATTRIBUTE_TABLES = ("__dict__", "_modules", "_buffers", "_parameters")
# The copy of a model that is traced has its own of these, and shares all other objects with the model.
_COPIED = (torch.nn.Module, torch.Tensor, types.MethodType, dict, list, set, tuple, collections.deque)
# The methods that take items, and those that add them.
_OF_QUEUES = {"get", "get_nowait"}, {"put", "put_nowait"}
_OF_SEQUENCES = {"pop", "popleft"}, ADDING


@dataclasses.dataclass
class Authorship:
    """The objects that a model reaches, its code, and the paths at which trtcore itself has put values."""

    places: Mapping[Path, Any]
    is_inside: Callable[[Path], bool]
    code: Sequence[types.CodeType]
    put: Iterable[Path]

    def is_the_models(self, holder: Path, *key: Hashable) -> bool:
        """Returns whether a change to an object, or to one entry of it, counts as the model's."""
        path, value = (*holder, *key), self.places.get(holder)
        if (isinstance(value, MEMOIZED) and not key) or any(each[: len(path)] == path for each in self.put):
            return True
        if not self.is_inside(holder):
            return False
        helpers = {at: each for at, each in self._holders(holder).items() if not isinstance(each, _COPIED)}
        if not helpers or any(map(self.is_own_queue, helpers)):
            return True
        if any(map(is_for_threads, helpers.values())):
            return False
        name = self.last_name(path)
        if isinstance(value, BOXES):
            return any(name in names_in(each).attributes for each in self.code)
        return any(not changed_by(each).isdisjoint((name, "setattr")) for each in self.code)

    def is_own_queue(self, path: Path) -> bool:
        """Returns whether there is a queue at a path that the model both fills and empties, as a line of delay."""
        return isinstance(self.places[path], QUEUES) and all(self._takes_and_adds(path))

    def consumed(self) -> list[Path]:
        """Returns the paths of the queues and sequences from which a call would take items that stay taken."""
        lines = (at for at, each in self.places.items() if isinstance(each, (*QUEUES, list, collections.deque)))
        shared = (at for at in lines if not self.is_the_models(at) and self.queue_around(at[:-1]) is None)
        return [at for at in shared if self._takes_and_adds(at) == (True, False)]

    def queue_around(self, path: Path) -> queue.Queue[Any] | None:
        return next((each for each in self._holders(path).values() if isinstance(each, queue.Queue)), None)

    def _takes_and_adds(self, path: Path) -> tuple[bool, bool]:
        name = self.last_name(path)
        methods = {method for each in self.code for method in methods_of(name, each)}
        taking, adding = _OF_QUEUES if isinstance(self.places[path], QUEUES) else _OF_SEQUENCES
        return bool(methods & taking), bool(methods & adding)

    def _holders(self, path: Path) -> dict[Path, Any]:
        return {path[:end]: self.places[path[:end]] for end in range(len(path) + 1) if path[:end] in self.places}

    def last_name(self, path: Path) -> str:
        """Returns the innermost attribute or variable that a path leads through."""
        for at, key in reversed(list(enumerate(path))):
            is_item = isinstance(self.places.get(path[:at]), dict) and path[at - 1] not in ATTRIBUTE_TABLES
            if isinstance(key, str) and key != CONTENTS and not is_item:
                return key
        return ""
