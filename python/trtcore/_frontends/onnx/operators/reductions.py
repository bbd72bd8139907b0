"""Rules for operators that reduce, rank or accumulate along axes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import RULES, along, axes_of, padded, repaired, rule, sizes, widened
from trtcore._frontends.onnx.tracing.sizes import is_sure, require

aten = torch.ops.aten
# A reduction along some axes. Its last argument says whether to keep them.
_Reduction = Callable[[Tensor, list[int], bool], Tensor]


def _sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keep, dtype=x.dtype)


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    return torch.div(_sum(x.long(), axes, keep), math.prod(x.shape[at] for at in axes), rounding_mode="trunc")


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep, dtype=x.dtype)
    return x


def _never_empty(x: Tensor, axes: list[int], neutral: Any) -> Tensor:
    """Appends a neutral element along the axes that may be empty, for which PyTorch has no extreme."""
    extra = [int(axis in axes and not is_sure(size > 0)) for axis, size in enumerate(x.shape)]
    return padded(x, [0] * x.dim(), extra, neutral)


def _largest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    bottom = -torch.inf if x.is_floating_point() else False if x.dtype == torch.bool else torch.iinfo(x.dtype).min
    return _never_empty(x, axes, bottom).amax(axes, keep)


def _smallest(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    top = torch.inf if x.is_floating_point() else True if x.dtype == torch.bool else torch.iinfo(x.dtype).max
    return _never_empty(x, axes, top).amin(axes, keep)


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    repaired("shifted by its maximum, so that it does not overflow")
    return _never_empty(widened(x), axes, -torch.inf).logsumexp(axes, keep)


def _sum_of_squares(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = widened(x) if x.is_floating_point() else x
    return _sum(x * x, axes, keep)


_REDUCTIONS: dict[str, _Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": _product,
    "Max": _largest,
    "Min": _smallest,
    "L1": lambda x, *how: _sum(x.abs(), *how),
    "L2": lambda x, *how: _sum_of_squares(x, *how).sqrt(),
    "SumSquare": _sum_of_squares,
    "LogSum": lambda x, *how: _sum(widened(x), *how).log(),
    "LogSumExp": _log_sum_exp,
}


def _rule_for(reduction: _Reduction) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = axes_of(axes, max(x.dim(), 1))
        if not x.dim() or (not chosen and noop_with_empty_axes):
            return reduction(x.unsqueeze(0), [0], False).to(x.dtype)
        return reduction(x, chosen or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return reduce


RULES.update({("", f"Reduce{name}"): _rule_for(each) for name, each in _REDUCTIONS.items()})


@rule("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: Tensor, *, p: int = 2, node: Any) -> Tensor:
    pools: dict[str, _Reduction] = {"GlobalAveragePool": torch.mean, "GlobalMaxPool": torch.amax}
    pool = pools.get(node.op_type, lambda y, *how: torch.linalg.vector_norm(y, p, *how))
    return _rule_for(pool)(x, range(2, x.dim()), noop_with_empty_axes=1)


@rule("ArgMax", "ArgMin")
def position(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Any) -> Tensor:
    find = torch.argmax if node.op_type == "ArgMax" else torch.argmin
    if select_last_index:
        return -find(x.flip(axis), axis, bool(keepdims)) + (x.shape[axis] - 1)
    return find(x, axis, bool(keepdims))


@rule("TopK")
def top(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    (count,) = sizes(k)
    require(count >= 0, "k is negative")
    require(count <= x.shape[axis], "k is more than the axis has")
    if x.is_floating_point():
        return tuple(x.topk(count, axis, bool(largest)))
    # Integers are often equal, and ONNX then puts the earlier one first.
    return tuple(aten.slice(each, axis, 0, count) for each in x.sort(dim=axis, descending=bool(largest), stable=True))


@rule("CumSum", "CumProd")
def accumulated(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0, node: Any) -> Tensor:
    (at,), multiplies = axes_of(axis, x.dim()), node.op_type == "CumProd"
    x = x.flip(at) if reverse else x
    if exclusive:
        first = [int(each == at) for each in range(x.dim())]
        x = aten.slice(padded(x, first, [0] * x.dim(), int(multiplies)), at, 0, x.shape[at])
    x = (torch.cumprod if multiplies else torch.cumsum)(x, at, dtype=x.dtype)
    return x.flip(at) if reverse else x


@rule("LogCumSumExp")
def accumulated_exponentials(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis) if x.dim() else x


@rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int, node: Any) -> Tensor:
    (at,) = axes_of((1 if opset < 13 else -1) if axis is None else axis, x.dim())
    # Before opset 13, it works on all the axes from this one on.
    rows = x.reshape([*x.shape[:at], math.prod(x.shape[at:])]) if opset < 13 else x
    if node.op_type == "Hardmax":
        rows = (rows.argmax(at, True) == along(torch.arange(rows.shape[at]), at, rows.dim())).to(x.dtype)
    elif node.op_type == "Softmax":
        rows = aten._softmax(rows, at, False)
    else:
        # Leaving the largest term's 1 out of the sum keeps the digits of a probability that is nearly 1.
        shifted = widened(rows) - _largest(widened(rows), [at], True)
        terms = (shifted.exp().masked_fill(shifted == 0, 0), (shifted == 0).to(shifted.dtype))
        others, ties = (each.sum(at, True) for each in terms)
        rows = (shifted - (others + (ties - 1)).log1p()).to(x.dtype)
    return rows.reshape(x.shape)
