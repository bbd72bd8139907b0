"""Traces `nn.TransformerEncoder` so that it gives the results that it has in inference.

In inference it drops padded positions, computes on nested tensors, and returns zeros for the padding. While it is
traced it takes another path, which leaves values at those positions.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from trtcore._base import tracing as _tracing

_FORWARD = nn.TransformerEncoder.forward


def rebound(target: Any) -> Any:
    """Returns `target`, or the patched `forward` if it is an encoder's `forward` that was bound before tracing."""
    is_forward = getattr(target, "__func__", None) is _FORWARD
    return functools.partial(nn.TransformerEncoder.forward, target.__self__) if is_forward else target


@contextlib.contextmanager
def encoders_as_in_inference() -> Iterator[None]:
    original = nn.TransformerEncoder.forward

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        if _tracing.in_this_thread() and mask is None and _drops_padding(self, src, src_key_padding_mask):
            return _without_padding(self, src, src_key_padding_mask.bool())
        return original(self, src, mask, src_key_padding_mask, is_causal)

    with mock.patch.object(nn.TransformerEncoder, "forward", forward):
        yield


def _drops_padding(encoder: Any, src: Tensor, padding: Tensor | None) -> bool:
    """Returns whether PyTorch would drop the padding, as far as that does not depend on the mask's values."""
    return (
        padding is not None
        and src.dim() == 3
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
    )


def _without_padding(encoder: Any, x: Tensor, padding: Tensor) -> Tensor:
    tails = torch.arange(x.shape[1], device=x.device) >= (~padding).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):
        # If one sequence has padding before its end, nothing is dropped from any.
        dropped = padding & (padding == tails).all()
    else:
        dropped = padding = tails
    x = x.masked_fill(dropped[..., None], 0)
    for layer in encoder.layers:
        x = layer(x, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    x = x.masked_fill(dropped[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)
