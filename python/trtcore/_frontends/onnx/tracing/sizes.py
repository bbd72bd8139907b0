"""Arithmetic on sizes that may be symbolic. It assumes no more about them than the model itself does."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcore._base import torch_internals as internals

# An int or a SymInt.
Size = Any
_MOST_CORNERED_SYMBOLS = 5


def is_from_data(size: Any) -> bool:
    """Says whether a size, or a condition on sizes, depends on the values in a tensor."""
    return hasattr(size, "node") and any(map(size.node.shape_env.is_unbacked_symint, size.node.expr.free_symbols))


def is_sure(condition: Any) -> bool:
    """Says whether a condition may be relied on.

    One that cannot be proved, but holds at the ends of the range and at the traced sizes, becomes a guard.
    """
    if statically_known_true(condition):
        return True
    if isinstance(condition, bool) or is_from_data(condition):
        return False
    expression, ranges = condition.node.expr, condition.node.shape_env.var_to_range
    symbols = list(expression.free_symbols)
    if len(symbols) > _MOST_CORNERED_SYMBOLS:
        return False
    corners = itertools.product(*([(x, ranges[x].lower), (x, ranges[x].upper)] for x in symbols))
    try:
        return all(expression.xreplace(dict(each)) for each in corners) and bool(condition.node.hint and condition)
    except ZeroDivisionError:
        return False


def require(condition: Any, problem: str) -> None:
    """Raises RuntimeError if a condition fails at the traced sizes, and has other calls check it."""
    if not statically_known_true(condition):
        internals.check(condition, lambda: problem)


def is_same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Says whether two shapes are plainly equal."""
    return len(a) == len(b) and all(is_equal(x, y) for x, y in zip(a, b, strict=True))


def is_equal(a: Size, b: Size) -> bool:
    return bool(_expression(a) == _expression(b))


def _expression(size: Size) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def plain(size: Size) -> Size:
    """Returns a size as an int, if it has only one value."""
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def require_equal(a: Size, b: Size, what: str) -> Size:
    """Requires two sizes to be equal, and returns the simpler one."""
    if is_equal(a, b):
        return a
    require(a == b, f"{what}: the sizes {hint(a)} and {hint(b)} differ")
    return min(a, b, key=lambda size: (is_from_data(size), len(str(size)) * (not isinstance(size, int))))


def hint(size: Size) -> Any:
    """Returns a size's value in the trace, or its expression if it depends on data."""
    return size if isinstance(size, int) or is_from_data(size) else size.node.hint


def bounds(size: Size) -> tuple[float, float]:
    """Returns the least and the most that a size can be, as ints, or as infinities where it has no bound."""
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = found.lower, found.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def smaller(a: Size, b: Size) -> Size:
    return a if is_sure(a <= b) else b if is_sure(b <= a) else torch.sym_min(a, b)


def larger(a: Size, b: Size) -> Size:
    return a if is_sure(a >= b) else b if is_sure(b >= a) else torch.sym_max(a, b)


def below(a: Size, b: Size) -> Size:
    """Returns 1 where a < b, and 0 elsewhere."""
    return 1 if is_sure(a < b) else 0 if is_sure(a >= b) else torch.sym_min(torch.sym_max(b - a, 0), 1)


def ceiling(a: Size, b: Size) -> Size:
    """Returns a / b, rounded up. `b` is positive."""
    return a if is_equal(b, 1) else (a + b - 1) // b


def place(index: Size, length: Size, low: int = 0) -> Size:
    """Returns a bound of a slice as a position from `low` to `length + low`. A negative one counts from the end."""
    if isinstance(index, int) and abs(index) >= (1 << 31) - 1:
        return length + low if index > 0 else low
    if is_sure(index >= 0):
        return smaller(index, length + low)
    if is_sure(index < 0):
        return larger(index + length, low)
    return smaller(larger(index + length * below(index, 0), low), length + low)


def broadcast(*shapes: Sequence[Size]) -> list[Size]:
    """Returns the shape to which these broadcast."""
    result: list[Size] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            result[axis] = _joined(result[axis], size)
    return result


def _joined(a: Size, b: Size) -> Size:
    if is_equal(a, b) or is_equal(b, 1):
        return a
    if is_equal(a, 1):
        return b
    for one, other in ((a, b), (b, a)):
        if not is_from_data(one) and hint(one) == 1 and (is_from_data(other) or hint(other) != 1) and one == 1:
            return other
    return require_equal(a, b, "broadcasting")
