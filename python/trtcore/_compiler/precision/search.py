"""Searches for few places to leave in float32, when lower precision fails `verify`."""

import collections
import dataclasses
from collections.abc import Callable, Sequence, Set

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError
from trtcore._base.progress import Step
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place

# Each trial builds engines. What is still undecided after this many stays in float32.
_MOST_TRIALS = 40

# Compiles with these places kept.
Attempt = Callable[[Set[Place]], CompiledModule]
Check = Callable[[CompiledModule, Bounds], None]


def places_to_keep(
    first: CompiledModule, attempt: Attempt, check: Check, bounds: Bounds, step: Step
) -> frozenset[Place]:
    """Verifies `first`, which keeps none. Raises AccuracyError if it fails and precision is not the cause."""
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
    # Verify sees few inputs, so a search for a half type aims well within the bound.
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
    """All of them suffice, and none do not. Lets go of ever shorter runs, the longest first."""
    kept, needed, trials = frozenset(places), collections.deque([places]), 0
    while needed and trials < _MOST_TRIALS:
        if len(run := needed.popleft()) < 2:
            continue
        halves = run[: len(run) // 2], run[len(run) // 2 :]
        for index, half in enumerate(halves):
            trials += 1
            if suffices(kept.difference(half)):
                # The whole run could not go, so neither can the rest of it.
                kept = kept.difference(half)
                needed.extend(halves[index + 1 :])
                break
            needed.append(half)
    return kept
