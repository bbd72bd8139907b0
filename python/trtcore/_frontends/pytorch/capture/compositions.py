"""Decompositions for operators where PyTorch has none, or has one that does not suit an engine."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.capture.requirements import OUT_OF_RANGE, assert_for

aten = torch.ops.aten

RULES: dict[Any, Callable[..., Any]] = {}


def _rule(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


@_rule(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@_rule(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@_rule(torch.ops.prims.convert_element_type.default)
def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    return aten._to_copy(x, dtype=dtype)


@_rule(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    return (x.clone(), torch.ones_like(x, dtype=torch.bool)) if train is False or p == 0 else NotImplemented


def _length(vectors: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(vectors, p, dim=-1) if vectors.shape[-1] else vectors.sum(-1)


@_rule(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _length(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@_rule(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows = torch.arange(count, device=x.device)
    starts = rows * count - rows * (rows + 1) // 2
    pairs = torch.arange(count * (count - 1) // 2, device=x.device)
    first = torch.searchsorted(starts, pairs, right=True) - 1
    return _length(x[first] - x[pairs - starts[first] + first + 1], p)


def _ranked(x: Tensor, rank: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Returns the value at position `rank` in sorted order, and its index."""
    values, indices = (each.gather(dim, rank) for each in x.sort(dim=dim, stable=True))
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@_rule(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(x, torch.full_like(x.sum(dim, keepdim=True), k - 1, dtype=torch.int64), dim, keepdim)


@_rule(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    return _ranked(x, (numbers - 1).clamp(min=0) // 2, dim, keepdim)


@_rule(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    # The first NaN, if there is one, comes right after the numbers.
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    return _ranked(x, torch.where(x.isnan().any(dim, keepdim=True), numbers, (numbers - 1) // 2), dim, keepdim)


@_rule(aten.median.default)
def _median_of_all(x: Tensor) -> Any:
    return _median(x.flatten(), 0)[0] if x.numel() else NotImplemented


@_rule(aten.nanmedian.default)
def _nanmedian_of_all(x: Tensor) -> Any:
    return _nanmedian(x.flatten(), 0)[0] if x.numel() else NotImplemented


@_rule(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@_rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    # PyTorch's rule ends in `index_copy`, which takes no index from the end.
    filling = value.to(x) if isinstance(value, Tensor) else x.new_full((), value)
    rows = x if x.dim() else x[None]
    return aten.index_put(rows, [*[None] * (dim % rows.dim()), index.flatten()], filling).reshape(x.shape)


@_rule(aten.angle.default)
def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x * 1.0
    return torch.where(x.isnan(), x, torch.zeros_like(x).masked_fill(x < 0, torch.pi))


@_rule(aten.bilinear.default)
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(products, weight.flatten(1), bias)


@_rule(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@_rule(aten.addbmm.default)
def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@_rule(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    for each in (x, target):
        assert_for(aten.binary_cross_entropy.default, (each >= 0) & (each <= 1), "a probability is outside 0..1.")
    return internals.decompositions.binary_cross_entropy(x, target, *args, **kwargs)


@_rule(aten.one_hot.default)
def _one_hot(x: Tensor, num_classes: int = -1) -> Any:
    if isinstance(num_classes, int) and num_classes < 0:
        return NotImplemented
    assert_for(aten.one_hot.default, (x >= 0) & (x < num_classes), "a class is out of range.")
    return (x.unsqueeze(-1) == torch.arange(num_classes, device=x.device)).long()


def _unpooling(unpool: Any) -> Callable[..., Any]:
    def rule(x: Tensor, indices: Tensor, output_size: Any, *args: Any) -> Any:
        assert_for(unpool, (indices >= 0) & (indices < math.prod(output_size)), OUT_OF_RANGE)
        return internals.decomposition_table[unpool](x, indices, output_size, *args)

    return rule


RULES.update({each: _unpooling(each) for each in (aten.max_unpool2d.default, aten.max_unpool3d.default)})


@_rule(aten.as_strided_copy.default)
def _as_strided_copy(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    return x.as_strided(size, stride, storage_offset).clone(memory_format=torch.contiguous_format)
