"""Rules for quantised operators."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.operators.pointwise import cast
from trtcore._frontends.onnx.operators.rules import along, dtype_of, number, repaired, rule
from trtcore._frontends.onnx.operators.windows import convolve
from trtcore._frontends.onnx.tracing.sizes import Size, is_equal, is_sure

aten = torch.ops.aten
_MICROSOFT = "com.microsoft"
# float32 holds every whole number up to this.
_EXACT = 1 << 24


def _spread(parameter: Tensor | None, x: Tensor, axis: int, block: int = 0) -> Any:
    """Returns a scale or a zero point in float32, shaped to broadcast against `x`."""
    if parameter is None:
        return 0
    if block:
        return parameter.float().index_select(axis, torch.arange(x.shape[axis]) // block)
    if is_equal(parameter.numel(), 1):
        return parameter.float().reshape(())
    return along(parameter.float(), axis, x.dim()) if parameter.dim() == 1 else parameter.float()


def _less(x: Tensor, zero: Any) -> Tensor:
    return x if not isinstance(found := number(zero), Tensor) and found == 0 else x - zero


def _steps(x: Tensor, zero: Tensor | None, axis: int, block: int = 0) -> Tensor:
    """Returns how far each element is from its zero point, in float32."""
    return _less(x.float(), _spread(zero, x, axis, block))


def _saturated(steps: Tensor, zero: Any, dtype: torch.dtype, kind: T | None = None) -> Tensor:
    limits: Any = torch.iinfo(dtype) if kind is None else kind
    return _less(steps.round(), -zero).clamp(limits.min, limits.max).to(dtype)


@rule("QuantizeLinear")
@rule("QuantizeLinear", domain=_MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: Any,
) -> Tensor:
    kind = T(output_dtype) if output_dtype else T.UINT8 if zero is None else node.inputs[2].dtype
    dtype = zero.dtype if kind is None and zero is not None else dtype_of(kind)
    # The quotient is rounded to the scale's type first.
    steps = (
        (x.float() / _spread(scale, x, axis, block_size)).to(dtype_of(precision) if precision else scale.dtype).float()
    )
    if dtype.is_floating_point:
        return cast(steps, to=dtype, saturate=saturate)
    return _saturated(steps, _spread(zero, x, axis, block_size), dtype, kind)


@rule("DequantizeLinear")
@rule("DequantizeLinear", domain=_MICROSOFT)
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = _steps(x, zero, axis, block_size)
    return (steps * _spread(scale, x, axis, block_size)).to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@rule("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((high - low) / 255).masked_fill(high == low, 1)
    zero = (-low / scale).clamp(0, 255).round()
    return _saturated(x / scale, zero, torch.uint8), scale, zero.to(torch.uint8)


def _exactly(multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, terms: Size) -> Tensor:
    """Returns a product of differences of bytes as int32.

    TensorRT multiplies only floats. If a sum of so many terms could be rounded, the operands are split into digits.
    """
    repaired("computed in float32, in parts that are exact")

    def digits(x: Tensor, is_split: bool) -> list[tuple[int, Tensor]]:
        high = (x / 16).trunc()
        return [(16, high), (1, x - high * 16)] if is_split else [(1, x)]

    firsts, seconds = (
        digits(a, not is_sure(terms * 255 * 255 < _EXACT)),
        digits(b, not is_sure(terms * 255 * 15 < _EXACT)),
    )
    return functools.reduce(torch.add, (multiply(x, y).int() * (m * n) for m, x in firsts for n, y in seconds))


@rule("MatMulInteger")
def multiply_integers(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _exactly(torch.matmul, _steps(a, a_zero, -2), _steps(b, b_zero, -1), a.shape[-1])


@rule("ConvInteger")
def convolve_integers(x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **window: Any) -> Tensor:
    first, second = _steps(x, x_zero, 1), _steps(w, w_zero, 0)
    return _exactly(functools.partial(convolve, **window), first, second, math.prod(w.shape[1:]))


@rule("QLinearMatMul")
def multiply_quantized(a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, *others: Tensor) -> Tensor:
    b_scale, b_zero, scale, zero = others
    if a.is_floating_point() or b.is_floating_point():
        raise NotImplementedError("its operands are float8")
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, a, -2)
    return _saturated(multiply_integers(a, b, a_zero, b_zero).float() * factor, _spread(zero, a, -2), zero.dtype)


@rule("QLinearConv")
def convolve_quantized(x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, *others: Tensor, **window: Any) -> Tensor:
    (w_scale, w_zero, scale, zero), bias = others[:4], next(iter(others[4:]), None)
    sums = convolve_integers(x, w, x_zero, w_zero, **window)
    sums = sums if bias is None else sums + along(bias, 1, x.dim())
    factor = _spread(x_scale, x, 1) * _spread(w_scale, x, 1) / _spread(scale, x, 1)
    return _saturated(sums.float() * factor, _spread(zero, x, 1), zero.dtype)


@rule("MatMulIntegerToFloat", domain=_MICROSOFT)
def multiply_to_floats(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Tensor:
    y = multiply_integers(a, b, a_zero, b_zero).float() * (_spread(a_scale, a, -2) * _spread(b_scale, b, -1))
    return (y if bias is None else y + bias).to(a_scale.dtype)


@rule("DynamicQuantizeMatMul", domain=_MICROSOFT)
def quantize_and_multiply(a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None) -> Tensor:
    steps, scale, zero = quantize_dynamically(a)
    return multiply_to_floats(steps, b, scale, b_scale, zero, b_zero, bias)


@rule("QLinearAdd", "QLinearMul", domain=_MICROSOFT)
def combine_quantized(a: Tensor, a_scale: Tensor, a_zero: Any, b: Tensor, *others: Any, node: Any) -> Tensor:
    (b_scale, b_zero, scale), zero = others[:3], next(iter(others[3:]), None)
    # Ties are common, and fall as in ONNX Runtime only if the scales are divided first and the rounding comes last.
    if node.op_type == "QLinearAdd":
        y = dequantize(a, a_scale / scale, a_zero) + dequantize(b, b_scale / scale, b_zero)
    else:
        y = dequantize(_steps(a, a_zero, 0) * _steps(b, b_zero, 0), a_scale * b_scale / scale)
    return _saturated(_less(y, -_spread(zero, y, 0)), 0, a.dtype)


@rule("MatMulNBits", domain=_MICROSOFT)
def multiply_packed(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    if groups is not None or 8 % bits:
        raise NotImplementedError("its weights are in an order or a width that trtcore does not unpack")

    def unpacked(rows: Tensor) -> Tensor:
        parts = [(rows.reshape(N, -1) >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
        return torch.stack(parts, 2).reshape(N, -1).to(x.dtype)

    blocks = -(-K // block_size)
    zero: Any = float(1 << (bits - 1))
    if zeros is not None:
        zero = (unpacked(zeros) if zeros.dtype == torch.uint8 else zeros.reshape(N, -1))[:, :blocks, None]
    weight = (unpacked(packed).reshape(N, blocks, block_size) - zero) * scales.reshape(N, blocks, 1)
    return torch.nn.functional.linear(x, aten.slice(weight.reshape(N, -1), 1, 0, K), bias)
