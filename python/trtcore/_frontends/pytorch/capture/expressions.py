"""Translates PyTorch's symbolic sizes and guards, which are SymPy expressions, into the core's sizes."""

import contextlib
import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy

from trtcore._base import _C
from trtcore._base.float_sizes import Inexpressible, settled, tabulated
from trtcore._base.sizes import Size, is_at_most, is_equal, is_less, negation

_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "FloorDiv": "div",
    "CleanDiv": "div",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
    "And": "min",
    "Or": "max",
}
_RELATIONS = {
    "==": is_equal,
    "!=": lambda a, b: negation(is_equal(a, b)),
    "<": is_less,
    ">": lambda a, b: is_less(b, a),
    "<=": is_at_most,
    ">=": lambda a, b: is_at_most(b, a),
}
_ROUNDINGS = ("FloorToInt", "floor", "TruncToInt", "CeilToInt", "ceiling", "RoundToInt")
# A multiplication by a fraction whose numerator is at most this large is not rounded.
_LONGEST_EXACT_NUMERATOR = 1 << 16
# Two fractions whose terms are at most this large round to the same float only if they are equal.
_LARGEST_DISTINCT_TERM = 1 << 24


class Translator:
    """Translates the symbolic sizes of one trace into the core's sizes.

    `names` maps PyTorch's symbols to trtcore's, and `ranges` bounds trtcore's.
    """

    def __init__(self, names: Mapping[Any, str], ranges: Mapping[str, tuple[int, int]]) -> None:
        self._names = names
        self.ranges = ranges
        self._known: dict[Any, Size | None] = {}

    def extended(self, expression: Any, name: str, bounds: tuple[int, int]) -> "Translator":
        """Returns a translator that also takes an expression for the symbol of this name."""
        return Translator({**self._names, expression: name}, {**self.ranges, name: bounds})

    def size(self, value: Any) -> Size | None:
        """Translates an int, a SymInt or an expression, or returns None if it cannot. A condition gives 0 or 1."""
        if isinstance(value, int):
            return value
        expression = value.node.expr if hasattr(value, "node") else value
        if expression not in self._known:
            try:
                self._known[expression] = _C.canonical_size(self._integer(expression))
            except Inexpressible:
                self._known[expression] = None
        return self._known[expression]

    def _integer(self, expression: Any) -> Size:
        kind, arguments = type(expression).__name__, expression.args
        if expression in (sympy.true, sympy.false) or expression.is_Integer:
            return int(bool(expression)) if expression.is_Boolean else int(expression)
        if expression in self._names:
            return self._names[expression]
        if kind in _FUNCTIONS:
            return functools.reduce(lambda a, b: f"{_FUNCTIONS[kind]}({a},{b})", map(self._integer, arguments))
        if kind in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] > 0:
            return functools.reduce(lambda a, b: f"mul({a},{b})", [self._integer(arguments[0])] * int(arguments[1]))
        if kind == "Identity":
            return self._integer(arguments[0])
        if kind == "Not":
            return negation(self._integer(arguments[0]))
        if not (expression.is_Relational or kind in _ROUNDINGS):
            raise Inexpressible
        try:
            if expression.is_Relational:
                return _RELATIONS[expression.rel_op](*map(self._integer, arguments))
            return self._rounded(kind, *self._ratio(arguments[0]))
        except Inexpressible:
            return self._comparison_of_floats(expression) if expression.is_Relational else self._tabulated(expression)

    def _tabulated(self, expression: Any) -> Size:
        return tabulated(expression, self._integer, self.ranges)

    def _comparison_of_floats(self, comparison: Any) -> Size:
        with contextlib.suppress(Inexpressible):
            return settled(comparison, self._integer, self.ranges)
        with contextlib.suppress(Inexpressible):
            return self._tabulated(comparison)
        # Such as `new_height / height > new_width / width`, which no table of one size holds.
        if any(type(side).__name__ != "IntTrueDiv" for side in comparison.args):
            raise Inexpressible
        (a, b), (c, d) = map(self._ratio, comparison.args)
        bounds = [_C.size_bounds(term, self.ranges) for term in (a, b, c, d)]
        if not all(0 < low <= high <= _LARGEST_DISTINCT_TERM for low, high in bounds):
            raise Inexpressible
        return _RELATIONS[comparison.rel_op](f"mul({a},{d})", f"mul({c},{b})")

    def _rounded(self, kind: str, top: Size, bottom: Size) -> Size:
        may_be_negative = min(_C.size_bounds(part, self.ranges)[0] for part in (top, bottom)) < 0
        if kind == "RoundToInt" or (kind == "TruncToInt" and may_be_negative):
            raise Inexpressible
        return f"mul(-1,div(mul(-1,{top}),{bottom}))" if kind in ("CeilToInt", "ceiling") else f"div({top},{bottom})"

    def _whole(self, real: Any) -> Size:
        if real.is_Float and float(real).is_integer():
            return int(real)
        return self._integer(real.args[0] if type(real).__name__ == "ToFloat" else real)

    def _ratio(self, real: Any) -> tuple[Size, Size]:
        """Returns two integers whose quotient rounds as the floating-point expression does, at any size."""
        if type(real).__name__ in ("IntTrueDiv", "FloatTrueDiv"):
            return self._whole(real.args[0]), self._whole(real.args[1])
        factor, rest = real.as_coeff_Mul()
        fraction = Fraction(float(factor))
        if abs(fraction.numerator) > _LONGEST_EXACT_NUMERATOR or fraction.denominator > 1 << 32:
            raise Inexpressible
        return f"mul({fraction.numerator},{self._whole(rest)})", fraction.denominator
