"""Finds the convolutions whose sums could overflow float16.

TensorRT adds their terms in float16 and in an order of its own, so only the sum of the terms' magnitudes bounds the
partial sums.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base.operators import named_arguments
from trtcore._compiler.precision.treatments import LARGEST_HALF_SUM, overflowing_sum, peak_of

aten = torch.ops.aten


def is_convolution(node: Node) -> bool:
    return node.target is aten.convolution.default


def sum_key(convolution: Node) -> str:
    """Returns the key of the convolution's sum among a capture's peaks. No node has such a name."""
    return f"{convolution.name}:sum"


def reason_to_widen(peaks: Mapping[str, Sequence[float]], convolution: Node) -> str | None:
    """Returns the reason why the convolution must sum in float32, if there is one."""
    peak = max(peaks.get(sum_key(convolution), ()), default=0)
    return overflowing_sum(peak) if peak >= LARGEST_HALF_SUM else None


def folded_norm(convolution: Node) -> Node | None:
    """Returns the batch norm that is the convolution's only user, if any. It may be folded into the weights."""
    user = next(iter(convolution.users)) if len(convolution.users) == 1 else None
    return user if user is not None and user.target is aten._native_batch_norm_legit_no_training.default else None


def largest_sum(convolution: Node, norm: Node | None, values: Mapping[Node, Any]) -> float:
    """Returns the largest sum of the magnitudes of a convolution's terms, whether or not `norm` is folded in.

    A result below `LARGEST_HALF_SUM` may be only an upper bound.
    """

    def arguments(node: Node) -> dict[str, Any]:
        return dict(torch.fx.node.map_arg(named_arguments(node), values.__getitem__))

    given = arguments(convolution)
    x, kernel, bias = (given.pop(name) for name in ("input", "weight", "bias"))
    if not x.numel() or not kernel.numel():
        return 0
    kernel, bias = _magnitudes(kernel), None if bias is None else _magnitudes(bias)
    gains = None if norm is None else _gains(arguments(norm))

    def largest(by_channel: torch.Tensor) -> float:
        return peak_of(by_channel if gains is None else by_channel * gains)

    # Most convolutions are far from the limit, which a cheap bound shows without convolving.
    filters = (
        kernel.unflatten(0, (given["groups"], -1)).transpose(1, 2).flatten(0, 1) if given["transposed"] else kernel
    )
    bound = largest(filters.flatten(1).sum(1) * peak_of(x) + (0 if bias is None else bias))
    if bound < LARGEST_HALF_SUM:
        return bound
    sums = aten.convolution(_magnitudes(x), kernel, bias, **given)
    return largest(sums.amax([0, *range(2, sums.dim())]))


def _magnitudes(x: torch.Tensor) -> torch.Tensor:
    return x.abs().float().nan_to_num_(0, 0)


def _gains(norm: Mapping[str, Any]) -> torch.Tensor:
    """Returns, for each channel, the factor by which folding the batch norm enlarges the terms, and at least 1."""
    scale = 1 if norm["weight"] is None else norm["weight"].float().abs()
    return (scale * (norm["running_var"].float() + norm["eps"]).rsqrt()).clamp(min=1)
