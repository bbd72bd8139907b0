"""Undoes a trial call's changes to objects that other threads may have changed too."""

import dataclasses
import queue
from collections.abc import Callable, Iterable
from typing import Any

from trtcore._frontends.pytorch.state.authorship import Authorship, Path
from trtcore._frontends.pytorch.state.boxes import refill, remove_from, waiting_in
from trtcore._frontends.pytorch.state.holders import (
    ABSENT,
    assign,
    new_entries,
    own_attribute,
    remove_item,
    restore_entry,
    restore_items,
)


@dataclasses.dataclass(frozen=True)
class SparingRestorer:
    """Restores what counts as the model's. From the rest it removes only the tracer's values, which nobody can use."""

    authors: Authorship
    path_of: Callable[[Any], Path]
    is_traced: Callable[[Any], bool]

    def assign(self, holder: Any, name: str, value: Any) -> None:
        if self.authors.is_the_models(self.path_of(holder), name) or self.is_traced(own_attribute(holder, name)):
            assign(holder, name, value)

    def restore_items(self, live: Any, saved: Any) -> None:
        path = self.path_of(live)
        entries = new_entries(live, saved) if isinstance(saved, dict) else {}
        own = {key for key in entries if self.authors.is_the_models(path, key)}
        if own == entries.keys() and (own or self.authors.is_the_models(path)):
            restore_items(live, saved)
        elif isinstance(saved, dict):
            for key in (key for key, item in entries.items() if key in own or self.is_traced(item)):
                restore_entry(live, key, saved.get(key, ABSENT))
        else:
            for item in self._traced(list(live), saved):
                if remove_item(live, item) and (line := self.authors.queue_around(path)) is not None:
                    line.task_done()

    def refill(self, box: Any, contents: Any) -> None:
        if self.authors.is_the_models(self.path_of(box)):
            refill(box, contents)
        elif isinstance(box, queue.SimpleQueue):
            for item in self._traced(waiting_in(box), [item for _, item in contents]):
                remove_from(box, item)

    def _traced(self, items: Iterable[Any], earlier: Iterable[Any]) -> list[Any]:
        known = set(map(id, earlier))
        return [each for each in items if id(each) not in known and self.is_traced(each)]
