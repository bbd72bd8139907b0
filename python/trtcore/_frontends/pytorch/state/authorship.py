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
from trtcore._frontends.pytorch.state.code import changed_by, may_consume, names_in
from trtcore._frontends.pytorch.state.holders import CONTENTS
from trtcore._frontends.pytorch.state.threads import QUEUES, is_for_threads

# The keys and attribute names that lead from the root to a value.
Path = tuple[Hashable, ...]
# The copy of a model that is traced has its own of these, and shares all other objects with the model.
_COPIED = (torch.nn.Module, torch.Tensor, types.MethodType, dict, list, set, tuple, collections.deque)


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
        helpers = [each for each in self._holders(holder) if not isinstance(each, _COPIED)]
        if not self.is_inside(holder) or any(map(is_for_threads, helpers)):
            return False
        if not helpers:
            return True
        name = self._last_name(path)
        if isinstance(value, BOXES):
            return any(name in names_in(each).attributes for each in self.code)
        return any(not changed_by(each).isdisjoint((name, "setattr")) for each in self.code)

    def consumed(self) -> list[Path]:
        """Returns the paths of the queues and sequences from which a call would take items that stay taken."""
        lines = {at: x for at, x in self.places.items() if isinstance(x, (*QUEUES, list, collections.deque))}
        shared = ((at, self._last_name(at), isinstance(x, QUEUES)) for at, x in lines.items() if self._is_shared(at))
        return [at for at, name, is_queue in shared if any(may_consume(x, name, is_queue) for x in self.code)]

    def queue_around(self, path: Path) -> queue.Queue[Any] | None:
        return next((each for each in self._holders(path) if isinstance(each, queue.Queue)), None)

    def _is_shared(self, path: Path) -> bool:
        return not self.is_the_models(path) and self.queue_around(path[:-1]) is None

    def _holders(self, path: Path) -> list[Any]:
        return [self.places[path[:end]] for end in range(len(path) + 1) if path[:end] in self.places]

    def _last_name(self, path: Path) -> str:
        """Returns the innermost attribute or variable that a path leads through."""
        for at, key in reversed(list(enumerate(path))):
            is_item = isinstance(self.places.get(path[:at]), dict) and path[at - 1] != "__dict__"
            if isinstance(key, str) and key != CONTENTS and not is_item:
                return key
        return ""
