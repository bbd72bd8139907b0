"""Captures a model as many times as it takes to cover every shape of its range."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from trtcore import _C
from trtcore._capture.export import Capture, CaptureError
from trtcore._capture.merging import merged
from trtcore._capture.space import Point, ShapeSpace
from trtcore._errors import warn
from trtcore._runtime.signature import ANYWHERE, Signature, Symbol, solve
from trtcore._sizes import evaluate

# Each may cost an engine, so further ones wait for a call that needs them.
_MOST_RECAPTURES = 8
_MOST_GROUPS = 1024
_MOST_POINTS = 300_000


@dataclasses.dataclass(frozen=True)
class Variant:
    """A capture, with the signature of the calls that it is right for."""

    capture: Capture
    signature: Signature


@dataclasses.dataclass(frozen=True)
class Coverage:
    space: ShapeSpace
    variants: list[Variant]
    # Covered points worth verifying: where each capture was made, the smallest, the largest and an odd one.
    trials: list[Point]
    # Whether sizes remain for which no capture was tried.
    unfinished: bool


def cover(space: ShapeSpace, capture_at: Callable[[ShapeSpace, Point], Capture]) -> Coverage:
    first = _first_capture(space, capture_at)
    if not space.symbols:
        return Coverage(space, [Variant(first, Signature(first.bindings))], [{}], False)
    space = _with_ties(space, first)
    grid = _Grid.around(space, first.point)
    broken_by_first = grid.broken_conditions(first)
    covered: np.ndarray = np.logical_not(broken_by_first.any(0))
    remaining = ~covered
    captures, points, failures = [first], list[Point](), list[str]()
    while remaining.any() and len(points) + len(failures) < _MOST_RECAPTURES:
        index = grid.nearest(first.point, remaining)
        try:
            another = capture_at(space, grid.point(index))
        except CaptureError as error:
            failures.append(f"{space.shapes(grid.point(index))} ({error})")
            # Sizes that break the same conditions are taken to fail alike.
            remaining &= ~broken_by_first[broken_by_first[:, index]].all(0)
        else:
            points.append(another.point)
            covered |= ~grid.broken_conditions(another).any(0)
            remaining &= ~covered
            _add_or_merge(captures, another)
        remaining[index] = False
    if failures:
        warn(f"the model does not work for every size in range, and will refuse shapes such as {failures[0]}")
    variants = [grid.variant(each) for each in captures]
    return Coverage(space, variants, grid.trials(points, covered), bool(remaining.any()))


def variant_at(space: ShapeSpace, capture: Capture) -> Variant:
    """For a capture that is made later, when a call needs it."""
    return _Grid.around(space, capture.point).variant(capture)


def _first_capture(space: ShapeSpace, capture_at: Callable[[ShapeSpace, Point], Capture]) -> Capture:
    optimal = space.optimal_points()[0]
    general = {symbol.name: min(max(optimal[symbol.name], 2), symbol.high) for symbol in space.symbols}
    try:
        return capture_at(space, general)
    except CaptureError:
        if general == optimal:
            raise
    return capture_at(space, optimal)


def _add_or_merge(captures: list[Capture], another: Capture) -> None:
    for index, earlier in enumerate(captures):
        if (both := merged(earlier, another)) is not None:
            captures[index] = both
            return
    captures.append(another)


def _with_ties(space: ShapeSpace, capture: Capture) -> ShapeSpace:
    """Makes one symbol of axes that the model ties, such as those of ids and their mask.

    They are axes of different inputs, with one range, that the capture lets change together but not apart.
    """
    alike = collections.defaultdict(list)
    for symbol in space.symbols:
        alike[symbol.low, symbol.high, capture.point[symbol.name]].append(symbol.name)
    same: dict[str, str] = {}
    for (low, high, size), names in alike.items():
        steps = [each for each in range(max(low, size - 32), min(high, size + 32) + 1) if each != size]
        groups = (group for count in range(1, len(names) + 1) for group in itertools.combinations(names, count))
        settled: set[str] = set()
        for group in itertools.islice(groups, _MOST_GROUPS):
            if settled & {*group} or any(len({*group} & {*each.shape}) > 1 for each in space.bindings):
                continue
            rows = [
                [step if each.name in group else capture.point[each.name] for each in space.symbols] for step in steps
            ]
            if not _Grid(space, np.array(rows)).broken_conditions(capture).any(0).all():
                settled.update(group)
                same |= dict.fromkeys(group[1:], group[0])
    return space.merged(same)


class _Grid:
    """Points of a space, as an array for each symbol."""

    def __init__(self, space: ShapeSpace, rows: np.ndarray) -> None:
        self._space = space
        self._values = {symbol.name: rows[:, column] for column, symbol in enumerate(space.symbols)}
        self._count = len(rows)

    @classmethod
    def around(cls, space: ShapeSpace, point: Point) -> "_Grid":
        """Every point of the space; of one that is too large, a sample that holds this point and the optimal ones."""
        anchors = [[each[symbol.name] for symbol in space.symbols] for each in (point, *space.optimal_points())]
        return cls(space, np.concatenate([np.array(anchors), _points(space.symbols, anchors)]))

    def point(self, index: int) -> Point:
        return {name: int(values[index]) for name, values in self._values.items()}

    def nearest(self, point: Point, among: np.ndarray) -> int:
        distance = sum(np.abs(np.log1p(values) - math.log1p(point[name])) for name, values in self._values.items())
        # A capture at size 0 or 1 covers that size alone, so others go first.
        special = sum(values < min(2, point[name]) for name, values in self._values.items())
        return int(np.argmin(np.where(among, distance + 1000 * special, np.inf)))

    def _symbols_of(self, capture: Capture) -> dict[str, np.ndarray]:
        names = sorted({name for each in capture.bindings for size in each.shape for name in _C.size_symbols(size)})
        text = Signature(capture.bindings, symbols=[Symbol(name, 0, 0, [0]) for name in names]).text(ANYWHERE)
        return solve(text, self._space.shapes(self._values))

    def broken_conditions(self, capture: Capture) -> np.ndarray:
        """A row for each condition of the capture, true at the points that break it."""
        symbols, shapes = self._symbols_of(capture), self._space.shapes(self._values)
        with np.errstate(divide="ignore"):
            rows = [evaluate(guard, symbols) == 0 for guard in capture.guards]
            for binding, shape in zip(capture.bindings, shapes, strict=True):
                rows += [evaluate(size, symbols) != actual for size, actual in zip(binding.shape, shape, strict=True)]
        return np.stack([np.broadcast_to(row, self._count) for row in rows])

    def variant(self, capture: Capture) -> Variant:
        admitted: np.ndarray = np.logical_not(self.broken_conditions(capture).any(0))
        optimal = list(dict.fromkeys(self.nearest(point, admitted) for point in self._space.optimal_points()))
        symbols = [
            Symbol(name, int(values[admitted].min()), int(values[admitted].max()), values[optimal].tolist())
            for name, values in self._symbols_of(capture).items()
        ]
        ranges = {symbol.name: (symbol.low, symbol.high) for symbol in symbols}
        guards = [guard for guard in capture.guards if _C.size_bounds(guard, ranges)[0] < 1]
        return Variant(capture, Signature(capture.bindings, symbols=symbols, guards=guards))

    def trials(self, recaptured: Sequence[Point], covered: np.ndarray) -> list[Point]:
        symbols = self._space.symbols
        odd = covered & np.all([values % 2 == 1 for values in self._values.values()], axis=0)
        indices = [
            *(self.nearest(point, covered) for point in self._space.optimal_points()),
            self.nearest({each.name: each.low for each in symbols}, covered),
            self.nearest({each.name: each.high for each in symbols}, covered),
            *(self.nearest(point, covered) for point in recaptured),
        ]
        if odd.any():
            indices.append(self.nearest({each.name: (3 * each.low + each.high) // 4 + 2 for each in symbols}, odd))
        points = [self.point(index) for index in indices]
        return [point for index, point in enumerate(points) if point not in points[:index]]


def _points(symbols: Sequence[Symbol], anchors: list[list[int]]) -> np.ndarray:
    if math.prod(symbol.high - symbol.low + 1 for symbol in symbols) <= _MOST_POINTS:
        axes = np.meshgrid(*(np.arange(symbol.low, symbol.high + 1) for symbol in symbols))
        return np.stack([axis.ravel() for axis in axes], 1)
    # Sweeps through the anchors and the ends, along each axis and along the diagonal, then a random sample.
    low, high = np.array([[symbol.low, symbol.high] for symbol in symbols]).T
    parts = [np.random.default_rng(0).integers(low, high + 1, (_MOST_POINTS // 4, len(symbols)))]
    for column, anchor in itertools.product(range(len(symbols)), [*anchors, low, high]):
        sweep = (
            np.unique(np.geomspace(1, high[column] - low[column] + 1, 1 << 15).round().astype(np.int64))
            - 1
            + low[column]
        )
        rows = np.tile(anchor, (len(sweep), 1))
        rows[:, column] = sweep
        parts += [rows, np.clip(sweep[:, None], low, high)]
    return np.concatenate(parts)
