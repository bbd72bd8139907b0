"""Tells which of a module's attributes its code may read, so that a change to another need not cost its engines."""

import functools
import re
from collections.abc import Callable

from trtcore._frontends.pytorch.state.code import computes_keys, single_words, spelled_from, texts_in, words_in
from trtcore._frontends.pytorch.state.holders import keys_in
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._hybrid.accelerate.fingerprint import name_at

# These show in any call.
_EVIDENT = re.compile(r"(.*_)?(dtype|device)")
# Libraries often mention these, though they only say where a model came from.
_ORIGIN = re.compile(r"(.*_)?(version|path|folder|dir|file|hash)")
# The ways to read an attribute under a computed name, and to read all attributes.
_SEEKING = {"__getattribute__", "attrgetter", "getattr", "hasattr"}
_LISTING = {"__dict__", "asdict", "astuple", "dir", "vars"}


class Reading:
    """What the code in a snapshot may read."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def may_read(self, attribute: str) -> bool:
        if attribute in self._words or self._users_words & _LISTING:
            return True
        return any(spells(attribute) for spells in self._spellers)

    def is_setting(self, name: str) -> bool:
        """Says whether a value in a fingerprint could change the results of some calls and not of others."""
        word = next((each for each in reversed(name.split(".")) if not each.isdigit()), "")
        is_read = word in self._users_words if _ORIGIN.fullmatch(word) else self.may_read(word)
        return not _EVIDENT.fullmatch(word) and (is_read or name.startswith(tuple(self._searched)))

    @functools.cached_property
    def _words(self) -> set[str]:
        return words_in(*self._snapshot.code())

    @functools.cached_property
    def _users_words(self) -> set[str]:
        return words_in(*self._snapshot.users_code())

    @functools.cached_property
    def _spellers(self) -> list[Callable[[str], bool]]:
        """Tests for the names that code may compute. Libraries abound in words, so each function has only its own."""
        words = [texts_in(each) for each in self._snapshot.code() if words_in(each) & _SEEKING]
        if self._users_words & _SEEKING:
            keys = single_words(*keys_in(self._searched.values()))
            words.append(self._users_words.union(self._snapshot.each(str), keys))
        return [spelled_from(single_words(*each)) for each in words]

    @functools.cached_property
    def _searched(self) -> dict[str, dict[object, object]]:
        """The dicts that the user's code may walk, pass on or compute keys for, by how their items' names begin."""
        snapshot, code = self._snapshot, self._snapshot.users_code()
        tables = {at: x for at, x in snapshot.places.items() if isinstance(x, dict) and at[-1:] != ("__dict__",)}
        is_searched = functools.cache(lambda name: any(computes_keys(name, each) for each in code))
        last_name = snapshot.authorship().last_name
        # What becomes of a dict that is taken out of another is not followed.
        taken_out = {at for at in tables if at[:-1] in tables and at[-1] in self._users_words}
        return {f"{name_at(at)}.": x for at, x in tables.items() if at in taken_out or is_searched(last_name(at))}
