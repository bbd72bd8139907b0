"""Rules for convolutions and pooling."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import integers, padded, repaired, rule, widened
from trtcore._frontends.onnx.tracing.sizes import Size, ceiling, is_equal, larger, require, smaller

aten = torch.ops.aten


@dataclasses.dataclass
class _Window:
    """A sliding window, with an entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Size]
    after: list[Size]

    @classmethod
    def of(
        cls,
        x: Tensor,
        kernel_shape: Sequence[int],
        *,
        auto_pad: str = "NOTSET",
        dilations: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> "_Window":
        rank = len(kernel_shape)
        if rank > 3:
            raise NotImplementedError("PyTorch has no windows of more than 3 axes")
        require(x.dim() == rank + 2, "the input and the kernel have different ranks")
        pads, ones = list(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank), [1] * rank
        window = cls(integers(kernel_shape), list(strides or ones), list(dilations or ones), pads[:rank], pads[rank:])
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], window.strides, window.reach, strict=True)
            window.share([larger((ceiling(n, step) - 1) * step + reach - n, 0) for n, step, reach in axes], auto_pad)
        return window

    @property
    def reach(self) -> list[int]:
        return [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    def share(self, totals: Sequence[Size], auto_pad: str) -> None:
        """Divides each axis's padding between its ends."""
        halves = [each // 2 for each in totals], [each - each // 2 for each in totals]
        self.before, self.after = halves if auto_pad == "SAME_UPPER" else halves[::-1]

    @property
    def is_even(self) -> bool:
        """Whether both ends of each axis have the same, fixed padding."""
        return all(
            isinstance(a, int) and a >= 0 and is_equal(a, b) for a, b in zip(self.before, self.after, strict=True)
        )

    @property
    def suits_pooling(self) -> bool:
        return self.is_even and all(2 * pad <= size for pad, size in zip(self.before, self.kernel, strict=True))

    def overhang(self, x: Tensor, ceil_mode: int) -> list[Size]:
        """Returns how far the last window reaches past the padding."""
        if not ceil_mode:
            return [0] * len(self.kernel)
        extra = []
        axes = zip(x.shape[2:], self.before, self.after, self.strides, self.reach, strict=True)
        for size, before, after, step, reach in axes:
            # The last window must start before the padding at the end.
            last = smaller(ceiling(size + before + after - reach, step), (size + before - 1) // step)
            extra.append(larger(last * step + reach - (size + before + after), 0))
        return extra

    def sums(self, x: Tensor) -> Tensor:
        """Returns the sum of each window of a tensor that is padded already."""
        if set(self.dilations) == {1}:
            return _pool("avg", x, self.kernel, self.strides) * math.prod(self.kernel)
        for axis, (size, step, dilation) in enumerate(zip(self.kernel, self.strides, self.dilations, strict=True), 2):
            starts = x.shape[axis] - dilation * (size - 1)
            first, *others = (aten.slice(x, axis, at * dilation, at * dilation + starts, step) for at in range(size))
            x = sum(others, first)
        return x


def _pool(kind: str, x: Tensor, kernel: Sequence[int], *settings: Any, suffix: str = "") -> Any:
    return getattr(aten, f"{kind}_pool{len(kernel)}d{suffix}")(x, kernel, *settings)


@rule("Conv")
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Any = None, **window: Any
) -> Tensor:
    own = _Window.of(x, weight.shape[2:], **window)
    pads = own.before if own.is_even else [0] * len(own.kernel)
    x = x if own.is_even else padded(x, own.before, own.after)
    return aten.convolution(x, weight, bias, own.strides, pads, own.dilations, False, [0] * len(pads), group)


@rule("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Tensor:
    own = _Window.of(x, weight.shape[2:], auto_pad="VALID" if auto_pad.startswith("SAME") else auto_pad, **window)
    zeros = [0] * len(own.kernel)
    extra = list(output_padding or zeros)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = list(output_shape or ())[-len(zeros) :] or [
            n * step for n, step in zip(x.shape[2:], own.strides, strict=True)
        ]
        axes = list(zip(x.shape[2:], own.strides, extra, own.reach, wanted, strict=True))
        totals = [step * (n - 1) + more + reach - size for n, step, more, reach, size in axes]
        own.share([larger(each, 0) for each in totals], auto_pad)
        extra = [more + larger(-each, 0) for more, each in zip(extra, totals, strict=True)]
    if own.is_even and all(
        isinstance(more, int) and more < step for more, step in zip(extra, own.strides, strict=True)
    ):
        return aten.convolution(x, weight, bias, own.strides, own.before, own.dilations, True, extra, group)
    whole = aten.convolution(x, weight, None, own.strides, zeros, own.dilations, True, zeros, group)
    cut = padded(whole, [-each for each in own.before], [a - b for a, b in zip(extra, own.after, strict=True)])
    return cut if bias is None else cut + bias.reshape(-1, *[1] * len(zeros))


@rule("MaxPool")
def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, outputs: Any, **window: Any) -> Any:
    own, wide = _Window.of(x, **window), x if x.is_floating_point() else x.float()
    ceil_mode = ceil_mode and not window.get("auto_pad", "").startswith("SAME")
    if own.suits_pooling and not any(outputs[1:]):
        return _pool("max", wide, own.kernel, own.strides, own.before, own.dilations, bool(ceil_mode)).to(x.dtype)
    after = [a + b for a, b in zip(own.after, own.overhang(x, ceil_mode), strict=True)]
    arguments = padded(wide, own.before, after, -torch.inf), own.kernel, own.strides, [0] * len(after), own.dilations
    if not any(outputs[1:]):
        return _pool("max", *arguments).to(x.dtype)
    repaired("its indices are counted as ONNX counts them")
    values, within = _pool("max", *arguments, suffix="_with_indices")
    order = [0, 1, *(reversed(range(2, x.dim())) if storage_order else range(2, x.dim()))]
    places = torch.arange(math.prod(x.shape)).reshape([x.shape[axis] for axis in order]).permute(order)
    places = padded(places, own.before, after).flatten(2)
    return values.to(x.dtype), places.gather(2, within.flatten(2)).reshape(within.shape)


@rule("AveragePool")
def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any) -> Tensor:
    own = _Window.of(x, **window)
    ceil_mode = ceil_mode and not window.get("auto_pad", "").startswith("SAME")
    if own.suits_pooling and set(own.dilations) == {1}:
        return _pool("avg", x, own.kernel, own.strides, own.before, bool(ceil_mode), bool(count_include_pad))
    repaired("written as a sum over its window, and a count")
    zeros, extra = [0] * len(own.kernel), own.overhang(x, ceil_mode)

    def sums(values: Tensor, fill: int) -> Tensor:
        return own.sums(padded(padded(values, own.before, own.after, fill), zeros, extra))

    ones = torch.full([1, 1, *x.shape[2:]], 1, dtype=widened(x).dtype)
    return (sums(widened(x), 0) / sums(ones, count_include_pad)).to(x.dtype)


@rule("LpPool")
def norm_pool(x: Tensor, *, p: int = 2, ceil_mode: int = 0, **window: Any) -> Tensor:
    own = _Window.of(x, **window)
    after = [a + b for a, b in zip(own.after, own.overhang(x, ceil_mode), strict=True)]
    return (own.sums(padded(widened(x).abs() ** p, own.before, after)) ** (1 / p)).to(x.dtype)
