"""`Baseline`, which tells in every call whether a module is still the one that its engines were made from."""

import copy
import enum
import operator
import threading
from collections.abc import Set

import torch

from trtcore._base import _C
from trtcore._frontends.pytorch.state.code import names_in
from trtcore._frontends.pytorch.state.seals import Sealed
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._hybrid.accelerate.fingerprint import (
    CODE,
    NOTE,
    NUMBER,
    TEXT,
    UNCOMPARABLE,
    WEIGHT,
    Fingerprint,
    attribute_at,
    bases_of,
    differences,
    fingerprint_of,
    form_in,
    is_hook_table,
    kinds_at,
)
from trtcore._hybrid.accelerate.reading import Reading

# A module that has changed before this many calls in a row is looked at only now and then, since a look is slow.
_RESTLESS_CALLS, _CALLS_BETWEEN_LOOKS = 8, 32
_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled)
_requires_grad = operator.attrgetter("requires_grad")


class Verdict(enum.Enum):
    """How a module compares with its baseline."""

    SAME = enum.auto()
    # It differs only in what seldom matters, such as the folder that it came from. A comparison of results decides.
    DOUBTFUL = enum.auto()
    CHANGED = enum.auto()


def snapshot_of(module: torch.nn.Module) -> Snapshot:
    """Returns a snapshot of a module without its own hooks, which run around its engines."""
    return Snapshot(module, without=[table for name, table in vars(module).items() if is_hook_table(name)])


def filled_caches(snapshot: Snapshot) -> set[str] | None:
    """Returns the attributes that have changed since the snapshot, or None if they are not like a cache of tensors."""
    assigned = snapshot.assigned()
    if assigned and not Snapshot(list(assigned.values())).tensors:
        return None
    return set(map(attribute_at, assigned))


class Baseline:
    """The weights and attributes that a module's engines have baked in, and a watch on the module.

    The baseline is `expected`, or else the module as it is now. The attributes `caches` are left out, since the
    module's calls fill them again as needed.
    """

    def __init__(
        self, module: torch.nn.Module, caches: Set[str] = frozenset(), expected: Fingerprint | None = None
    ) -> None:
        self._module = module
        self._lock = threading.RLock()
        self._changes_in_a_row = 0
        self._attributes_changed = False
        # A baseline from another process may differ in any text.
        self._is_foreign = expected is not None
        self.caches = set(caches)
        # The attributes that calls in PyTorch have filled with tensors, and that may therefore be caches.
        self._filled: set[str] = set()
        self._not_caches: set[str] = set()
        self._read(snapshot_of(module))
        self.expected = self.current if expected is None else expected
        self._judge()

    def check(self) -> Verdict:
        """Returns the verdict on the module as it is now. While nothing changes, it is quick and waits for no GPU."""
        with self._lock:
            if (are_same := self._has_same_objects()) and self._sealed.is_intact():
                self._changes_in_a_row = 0
                return self.verdict
            self._changes_in_a_row += 1
            self._attributes_changed = not are_same
            if self._changes_in_a_row > _RESTLESS_CALLS and self._changes_in_a_row % _CALLS_BETWEEN_LOOKS:
                return Verdict.CHANGED
            return self.look()

    def look(self) -> Verdict:
        """Returns the verdict, after reading again all that may have changed."""
        with self._lock:
            self._read(self._snapshot if self._has_same_objects() else snapshot_of(self._module))
            return self._judge()

    def accept(self) -> None:
        """Makes the module, as it was at the last look, the baseline."""
        with self._lock:
            self.expected, self._is_foreign = self.current, False
            self._judge()

    def with_current_weights(self) -> "Baseline":
        """Returns a baseline with the weights of the last look. Calls that are under way keep this one."""
        with self._lock:
            new = copy.copy(self)
            new.expected = self.expected | {name: x for name, x in self.current.items() if x.startswith(WEIGHT)}
            new._judge()
            return new

    def reject(self) -> None:
        """Settles a doubt against the engines, until the module changes again."""
        self.verdict = Verdict.CHANGED

    def before_original(self) -> None:
        """Takes note of other code's changes to attributes, so that `after_original` sees only the call's own."""
        if not self._has_same_objects():
            self.check()

    def after_original(self) -> None:
        """Takes note of the attributes that a call in PyTorch has filled with tensors."""
        with self._lock:
            if self._changes_in_a_row > _RESTLESS_CALLS or self._snapshot.unchanged():
                return
            filled = filled_caches(self._snapshot) or set()
            self._filled |= filled - self._not_caches
            if filled and filled <= self.caches:
                self._snapshot.accept_contents()

    def rule_out_caches(self) -> None:
        """Notes that the attributes which calls have filled are no caches, so that they are not tried again."""
        with self._lock:
            self._not_caches |= self._filled
            self._filled = set()
            self.look()

    @property
    def is_restless(self) -> bool:
        """Whether other code keeps changing the module's attributes between its calls."""
        return self._changes_in_a_row > _RESTLESS_CALLS and self._attributes_changed

    @property
    def differs_in_values_only(self) -> bool:
        """Whether the last look found new values in parameters and buffers, and no other change."""
        old, new = self.expected, self.current
        # A cache may have been computed from the weights.
        return not self.caches and all(
            kinds_at(name, old, new) == {WEIGHT} and form_in(old[name]) == form_in(new[name])
            for name in self.changes
            if not self._is_minor(name)
        )

    @property
    def has_major_changes(self) -> bool:
        return bool(self.major_changes)

    @property
    def major_changes(self) -> list[str]:
        return [name for name in self.changes if not self._is_minor(name)]

    @property
    def may_differ_in_caches_only(self) -> bool:
        """Whether all the changes of the last look are in attributes that the module's own calls have filled."""
        if not self._filled or not self.has_major_changes:
            return False
        return all(map(self._is_minor, differences(self.expected, self.current, self.caches | self._filled)))

    def needs_gradients(self) -> bool:
        return any(map(_requires_grad, self._snapshot.tensors))

    def release(self) -> None:
        self._sealed.release()

    def _has_same_objects(self) -> bool:
        has_same_classes = list(map(type, self._modules)) == self._classes
        return has_same_classes and _C.hold_the_same(self._members, self._known_members) and self._snapshot.unchanged()

    def _read(self, snapshot: Snapshot) -> None:
        self._snapshot, self._sealed = snapshot, Sealed(snapshot.tensors)
        self._modules = snapshot.each(torch.nn.Module)
        self._classes = list(map(type, self._modules))
        self._members = [vars(base) for base in {base for each in set(self._classes) for base in bases_of(each)}]
        self._known_members = list(map(dict, self._members))
        self._reading = Reading(snapshot)
        named = {name for each in snapshot.users_code() for name in names_in(each).attributes}
        # The modes that the user's code may branch on. Engines are traced with all of them off.
        self.modes_asked = [each for each in _MODES if each.__name__ in named]
        self.current = fingerprint_of(snapshot, self._sealed.checksums)
        self.devices = {each.device for each in snapshot.tensors}

    def _judge(self) -> Verdict:
        # The names that differ, with those that matter first.
        self.changes = sorted(differences(self.expected, self.current, self.caches), key=self._is_minor)
        doubt = Verdict.DOUBTFUL if self.changes else Verdict.SAME
        self.verdict = Verdict.CHANGED if self.has_major_changes else doubt
        return self.verdict

    def _is_minor(self, name: str) -> bool:
        kinds = kinds_at(name, self.expected, self.current)
        if name not in self.expected and kinds <= {"", NUMBER, TEXT} and self._is_never_read(name):
            return True
        if CODE in kinds:
            return "" in kinds
        is_text = kinds <= {"", NOTE, TEXT} if self._is_foreign else kinds == {"", NOTE}
        # One call that agrees does not show that a setting which the code reads is the same for other values.
        return is_text and not self._is_setting(name)

    def _is_setting(self, name: str) -> bool:
        """Says whether this is a value that can be compared, and that the module's code may read."""
        if any(UNCOMPARABLE in each.get(name, "") for each in (self.expected, self.current)):
            return False
        return self._reading.is_setting(name)

    def _is_never_read(self, name: str) -> bool:
        """Says whether this is an attribute of a module that neither its class nor any of its code mentions."""
        path, _, attribute = name.rpartition(".")
        try:
            holder = self._module.get_submodule(path)
        except AttributeError:
            return False
        if attribute not in vars(holder) or hasattr(type(holder), attribute):
            return False
        return not self._reading.may_read(attribute)
