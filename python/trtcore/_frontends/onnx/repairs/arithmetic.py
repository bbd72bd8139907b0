"""Repairs pointwise operators and matrix multiplications that TensorRT lacks, for all types or for some."""

import math
from typing import Any

import numpy as np

from trtcore._engines.onnx.graphs import T, is_random
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, UnrepairableError, rule
from trtcore._frontends.onnx.repairs.writing import Expr

_IN_INTEGERS = "computed in exact integer arithmetic"
# Any larger exponent overflows, unless the base is -1, 0 or 1.
_EXPONENT_BITS = 6
# Every float32 is within reach of a product of two powers of two whose exponents are at most this large.
_REACH = 75


def log1p_of(x: Expr) -> Expr:
    """Writes log(1 + x), with a series where x is so small that the sum would lose its digits."""
    series = x * (1 - x * (0.5 - x * (1 / 3 - x * (0.25 - x * 0.2))))
    return x.writer.Where(x.writer.Abs(x) < 0.04, series, x.writer.Log(x + 1))


@rule("Log1p", change="computed by Log, with its rounding corrected")
def log1p(site: Site) -> Replacement:
    return log1p_of(site[0].widened()).cast(site[0].dtype)


@rule("Expm1", change="computed by Exp, with its rounding corrected")
def expm1(site: Site) -> Replacement:
    x = site[0].widened()
    series = x * (1 + x * (0.5 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return site.Where(site.Abs(x) < 0.1, series, site.Exp(x) - 1).cast(site[0].dtype)


@rule("Pow", change=_IN_INTEGERS)
def power_of_integers(site: Site) -> Replacement:
    base, exponent = site[0], site[1]
    if base.is_float:
        return None
    if exponent.is_float and (exponent.array is None or (exponent.array % 1).any()):
        raise UnrepairableError("a power of an integer to a fraction is computed in float64, which TensorRT lacks")
    count, square, result = exponent.cast(T.INT64), base, site.scalar(1, base.dtype)
    rest = site.Abs(count)
    for _ in range(_EXPONENT_BITS):
        result = site.Where((rest - rest / 2 * 2).equals(1), result * square, result)
        square, rest = square * square, rest / 2
    return site.Where(site.Abs(base).equals(1) | ((count > -1) & rest.equals(0)), result, 0)


@rule("Clip", change=_IN_INTEGERS)
def clip_of_integers(site: Site) -> Replacement:
    x, low, high = site[0], site.optional(1), site.optional(2)
    if x.is_float:
        return None
    x = x if low is None else site.Max(x, low)
    return x if high is None else site.Min(x, high)


@rule("MatMul", change=_IN_INTEGERS)
def product_of_integers(site: Site) -> Replacement:
    a, b = site[0], site[1]
    if a.is_float:
        return None
    if b.rank == 1:
        return site.ReduceSum(a * b, [-1], keepdims=0)
    terms = site.Unsqueeze(a, [-1]) * (b if a.rank == 1 else site.Unsqueeze(b, [-3]))
    return site.ReduceSum(terms, [-2], keepdims=0)


@rule("MatMul", change="its vector is made a matrix")
def product_with_vector(site: Site) -> Replacement:
    if not site.refused or site[0].rank != 1 or site[1].rank == 1:
        return None
    return site.Squeeze(site.MatMul(site.Unsqueeze(site[0], [0]), site[1]), [-2])


def _remainder(site: Site, a: Expr, b: Expr) -> Expr:
    """Writes the exact floating-point remainder of `a` by `b`, for any a >= b >= 0.

    With both written as integers (m and n) times powers of two, it is the remainder of m * 2^gap by n.
    """
    powers = site.constant(2.0 ** np.arange(-_REACH, _REACH + 1), T.FLOAT)

    def scaled(x: Any, exponent: Expr) -> Expr:  # in two steps, since the power may not be a float32
        return x * site.Gather(powers, exponent / 2 + _REACH) * site.Gather(powers, exponent - exponent / 2 + _REACH)

    def unit(x: Expr) -> Expr:  # the logarithm may be off by one, so the integers lie below 2^26
        leading = site.Floor(site.Log(x) / math.log(2)).cast(T.INT32)
        return site.Max(site.Min(leading, 128), -125) - 24

    def reduced(x: Expr) -> Expr:
        return x - x / n * n

    small = unit(b)
    large = site.Max(unit(a), small)
    m, n, gap = scaled(a, -large).cast(T.INT64), site.Max(scaled(b, -small).cast(T.INT64), 1), large - small
    power = reduced(scaled(1, gap / 8).cast(T.INT64))
    for _ in range(3):
        power = reduced(power * power)
    units = reduced(m * scaled(1, gap - gap / 8 * 8).cast(T.INT64) * power)
    return site.Where((a < math.inf) & (b > 0), scaled(units.cast(T.FLOAT), small), math.nan)


@rule("Mod", change="computed by a division, with the signs that ONNX gives")
def modulo(site: Site) -> Replacement:
    a, b = (each.widened() if each.is_float else each for each in (site[0], site[1]))
    if a.is_float:
        rest = site.Where(site.Abs(a) < site.Abs(b), a, _remainder(site, site.Abs(a), site.Abs(b)) * site.Sign(a))
    else:
        rest = a - a / b * b
    if not site.attribute("fmod"):
        rest = site.Where(~rest.equals(0) & site.Xor(rest < 0, b < 0), rest + b, rest)
    return rest.cast(site[0].dtype)


@rule("Dropout", change="removed, since it is not training")
def dropout(site: Site) -> Replacement:
    ratio = site.optional(1)
    if is_random(site.node) and (ratio is None or ratio.array is None or ratio.array != 0):
        return None
    return site[0], site.Expand(site.constant(True, T.BOOL), site.Shape(site[0]))
