"""The rule for Resize. PyTorch's operators serve where they sample as ONNX does. Otherwise each axis is gathered."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.pointwise import shape_from
from trtcore._frontends.onnx.operators.rules import along, axes_of, is_given, repaired, rule, scalar, widened
from trtcore._frontends.onnx.tracing.sizes import Size, is_equal, is_sure
from trtcore._frontends.onnx.tracing.tracer import current, is_traced

aten = torch.ops.aten
# ONNX Runtime treats a position this near to the middle between two elements as a tie.
_TIE = 1e-6
_CENTRED = ("half_pixel", "pytorch_half_pixel")
# With a whole factor, these coordinate and rounding modes repeat every element equally often.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((each, f"round_prefer_{side}") for each in _CENTRED for side in ("floor", "ceil")),
}
_INTERPOLATIONS = {
    ("linear", 3): aten.upsample_linear1d,
    ("linear", 4): aten.upsample_bilinear2d,
    ("linear", 5): aten.upsample_trilinear3d,
    ("cubic", 4): aten.upsample_bicubic2d,
}


@dataclasses.dataclass
class _Stretch:
    """The resizing of one axis. `is_ratio` says that the scale is the ratio of the sizes, and `region` is a crop."""

    axis: int
    before: Size
    after: Size
    scale: Tensor
    is_ratio: bool
    region: tuple[Tensor, Tensor] | None = None

    @property
    def factor(self) -> float | None:
        """The scale, if it is the same in every call."""
        for whole in (1, 2, 4, 8) if self.is_ratio else ():
            if is_equal(self.before * whole, self.after):
                return whole
        return None if is_traced(self.scale) else self.scale.item()


@dataclasses.dataclass
class _Sampling:
    """The attributes of a Resize that say how it samples."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0


@rule("Upsample")
def upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    scales = scales if isinstance(scales, Tensor) else torch.tensor(scales)
    sampling = _Sampling(mode.removeprefix("bi"), "asymmetric", "towards_input")
    return _resized(x, _by_scales(x, list(range(x.dim())), scales), sampling)


@rule("Resize")
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: Any = None,
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
    **attributes: Any,
) -> Tensor:
    if opset < 11:
        return upsample(x, roi, **attributes)
    sampling, chosen = _Sampling(**attributes), axes_of(axes, x.dim()) or list(range(x.dim()))
    if is_given(sizes):
        stretches = _by_sizes(x, chosen, shape_from(sizes), keep_aspect_ratio_policy)
    else:
        stretches = _by_scales(x, chosen, scales)
    if sampling.coordinate_transformation_mode == "tf_crop_and_resize" and is_given(roi):
        roi = _settled(roi).float()
        for at, each in enumerate(stretches):
            start, end = roi[at], roi[at + len(chosen)]
            if is_traced(roi) or each.factor != 1 or (start.item(), end.item()) != (0, 1):
                each.region = start, end
    return _resized(x, stretches, sampling)


def _settled(tensor: Tensor) -> Tensor:
    known = current().constant(tensor)
    return tensor if known is None else known


def _by_scales(x: Tensor, axes: list[int], scales: Tensor) -> list[_Stretch]:
    scales, stretches = _settled(scales), []
    for at, axis in enumerate(axes):
        before, scale = x.shape[axis], scales[at]
        # Scales that are put together from shapes often hold a 1 for the batch.
        if is_traced(scale) and isinstance(known := current().elements.sizes(scale, read=False)[0], float):
            scale = torch.tensor(known)
        factor = math.nan if is_traced(scale) else float(scale)
        if factor.is_integer():
            after = before * int(factor)
        else:
            (after,) = shape_from((scalar(before, torch.float32) * scale).floor().long())
        is_ratio = factor.is_integer() or (isinstance(before, int) and (factor * before).is_integer())
        stretches.append(_Stretch(axis, before, after, scale, is_ratio))
    return stretches


def _by_sizes(x: Tensor, axes: list[int], sizes: list[Size], policy: str) -> list[_Stretch]:
    stretches = [
        _Stretch(axis, x.shape[axis], after, scalar(after, torch.float32) / scalar(x.shape[axis], torch.float32), True)
        for axis, after in zip(axes, sizes, strict=True)
    ]
    if policy != "stretch":
        scales = torch.stack([each.scale for each in stretches])
        scale = scales.amin(0) if policy == "not_larger" else scales.amax(0)
        for each in stretches:
            (each.after,) = shape_from((scale * scalar(each.before, torch.float32) + 0.5).floor().long())
            each.scale, each.is_ratio = scale, False
    return stretches


def _resized(x: Tensor, stretches: list[_Stretch], how: _Sampling) -> Tensor:
    if not (stretches := [each for each in stretches if each.factor != 1 or each.region]):
        return x
    if (native := _native(x, stretches, how)) is not None:
        return native
    repaired("sampled one axis at a time, as ONNX defines it")
    result, outside = x if how.mode == "nearest" else widened(x), None
    for each in stretches:
        source = _source(each, how.coordinate_transformation_mode)
        result = (_nearest if how.mode == "nearest" else _interpolated)(result, each, source, how)
        if each.region:
            beyond = along((source < 0) | (source > each.before - 1), each.axis, x.dim())
            outside = beyond if outside is None else outside | beyond
    if outside is not None:
        result = result.masked_fill(outside, how.extrapolation_value)
    if how.mode != "nearest" and not x.is_floating_point():
        limits = torch.iinfo(x.dtype)
        # ONNX Runtime truncates, except with antialiasing.
        result = (result.round() if how.antialias else result).clamp(limits.min, limits.max)
    return result.to(x.dtype)


def _native(x: Tensor, stretches: list[_Stretch], how: _Sampling) -> Tensor | None:
    """Returns the result of PyTorch's own operator, if that samples at the same places."""
    coordinates = how.coordinate_transformation_mode
    if not (3 <= x.dim() <= 5 and x.is_floating_point() and all(x.axis >= 2 and x.is_ratio for x in stretches)):
        return None
    shape = [next((each.after for each in stretches if each.axis == axis), x.shape[axis]) for axis in range(2, x.dim())]
    if how.mode == "nearest":
        rounding = "floor" if how.nearest_mode == "towards_input" else how.nearest_mode
        # PyTorch multiplies by the step, which must not be rounded down.
        factors = [each.factor or 0.5 for each in stretches]
        is_whole = all(float(each).is_integer() and float(np.float32(1 / each)) * each >= 1 for each in factors)
        repeats = is_whole and (coordinates, rounding) in _REPEATING
        return getattr(aten, f"upsample_nearest{len(shape)}d").default(x, shape) if repeats else None
    is_plain = not (how.antialias or how.exclude_outside) and (how.mode == "linear" or how.cubic_coeff_a == -0.75)
    is_single = coordinates == "pytorch_half_pixel" and not all(is_sure(each.after > 1) for each in stretches)
    if is_plain and not is_single and coordinates in (*_CENTRED, "align_corners"):
        interpolate = _INTERPOLATIONS.get((how.mode, x.dim()))
        return None if interpolate is None else interpolate.default(x, shape, coordinates == "align_corners")
    return None


def _source(stretch: _Stretch, coordinates: str) -> Tensor:
    """Returns the position of each sample in the input.

    The last bit decides ties, so this computes in the same steps as ONNX Runtime, in float32.
    """
    sample, scale = torch.arange(stretch.after).float(), stretch.scale
    before, after = scalar(stretch.before, torch.float32), scalar(stretch.after, torch.float32)
    gaps = (after - 1).clamp(min=1)
    if stretch.region:
        start, end = stretch.region
        spread = start * (before - 1) + sample * (end - start) * (before - 1) / gaps
        return torch.where(after > 1, spread, (start + end) * 0.5 * (before - 1))
    centred = (sample + 0.5) / scale - 0.5
    match coordinates:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / (scale * before)) + (sample + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return centred.masked_fill(after <= 1, 0)
        case "asymmetric":
            return sample / scale
        case "tf_half_pixel_for_nn":
            return torch.where(scale == 1, sample, (sample + 0.5) / scale)
        case _:
            return sample * (before - 1) / gaps


def _nearest(x: Tensor, stretch: _Stretch, source: Tensor, how: _Sampling) -> Tensor:
    below = source.floor()
    goes_up = {
        "floor": source < below,
        "ceil": source > below,
        "round_prefer_floor": source - below - 0.5 >= _TIE,
        "round_prefer_ceil": source - below - 0.5 > -_TIE,
        "towards_input": (source > below) & (stretch.scale < 1),
    }[how.nearest_mode]
    return x.index_select(stretch.axis, (below.long() + goes_up.long()).clamp(0, stretch.before - 1))


def _interpolated(x: Tensor, stretch: _Stretch, source: Tensor, how: _Sampling) -> Tensor:
    radius = 1 if how.mode == "linear" else 2
    # Antialiasing widens the filter as the image shrinks.
    narrowing = stretch.scale.clamp(max=1) if how.antialias else torch.ones(())
    (reach,) = shape_from((radius / narrowing).ceil().long())
    column = source.unsqueeze(1)
    places = column.floor().long() + (torch.arange(2 * reach) + (1 - reach))
    distance = (places.float() - column).abs() * narrowing
    weights = (1 - distance).clamp(min=0) if radius == 1 else _cubic(distance, how.cubic_coeff_a)
    inside = places.clamp(0, stretch.before - 1)
    if how.exclude_outside:
        weights = weights.masked_fill(inside != places, 0)
    if how.exclude_outside or how.antialias:
        weights = weights / weights.sum(1, True)
    weights = weights.reshape([*weights.shape, *[1] * (x.dim() - stretch.axis - 1)]).to(x.dtype)
    return (aten.index(x, [*[None] * stretch.axis, inside]) * weights).sum(stretch.axis + 1)


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return torch.where(distance < 1, near, far.masked_fill(distance >= 2, 0))
