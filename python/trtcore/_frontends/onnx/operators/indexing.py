"""Rules for operators that read or write at computed positions."""

import math
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import along, axes_of, harmless, repaired, rule, sizes
from trtcore._frontends.onnx.tracing.sizes import Size, broadcast, is_sure, require
from trtcore._frontends.onnx.tracing.tracer import current, is_traced

aten = torch.ops.aten
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}
_FEWEST_EMBEDDED = 4096


def _index(indices: Tensor) -> Tensor:
    return harmless(indices.long(), 0)


def _forwards(indices: Tensor, length: Size) -> Tensor:
    """Returns indices that count from the start. One that is out of range stays so."""
    indices, origin = _index(indices), current().origin(indices)
    # Leaving an index as it is lets the core see that it needs no check.
    is_rank = origin is not None and origin.func is aten.argmax.default
    return indices if is_rank else torch.where(indices < 0, indices + length, indices)


def _counts(indices: Tensor) -> bool:
    """Says whether indices are made by counting, and not taken from an input."""
    while origin := current().origin(indices):
        if origin.func.overloadpacket is aten.arange:
            return True
        indices = origin.args[0]
    return False


@rule("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    (axis,), tracer = axes_of(axis, x.dim()), current()
    length = x.shape[axis]
    if indices.dim() == 0 and (at := tracer.elements.sizes(indices, read=False)[0]) is not None:
        if is_sure(at >= 0) and is_sure(at < length):
            return aten.select(x, axis, at)
        if is_sure(at < 0) and is_sure(at >= -length):
            return aten.select(x, axis, at + length)
    is_table = axis == 0 and x.dim() == 2 and x.is_floating_point() and not tracer.varies(x)
    if is_table and tracer.varies(indices) and x.numel() >= _FEWEST_EMBEDDED and not _counts(indices):
        return aten.embedding(x, _forwards(indices, length))
    if (
        is_traced(indices)
        or tracer.active is None
        or not is_sure(length > max(indices.abs().flatten().tolist() or [0]))
    ):
        indices = _index(indices)
    if indices.dim() == 0:
        return aten.index(x, [*[None] * axis, indices.reshape(1)]).squeeze(axis)
    return aten.index(x, [*[None] * axis, indices.long()])


@rule("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require(x.dim() == indices.dim(), "the data and the indices have different ranks")
    return aten.gather(x, axis, _forwards(indices, x.shape[axis]))


def _coordinates(indices: Tensor) -> list[Tensor]:
    rows = _index(indices) if indices.dim() > 1 else _index(indices).unsqueeze(0)
    return [aten.select(rows, -1, at) for at in range(rows.shape[-1])]


@rule("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [along(torch.arange(size), axis, indices.dim() - 1) for axis, size in enumerate(x.shape[:batch_dims])]
    shape = [*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]]
    if not (coordinates := batches + _coordinates(indices)):
        return x.expand(shape)
    return aten.index(x, coordinates).reshape(shape)


@rule("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    indices = _forwards(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    coordinates, depth = _coordinates(indices), indices.shape[-1]
    updates = updates.reshape([*(indices.shape[:-1] or [1]), *x.shape[depth:]])
    if reduction in ("none", "add") and coordinates:
        return aten.index_put(x, coordinates, updates, reduction == "add")
    count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    rows = gather_nd(torch.arange(count).reshape(x.shape[:depth]), indices).reshape(-1, 1)
    updates = updates.reshape(rows.shape[0], width)
    table = scatter_elements(x.reshape(count, width), rows.expand(updates.shape), updates, reduction=reduction)
    return table.reshape(x.shape)


@rule("TensorScatter")
def scatter_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = along(torch.arange(update.shape[axis]), axis, cache.dim())
    places = places if starts is None else places + along(starts, 0, cache.dim())
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, _index(places).expand(update.shape), update)


@rule("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,), indices = sizes(depth.long()), indices.long().unsqueeze(axis)
    require(count > 0, "its depth is not positive")
    is_hot = torch.where(indices < 0, indices + count, indices) == along(torch.arange(count), axis, indices.dim())
    return torch.where(is_hot, values[1], values[0])


def reversed_rows(x: Tensor, lengths: Tensor, time_axis: int, batch_axis: int) -> Tensor:
    """Reverses the first `lengths` steps of each row."""
    steps = along(torch.arange(x.shape[time_axis]), time_axis, x.dim())
    ends = along(lengths.long(), batch_axis, x.dim())
    sources = torch.where(steps < ends, ends - 1 - steps, steps)
    return aten.gather(x, time_axis, _index(sources).expand(broadcast(sources.shape, x.shape)))


@rule("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    current().require(lengths >= 0, "a length is negative.")
    return reversed_rows(x, lengths, time_axis, batch_axis)


@rule("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return (x if x.dim() else x.reshape(1)).nonzero().permute(1, 0)


@rule("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x.index_select(axis, aten.slice(condition, 0, 0, x.shape[axis]).nonzero().squeeze(1))


@rule("MaxUnpool")
def unpool(
    x: Tensor, indices: Tensor, output_shape: Any = None, *, kernel_shape: Any, pads: Any = None, strides: Any = None
) -> Tensor:
    if output_shape is not None:
        raise NotImplementedError("ONNX and ONNX Runtime disagree on what its output_shape means")
    repaired("written as a scatter")
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    sides = [(x.shape[2 + at] - 1) * strides[at] + kernel_shape[at] - pads[at] - pads[at + rank] for at in range(rank)]
    empty = torch.full([math.prod(shape := [*x.shape[:2], *sides])], 0, dtype=x.dtype)
    return empty.scatter(0, _index(indices).reshape(-1), x.reshape(-1)).reshape(shape)
