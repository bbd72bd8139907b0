"""Searches for a small set of operators to pin to float32, when lower precision fails verification."""

import collections
import dataclasses
from collections.abc import Callable, Sequence, Set

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError
from trtcore._base.progress import Step
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place

# Each trial builds engines, so they are limited. Operators that are still undecided at the limit stay in float32.
_MOST_TRIALS = 40

# Compiles the model with the operators at these places pinned.
Attempt = Callable[[Set[Place]], CompiledModule]
Check = Callable[[CompiledModule, Bounds], None]


def places_to_keep(
    first: CompiledModule, attempt: Attempt, check: Check, bounds: Bounds, step: Step
) -> frozenset[Place]:
    """Verifies the module `first`, and returns the places that must be pinned for it to pass.

    `first` has no pins from the search. Raises AccuracyError if it fails and lower precision is not the cause.
    """
    if not (first.report.precision or first.report.quantize):
        check(first, bounds)
        return frozenset()

    def passes(fast: CompiledModule, within: Bounds) -> bool:
        try:
            check(fast, within)
        except AccuracyError:
            return False
        return True

    strict = dataclasses.replace(bounds, strict=True)
    if passes(first, strict):
        return frozenset()
    lowered = [each for each in first.report.operations if each.is_lowered(first.report.precision)]
    places = list(dict.fromkeys(map(Place.of, lowered)))
    step("Trying the model's own precision")
    exact = attempt(set(places))
    # Verification sees few inputs, so the search for a half type aims well within the tolerance.
    goals = [strict] if first.report.quantize else [dataclasses.replace(strict, tolerance=strict.tolerance / 2), strict]
    goal = next((each for each in goals if passes(exact, each)), bounds)
    if goal is bounds:
        check(exact, bounds)
        if passes(first, bounds):
            return frozenset()

    def suffices(kept: Set[Place]) -> bool:
        step(f"Trying with {len(kept)} of {len(places)} operators in float32")
        return passes(attempt(kept), goal)

    return fewest(places, suffices)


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
