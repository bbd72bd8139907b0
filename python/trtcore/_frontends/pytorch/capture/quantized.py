"""Decomposes a model's own quantize and dequantize operators into the arithmetic that PyTorch does for them."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


def _along(parameter: Any, axis: int, x: Tensor) -> Tensor:
    return parameter.reshape([-1 if at == axis % x.dim() else 1 for at in range(x.dim())])


def _narrow(scale: Any) -> Any:
    """Casts a scale to float32. Scales often come as float64, which would take the tensor out of the engine."""
    return scale.float() if isinstance(scale, Tensor) else scale


def _steps(x: Tensor, scale: Any, zero: Any) -> Tensor:
    return (x.float() * _narrow(1 / scale)).round() + zero


def _quantize(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Any:
    return NotImplemented if dtype.is_floating_point else _steps(x, scale, zero).clamp(low, high).to(dtype)


def _dequantize(x: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: torch.dtype | None = None) -> Tensor:
    return ((x.float() - zero) * _narrow(scale)).to(out_dtype or torch.float32)


def _fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    steps = _steps(x, scale, zero)
    return ((steps.clamp(low, high) - zero) * scale).to(x.dtype), (steps >= low) & (steps <= high)


def _fake_quantize_if(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    rounded, inside = _fake_quantize(x, scale.reshape(()), zero.reshape(()), low, high)
    off = enabled.reshape(()) < 1
    return torch.where(off, x, rounded), inside | off


def _per_channel(rule: Callable[..., Any]) -> Callable[..., Any]:
    def along_axis(x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *rest: Any, **named: Any) -> Any:
        if zeros is not None and zeros.is_floating_point():  # which PyTorch adds before it rounds
            return NotImplemented
        return rule(x, _along(scales, axis, x), 0 if zeros is None else _along(zeros, axis, x), *rest, **named)

    return along_axis


_DECOMPOSED = {
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantize_per_channel": _per_channel(_quantize),
    "dequantize_per_channel": _per_channel(_dequantize),
}


def rules() -> dict[Any, Callable[..., Any]]:
    """Returns the decompositions for the quantisation operators that exist now.

    Those of `quantized_decomposed` exist only once something has imported them.
    """
    found: dict[Any, Callable[..., Any]] = {
        aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
        aten.fake_quantize_per_channel_affine_cachemask.default: _per_channel(_fake_quantize),
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _fake_quantize_if,
    }
    for name, rule in _DECOMPOSED.items():
        if (packet := getattr(torch.ops.quantized_decomposed, name, None)) is not None:
            found |= {getattr(packet, overload): rule for overload in packet.overloads()}
    return found


def _fake_quantize_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    scale, zero_point = (x.reshape(()) if isinstance(x, Tensor) else x for x in (scale, zero_point))
    return _fake_quantize(input, scale, zero_point, quant_min, quant_max)[0]


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    results = _per_channel(_fake_quantize)(input, scale, zero_point, axis, quant_min, quant_max)
    return results if results is NotImplemented else results[0]


class FakeQuantizeOfAnySize(TorchFunctionMode):
    """A mode that decomposes fake quantisation of a dynamic shape, which PyTorch cannot trace."""

    _RULES: ClassVar[dict[Any, Callable[..., Any]]] = {
        torch.fake_quantize_per_tensor_affine: _fake_quantize_tensor,
        aten.fake_quantize_per_tensor_affine: _fake_quantize_tensor,
        torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
        aten.fake_quantize_per_channel_affine: _fake_quantize_channels,
    }

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of torch.cond, where this mode is traced too
            return func(*args, **kwargs)
        if rule := self._RULES.get(getattr(func, "overloadpacket", func)):
            named = {"input" if name == "self" else name: value for name, value in kwargs.items()}
            changes = not all(isinstance(size, int) for size in (args[0] if args else named["input"]).shape)
            if changes and (result := rule(*args, **named)) is not NotImplemented:
                return result
        return func(*args, **kwargs)
