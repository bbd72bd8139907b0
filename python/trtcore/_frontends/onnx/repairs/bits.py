"""Repairs bitwise operators on integers by writing them as arithmetic."""

import numpy as np

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, UnrepairableError, rule
from trtcore._frontends.onnx.repairs.writing import Expr

_AS_ARITHMETIC = "computed in exact integer arithmetic"


def _operand(site: Site, index: int) -> Expr:
    if site[index].dtype == T.UINT64:
        raise UnrepairableError("TensorRT has no uint64")
    return site[index].cast(T.INT64 if site[index].dtype in (T.INT64, T.UINT32) else T.INT32)


@rule("BitwiseNot", change=_AS_ARITHMETIC)
def invert(site: Site) -> Replacement:
    return (-1 - _operand(site, 0)).cast(site[0].dtype)


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", change="looked up one hexadecimal digit at a time")
def combine(site: Site) -> Replacement:
    a, b = _operand(site, 0), _operand(site, 1)
    table = site.constant(np.bitwise_and.outer(range(16), range(16)).reshape(-1), a.dtype)
    both, rest = site.scalar(0, a.dtype), (a, b)
    for bit in range(0, site[0].dtype.bitwidth, 4):
        both = both + site.Gather(table, rest[0].remainder(16) * 16 + rest[1].remainder(16)) * (1 << bit)
        rest = rest[0].floor_div(16), rest[1].floor_div(16)
    result = {"BitwiseAnd": both, "BitwiseOr": a + b - both, "BitwiseXor": a + b - both * 2}[site.node.op_type]
    return result.cast(site[0].dtype)


@rule("BitShift", change=_AS_ARITHMETIC)
def shift(site: Site) -> Replacement:
    """Writes a bit shift as a multiplication or a division by a power of two.

    A count that is negative or too large shifts every bit out.
    """
    x, count, is_left = _operand(site, 0), _operand(site, 1), site.attribute("direction") == "LEFT"
    # The sign bit can be a factor, but not a divisor.
    limit = min(site[0].dtype.bitwidth, x.dtype.bitwidth - (not is_left))
    within = (count > -1) & (count < limit)
    power = site.Gather(site.constant(1 << np.arange(limit), x.dtype), site.Where(within, count, 0))
    shifted = (
        site.Where(within, x * power, 0) if is_left else site.Where(within, x.floor_div(power), -(x < 0).cast(x.dtype))
    )
    return shifted.cast(site[0].dtype)
