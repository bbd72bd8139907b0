"""Pointwise operators and products that TensorRT lacks, for all types or for some."""

from trtcore._onnx.graphs import T, is_random
from trtcore._onnx.repairs.rules import Replacement, Site, rule
from trtcore._onnx.repairs.writing import Expr

_IN_INTEGERS = "computed in exact integer arithmetic"
# Any larger exponent overflows, unless the base is -1, 0 or 1.
_EXPONENT_BITS = 6


def log1p_of(x: Expr) -> Expr:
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
    count, square, result = exponent.cast(T.INT64), base, site.scalar(1, base.dtype)
    rest = site.Abs(count)
    for _ in range(_EXPONENT_BITS):
        result = site.Where((rest - rest / 2 * 2).equals(1), result * square, result)
        square, rest = square * square, rest / 2
    result = site.Where(site.Abs(base).equals(1) | ((count > -1) & rest.equals(0)), result, 0)
    if not exponent.is_float:
        return result
    real = site.Pow(base.cast(T.FLOAT), exponent.cast(T.FLOAT)).cast(base.dtype)
    return site.Where(site.Floor(exponent).equals(exponent), result, real)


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


@rule("Mod", change="computed by a division, with the signs that ONNX gives")
def modulo(site: Site) -> Replacement:
    a, b = (each.widened() if each.is_float else each for each in (site[0], site[1]))
    if a.is_float:
        whole = site.Floor(site.Abs(a / b))
        rest = site.Abs(a) - whole * site.Abs(b)
        # The quotient may have been rounded to the next whole number.
        rest = site.Where(rest < 0, rest + site.Abs(b), site.Where(rest < site.Abs(b), rest, rest - site.Abs(b)))
        rest = site.Where(site.IsInf(b) & ~site.IsInf(a), a, rest * site.Sign(a))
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
