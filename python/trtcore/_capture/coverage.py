"""Captures a model as many times as it takes to cover every shape of its range."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from trtcore import _C
from trtcore._capture.export import Capture, CaptureError
from trtcore._capture.space import Point, ShapeSpace
from trtcore._errors import warn
from trtcore._options import Placement
from trtcore._runtime.signature import Signature, Symbol, solve
from trtcore._sizes import evaluate

# Each capture costs an engine, so further ones wait for a call that needs them.
_MOST_CAPTURES = 8
_MOST_POINTS = 300_000
_ANYWHERE = Placement(torch.device("cpu"), "reference")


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
    space = space.merged(_tied_symbols(space, first))
    grid = _Grid(space, [first.point])
    broken_by_first = grid.broken_conditions(first)
    covered: np.ndarray = np.logical_not(broken_by_first.any(0))
    remaining = ~covered
    captures, failures = [first], list[str]()
    while remaining.any() and len(captures) < _MOST_CAPTURES and len(failures) < _MOST_CAPTURES:
        index = grid.nearest(first.point, remaining)
        try:
            captures.append(capture_at(space, grid.point(index)))
            covered |= ~grid.broken_conditions(captures[-1]).any(0)
            remaining &= ~covered
        except CaptureError as error:
            failures.append(f"{space.shapes(grid.point(index))} ({error})")
            # Sizes that break the same conditions are taken to fail alike.
            remaining &= ~broken_by_first[broken_by_first[:, index]].all(0)
        remaining[index] = False
    if failures:
        warn(f"the model does not work for every size in range, and will refuse shapes such as {failures[0]}")
    variants = [grid.variant(each) for each in captures]
    return Coverage(space, variants, grid.trials(captures, covered), bool(remaining.any()))


def variant_at(space: ShapeSpace, capture: Capture) -> Variant:
    """For a capture that is made later, when a call needs it."""
    return _Grid(space, [capture.point]).variant(capture)


def _first_capture(space: ShapeSpace, capture_at: Callable[[ShapeSpace, Point], Capture]) -> Capture:
    optimal = space.optimal_points()[0]
    general = {symbol.name: min(max(optimal[symbol.name], 2), symbol.high) for symbol in space.symbols}
    try:
        return capture_at(space, general)
    except CaptureError:
        if general == optimal:
            raise
    return capture_at(space, optimal)


def _tied_symbols(space: ShapeSpace, capture: Capture) -> dict[str, str]:
    """Axes of different inputs that have one range and that the model ties, such as those of ids and their mask."""
    ranges: dict[object, tuple[int, int]] = {symbol.name: (symbol.low, symbol.high) for symbol in space.symbols}
    return {
        str(stated): str(found)
        for binding, traced in zip(space.bindings, capture.bindings, strict=True)
        for stated, found in zip(binding.shape, traced.shape, strict=True)
        if found in ranges and found not in binding.shape and ranges[found] == ranges.get(stated)
    }


class _Grid:
    """Every point of a space, as an array for each symbol. A space that is too large is sampled."""

    def __init__(self, space: ShapeSpace, required: Sequence[Point]) -> None:
        self._space = space
        anchors = [[point[symbol.name] for symbol in space.symbols] for point in (*required, *space.optimal_points())]
        rows = np.concatenate([np.array(anchors), _points(space.symbols, anchors)])
        self._values = {symbol.name: rows[:, column] for column, symbol in enumerate(space.symbols)}
        self._count = len(rows)

    def point(self, index: int) -> Point:
        return {name: int(values[index]) for name, values in self._values.items()}

    def nearest(self, point: Point, among: np.ndarray) -> int:
        distance = sum(np.abs(np.log1p(values) - math.log1p(point[name])) for name, values in self._values.items())
        # A capture at size 0 or 1 covers that size alone, so others go first.
        special = sum(values < min(2, point[name]) for name, values in self._values.items())
        return int(np.argmin(np.where(among, distance + 1000 * special, np.inf)))

    def _symbols_of(self, capture: Capture) -> dict[str, np.ndarray]:
        names = sorted({name for each in capture.bindings for size in each.shape for name in _C.size_symbols(size)})
        text = Signature(capture.bindings, symbols=[Symbol(name, 0, 0, [0]) for name in names]).text(_ANYWHERE)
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

    def trials(self, captures: Sequence[Capture], covered: np.ndarray) -> list[Point]:
        symbols = self._space.symbols
        odd = covered & np.all([values % 2 == 1 for values in self._values.values()], axis=0)
        indices = [
            self.nearest(self._space.optimal_points()[0], covered),
            self.nearest({each.name: each.low for each in symbols}, covered),
            self.nearest({each.name: each.high for each in symbols}, covered),
            *(self.nearest(capture.point, covered) for capture in captures[1:]),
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
