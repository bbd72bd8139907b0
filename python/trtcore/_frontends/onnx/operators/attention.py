"""Rules for attention, in ONNX's form and in ONNX Runtime's, and for its rotary embeddings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtcore._frontends.onnx.operators.pointwise import shape_from
from trtcore._frontends.onnx.operators.rules import harmless, padded, rule
from trtcore._frontends.onnx.tracing.sizes import Size, is_equal, is_same

aten = torch.ops.aten
_MICROSOFT = "com.microsoft"


def _heads(x: Tensor, count: int) -> Tensor:
    """Returns (batch, length, features) as (batch, heads, length, size)."""
    return x if x.dim() == 4 else x.reshape(*x.shape[:2], count, x.shape[2] // count).permute(0, 2, 1, 3)


def _features(x: Tensor) -> Tensor:
    return x.permute(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool = False) -> Tensor:
    is_grouped = not is_equal(q.shape[1], k.shape[1])
    arguments = q, k, v, mask, 0.0, causal
    return aten.scaled_dot_product_attention(*arguments, scale=scale or None, enable_gqa=is_grouped)


@rule("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    outputs: Any,
    **others: Any,
) -> Any:
    usual = {"softcap": 0, "qk_matmul_output_mode": 0, "left_window_size": -1, "right_window_size": -1}
    is_usual = all(usual.get(name) == value for name, value in others.items()) and scale != 0
    is_usual = is_usual and (mask is None or mask.dtype in (torch.bool, q.dtype)) and v.dtype == q.dtype
    if not is_usual or any(outputs[3:]) or lengths is not None or (is_causal and (mask, past_key) != (None, None)):
        return NotImplemented
    query, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    if past_key is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    if mask is not None and not is_equal(mask.shape[-1], k.shape[2]):
        return NotImplemented
    y = attend(query, k, v, mask, scale, bool(is_causal))
    return _features(y) if q.dim() == 3 else y, k, v


def _padding(mask: Tensor, batch: Size, keys: Size) -> Tensor:
    """Returns where one of ONNX Runtime's masks hides a key. It has lengths, or ends and starts, or a 0 for each."""
    if mask.dim() > 3:
        raise NotImplementedError("trtcore has no masks of 4 axes")
    if mask.dim() > 1:
        return (mask == 0).unsqueeze(1) if mask.dim() == 3 else (mask == 0).reshape(batch, 1, 1, mask.shape[1])
    if is_equal(mask.shape[0], 2 * batch):
        ends, starts = mask.reshape(2, batch, 1, 1, 1)
        return (torch.arange(keys) >= ends) | (torch.arange(keys) < starts)
    return torch.arange(keys) >= mask.reshape(batch, 1, 1, 1)


@rule("Attention", domain=_MICROSOFT)
def projected_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: Any = None,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    outputs: Any,
    **scoring: Any,
) -> Any:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("trtcore has no such form of it")
    q, k, v = F.linear(x, weight.permute(1, 0), bias).split(qkv_hidden_sizes or [weight.shape[1] // 3] * 3, 2)
    pasts = () if past is None else (past[0], past[1])
    y, k, v = multi_head_attention(q, k, v, None, mask, score_bias, *pasts, **scoring)
    return (y, torch.stack([k, v])) if any(outputs[1:]) else y


@rule("MultiHeadAttention", domain=_MICROSOFT)
def multi_head_attention(
    q: Tensor,
    k: Any = None,
    v: Any = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Any = None,
    past_value: Any = None,
    *,
    num_heads: int,
    scale: float | None = None,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, ...]:
    if q.dim() == 5:
        q, k, v = (each.flatten(2) for each in q.unbind(3))
    elif k.dim() == 5:
        k, v = (each.flatten(2) for each in k.unbind(3))
    if bias is not None:
        own, others = aten.slice(bias, 0, 0, q.shape[2]), aten.slice(bias, 0, q.shape[2])
        q = q + own
        if k.dim() == 3:
            k, v = k + aten.slice(others, 0, 0, k.shape[2]), v + aten.slice(others, 0, k.shape[2])
    q, k, v = (_heads(each, num_heads) for each in (q, k, v))
    if past_key is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    if mask is not None:
        penalty = _padding(mask, q.shape[0], k.shape[2]).to(q.dtype) * max(mask_filter_value, torch.finfo(q.dtype).min)
        score_bias = penalty if score_bias is None else score_bias + penalty
    is_square = score_bias is None and is_equal(q.shape[2], k.shape[2])
    if unidirectional and not is_square:
        future = torch.arange(k.shape[2]) > torch.arange(q.shape[2]).unsqueeze(1) + (k.shape[2] - q.shape[2])
        score_bias = torch.zeros((), dtype=q.dtype) if score_bias is None else score_bias
        score_bias = torch.where(future, -torch.inf, score_bias)
    return _features(attend(q, k, v, score_bias, scale, bool(unidirectional and is_square))), k, v


def _rotated(x: Tensor, cosines: Tensor, sines: Tensor, positions: Tensor, interleaved: int) -> Tensor:
    """Rotates the first features of (batch, heads, length, size) by the angles of these positions."""
    cos, sin = (aten.embedding(each, harmless(positions.long(), 0)).unsqueeze(1) for each in (cosines, sines))
    half = cos.shape[3]
    bounds = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    a, b = (aten.slice(x, 3, *each) for each in bounds)
    pair = [a * cos - b * sin, b * cos + a * sin]
    turned = torch.stack(pair, 4).flatten(3) if interleaved else torch.cat(pair, 3)
    return turned if is_same(turned.shape, x.shape) else torch.cat([turned, aten.slice(x, 3, 2 * half)], 3)


@rule("RotaryEmbedding", domain=_MICROSOFT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    heads = _heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    if positions.dim() < 2:
        positions = positions.reshape(1, 1) + torch.arange(heads.shape[2])
    turned = _rotated(heads, cosines, sines, positions, interleaved)
    return _features(turned) if x.dim() == 3 else turned


@rule("GroupQueryAttention", domain=_MICROSOFT)
def grouped_attention(
    q: Tensor,
    k: Any,
    v: Any,
    past_key: Any,
    past_value: Any,
    last_positions: Tensor,
    total: Tensor,
    cosines: Any = None,
    sines: Any = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
) -> tuple[Tensor, ...]:
    if softcap or smooth_softmax > 0:
        raise NotImplementedError("trtcore has no such form of it")
    if k is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = aten.split_with_sizes(q, [num_heads * size, kv_num_heads * size, kv_num_heads * size], 2)
    q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    # A first prompt may be padded at its end. Later tokens follow the last that their row has.
    lengths = last_positions.long().reshape(-1, 1) + 1
    positions = (lengths - q.shape[2]).clamp(min=0) + torch.arange(q.shape[2])
    if do_rotary:
        q, k = (_rotated(each, cosines, sines, positions, rotary_interleaved) for each in (q, k))
    if past_key is not None:
        # A past that is longer than the total is a buffer with room for the new tokens.
        (whole,) = shape_from(total.long().clamp(min=past_key.shape[2]))
        places = harmless(positions, 0).reshape(-1, 1, q.shape[2], 1).expand(k.shape)
        is_past = (torch.arange(whole) < positions[:, :1]).reshape(-1, 1, whole, 1)
        pasts = (padded(x, [0, 0], [whole - x.shape[2], 0]).masked_fill(~is_past, 0) for x in (past_key, past_value))
        k, v = (past.scatter(2, places, new) for past, new in zip(pasts, (k, v), strict=True))
    distance = positions.reshape(-1, 1, q.shape[2], 1) - torch.arange(k.shape[2])
    seen = (distance >= 0) & (distance < local_window_size) if local_window_size > 0 else distance >= 0
    return _features(attend(q, k, v, seen, scale)), k, v
