"""The operators that placement calls beside ATen's, and the shapes of their results for PyTorch's tracer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._base import _C  # noqa: F401, since it defines the operators

_own = torch.ops.trtcore


def _convolution_relu(x: Tensor, *others: Any) -> Tensor:
    return (torch.conv2d if x.ndim == 4 else torch.conv3d)(x, *others)


def _first_convolution(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, activation: str) -> Tensor:
    return x.new_empty(torch.conv2d(x, weight.to(x), None, stride, padding).movedim(1, -1).shape)


def _last_convolution(x: Tensor, weight: Tensor, bias: Any, padding: Any) -> Tensor:
    return x.new_empty(torch.conv2d(x.movedim(-1, 1), weight.to(x).movedim(-1, 1), None, 1, padding).shape)


def _depthwise_convolution(
    x: Tensor, weight: Tensor, bias: object, stride: Sequence[int], padding: Sequence[int], activation: str
) -> Tensor:
    sides = [(x.shape[at + 1] + 2 * padding[at] - weight.shape[at + 1]) // stride[at] + 1 for at in range(2)]
    return x.new_empty(x.shape[0], *sides, x.shape[3])


def _resized(x: Tensor, output_size: Sequence[int], *others: Any) -> Tensor:
    return x.new_empty(x.shape[0], *output_size, x.shape[3])


def _linear(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def _recurrent(
    x: Tensor, first: Sequence[Tensor], parameters: Any, has_biases: bool, layers: int, both_ways: bool, *others: Any
) -> tuple[Tensor, ...]:
    width = first[0].shape[2] * (2 if both_ways else 1)
    return x.new_empty(*x.shape[:2], width), *(x.new_empty(each.shape) for each in first)


# These may call cuBLAS.
PRODUCTS: dict[Any, Callable[..., Any]] = {
    _own.fused_linear.default: _linear,
    _own.quantized_linear.default: _linear,
    _own.linear_of_quantized_weights.default: _linear,
    _own.lstm.default: _recurrent,
    _own.gru.default: lambda x, first, *others: _recurrent(x, [first], *others),
}
KERNELS: dict[Any, Callable[..., Any]] = {
    **PRODUCTS,
    _own.convolution_relu.default: _convolution_relu,
    _own.first_convolution.default: _first_convolution,
    _own.last_convolution.default: _last_convolution,
    _own.depthwise_convolution.default: _depthwise_convolution,
    _own.group_norm.default: lambda x, *others: x.new_empty(x.shape),
    _own.max_pool.default: lambda x, size, stride, padding, output_size: _resized(x, output_size),
    _own.pixel_mean.default: lambda x: x.new_empty(x.shape[0], x.shape[3]),
    _own.pixel_max.default: lambda x: x.new_empty(x.shape[0], x.shape[3]),
    _own.bilinear_resize.default: _resized,
}
