"""Runs a model that changes itself, to find what engines have to carry from one call to the next.

A capture stands for every call only if, given the carried state, the second call computes the same function as the
first. Anything else that calls leave behind is then a cache, or is never read, and can be dropped.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from trtcore._base.errors import UnsupportedError, first_line
from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.holders import keys_of
from trtcore._frontends.pytorch.state.lineage import Lineage
from trtcore._frontends.pytorch.state.reachable import Reach, name_of, storage_of
from trtcore._frontends.pytorch.state.sharing import ids_sharing_memory
from trtcore._frontends.pytorch.state.snapshot import Snapshot, geometry_of
from trtcore._frontends.pytorch.state.watch import Watch, leaving_no_trace, trial_run
from trtcore._spec.assignments import Assignments

Call = Sequence[Tensor]
# One tensor of state, given as all the paths at which the model holds it.
Places = tuple[Path, ...]


class StateError(UnsupportedError):
    """Raised when a call of the model does something that only its own Python code can go on doing."""


class Model(Protocol):
    """The interface that this module needs from a model: taking a snapshot of it, and calling it once."""

    def snapshot(self) -> Snapshot: ...
    def observe(self, tensors: Call) -> Any: ...


@dataclasses.dataclass
class _Outcome:
    """What one call of the model computed and left behind."""

    # The results, and the new values of the inputs and of the carried state.
    computed: Any
    # All that the model can reach afterwards.
    left: dict[Path, Any]
    # What the call changed that is not the model's own.
    outside: dict[Path, Reach]


def find_state(model: Model, call: Call, known: Sequence[Places]) -> list[Places]:
    """Returns the tensors that must be carried from call to call, those in `known` first.

    Raises StateError if no set of tensors is enough. The model's own errors pass through.
    """
    before = model.snapshot()
    with trial_run(), leaving_no_trace(before) as watch:
        with watch:
            model.observe([each.clone() for each in call])
        after = model.snapshot().places
    tensors = {path: each for path, each in before.places.items() if isinstance(each, Tensor)}
    written = _written(before, tensors, watch)
    assigned = [
        (path,)
        for path, old in tensors.items()
        if before.reach[path] is Reach.OWNS and after.get(path) is not old and is_like(after.get(path), old)
    ]
    least = _joined(known, written)
    if (objection := _objection(model, least, call)) is None:
        return least
    if (most := _joined(least, assigned)) != least and (objection := _objection(model, most, call)) is None:
        return most
    raise StateError(objection)


def require_forgetful(model: Model, carried: Sequence[Places], calls: Sequence[Call]) -> None:
    """Raises StateError if what a call leaves behind, and is not carried, changes the result at other sizes."""
    lineage, alone = Lineage(model.snapshot().tensors), dict[int, _Outcome]()
    for index, call in enumerate(calls):
        try:
            (alone[index],) = _run(model, carried, [call], lineage)
        except StateError:
            raise
        except Exception:
            continue  # The model does not work for these sizes, which is found elsewhere.
    order = [*alone, *list(alone)[-2::-1]]
    try:
        together = _run(model, carried, [calls[index] for index in order], lineage)
    except Exception as error:
        raise StateError(f"after calls of other sizes it fails with {first_line(error)}") from error
    if any(outcome.computed != alone[index].computed for index, outcome in zip(order, together, strict=True)):
        raise StateError("its result depends on what earlier calls of other sizes left in its attributes")


def compute_alike(model: Model, callers: Sequence[Callable[[Call], Any]], calls: Sequence[Call]) -> bool:
    """Returns whether all `callers` compute the same, each on its own entry of `calls`. One that fails does not."""
    lineage, outcomes = Lineage(model.snapshot().tensors), []
    for caller, call in zip(callers, calls, strict=True):
        with trial_run(), leaving_no_trace(model.snapshot()) as watch:
            lineage.begin(inputs := [each.clone() for each in call])
            try:
                with watch, lineage:
                    returned = caller(inputs)
            except Exception:
                return False
            outcomes.append(lineage.describe(Snapshot((returned, inputs))))
    return all(each == outcomes[0] for each in outcomes)


def is_like(new: Any, old: Tensor) -> bool:
    """Returns whether `new` is a tensor that fits the memory of `old`: the same shape, dtype and device."""
    return isinstance(new, Tensor) and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)


def _joined(first: Sequence[Places], more: Sequence[Places]) -> list[Places]:
    taken = {path for places in first for path in places}
    return [*first, *(places for places in more if taken.isdisjoint(places))]


def _written(state: Snapshot, tensors: dict[Path, Tensor], watch: Watch) -> list[Places]:
    by_storage = collections.defaultdict[int, list[Path]](list)
    for path, tensor in tensors.items():
        if tensor.layout == torch.strided and storage_of(tensor) in watch.written:
            by_storage[storage_of(tensor)].append(path)
    shared = ids_sharing_memory(state)
    for paths in by_storage.values():
        if any(id(tensors[path]) in shared for path in paths):
            raise StateError(f"a call writes to '{name_of(paths[0])}', whose memory a NumPy array shares")
        if any(state.reach[path] is not Reach.OWNS for path in paths):
            raise StateError(f"a call writes to '{name_of(paths[-1])}', a tensor that is not the model's own")
        if len({geometry_of(tensors[path]) for path in paths}) > 1:
            raise StateError(f"a call writes to '{name_of(paths[0])}', of which '{name_of(paths[-1])}' is a view")
    return [tuple(paths) for paths in by_storage.values()]


def _objection(model: Model, carried: Sequence[Places], call: Call) -> str | None:
    """Returns the reason why the second call would differ from the first, if it would."""
    try:
        # State that drifts by a last bit in each call is state all the same.
        first, second = _run(model, carried, [call, call], Lineage(model.snapshot().tensors, exact=True))
    except StateError as error:
        return str(error)
    except Exception as error:
        return f"its second call fails with {first_line(error)}"
    # A global may be a cache that the first call fills, but a hook exists for its side effect.
    for path in [*(path for path, reach in first.outside.items() if reach is Reach.CALLS_BACK), *second.outside]:
        return f"each call changes '{name_of(path)}', which is not the model's own"
    for path in {**first.left, **second.left}:
        if first.left.get(path, ...) != second.left.get(path, ...):
            return f"each call changes '{name_of(path)}' in a way that no engine can carry"
    return None if first.computed == second.computed else "its first call differs from later ones"


def _run(model: Model, carried: Sequence[Places], calls: Sequence[Call], lineage: Lineage) -> list[_Outcome]:
    """Makes the calls one after another, as a compiled module would see them, and then undoes them."""
    outcomes, now = [], model.snapshot()
    initial = [now.places[places[0]] for places in carried]
    with trial_run(), leaving_no_trace(now) as weights:
        for call in calls:
            state = [torch.empty_like(x).copy_(now.places[at[0]]) for at, x in zip(carried, initial, strict=True)]
            for places, tensor in zip(carried, state, strict=True):
                for path in places:
                    now.put(path, tensor)
            inputs, start = [each.clone() for each in call], model.snapshot()
            lineage.begin([*inputs, *state])
            with weights, Watch({*map(storage_of, [*inputs, *state])}) as varying, lineage:
                returned = model.observe(inputs)
            if weights.written:
                raise StateError("later calls write to tensors that the first one leaves alone")
            outside = {path: start.reach[path] for path in start.changed() if start.reach[path] is not Reach.OWNS}
            now = model.snapshot()
            new = [_new_value(now, *each) for each in zip(carried, state, strict=True)]
            if varying.written:
                _require_apart(state, new, returned, varying.written)
            computed = lineage.describe(Snapshot((returned, inputs, new))), lineage.read
            left = lineage.describe(now, Reach.CALLS_BACK)
            left |= {at: (left[at], *map(hash, keys_of(x))) for at, x in now.places.items() if isinstance(x, dict)}
            outcomes.append(_Outcome(computed, left, outside))
    return outcomes


def _new_value(now: Snapshot, places: Places, old: Tensor) -> Tensor:
    new, *others = (now.places.get(path) for path in places)
    if not is_like(new, old) or any(each is not new for each in others):
        raise StateError(f"a call gives '{name_of(places[0])}' another shape or type")
    assert isinstance(new, Tensor)
    return new


def _require_apart(old: Sequence[Tensor], new: Sequence[Tensor], returned: Any, written: set[int]) -> None:
    """Raises StateError if a call writes in place and also keeps tensors that share memory with others.

    An engine keeps a copy of each tensor that is assigned, which a write through another name would miss.
    """
    replaced = {storage_of(x) for x, y in zip(old, new, strict=True) if x is not y}
    assigned = [y for x, y in zip(old, new, strict=True) if x is not y]
    assigned += Snapshot(returned.items).tensors if isinstance(returned, Assignments) else []
    storages = [storage_of(each) for each in assigned]
    kept = {*map(storage_of, old)} - replaced
    if written & replaced or (written | kept) & {*storages} or len({*storages}) < len(storages):
        raise StateError("a call writes in place, and keeps tensors that share their memory with others")
