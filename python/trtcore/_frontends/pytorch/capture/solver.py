"""Finds sizes that meet conditions, or proves that there are none.

Symbols that share no condition are solved separately, so the work grows with the number of symbols and not with the
number of shapes. For linked symbols, the box of their sizes is halved until bounds decide a part, or until it is
small enough to try every point.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trtcore._base import _C
from trtcore._base.errors import Error
from trtcore._base.sizes import Size, evaluate, negation, substituted
from trtcore._spec.space import Point

_MOST_TRIED_AT_ONCE = 1 << 16
_LONGEST_FILTERED_AXIS = 1 << 18
_DIAGONAL_STEPS = 64
# The budget of one search: the number of boxes that it visits, times the number of symbols.
_PATIENCE = 4096

# A box gives each symbol its possible sizes in ascending order, as a range or an array.
_Box = dict[str, Any]


class Undecided(Exception):
    """Raised when a search gives up, so that a point may or may not exist."""


@functools.lru_cache(maxsize=4096)
def symbols_in(condition: Size) -> frozenset[str]:
    return frozenset(_C.size_symbols(condition))


@functools.lru_cache(maxsize=4096)
def opposite(condition: Size) -> Size:
    return _C.canonical_size(negation(condition))


def holds(condition: Size, values: Mapping[str, Any]) -> Any:
    """Returns whether the condition is met, at each point of the arrays in `values`."""
    with np.errstate(divide="ignore"):
        return evaluate(condition, {name: np.atleast_1d(values[name]) for name in symbols_in(condition)}) != 0


def distance(point: Mapping[str, Any], target: Point) -> Any:
    """Returns how far a point is from the target, on a logarithmic scale.

    Sizes 0 and 1 count as far away, since a capture at such a size covers that size alone.
    """
    return sum(
        np.abs(np.log1p(size) - math.log1p(target[name])) + 1000 * (size < min(2, target[name]))
        for name, size in point.items()
    )


def groups(sets: Iterable[Collection[str]]) -> dict[str, frozenset[str]]:
    """Returns, for each name, all the names that overlapping sets link it with."""
    linked: dict[str, frozenset[str]] = {}
    for names in sets:
        if len(known := {linked.setdefault(name, frozenset([name])) for name in names}) > 1:
            joined = frozenset[str]().union(*known)
            linked.update(dict.fromkeys(joined, joined))
    return linked


class Solver:
    """Searches the ranges of symbols for points that meet conditions.

    A condition is a canonical size expression whose value is 0 or 1.
    """

    def __init__(self, symbols: Sequence[_C.Symbol]) -> None:
        self._ranges = {each.name: range(each.low, each.high + 1) for each in symbols}
        self._patience = _PATIENCE
        self._found: dict[Any, Point | None] = {}

    def relevant(self, conditions: Iterable[Size]) -> list[Size]:
        """Returns the conditions without those that plainly hold for every size."""
        return [each for each in conditions if _bounds(each, self._ranges)[0] < 1]

    def nearest(self, conditions: Collection[Size], target: Point) -> Point | None:
        """Returns a point near `target` that meets all conditions, or None if there is none. May raise Undecided."""
        listed = dict.fromkeys(conditions)
        if 0 in listed or any(opposite(each) in listed for each in listed):
            return None
        point = {name: _closest(sizes, target[name]) for name, sizes in self._ranges.items()}
        for names, part in _parts(listed).items():
            key = frozenset(part), tuple(target[name] for name in names)
            if key not in self._found:
                self._found[key] = self._search(names, part, target)
            if (found := self._found[key]) is None:
                return None
            point |= found
        return point

    def extents(self, conditions: Collection[Size]) -> dict[str, tuple[int, int]]:
        """Returns each symbol's smallest and largest size under the conditions, which must have a solution.

        Where the search gives up, the bounds may be too wide.
        """
        ends = {name: (sizes[0], sizes[-1]) for name, sizes in self._ranges.items()}
        for names, part in _parts(conditions).items():
            for name in names:
                sizes = self._ranges[name]
                ends[name] = self._end(names, part, name, sizes[::-1]), self._end(names, part, name, sizes)
        return ends

    def _end(self, names: Sequence[str], conditions: list[Size], name: str, sizes: range) -> int:
        """Returns the last of `sizes` that the symbol can have, found by bisection."""
        target = {each: self._ranges[each][0] for each in names} | {name: sizes[-1]}
        reached, beyond, first = 0, len(sizes), 0
        with contextlib.suppress(Undecided):
            while beyond - reached > 1:
                part = sizes[first:beyond][:: sizes.step]
                if (found := self._search(names, conditions, target, {name: part})) is None:
                    beyond = max(first, 1)
                else:
                    reached = sizes.index(found[name])
                # What the first search finds is most often the end.
                first = (reached + beyond) // 2 if first else reached + 1
        return sizes[beyond - 1]

    def _search(
        self, names: Sequence[str], conditions: list[Size], target: Point, within: _Box | None = None
    ) -> Point | None:
        box = {name: self._ranges[name] for name in names} | (within or {})
        if (point := _tried(_shrunk(box, target), conditions, target)) is not None:
            return point
        waiting = []
        for each in conditions:
            name, *others = symbols_in(each)
            if others or len(box[name]) > _LONGEST_FILTERED_AXIS:
                waiting.append(each)
            else:
                box[name] = (sizes := _array(box[name]))[holds(each, {name: sizes})]
        whole, stack = box, [(box, waiting)] if all(map(len, box.values())) else []
        for _ in range(max(self._patience // len(names), 2)):
            if not stack:
                return None
            box, waiting = stack.pop()
            closest = _shrunk(box, target)
            if (point := _tried(closest, waiting, target)) is not None:
                return point
            bounds = {each: _bounds(each, box) for each in waiting}
            if any(high < 1 for _, high in bounds.values()):
                continue
            waiting = [each for each, (low, _) in bounds.items() if low < 1]
            box = closest | {name: box[name] for each in waiting for name in symbols_in(each)}
            if math.prod(map(len, box.values())) > _MOST_TRIED_AT_ONCE:
                stack += [(half, waiting) for half in _halves(box, target)]
            elif (point := _tried(box, waiting, target)) is not None:
                return point
        if not stack:
            return None
        if (point := _on_diagonals(whole, conditions, target)) is not None:
            return point
        # Each search that gives up halves the budget, so that many hard ones take little longer than one.
        self._patience //= 2
        raise Undecided


def _parts(conditions: Collection[Size]) -> dict[tuple[str, ...], list[Size]]:
    """Returns the conditions of each group of linked symbols, the smallest groups first."""
    linked, parts = groups(map(symbols_in, conditions)), dict[frozenset[str], list[Size]]()
    for each in filter(symbols_in, conditions):
        parts.setdefault(linked[min(symbols_in(each))], []).append(each)
    return {tuple(sorted(names)): parts[names] for names in sorted(parts, key=len)}


def _array(sizes: Any) -> np.ndarray:
    return np.arange(sizes.start, sizes.stop) if isinstance(sizes, range) else np.asarray(sizes)


def _closest(sizes: Any, target: int) -> int:
    at = bisect.bisect_left(sizes, target)
    if at < len(sizes) and sizes[at] == target:
        return target
    return int(min(sizes[max(at - 1, 0) : at + 1], key=lambda size: distance({"": size}, {"": target})))


def _shrunk(box: _Box, target: Point) -> _Box:
    """Returns a box that holds only the point nearest to the target."""
    return {name: [_closest(sizes, target[name])] for name, sizes in box.items()}


def _tried(box: _Box, conditions: Sequence[Size], target: Point) -> Point | None:
    """Tries every point of the box, and returns the nearest one that meets the conditions."""
    varying = [name for name, sizes in box.items() if len(sizes) > 1]
    axes = dict(zip(varying, np.ix_(*(_array(box[name]) for name in varying)), strict=True))
    values, met = box | axes, np.ones([len(box[name]) for name in varying] or 1, bool)
    for each in conditions:
        met &= holds(each, values)
        if not met.any():
            return None
    best = np.unravel_index(np.argmin(np.where(met, distance(axes, target), np.inf)), met.shape)
    places = dict(zip(varying, best, strict=False))
    return {name: int(sizes[places.get(name, 0)]) for name, sizes in box.items()}


def _on_diagonals(box: _Box, conditions: Sequence[Size], target: Point) -> Point | None:
    """Looks for a solution on the lines from the target to the smallest and the largest sizes.

    Along those lines many symbols change at once.
    """
    values = {}
    for name, sizes in box.items():
        at = min(bisect.bisect_left(sizes, target[name]), len(sizes) - 1)
        places = np.stack([np.geomspace(at + 1, end, _DIAGONAL_STEPS) for end in (1, len(sizes))], 1)
        values[name] = np.array([sizes[each - 1] for each in places.round().astype(int).ravel()])
    met = np.flatnonzero(np.all([holds(each, values) for each in conditions], 0))
    return {name: int(sizes[met[0]]) for name, sizes in values.items()} if met.size else None


def _bounds(condition: Size, box: _Box) -> tuple[int, int]:
    ends = {name: (int(box[name][0]), int(box[name][-1])) for name in symbols_in(condition)}
    try:
        # Counted from the box's corner, terms such as those of `a * b - b` cancel.
        shifted = substituted(condition, {name: f"add({name},{low})" for name, (low, _) in ends.items()})
        return _C.size_bounds(shifted, {name: (0, high - low) for name, (low, high) in ends.items()})
    except Error:  # the product is too large to write out
        return _C.size_bounds(condition, ends)


def _halves(box: _Box, target: Point) -> list[_Box]:
    """Splits the box in two across the symbol that varies by the largest factor. The nearer half comes last."""
    name = max(box, key=lambda each: (box[each][-1] + 1) / (box[each][0] + 1))
    sizes = box[name]
    middle = max(bisect.bisect_left(sizes, math.sqrt((sizes[0] + 1) * (sizes[-1] + 1)) - 1), 1)
    halves = [box | {name: sizes[:middle]}, box | {name: sizes[middle:]}]
    return halves if _closest(sizes, target[name]) >= sizes[middle] else halves[::-1]
