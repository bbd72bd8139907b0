"""Rules for matrix products, normalisations and transforms."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import along, axes_of, integers, padded, repaired, rule, widened
from trtcore._frontends.onnx.tracing.sizes import is_same
from trtcore._frontends.onnx.tracing.tracer import current

aten = torch.ops.aten


@rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    is_layer = b.dim() == 2 and a.dim() >= 2 and b.is_floating_point() and not current().varies(b)
    return F.linear(a, b.permute(1, 0)) if is_layer else torch.matmul(a, b)


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.transpose(-1, -2) if transA else a, b.transpose(-1, -2) if transB else b
    if alpha == 1 and (c is None or beta == 1):
        is_row = c is not None and b.dim() == 2 and is_same(c.shape, [1, b.shape[1]][-max(c.dim(), 1) :])
        if c is not None and is_row and a.is_floating_point():
            return F.linear(a, b.permute(1, 0), c.reshape(b.shape[1]))
        return matmul(a, b) if c is None else matmul(a, b) + c
    # The product may fit a half type only once it is scaled.
    scaled = (matmul(widened(a), widened(b)) if a.is_floating_point() else matmul(a, b)) * alpha
    return (scaled if c is None or beta == 0 else scaled + widened(c) * beta).to(a.dtype)


@rule("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return aten.einsum(equation.replace(" ", ""), list(operands)).to(operands[0].dtype)


@rule("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(widened(x)).to(x.dtype)


@rule("BatchNormalization")
def batch_norm(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    scale, bias, mean, variance = parameters
    if not spatial or x.dim() < 2:
        raise NotImplementedError("trtcore normalises only by channel")
    if training_mode:
        spread, centre = torch.var_mean(widened(x), [0, *range(2, x.dim())], correction=0)
        moved = [
            (old * momentum + new * (1 - momentum)).to(old.dtype) for old, new in ((mean, centre), (variance, spread))
        ]
        return batch_norm(x, scale, bias, centre, spread, epsilon=epsilon), *moved
    if {each.dtype for each in parameters} != {x.dtype}:
        parameters = tuple(each.to(widened(x).dtype) for each in parameters)
    return aten._native_batch_norm_legit_no_training(x, *parameters, 0.1, epsilon)[0]


def group_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, groups: int, epsilon: float) -> Tensor:
    scale, bias = (None if each is None else each.to(x.dtype) for each in (scale, bias))
    return aten.native_group_norm(x, scale, bias, x.shape[0], x.shape[1], math.prod(x.shape[2:]), groups, epsilon)[0]


@rule("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, integers([scale.numel()])[0], epsilon)


@rule("GroupNormalization")
def grouped_norm(x: Tensor, *affine: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    # Opset 18 has one scale for each group.
    scale, bias = (each.reshape(-1, 1).expand(-1, x.shape[1] // each.numel()).reshape(-1) for each in affine)
    return group_norm(x, scale, bias, num_groups, epsilon)


@rule("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: Any = (),
) -> Any:
    shape = list(x.shape[axes_of(axis, x.dim())[0] :])
    fits = all(each is None or (is_same(each.shape, shape) and each.dtype == x.dtype) for each in (scale, bias))
    y, mean, inverse = aten.native_layer_norm(x, shape, *((scale, bias) if fits else (None, None)), epsilon)
    y = y if fits else (y * scale if bias is None else y * scale + bias)
    return (y, mean.float(), inverse.float()) if any(outputs[1:]) else y


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    wide = widened(x)
    inverse = (wide.pow(2).mean(list(range(axes_of(axis, x.dim())[0], x.dim())), True) + epsilon).rsqrt()
    return (wide * inverse).to(scale.dtype) * scale


@rule("LpNormalization")
def unit_length(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = torch.linalg.vector_norm(widened(x), p, axis, True)
    return (x / length).masked_fill(length == 0, 0).to(x.dtype)


@rule("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    others = [0] * (x.dim() - 2)
    squares = padded(widened(x).pow(2), [(size - 1) // 2, *others], [size // 2, *others])
    total: Any = sum(aten.slice(squares, 1, at, at + x.shape[1]) for at in range(size))
    return (x / (total * (alpha / size) + bias) ** beta).to(x.dtype)


@rule("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    kind, edge = (
        {"nearest": 1, "cubic": 2, "bicubic": 2}.get(mode, 0),
        ("zeros", "border", "reflection").index(padding_mode),
    )
    if x.dim() not in (4, 5) or (x.dim(), kind) == (5, 2) or not x.is_floating_point():
        raise NotImplementedError("PyTorch has no such sampling")
    sample = aten.grid_sampler_2d if x.dim() == 4 else aten.grid_sampler_3d
    wide = x if x.dtype == grid.dtype else widened(x)
    return sample(wide, grid.to(wide.dtype), kind, edge, bool(align_corners)).to(x.dtype)


@rule("STFT")
def short_time_transform(
    signal: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    if signal.dim() == 3 and signal.shape[2] != 1:
        raise NotImplementedError("its signal is complex")
    repaired("written as a convolution")
    (size,) = integers(length if window is None else [window.numel()])
    bins = size // 2 + 1 if onesided else size
    angles = np.outer(np.arange(bins), np.arange(size)) % size * (-2 * math.pi / size)
    # With exact zeros, a bin that has no imaginary part gets none.
    waves = np.stack([np.cos(angles), np.sin(angles)], 1).reshape(2 * bins, 1, size).round(15) + 0.0
    rows = widened(signal).reshape(signal.shape[0], 1, signal.shape[1])
    kernel = torch.from_numpy(waves).to(rows.dtype)
    frames = F.conv1d(rows, kernel if window is None else kernel * along(widened(window), 2, 3), None, integers(step))
    return frames.permute(0, 2, 1).reshape(signal.shape[0], frames.shape[2], bins, 2).to(signal.dtype)


@rule("DFT")
def transform(
    x: Tensor, length: Tensor | None = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0, opset: int
) -> Tensor:
    (at,) = axes_of((1 if opset < 20 else -2) if axis is None else axis, x.dim())
    parts, size = [each.squeeze(-1) for each in widened(x).split(1, -1)], next(iter(integers(length)), None)
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    function = getattr(torch.fft, "i" * inverse + "r" * onesided + "fft")
    result = function(signal, size, at)
    return (torch.view_as_real(result) if result.is_complex() else result.unsqueeze(-1)).to(x.dtype)
