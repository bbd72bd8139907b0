"""Repairs reductions that overflow in TensorRT, or whose type or shape it does not support."""

from typing import Any

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.arithmetic import log1p_of
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr, highest, lowest

_REDUCTIONS = [
    f"Reduce{each}" for each in ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
]
_STABLE = "the largest element is subtracted first"


def _axes(site: Site) -> list[int] | None:
    """Returns the axes that the node reduces, or None if they are not constant."""
    given = site.optional(1)
    if given is not None and given.array is None:
        return None
    axes = [] if given is None or given.array is None else given.array.reshape(-1).tolist()
    if not axes and not site.attribute("noop_with_empty_axes"):
        axes = list(range(site[0].rank))
    return [axis % site[0].rank for axis in axes]


@rule(*_REDUCTIONS, change="a reduction over no axes or no elements is written out")
def trivial_reduction(site: Site) -> Replacement:
    x, kind = site[0], site.node.op_type.removeprefix("Reduce")
    if x.value.shape is None or (axes := _axes(site)) is None:
        return None
    if not axes:
        return {"L1": site.Abs(x), "L2": site.Abs(x), "LogSum": site.Log(x), "SumSquare": x * x}.get(kind, x)
    if all(x.known_shape[axis] != 0 for axis in axes) or kind == "Mean":
        return None
    low, high = (False, True) if x.dtype == T.BOOL else (lowest(x.dtype), highest(x.dtype))
    fill: Any = {"Max": low, "LogSum": low, "LogSumExp": low, "Min": high, "Prod": 1}.get(kind, 0)
    keeps = site.attribute("keepdims", 1)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keeps or axis not in axes]
    return site.full(shape, fill, x.dtype)


@rule("ReduceMax", "ReduceMin", change="bools are reduced as integers")
def reduction_of_bools(site: Site) -> Replacement:
    return site.again(site[0].cast(T.INT32), site.optional(1)) > 0 if site[0].dtype == T.BOOL else None


def _shifted(site: Site, x: Expr, axes: list[int]) -> tuple[Expr, Expr]:
    """Returns the two terms of a stable log-sum-exp: the maximum, or 0 if it is infinite, and the logarithm left."""
    top = site.ReduceMax(x, axes)
    top = site.Where(site.IsInf(top), 0, top)
    # The 1 that the largest element adds would swallow the digits of a small sum.
    is_top = x.equals(top)
    tops = site.ReduceSum(is_top.cast(x.dtype), axes)
    return top, log1p_of(site.ReduceSum(site.Where(is_top, 0, site.Exp(x - top)), axes) + (tops - 1))


@rule("ReduceLogSumExp", change=_STABLE)
def log_sum_exp(site: Site) -> Replacement:
    if (axes := _axes(site)) is None:
        return None
    top, rest = _shifted(site, site[0].widened(), axes)
    total = top + rest if site.attribute("keepdims", 1) else site.Squeeze(top + rest, axes)
    return total.cast(site[0].dtype)


@rule("LogSoftmax", change=_STABLE)
def log_softmax(site: Site) -> Replacement:
    x = site[0].widened()
    top, rest = _shifted(site, x, [site.attribute("axis", -1)])
    return (x - top - rest).cast(site[0].dtype)


@rule("Hardmax", change="its axes are flattened as before opset 13")
def old_hardmax(site: Site) -> Replacement:
    if not site.node.meta.get("before_opset_13"):
        return None
    rows = site.Flatten(site[0], axis=site.attribute("axis", 1))
    return site.Reshape(site.Hardmax(rows, axis=1), site.Shape(site[0]))
