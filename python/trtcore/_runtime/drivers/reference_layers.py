"""Computes each kind of layer as TensorRT defines it, with one function named for each kind.

Where TensorRT leaves a result undefined, as for NaN in MAX, these give the answer that differs from PyTorch's. A
converter that relies on such a result therefore fails its tests without a GPU too.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _divide(a: Tensor, b: Tensor, rounding: str) -> Tensor:
    if a.is_floating_point():
        return a / b if rounding == "trunc" else (a / b).floor()
    # A GPU does not trap on an integer division by 0 or -1, so the CPU must not either.
    return torch.where(b == -1, -a, torch.div(a, b.masked_fill((b == 0) | (b == -1), 1), rounding_mode=rounding))


def _without_nan(x: Tensor, replacement: float) -> Tensor:
    return x.masked_fill(x.isnan(), replacement) if x.is_floating_point() else x


_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: _divide(a, b, "trunc"),
    "FLOOR_DIV": lambda a, b: _divide(a, b, "floor"),
    "POW": torch.pow,
    "MIN": torch.fmin,
    "MAX": torch.fmax,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "RECIP": torch.reciprocal,
    "NOT": torch.logical_not,
    "SIGN": lambda x: torch.where(x.isnan(), x, x.sign()),
}
_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, alpha, beta: x.relu(),
    "SIGMOID": lambda x, alpha, beta: x.sigmoid(),
    "TANH": lambda x, alpha, beta: x.tanh(),
    "LEAKY_RELU": lambda x, alpha, beta: torch.where(x >= 0, x, alpha * x),
    "HARD_SIGMOID": lambda x, alpha, beta: _without_nan(alpha * x + beta, 1).clamp(0, 1),
    "GELU_ERF": lambda x, alpha, beta: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "GELU_TANH": lambda x, alpha, beta: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def dequantized_constant(scale: Tensor, *, shape: list[int], axis: int, stored: str, weights: Tensor) -> Tensor:
    if stored == "int4":
        signed = weights.view(torch.int8)
        elements = torch.stack([signed << 4 >> 4, signed >> 4], -1).view(shape)
    else:
        elements = weights.view(getattr(torch, stored)).view(shape)
    if scale.dim() > 1:
        return elements.float() * scale.repeat_interleave(shape[axis] // scale.shape[axis], axis)
    return elements.float() * scale.view(-1, *[1] * (len(shape) - axis - 1))


def round_to_float8(x: Tensor, scale: Tensor) -> Tensor:
    limits = torch.finfo(torch.float8_e4m3fn)
    return (x / scale).clamp(limits.min, limits.max).to(torch.float8_e4m3fn).float() * scale


def round_to_int8(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).nan_to_num(0).round().clamp(-128, 127) * scale


def identity(x: Tensor) -> Tensor:
    return x


# The interpreter converts every result to its layer's dtype.
cast = identity


def shape(x: Tensor) -> Tensor:
    return torch.tensor(x.shape)


def elementwise(a: Tensor, b: Tensor, *, operation: str) -> Tensor:
    return _ELEMENTWISE[operation](a, b)


def unary(x: Tensor, *, operation: str) -> Tensor:
    return _UNARY[operation](x) if operation in _UNARY else getattr(torch, operation.lower())(x)


def activation(x: Tensor, *, function: str, alpha: float, beta: float) -> Tensor:
    return _ACTIVATIONS[function](x, alpha, beta)


def select(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(condition, then, otherwise)


def softmax(x: Tensor, *, axis: int) -> Tensor:
    return x.softmax(axis)


def reduce(x: Tensor, *, operation: str, axes: list[int], keep: bool) -> Tensor:
    if operation == "PROD":
        for axis in sorted(axes, reverse=True):
            x = x.prod(axis, keep)
        return x
    if operation in ("SUM", "AVG"):
        return x.sum(axes, keep) if operation == "SUM" else x.mean(axes, keep)
    if not x.numel():
        # `any` and `all` rely on the result of no elements, which PyTorch refuses to give.
        limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        return torch.full_like(x.sum(axes, keep, dtype=x.dtype), limits.min if operation == "MAX" else limits.max)
    return (
        _without_nan(x, -math.inf).amax(axes, keep)
        if operation == "MAX"
        else _without_nan(x, math.inf).amin(axes, keep)
    )


def cumulative(x: Tensor, axis: Tensor) -> Tensor:
    return x.cumsum(int(axis))


def top_k(x: Tensor, computed_k: Tensor | None, *, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Returns the `k` largest or smallest values and their indices. Equal values keep their order."""
    values, indices = _without_nan(x, -math.inf if largest else math.inf).sort(
        dim=axis, descending=largest, stable=True
    )
    count = k if computed_k is None else int(computed_k)
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count).int()


def matmul(a: Tensor, b: Tensor, *, transpose_b: bool) -> Tensor:
    return a @ (b.mT if transpose_b else b)


def linspace(shape: Tensor, start: Tensor, step: Tensor) -> Tensor:
    return start + step * torch.arange(int(shape))


def reshape(x: Tensor, computed: Tensor | None = None, *, shape: Any = None) -> Tensor:
    return x.reshape(shape if computed is None else computed.tolist())


def permute(x: Tensor, *, order: list[int]) -> Tensor:
    return x.permute(order)


def slice(x: Tensor, *inputs: Any, start: list[int], size: list[int], stride: list[int], mode: str) -> Tensor:
    *computed, fill = inputs
    parts = [
        fixed if each is None else each.tolist() for fixed, each in zip((start, size, stride), computed, strict=True)
    ]
    for axis, (first, count, step) in enumerate(zip(*parts, strict=True)):
        length = x.shape[axis]
        if (first, count, step) == (0, length, 1):
            continue
        places = first + step * torch.arange(count)
        outside = (places < 0) | (places >= length)
        if mode == "STRICT_BOUNDS" and outside.any():
            raise IndexError(f"a slice leaves axis {axis} of a tensor of shape {list(x.shape)}")
        if mode == "WRAP":
            places = places % length
        elif mode == "REFLECT":
            period = max(2 * length - 2, 1)
            places = torch.minimum(places % period, -places % period)
        x = x.index_select(axis, places.clamp(0, length - 1))
        if mode == "FILL":
            x = torch.where(outside.view(-1, *[1] * (x.dim() - axis - 1)), fill, x)
    return x


def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


def _within(indices: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Returns the indices counted from 0 and clamped, and a mask of those out of range, which gather as 0."""
    places = torch.where(indices < 0, indices + length, indices).long()
    return places.clamp(0, length - 1), (places < 0) | (places >= length)


def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    places, outside = _within(indices.flatten(), x.shape[axis])
    picked = x.index_select(axis, places).masked_fill(outside.view(-1, *[1] * (x.dim() - axis - 1)), 0)
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    places, outside = _within(indices, x.shape[axis])
    return x.gather(axis, places).masked_fill(outside, 0)


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    return x.scatter(axis, indices.long(), updates)


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(indices.long().unbind(-1), updates)


def _padding(before: list[int], after: list[int], sign: int = 1) -> list[int]:
    return [sign * amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]


def convolution(x: Tensor, kernel: Tensor, bias: Tensor | None, *, groups: int, **window: Any) -> Tensor:
    padded = F.pad(x, _padding(window["pad_before"], window["pad_after"]))
    convolve = F.conv2d if x.dim() == 4 else F.conv3d
    return convolve(padded, kernel, bias, window["stride"], 0, window["dilation"], groups)


def deconvolution(x: Tensor, kernel: Tensor, bias: Tensor | None, *, groups: int, **window: Any) -> Tensor:
    convolve = F.conv_transpose2d if x.dim() == 4 else F.conv_transpose3d
    whole = convolve(x, kernel, bias, window["stride"], 0, 0, groups, window["dilation"])
    return F.pad(whole, _padding(window["pad_before"], window["pad_after"], -1))


def pooling(x: Tensor, *, type: str, size: list[int], **window: Any) -> Tensor:
    padding, stride = _padding(window["pad_before"], window["pad_after"]), window["stride"]
    if type == "MAX":
        padded = F.pad(_without_nan(x, -math.inf), padding, value=-math.inf)
        return (F.max_pool2d if x.dim() == 4 else F.max_pool3d)(padded, size, stride)
    return (F.avg_pool2d if x.dim() == 4 else F.avg_pool3d)(F.pad(x, padding), size, stride)


def normalization(x: Tensor, scale: Tensor, bias: Tensor, *, axes: list[int], epsilon: float) -> Tensor:
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + epsilon).sqrt() * scale + bias


def group_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, groups: int, epsilon: float) -> Tensor:
    one, rows = torch.ones(()), x.unflatten(1, (groups, -1))
    return normalization(rows, one, 0 * one, axes=[2, 3, 4], epsilon=epsilon).flatten(1, 2) * scale + bias


def from_channels_last(x: Tensor) -> Tensor:
    return x.reshape(x.movedim(1, -1).shape).movedim(-1, 1)


def to_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).reshape(x.shape)


def _cubic_weight(distance: Tensor, coefficient: float = -0.75) -> Tensor:
    near = ((coefficient + 2) * distance - (coefficient + 3)) * distance**2 + 1
    return torch.where(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * coefficient)


def resize(x: Tensor, shape: Tensor, *, mode: str, coordinates: str) -> Tensor:
    for axis, (old, new) in enumerate(zip(x.shape, shape.tolist(), strict=True)):
        if old == new:
            continue
        steps = torch.arange(new, dtype=torch.float64)
        source = {
            "ASYMMETRIC": steps * old / new,
            "HALF_PIXEL": (steps + 0.5) * old / new - 0.5,
            "ALIGN_CORNERS": steps * (old - 1) / max(new - 1, 1),
        }[coordinates]
        if mode == "NEAREST":
            x = x.index_select(axis, source.floor().long().clamp(0, old - 1))
            continue
        total = torch.zeros(())
        for offset in (0, 1) if mode == "LINEAR" else (-1, 0, 1, 2):
            places = source.floor() + offset
            weight = 1 - (places - source).abs() if mode == "LINEAR" else _cubic_weight((places - source).abs())
            neighbours = x.index_select(axis, places.long().clamp(0, old - 1))
            total = total + neighbours * weight.float().view(-1, *[1] * (x.dim() - axis - 1))
        x = total
    return x


def grid_sample(x: Tensor, grid: Tensor, *, mode: str, outside: str, align_corners: bool) -> Tensor:
    interpolation = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}[mode]
    padding = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}[outside]
    return F.grid_sample(x, grid, interpolation, padding, align_corners)


grid_sample_3d = grid_sample


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, causal: bool) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT
    if causal:
        mask = torch.full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1) @ value


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
