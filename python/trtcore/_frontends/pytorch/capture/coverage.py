"""Captures a model as many times as it takes to cover every shape of its range."""

import collections
import contextlib
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from trtcore._base import _C
from trtcore._base.errors import InputError, warn
from trtcore._base.sizes import Size, evaluate, is_equal
from trtcore._frontends.pytorch.capture.export import Capture, CaptureError
from trtcore._frontends.pytorch.capture.guards import conditions, own_symbols
from trtcore._frontends.pytorch.capture.lookups import LookupTrial
from trtcore._frontends.pytorch.capture.merging import merged
from trtcore._frontends.pytorch.capture.solver import Solver, Undecided, distance, groups, holds, opposite, symbols_in
from trtcore._spec.space import Point, ShapeSpace

# Each further capture may cost an engine, so those beyond this number wait for a call that needs them.
_MOST_RECAPTURES = 8
# A module that is being saved gets up to this many more, since the saved one cannot capture.
_MOST_FINAL_CAPTURES = 40
_MOST_SPLITS = 256
_MOST_RETREATS = 6

# A region is the set of points that meet all of a list of conditions on the symbols of a space.
_Region = list[Size]


@dataclasses.dataclass(frozen=True)
class Variant:
    """A capture, with the signature of the calls that it is right for."""

    capture: Capture
    signature: _C.Signature


@dataclasses.dataclass(frozen=True)
class Coverage:
    """The captures that together cover a model's range of shapes."""

    space: ShapeSpace
    variants: list[Variant]
    # Covered points worth verifying: where each capture was made, the smallest, the largest and an odd one.
    trials: list[Point]
    # Whether sizes may remain for which no capture was tried.
    unfinished: bool


@dataclasses.dataclass
class _Served:
    """A capture and the regions that it is right for, each with one point in it."""

    capture: Capture
    regions: list[tuple[_Region, Point]]


def cover(space: ShapeSpace, capture_at: Callable[[ShapeSpace, Point], Capture]) -> Coverage:
    """Captures the model at more and more points, until the space is covered or `_MOST_RECAPTURES` is reached."""
    first = _first_capture(space, capture_at)
    if not space.symbols:
        return Coverage(space, [Variant(first, _C.Signature(first.bindings))], [{}], False)
    space = _with_ties(space, first)
    solver = Solver(space.symbols)
    served = [_served(space, solver, first)]
    rest = _Remainder(solver, *served[0].regions[0])
    points, failures = list[Point](), list[str]()
    while (point := rest.nearest()) is not None and len(points) + len(failures) < _MOST_RECAPTURES:
        try:
            another = _served(space, solver, capture_at(space, point))
        except CaptureError as error:
            failures.append(f"{space.shapes(point)} ({error})")
            # If the trace gives no region, sizes that break the same conditions are taken to fail in the same way.
            broken = [opposite(each) for each in served[0].regions[0][0] if not holds(each, point)]
            rest.remove(solver.relevant(error.region or broken))
        else:
            points.append(point)
            rest.remove(another.regions[0][0])
            _add_or_merge(served, another)
    trials = _passable(space, solver, served, _trials(space, solver, served, points), failures)
    if failures:
        warn(f"the model does not work for every size in range, and will refuse shapes such as {failures[0]}")
    variants = [_variant(space, solver, each) for each in served]
    return Coverage(space, variants, trials, point is not None or rest.is_unsure)


def cover_rest(space: ShapeSpace, variants: Sequence[Variant], add: Callable[[Point], Variant]) -> bool:
    """Calls `add` at the sizes that the variants leave out, and returns whether none remain.

    `add` raises InputError where the model does not work.
    """
    solver = Solver(space.symbols)
    first, *others = regions = [_served(space, solver, each.capture).regions[0][0] for each in variants]
    extents = list(map(solver.extents, regions))
    # A size that every capture fixes is likely to need a capture for each of its values.
    fixed = [x for x in space.symbols if all(each[x.name][0] == each[x.name][1] for each in extents)]
    if math.prod(each.high - each.low + 1 for each in fixed) > len(variants) + _MOST_FINAL_CAPTURES:
        return False
    rest = _Remainder(solver, first, space.optimal_points()[0])
    for region in others:
        rest.remove(region)
    for _ in range(_MOST_FINAL_CAPTURES):
        if (point := rest.nearest()) is None:
            break
        try:
            rest.remove(_served(space, solver, add(point).capture).regions[0][0])
        except InputError as error:
            here = [_C.canonical_size(is_equal(name, size)) for name, size in point.items()]
            rest.remove(solver.relevant(getattr(error.__cause__, "region", None) or here))
    return rest.nearest() is None and not rest.is_unsure


def variant_at(space: ShapeSpace, capture: Capture) -> Variant:
    """Returns the variant for a capture that is made later, when a call needs it."""
    solver = Solver(space.symbols)
    return _variant(space, solver, _served(space, solver, capture))


def _first_capture(space: ShapeSpace, capture_at: Callable[[ShapeSpace, Point], Capture]) -> Capture:
    optimal = space.optimal_points()[0]
    general = {symbol.name: min(max(optimal[symbol.name], 2), symbol.high) for symbol in space.symbols}
    try:
        return capture_at(space, general)
    except CaptureError:
        if general == optimal:
            raise
    return capture_at(space, optimal)


def _served(space: ShapeSpace, solver: Solver, capture: Capture) -> _Served:
    region = solver.relevant(conditions(space, capture.bindings, capture.guards))
    return _Served(capture, [(region, {each.name: capture.point[each.name] for each in space.symbols})])


def _add_or_merge(served: list[_Served], another: _Served) -> None:
    for earlier in served:
        if (both := merged(earlier.capture, another.capture)) is not None:
            earlier.capture = both
            earlier.regions += another.regions
            return
    served.append(another)


def _with_ties(space: ShapeSpace, capture: Capture) -> ShapeSpace:
    """Gives one symbol to axes that the model requires to be equal, such as those of token ids and their mask.

    Such axes belong to different inputs and have the same range. The capture lets them change together but not
    apart.
    """
    point, region = capture.point, conditions(space, capture.bindings, capture.guards)
    alike = collections.defaultdict(list)
    for symbol in space.symbols:
        alike[symbol.low, symbol.high, point[symbol.name]].append(symbol.name)
    same: dict[str, str] = {}
    of_inputs = [{name for size in each.shape for name in symbols_in(size)} for each in space.bindings]
    for (low, high, size), names in alike.items():
        steps = np.array([each for each in range(max(low, size - 32), min(high, size + 32) + 1) if each != size])
        shared = {each: among for each in region if len(among := symbols_in(each).intersection(names)) > 1}
        # The conditions count together, since an equality may come as two inequalities.
        free = {
            x
            for x in names
            if np.all([holds(each, point | {x: steps}) for each in shared if x in shared[each]], 0).any()
        }
        for group in set(groups([*among - free] for among in shared.values()).values()):
            if len(group) == 1 or any(len(group & each) > 1 for each in of_inputs):
                continue
            moved = point | dict.fromkeys(group, steps)
            if np.all([holds(each, moved) for each in region if symbols_in(each) & group], 0).any():
                same |= dict.fromkeys(group - {leader := min(group, key=names.index)}, leader)
    return space.merged(same)


class _Remainder:
    """The points of a space that lie in none of the removed regions.

    If `is_unsure` is set, there may be points that `nearest` does not find.
    """

    def __init__(self, solver: Solver, first: _Region, target: Point) -> None:
        self.is_unsure = False
        self._solver = solver
        self._target = target
        self._removed = [first]
        self._numbers = itertools.count()
        # Regions that do not overlap, by the distance of their nearest points.
        self._parts: list[tuple[float, int, Point, _Region]] = [(0, -1, target, [])]

    def remove(self, region: _Region) -> None:
        self._removed.append(region)

    def nearest(self) -> Point | None:
        for _ in range(_MOST_SPLITS):
            if not self._parts:
                return None
            point, part = self._parts[0][2:]
            holding = (region for region in self._removed if all(holds(each, point) for each in region))
            if (region := next(holding, None)) is None:
                return point
            heapq.heappop(self._parts)
            # What is left of the part breaks the first condition, or else the second, and so on.
            for each in region:
                self._add([*part, opposite(each)])
                part = [*part, each]
        self.is_unsure = True
        return None

    def _add(self, part: _Region) -> None:
        try:
            if (point := self._solver.nearest(part, self._target)) is not None:
                heapq.heappush(self._parts, (distance(point, self._target), next(self._numbers), point, part))
        except Undecided:
            self.is_unsure = True


def _nearest(solver: Solver, served: Sequence[_Served], target: Point, also: Sequence[Size] = ()) -> Point:
    """Returns a covered point near the target, and prefers one that also meets the conditions `also`."""
    regions, found = [pair for each in served for pair in each.regions], list[Point]()
    for region, _ in regions:
        with contextlib.suppress(Undecided):
            found += filter(None, [solver.nearest([*region, *also], target)])
    return min(found or [point for _, point in regions], key=lambda point: distance(point, target))


def _variant(space: ShapeSpace, solver: Solver, served: _Served) -> Variant:
    capture, extents = served.capture, [solver.extents(region) for region, _ in served.regions]
    low = {name: min(each[name][0] for each in extents) for name in extents[0]}
    high = {name: max(each[name][1] for each in extents) for name in extents[0]}
    optimal = _distinct([_nearest(solver, [served], point) for point in space.optimal_points()])
    symbols = [
        _C.Symbol(name, evaluate(size, low), evaluate(size, high), [evaluate(size, each) for each in optimal])
        for name, size in own_symbols(space, capture.bindings).items()
    ]
    guards = Solver(symbols).relevant(capture.guards)
    return Variant(capture, _C.Signature(capture.bindings, symbols=symbols, guards=guards))


def _trials(space: ShapeSpace, solver: Solver, served: Sequence[_Served], recaptured: Sequence[Point]) -> list[Point]:
    symbols = space.symbols
    ends = [{each.name: each.low for each in symbols}, {each.name: each.high for each in symbols}]
    small = {each.name: (3 * each.low + each.high) // 4 + 2 for each in symbols}
    odd = _nearest(solver, served, small, [_C.canonical_size(f"mod({each.name},2)") for each in symbols])
    return _distinct([*(_nearest(solver, served, each) for each in (*space.optimal_points(), *ends)), *recaptured, odd])


def _passable(
    space: ShapeSpace, solver: Solver, served: Sequence[_Served], trials: Sequence[Point], failures: list[str]
) -> list[Point]:
    """Returns the points to verify at, with each whose examples fail moved towards the first point.

    Each failure is added to `failures`. The failing sizes stay in range, since engines check such lookups in every
    call.
    """
    lookup_trials = [(region, LookupTrial(space, each.capture)) for each in served for region, _ in each.regions]

    def failure(point: Point) -> str | None:
        return next(trial for region, trial in lookup_trials if all(holds(each, point) for each in region)).failure(
            point
        )

    found = [trials[0]]
    for point in trials[1:]:
        if (reason := failure(point)) is not None and failure(trials[0]) is None:
            failures.append(f"{space.shapes(point)} ({reason})")
            bad, point = point, trials[0]
            for _ in range(_MOST_RETREATS):
                middle = _nearest(solver, served, {name: (size + point[name]) // 2 for name, size in bad.items()})
                bad, point = (middle, point) if failure(middle) else (bad, middle)
        found.append(point)
    return _distinct(found)


def _distinct(points: Sequence[Point]) -> list[Point]:
    return [point for index, point in enumerate(points) if point not in points[:index]]
