"""Decomposes the fused operators that PyTorch's transformer layers use in TorchScript, so that they convert.

Each function returns None for a call that has a mask or asks for attention weights, which then runs in PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _attend(sources: tuple[Tensor, ...], heads: int, weights: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias = weights
    query, key, value = (
        functional.linear(source, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for source, weight, bias in zip(sources, in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    attended = functional.scaled_dot_product_attention(query, key, value)
    return functional.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)


def _attention(query: Tensor, key: Tensor, value: Tensor, _width: int, heads: int, *others: Any) -> Any:
    *weights, mask, need_weights, _, _ = others
    return None if mask is not None or need_weights else (_attend((query, key, value), heads, weights), None)


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor | None:
    weights, (gelu, norm_first, epsilon), mask = others[:4], others[4:7], others[15]
    if mask is not None:
        return None

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *others[11:13])
        return functional.linear(functional.gelu(hidden) if gelu else torch.relu(hidden), *others[13:15])

    blocks: list[Callable[[Tensor], Tensor]] = [lambda x: _attend((x, x, x), heads, weights), feed_forward]
    for block, (scale, shift) in zip(blocks, (others[7:9], others[9:11]), strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


FUSED: dict[str, Callable[..., Any]] = {
    "aten::_native_multi_head_attention": _attention,
    "aten::_transformer_encoder_layer_fwd": _encoder_layer,
}
