"""Searches for a small set of operators to pin to float32, when lower precision fails verification."""

import collections
import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError
from trtcore._base.progress import Step
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place

# Each trial builds engines, so they are limited. Operators that are still undecided at the limit stay in float32.
_MOST_TRIALS = 40


class Kept(NamedTuple):
    """The operators that stay in float32, and the layers that are only left out of quantisation."""

    pinned: frozenset[Place] = frozenset()
    unquantized: frozenset[Place] = frozenset()


Attempt = Callable[[Kept], CompiledModule]
Check = Callable[[CompiledModule, Bounds], None]


def places_to_keep(first: CompiledModule, attempt: Attempt, check: Check, bounds: Bounds, step: Step) -> Kept:
    """Verifies the module `first`, and returns the places that must keep their precision for it to pass.

    `first` has no pins from the search. Raises AccuracyError if it fails and lower precision is not the cause.
    """
    if not (first.report.precision or first.report.quantize):
        check(first, bounds)
        return Kept()

    def passes(fast: CompiledModule, within: Bounds) -> bool:
        try:
            check(fast, within)
        except AccuracyError:
            return False
        return True

    strict = dataclasses.replace(bounds, strict=True)
    if passes(first, strict):
        return Kept()
    # A sensitive layer mostly needs no more than the half type of its neighbours, which is far faster than float32.
    quantized = [Place.of(each) for each in first.report.operations if each.quantized]
    layers = list(dict.fromkeys(quantized + [Place(x.op, x.module, x.source) for x in first.report.placements]))

    def passes_without(left: Set[Place]) -> bool:
        step(f"Trying with {len(left)} of {len(layers)} layers not quantised")
        return passes(attempt(Kept(unquantized=frozenset(left))), strict)

    if first.report.quantize and layers and passes_without(set(layers)):
        return Kept(unquantized=fewest(layers, passes_without))
    lowered = [each for each in first.report.operations if each.is_lowered(first.report.precision)]
    places = list(dict.fromkeys(map(Place.of, lowered)))
    step("Trying the model's own precision")
    exact = attempt(Kept(frozenset(places)))
    # Verification sees few inputs, so the search for a half type aims well within the tolerance.
    goals = [strict] if first.report.quantize else [dataclasses.replace(strict, tolerance=strict.tolerance / 2), strict]
    goal = next((each for each in goals if passes(exact, each)), bounds)
    if goal is bounds:
        check(exact, bounds)
        if passes(first, bounds):
            return Kept()

    def suffices(kept: Set[Place]) -> bool:
        step(f"Trying with {len(kept)} of {len(places)} operators in float32")
        return passes(attempt(Kept(frozenset(kept))), goal)

    return Kept(fewest(places, suffices))


def fewest(places: Sequence[Place], suffices: Callable[[Set[Place]], bool]) -> frozenset[Place]:
    """Returns a small subset of `places` for which `suffices` is true.

    It must be true for all the places together, and false for the empty set. The search tries dropping runs of
    neighbouring places, and halves each run that it cannot drop, the longest first.
    """
    kept, needed, trials = frozenset(places), collections.deque([places]), 0
    while needed and trials < _MOST_TRIALS:
        if len(run := needed.popleft()) < 2:
            continue
        halves = run[: len(run) // 2], run[len(run) // 2 :]
        for index, half in enumerate(halves):
            trials += 1
            if suffices(kept.difference(half)):
                # The whole run could not be dropped, so its other half is needed, and takes no trial.
                kept = kept.difference(half)
                needed.extend(halves[index + 1 :])
                break
            needed.append(half)
    return kept
