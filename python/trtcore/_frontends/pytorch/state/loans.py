"""Watches what a model's copy reads from the model, which gives right results only while the two agree on it."""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.opaque import Opaque
from trtcore._frontends.pytorch.state.reachable import ATOMS
from trtcore._frontends.pytorch.state.seals import Sealed
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._spec.structure import same_value

PARTS = (torch.nn.Module, torch.Tensor)
TABLES = (dict, set, frozenset, weakref.WeakKeyDictionary, weakref.WeakSet)
CONTAINERS = (*TABLES, list, tuple, collections.deque, weakref.WeakValueDictionary)
METHODS = (types.MethodType, types.BuiltinMethodType)


@dataclasses.dataclass(frozen=True)
class Loan:
    """Attributes that code takes from the model's object at `path`, through a shared variable that it calls `route`."""

    route: str
    path: Path
    attributes: tuple[str, ...]
    has_weights: bool

    def refusal(self, event: str) -> UnsupportedError:
        return UnsupportedError(
            f"{event}, since code reads that from the original model, through '{self.route}'. Change the original and "
            "compile it again, or use trtcore.accelerate."
        )


def require_own(loans: Collection[Loan], attribute: str | None = None) -> None:
    """Raises UnsupportedError if code would not see a new value of a copy's attribute, or by default of its weights."""
    for loan in loans:
        if attribute in loan.attributes if attribute else loan.has_weights:
            raise loan.refusal(f"a change to '{attribute or 'state_dict'}' would not take effect")


def end_of(value: Any, attributes: Sequence[str], stops: Callable[[Any, str], bool] = lambda *_: False) -> Any:
    """Returns what some attributes lead to, or the object whose state may decide that, as for a method's result."""
    for name in attributes:
        if isinstance(value, (torch.Tensor, *CONTAINERS)) or stops(value, name):
            break
        try:
            value = getattr(value, name)
        except Exception:  # the access is to another object, or fails for the model too
            return None
    return value.__self__ if isinstance(value, METHODS) else value


class Agreement:
    """A watch on all that a copy has on loan. The original's settings may change, as a global may, but no weight."""

    def __init__(self, loans: Collection[Loan] = (), original: Any = None, copy: Any = None) -> None:
        self.loans, self._watches = loans, list[tuple[Loan, _Watch]]()
        sides = (original, PARTS, [each for each in loans if each.has_weights]), (copy, object, loans)
        for model, kind, watched in sides:
            places = Snapshot(model).places if watched else {}
            self._watches += [(x, _Watch(places[x.path], x.attributes, kind)) for x in watched if x.path in places]

    def require(self) -> None:
        for loan, watch in self._watches:
            if watch.sees_change():
                name = ".".join((loan.route, *loan.attributes))
                raise loan.refusal(f"'{name}' has changed in only one of the model and its copy, which must agree")


class _Watch:
    """Notices when some attributes lead to another value, or to one with other weights or new objects of a `kind`."""

    def __init__(self, start: Any, attributes: Sequence[str], kind: Any) -> None:
        self._find, self._kind = functools.partial(end_of, start, attributes), kind
        self._end = self._find()
        # A property may make a new object each time.
        self._is_stored = self._find() is self._end
        self._state = Snapshot(self._end)
        self._tensors = [each for each in self._state.inside().values() if isinstance(each, torch.Tensor)]
        self._sealed = Sealed(self._tensors)

    def sees_change(self) -> bool:
        if type(self._end) in ATOMS:
            return not same_value(self._end, self._find())
        if self._is_stored and self._find() is not self._end:
            return True
        if not self._sealed.is_intact():
            if (sealed := Sealed(self._tensors)).checksums != self._sealed.checksums:
                return True
            self._sealed = sealed
        assigned = {} if self._state.unchanged() else self._state.assigned()
        counted = (at for at, x in assigned.items() if isinstance(x, self._kind) and not isinstance(x, Opaque))
        return any(self._state.is_inside(at if at in self._state.places else at[:-1]) for at in counted)
