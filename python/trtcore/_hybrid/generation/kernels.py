"""Holds the Triton kernels that run between a generator's engines. Each reads from the GPU how much work there is.

A CUDA graph fixes every size and launch, so this is how one graph serves a text of any length at its own cost.
"""

# Triton reads the annotations of a kernel, so only its constants have them.
# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

# With few queries, the keys are split among programs until there are about this many, to occupy a large GPU.
_PROGRAMS, _MOST_SPLITS = 256, 16
# Keys and values of one tile take at most this much shared memory, of which there are several stages.
_TILE_BYTES = 32 << 10
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _copy_row(source, destination, width: tl.constexpr, padded: tl.constexpr):
    at = tl.arange(0, padded)
    tl.store(destination + at, tl.load(source + at, at < width), at < width)


@triton.jit(do_not_specialize=["count", "splits"])
def _attend(
    query,
    new_key,
    new_value,
    length,
    keys,
    values,
    mask,
    spans,
    bias,
    sinks,
    result,
    log_sums,
    bias_stride,
    count,
    splits,
    scale,
    softcap: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    slots: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    padded: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_slots: tl.constexpr,
):
    """Attends from one tile of queries to one share of the slots that they see, with a running softmax.

    The queries of all heads that share a head of keys are rows of one matrix, so the keys are read once.
    """
    # The last queries see the most, so they start first.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * tile_rows + tl.arange(0, tile_rows)
    pair, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    sequence, head, is_row = pair // heads, pair % heads * group + rows % group, rows < count * group
    token, across = sequence * count + rows // group, tl.arange(0, padded)
    in_key, in_value = across[None, :] < key_width, across[None, :] < value_width
    keys += pair * slots * key_width
    values += pair * slots * value_width

    query += ((sequence * heads * group + head) * count + rows // group)[:, None] * key_width
    queries = tl.load(query + across[None, :], is_row[:, None] & in_key, 0)
    first = tl.min(tl.load(spans + 2 * token, is_row, slots)) // tile_slots * tile_slots
    end = tl.max(tl.load(spans + 2 * token + 1, is_row, 0))
    if new_key is not None:
        # Every program writes the same row, so that none has to wait for another.
        place = tl.load(length)
        _copy_row(new_key + pair * key_width, keys + place * key_width, key_width, padded)
        _copy_row(new_value + pair * value_width, values + place * value_width, value_width, padded)
        tl.debug_barrier()
    share = tl.cdiv(tl.maximum(end - first, 0), splits * tile_slots) * tile_slots
    first += split * share
    end = tl.minimum(end, first + share)

    top, total = tl.full([tile_rows], _LOWEST, tl.float32), tl.zeros([tile_rows], tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), top)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros([tile_rows, padded], tl.float32)
    for start in range(first, end, tile_slots):
        at = tl.multiple_of(start, tile_slots) + tl.arange(0, tile_slots)
        is_used, is_score = at[:, None] < end, is_row[:, None] & (at[None, :] < slots)
        tile = tl.load(keys + at[:, None] * key_width + across[None, :], is_used & in_key, 0)
        scores = tl.dot(queries, tl.trans(tile), input_precision="tf32x3") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(scores * (2 / softcap)) - 1)
        if bias is not None:
            row = sequence * bias_stride + (head * count + rows // group) * slots
            scores += tl.load(bias + row[:, None] + at[None, :], is_score, 0).to(tl.float32)
        seen = tl.load(mask + token[:, None] * slots + at[None, :], is_score, 0)
        scores = tl.where(seen != 0, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        tile = tl.load(values + at[:, None] * value_width + across[None, :], is_used & in_value, 0)
        mixed = tl.dot(weights.to(tile.dtype), tile, mixed * fading[:, None], input_precision="tf32x3")
        top, total = higher, total * fading + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)
    part = (token * heads * group + head) * splits + split
    tl.store(result + part[:, None] * value_width + across[None, :], mixed / total[:, None], is_row[:, None] & in_value)
    if log_sums is not None:
        tl.store(log_sums + part, top + tl.log(total), is_row)


@triton.jit(do_not_specialize=["splits"])
def _join(parts, log_sums, result, splits, most: tl.constexpr, width: tl.constexpr, padded: tl.constexpr):
    """Averages one query's results from all shares of the slots, each by its part of the softmax's sum."""
    row, split, across = tl.program_id(0), tl.arange(0, most), tl.arange(0, padded)
    logs = tl.load(log_sums + row * splits + split, split < splits, float("-inf"))
    is_there = (split[:, None] < splits) & (across[None, :] < width)
    tile = tl.load(parts + (row * splits + split[:, None]) * width + across[None, :], is_there, 0)
    weights = tl.exp(logs - tl.max(logs))
    tl.store(result + row * width + across, tl.sum(tile * weights[:, None], 0) / tl.sum(weights), across < width)


def attend(
    query: Tensor,
    new: tuple[Tensor, Tensor, Tensor] | tuple[None, None, None],
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    spans: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """Computes the operator `attend` on dense tensors. `new` is one token's key, value and slot, to write first."""
    (batch, query_heads, count, key_width), (_, heads, slots, value_width) = query.shape, values.shape
    group, padded = query_heads // heads, max(16, triton.next_power_of_2(max(key_width, value_width)))
    tile_slots = min(64, max(16, _TILE_BYTES // (2 * padded * query.element_size())))
    tile_rows = 16 if count == 1 else tile_slots
    tiles = triton.cdiv(count * group, tile_rows)
    splits = max(1, min(_MOST_SPLITS, _PROGRAMS // (tiles * batch * heads))) if count == 1 else 1

    result = parts = query.new_empty(batch, count, query_heads, value_width)
    log_sums = None
    if splits > 1:
        parts = query.new_empty(batch * query_heads * splits, value_width, dtype=torch.float32)
        log_sums = parts.new_empty(len(parts))
    bias_stride = 0 if bias is None or len(bias) == 1 else bias[0].numel()
    tensors = query, *new, keys, values, mask.view(torch.uint8), spans, bias, sinks, parts, log_sums
    sizes = heads, group, slots, key_width, value_width, padded, tile_rows, tile_slots
    _attend[tiles, batch * heads, splits](*tensors, bias_stride, count, splits, scale, softcap, *sizes, num_stages=2)
    if splits > 1:
        _join[(batch * query_heads,)](parts, log_sums, result, splits, _MOST_SPLITS, value_width, padded)
    return result


@triton.jit
def _by_expert(
    rows,
    weights,
    experts,
    result,
    inner: tl.constexpr,
    outer: tl.constexpr,
    inner_stride: tl.constexpr,
    outer_stride: tl.constexpr,
    tile_inner: tl.constexpr,
    tile_outer: tl.constexpr,
):
    """Computes one tile of one row's product with the matrix of its expert."""
    row, outs = tl.program_id(0), tl.program_id(1) * tile_outer + tl.arange(0, tile_outer)
    weights += tl.load(experts + row).to(tl.int64) * inner * outer + outs[:, None] * outer_stride
    sums = tl.zeros([tile_outer, tile_inner], tl.float32)
    for start in range(0, inner, tile_inner):
        at = start + tl.arange(0, tile_inner)[None, :]
        tile = tl.load(weights + at * inner_stride, (outs[:, None] < outer) & (at < inner), 0)
        sums += tile.to(tl.float32) * tl.load(rows + row * inner + at, at < inner, 0).to(tl.float32)
    tl.store(result + row * outer + outs, tl.sum(sums, 1), outs < outer)


def by_expert(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Computes the operator `by_expert`. `weights` is (experts, inner, outer), and dense in either order of those."""
    _, inner, outer = weights.shape
    tile = (512, 8) if weights.stride(1) == 1 else (64, 64)
    result = rows.new_empty(len(rows), outer)
    grid = len(rows), triton.cdiv(outer, tile[1])
    _by_expert[grid](rows, weights, experts, result, inner, outer, *weights.stride()[1:], *tile)
    return result
