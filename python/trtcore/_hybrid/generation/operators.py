"""Defines the operators that run between a generator's engines: attention over the cache, and products by expert.

The cache is no argument of theirs, since the compiler would copy it, vary it and make engines take it. They find it
in the `Memory` that the calling thread has set. With none, as when a module is verified, they are pure functions
of a made-up cache.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._base.errors import warn

# The portable form holds the scores of this many queries at a time.
_QUERIES_AT_ONCE = 256
# With more rows than this for each expert, reading each matrix once is worth a wait for the GPU.
_FEW_ROWS = 2
_KERNEL_TYPES = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass
class Memory:
    """The keys and values of each layer, in the shape (batch, heads, slots, width).

    `masks` has, by layer, masks that replace those of the engines.
    """

    layers: Sequence[tuple[Tensor, Tensor]]
    masks: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _memory.set(self)
        try:
            yield
        finally:
            _memory.reset(token)


_memory = contextvars.ContextVar[Memory | None]("memory", default=None)
# The kinds of call for which Triton has failed in this process.
_without_kernel: set[Hashable] = set()


def spans_of(mask: Tensor) -> Tensor:
    """Returns the first slot that each query sees, and the slot after its last, in the shape (batch, 1, queries, 2)."""
    slots = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    return torch.stack([slots.where(mask, mask.shape[-1]).amin(-1), (slots + 1).where(mask, 0).amax(-1)], -1)


def attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float,
) -> Tensor:
    """Computes attention in plain operators, and returns (batch, queries, heads, width). Seeing nothing gives 0."""
    wide, grouping = torch.promote_types(query.dtype, torch.float32), (keys.shape[1], -1)
    scores = (query.to(wide).unflatten(1, grouping) @ keys.to(wide).mT[:, :, None]).flatten(1, 2) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores if bias is None else scores + bias
    scores = scores if mask is None else scores.where(mask, torch.finfo(wide).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]]
    weights = weights if mask is None else weights.where(mask, 0)
    mixed = weights.to(values.dtype).unflatten(1, grouping) @ values[:, :, None]
    return mixed.flatten(1, 2).transpose(1, 2)


def _by_kernel(name: str, kind: Hashable, first: Tensor, *others: Any) -> Tensor | None:
    """Returns the result of a Triton kernel, or None where there is none for this `kind` of call."""
    if not first.is_cuda or first.dtype not in _KERNEL_TYPES or (name, kind) in _without_kernel:
        return None
    try:
        from trtcore._hybrid.generation import kernels

        with torch.cuda.device(first.device):
            return getattr(kernels, name)(first, *others)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU
        _without_kernel.add((name, kind))
        warn(f"generation is slower here, since Triton cannot run its kernel '{name}': {error}")
        return None


def _is_recording(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _layer(layer: int, sizes: Sequence[int], slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns a layer's keys and values. The first axis of `slots` is the batch, and its last is the slots."""
    if (memory := _memory.get()) is not None:
        return memory.layers[layer]

    def made_up(width: int, pace: float) -> Tensor:
        shape = sizes[0], slots.shape[-1], width
        waves = torch.arange(math.prod(shape), dtype=torch.float32, device=slots.device).mul(pace).sin()
        return waves.to(dtype).view(shape).repeat(len(slots), 1, 1, 1)

    return made_up(sizes[1], 1.0), made_up(sizes[2], 0.7)


def _write(keys: Tensor, values: Tensor, key: Tensor | None, value: Tensor | None, length: Tensor) -> None:
    if key is not None and value is not None:
        places = length + torch.arange(key.shape[2], device=key.device)
        keys.index_copy_(2, places, key)
        values.index_copy_(2, places, value)


def _cached(
    real: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    length: Tensor,
    layer: int,
    sizes: Sequence[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Writes new keys and values from slot `length` on, and returns all slots of the layer."""
    keys, values = _layer(layer, sizes, real, dtype)
    _write(keys, values, key, value, length)
    return keys, values


def _attend(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    length: Tensor,
    mask: Tensor,
    spans: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    layer: int,
    sizes: Sequence[int],
    scale: float,
    softcap: float,
) -> Tensor:
    """Writes new keys and values from slot `length` on, and attends to the slots of the layer that `mask` shows."""
    keys, values = _layer(layer, sizes, mask, query.dtype)
    if (memory := _memory.get()) is not None and layer in memory.masks:
        mask, spans = memory.masks[layer], spans_of(memory.masks[layer])
    if query.shape[2] > 1:
        _write(keys, values, key, value, length)
        key = value = None
    new = (None, None, None) if key is None or value is None else (key.contiguous(), value.contiguous(), length)
    given = [None if each is None else each.contiguous() for each in (mask, spans, bias, sinks)]
    kind = query.dtype, query.shape[2] > 1, *sizes
    if (
        result := _by_kernel("attend", kind, query.contiguous(), new, keys, values, *given, scale, softcap)
    ) is not None:
        return result

    _write(keys, values, key, value, length)
    # A CUDA graph cannot follow the length, so there this form reads every slot.
    used = slice(None if _is_recording(query) else max(1, int(spans[..., 1].max())))
    keys, values, results = keys[:, :, used], values[:, :, used], []
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        seen, added = (None if each is None else each[:, :, rows, used] for each in (mask, bias))
        results.append(attention(query[:, :, rows], keys, values, seen, added, sinks, scale, softcap))
    return torch.cat(results, 1).contiguous()


def _by_expert(rows: Tensor, weights: Tensor, experts: Tensor, transposed: bool) -> Tensor:
    """Multiplies each row by the matrix of its expert, which is (outer, inner), or (inner, outer) if `transposed`."""
    weights = weights.contiguous() if transposed else weights.contiguous().mT
    if len(rows) <= _FEW_ROWS * len(weights) or _is_recording(rows):
        if (
            result := _by_kernel("by_expert", rows.dtype, rows.contiguous(), weights, experts.contiguous())
        ) is not None:
            return result
        if _is_recording(rows):
            return torch.bmm(rows[:, None], weights[experts])[:, 0]
    order, counts = experts.argsort(), experts.bincount(minlength=len(weights)).tolist()
    products = [own @ matrix for own, matrix in zip(rows[order].split(counts), weights, strict=True) if len(own)]
    return rows.new_empty(len(rows), weights.shape[2]).index_copy_(0, order, torch.cat(products))


def _fake_cached(real: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (heads, *widths), dtype = others[-2:]
    return tuple(real.new_empty(real.shape[0], heads, real.shape[1], width, dtype=dtype) for width in widths)


def _fake_attend(query: Tensor, *others: Any) -> Tensor:
    sizes = others[-3]
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], sizes[2])


def _fake_by_expert(rows: Tensor, weights: Tensor, experts: Tensor, transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2 if transposed else 1])


_library = torch.library.Library("trtcore", "FRAGMENT")


def _define(schema: str, real: Any, fake: Any) -> Any:
    name = _library.define(schema)
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"trtcore::{name}", fake, lib=_library)
    return getattr(torch.ops.trtcore, name).default


# `sizes` are the layer's heads, the width of a key and the width of a value. Saved files hold these schemas.
cached = _define(
    "cached(Tensor real, Tensor? key, Tensor? value, Tensor length, int layer, int[] sizes, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    _cached,
    _fake_cached,
)
attend = _define(
    "attend(Tensor query, Tensor? key, Tensor? value, Tensor length, Tensor mask, Tensor spans, Tensor? bias,"
    " Tensor? sinks, int layer, int[] sizes, float scale, float softcap) -> Tensor",
    _attend,
    _fake_attend,
)
by_expert = _define(
    "by_expert(Tensor rows, Tensor weights, Tensor experts, bool transposed) -> Tensor", _by_expert, _fake_by_expert
)
OPERATORS = (cached, attend, by_expert)
