"""Finds integer expressions for the sizes and conditions that a model computes with floats.

100 * 0.29 is just under 29 in floating point, so no fraction gives `int(n * 0.29)` for every n. The expression is
therefore evaluated for every size, as Python would evaluate it. That table is then written as an integer division whose
numerator has a few corrections.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from trtcore._base import _C
from trtcore._base.sizes import Size, is_less

_LONGEST_TABLE = 1 << 23
_MOST_STEPS = 96
_LARGEST_DENOMINATOR = 1 << 20
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Abs": np.abs,
    "IntTrueDiv": np.divide,
    "FloatTrueDiv": np.divide,
    "ToFloat": np.positive,
    "OpaqueUnaryFn_sqrt": np.sqrt,
    # NumPy's versions of these functions may differ from Python's in the last digit.
    **dict.fromkeys(("FloatPow", "Pow", "PowByNatural"), np.vectorize(math.pow, [float])),
    **{f"OpaqueUnaryFn_{name}": np.vectorize(getattr(math, name), [float]) for name in ("exp", "log", "log2")},
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    "RoundToInt": np.rint,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "StrictGreaterThan": np.greater,
    "LessThan": np.less_equal,
    "GreaterThan": np.greater_equal,
}
# These take their extremes where their operands do.
_MONOTONIC = {"Add", "Mul", "Min", "Max", "IntTrueDiv", "FloatTrueDiv", "ToFloat"}


class Inexpressible(Exception):
    """Raised when an expression cannot be written as one of the C++ core's size expressions."""


def tabulated(expression: Any, translate: Callable[[Any], Size], ranges: Mapping[str, tuple[int, int]]) -> Size:
    """Returns a size expression that equals a SymPy rounding or comparison of floats everywhere within `ranges`.

    `translate` converts the integer subexpressions. Raises Inexpressible if there is no such expression.
    """
    parts = dict(pair for each in expression.args for pair in _integer_parts(each, translate))
    bounds = [_C.size_bounds(size, ranges) for size in parts.values()]
    if not parts or math.prod(high - low + 1 for low, high in bounds) > _LONGEST_TABLE:
        raise Inexpressible
    axes = np.ix_(*(np.arange(low, high + 1) for low, high in bounds))
    known = {part: axis.astype(float) for part, axis in zip(parts, axes, strict=True)}
    try:
        with np.errstate(all="raise"):
            table = _computed(expression, known).astype(np.int64)
    except (ArithmeticError, ValueError):
        raise Inexpressible from None
    if table.min() == table.max():
        return int(table.min())
    if len(parts) > 1:
        raise Inexpressible
    (whole,), (points,) = parts.values(), axes
    return fitted(whole, points, table, table if expression.is_Relational else _computed(expression.args[0], known))


def settled(comparison: Any, translate: Callable[[Any], Size], ranges: Mapping[str, tuple[int, int]]) -> Size:
    """Returns 0 or 1 for a comparison of floats whose sides never meet within `ranges`, or raises Inexpressible."""

    def ends(expression: Any) -> np.ndarray:
        name = type(expression).__name__
        if expression.is_Number:
            return np.array([float(expression)])
        if expression.is_integer:
            return np.array(_C.size_bounds(translate(expression), ranges), float)
        if name not in _MONOTONIC or len(expression.args) > 2:
            raise Inexpressible
        operands = list(map(ends, expression.args))
        if name.endswith("Div") and operands[1].min() <= 0:
            raise Inexpressible
        corners = _OPERATIONS[name](*np.ix_(*operands))
        return np.array([corners.min(), corners.max()])

    left, right = map(ends, comparison.args)
    if not (left.max() < right.min() or right.max() < left.min()):
        raise Inexpressible
    return int(_OPERATIONS[type(comparison).__name__](left[0], right[0]))


def fitted(whole: Size, points: np.ndarray, table: np.ndarray, real: np.ndarray) -> Size:
    """Returns a size expression that has the value `table[i]` where the size `whole` is `points[i]`.

    `points` are consecutive and ascending. `real` holds the table's values before rounding.
    """
    slope = Fraction(float(real[-1] - real[0]) / max(len(real) - 1, 1)).limit_denominator(_LARGEST_DENOMINATOR)
    steps = np.count_nonzero(np.diff(table))
    if steps > 1 and (line := _corrected_line(whole, points, table, slope)) is not None:
        return line
    if steps > _MOST_STEPS:
        raise Inexpressible
    return _staircase(whole, points, table)


def _integer_parts(expression: Any, translate: Callable[[Any], Size]) -> Iterator[tuple[Any, Size]]:
    if not expression.free_symbols:
        return
    if expression.is_integer:
        yield expression, translate(expression)
    else:
        for each in expression.args:
            yield from _integer_parts(each, translate)


def _computed(expression: Any, known: Mapping[Any, np.ndarray]) -> Any:
    if expression in known:
        return known[expression]
    if expression.is_Number:
        return float(expression)
    # SymPy forgets the order of the terms in a longer sum or product, and a float result depends on it.
    if type(expression).__name__ not in _OPERATIONS or len(expression.args) > 2:
        raise Inexpressible
    return _OPERATIONS[type(expression).__name__](*(_computed(each, known) for each in expression.args))


def _corrected_line(whole: Size, points: np.ndarray, table: np.ndarray, slope: Fraction) -> Size | None:
    """Fits the table with an integer division of about this slope, or returns None.

    Floating-point errors show only at ties, and a small correction to the numerator decides those.
    """
    # The fraction's terms are doubled, so that changing the numerator by 1 affects only ties.
    top, bottom = 2 * slope.numerator, 2 * slope.denominator
    if max(abs(top) * np.abs(points).max().item(), bottom * np.abs(table).max().item()) >= 1 << 61:
        return None
    least = bottom * table - top * points
    line = f"mul({top},{whole})"
    if (offsets := _offsets(whole, points, least, bottom)) is None:
        # The table may round ties to the even number.
        shift = int(least.max())
        line = f"add({line},mul(-1,mod(div(add({line},{shift}),{bottom}),2)))"
        offsets = _offsets(whole, points, least + (top * points + shift) // bottom % 2, bottom)
    return None if offsets is None else f"div(add({line},{offsets}),{bottom})"


def _offsets(whole: Size, points: np.ndarray, least: np.ndarray, room: int) -> Size | None:
    """Returns a step function whose values are at least `least` and below `least + room`.

    Returns None if that takes too many steps.
    """
    chosen, start = np.empty_like(least), 0
    for _ in range(_MOST_STEPS):
        floor = np.maximum.accumulate(least[start:])
        count = int(np.count_nonzero(floor < np.minimum.accumulate(least[start:]) + room))
        chosen[start : start + count] = floor[count - 1]
        if (start := start + count) == len(least):
            return _staircase(whole, points, chosen)
    return None


def _staircase(whole: Size, points: np.ndarray, table: np.ndarray) -> Size:
    rises = np.diff(table)
    return _sum([int(table[0]), *(f"mul({rises[at]},{is_less(points[at], whole)})" for at in np.flatnonzero(rises))])


def _sum(terms: list[Size]) -> Size:
    return functools.reduce(lambda a, b: f"add({a},{b})", terms)
