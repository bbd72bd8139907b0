"""Translates PyTorch's symbolic sizes and guards, which are SymPy expressions, into the core's sizes."""

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from trtcore import _C
from trtcore._sizes import Size, is_equal, is_less, negation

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
    "<=": lambda a, b: negation(is_less(b, a)),
    ">=": lambda a, b: negation(is_less(a, b)),
}
_ROUNDINGS = {
    "FloorToInt": np.floor,
    "floor": np.floor,
    "TruncToInt": np.floor,
    "CeilToInt": np.ceil,
    "ceiling": np.ceil,
}
_LONGEST_CHECK = 1 << 22


class _Inexpressible(Exception):
    pass


class Translator:
    """`names` maps PyTorch's symbols to ours, and `ranges` bounds ours."""

    def __init__(self, names: Mapping[Any, str], ranges: Mapping[str, tuple[int, int]]) -> None:
        self._names = names
        self.ranges = ranges
        self._known: dict[Any, Size | None] = {}

    def size(self, value: Any) -> Size | None:
        """For an int, a SymInt or an expression; a condition gives 0 or 1. None if it cannot be expressed."""
        if isinstance(value, int):
            return value
        expression = value.node.expr if hasattr(value, "node") else value
        if expression not in self._known:
            try:
                self._known[expression] = _C.canonical_size(self._integer(expression))
            except _Inexpressible:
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
        if expression.is_Relational:
            return _RELATIONS[expression.rel_op](*map(self._integer, arguments))
        if kind in _ROUNDINGS:
            return self._rounded(kind, arguments[0])
        raise _Inexpressible

    def _rounded(self, kind: str, real: Any) -> Size:
        rounding = _ROUNDINGS[kind]
        top, bottom = self._ratio(real, rounding)
        if kind == "TruncToInt" and min(_C.size_bounds(part, self.ranges)[0] for part in (top, bottom)) < 0:
            raise _Inexpressible
        return f"div({top},{bottom})" if rounding is np.floor else f"mul(-1,div(mul(-1,{top}),{bottom}))"

    def _whole(self, real: Any) -> Size:
        if real.is_Float and float(real).is_integer():
            return int(real)
        return self._integer(real.args[0] if type(real).__name__ == "ToFloat" else real)

    def _ratio(self, real: Any, rounding: Any) -> tuple[Size, Size]:
        """Two integers whose quotient rounds as the floating-point expression does."""
        if type(real).__name__ in ("IntTrueDiv", "FloatTrueDiv"):
            return self._whole(real.args[0]), self._whole(real.args[1])
        factor, rest = real.as_coeff_Mul()
        whole = self._whole(rest)
        fraction = Fraction(float(factor)).limit_denominator(1 << 20)
        if fraction != float(factor):
            # 100 * 0.29 is just under 29 in floating point, so the fraction is tried on every size.
            low, high = _C.size_bounds(whole, self.ranges)
            sizes = np.arange(low, min(high, low + _LONGEST_CHECK) + 1)
            exact = rounding(sizes * fraction.numerator / fraction.denominator)
            if high - low > _LONGEST_CHECK or (rounding(sizes * float(factor)) != exact).any():
                raise _Inexpressible
        return f"mul({fraction.numerator},{whole})", fraction.denominator
