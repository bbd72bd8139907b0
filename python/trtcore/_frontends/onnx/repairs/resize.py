"""Repairs Resize. TensorRT's layer is kept where it samples as ONNX does; otherwise each axis is gathered in turn."""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr, Size

_CROP = "tf_crop_and_resize"
# ONNX Runtime treats a position this near to the middle between two elements as a tie.
_TIE = 1e-6
_LAYER_COORDINATES = {"half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"}
# With a whole factor, these coordinate and rounding modes repeat every element equally often.
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((each, f"round_prefer_{side}") for each in ("half_pixel", "pytorch_half_pixel") for side in ("floor", "ceil")),
}


@dataclasses.dataclass
class _Stretch:
    """The resizing of one axis.

    `factor` is the scale if it is known when compiling. `region` is the start and the end of a crop.
    """

    axis: int
    before: Size
    after: Size
    scale: Expr
    factor: float | None
    region: tuple[Expr, Expr] | None = None

    @property
    def follows_sizes(self) -> bool:
        """Whether the scale is the ratio of the sizes, by which TensorRT samples."""
        if self.factor is None:
            return False
        return (self.factor * self.before if isinstance(self.before, int) else self.factor).is_integer()


@rule("Resize", change="sampled in a form that TensorRT computes as ONNX does")
def resize(site: Site) -> Replacement:
    x, mode, stretches = site[0], site.attribute("mode", "nearest"), _stretches(site)
    if mode != "nearest" and _suits_layer(site, stretches):
        return None
    if mode == "nearest" and _repeats(site, stretches):
        if (_coordinates(site), _rounding(site)) == ("asymmetric", "floor") and not site.attribute("axes"):
            return None
        factors = {each.axis: each.factor for each in stretches}
        scales = site.constant([factors.get(axis, 1) for axis in range(x.rank)], T.FLOAT)
        return site.Resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")

    result, outside = x if mode == "nearest" else x.widened(), None
    for stretch in stretches:
        source = _source(site, stretch)
        sample = _nearest if mode == "nearest" else _interpolated
        result = sample(site, result, stretch, source)
        if stretch.region:
            beyond = (source < 0) | (source > site.scalar(stretch.before - 1, T.FLOAT))
            beyond = site.Reshape(beyond, [-1] + [1] * (x.rank - stretch.axis - 1))
            outside = beyond if outside is None else outside | beyond
    if outside is not None:
        result = site.Where(outside, site.attribute("extrapolation_value", 0.0), result)
    if mode != "nearest" and not x.is_float:
        # ONNX Runtime truncates, except with antialiasing.
        result = site.Round(result) if site.attribute("antialias") else result
        result = site.Clip(result, x.dtype.min, x.dtype.max)
    return result.cast(x.dtype)


def _coordinates(site: Site) -> str:
    return site.attribute("coordinate_transformation_mode", "half_pixel")


def _rounding(site: Site) -> str:
    return "floor" if site.node.meta.get("before_opset_11") else site.attribute("nearest_mode", "round_prefer_floor")


def _given(site: Site, index: int) -> Expr | None:
    """Returns an optional input, or None if it is missing or empty, which is how opset 11 leaves one out."""
    given = site.optional(index)
    return None if given is None or given.value.shape == ir.Shape([0]) else given


def _suits_layer(site: Site, stretches: list[_Stretch]) -> bool:
    plain = not any(site.attribute(name) for name in ("antialias", "exclude_outside", "axes"))
    by_sizes = _given(site, 3) is not None and site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    innermost = site[0].rank - (3 if site.attribute("mode") == "linear" else 2)
    return (
        plain
        and site[0].is_float
        and not site.refused
        and _coordinates(site) in _LAYER_COORDINATES
        and all((by_sizes or each.follows_sizes) and each.axis >= innermost and each.after != 1 for each in stretches)
    )


def _repeats(site: Site, stretches: list[_Stretch]) -> bool:
    def is_whole(factor: float | None) -> bool:
        # TensorRT multiplies by the step, which must not be rounded down.
        return factor is not None and factor.is_integer() and float(np.float32(1 / factor)) * factor >= 1

    repeating = (_coordinates(site), _rounding(site)) in _REPEATING
    return repeating and site[0].is_float and not site.refused and all(is_whole(each.factor) for each in stretches)


def _stretches(site: Site) -> list[_Stretch]:
    """Returns the resizing of each axis that may change."""
    x, sizes = site[0], _given(site, 3)
    axes = [axis % x.rank for axis in site.attribute("axes") or range(x.rank)]
    stretches = _by_scales(site, axes) if sizes is None else _by_sizes(site, axes, sizes)
    if _coordinates(site) == _CROP and (roi := _given(site, 1)) is not None:
        for index, stretch in enumerate(stretches):
            ends = [index, index + len(axes)]
            if roi.array is None or stretch.factor != 1 or roi.array[ends].tolist() != [0, 1]:
                start, end = (site.Gather(roi.cast(T.FLOAT), site.constant(at)) for at in ends)
                stretch.region = start, end
    return [each for each in stretches if each.factor != 1 or each.region]


def _by_scales(site: Site, axes: list[int]) -> list[_Stretch]:
    scales, stretches = site[2], []
    for index, axis in enumerate(axes):
        before, scale = site[0].size(axis), site.Gather(scales, site.constant(index))
        factor = None if scales.array is None else float(scales.array[index])
        if factor is not None and isinstance(before, int):
            after: Size = int(np.float32(factor) * np.float32(before))
        elif factor is not None and factor.is_integer():
            after = before * int(factor)
        else:
            after = site.Floor(site.scalar(before, T.FLOAT) * scale).cast(T.INT64)
        stretches.append(_Stretch(axis, before, after, scale, factor))
    return stretches


def _by_sizes(site: Site, axes: list[int], sizes: Expr) -> list[_Stretch]:
    x, stretches = site[0], []
    assert x.value.shape is not None
    for index, (axis, entry) in enumerate(zip(axes, _entries(sizes.value) or [None] * len(axes), strict=True)):
        before, after = x.size(axis), entry if isinstance(entry, int) else site.Gather(sizes, index)
        factor = after / before if isinstance(after, int) and isinstance(before, int) and before else None
        is_same = entry is not None and entry == _identity(x.value, axis)
        scale = site.scalar(after, T.FLOAT) / site.scalar(before, T.FLOAT)
        stretches.append(_Stretch(axis, before, after, scale, 1.0 if is_same else factor))
    if (policy := site.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
        scale = site.op("Min" if policy == "not_larger" else "Max", *(each.scale for each in stretches))
        for each in stretches:
            each.after = site.Floor(scale * site.scalar(each.before, T.FLOAT) + 0.5).cast(T.INT64)
            each.scale, each.factor = scale, None
    return stretches


def _identity(value: ir.Value, axis: int) -> Any:
    """Returns a key for the size of an axis. Two sizes with equal keys are known to be equal."""
    assert value.shape is not None
    size = value.shape[axis]
    return size if isinstance(size, int) else size.value or (value, axis)


def _entries(vector: ir.Value | None) -> list[Any] | None:
    """Returns the `_identity` of each size in a vector that was put together from shapes, or None where unknown."""
    if vector is None or vector.shape is None or not vector.shape.is_static():
        return None
    if vector.const_value is not None:
        return vector.const_value.numpy().reshape(-1).tolist()
    unknown: list[Any] = [None] * int(np.prod(vector.shape.numpy()))
    if (node := vector.producer()) is None or not node.inputs or (first := node.inputs[0]) is None:
        return unknown
    if node.op_type == "Shape" and first.shape is not None:
        axes = range(len(first.shape))[node.attributes.get_int("start") : node.attributes.get_int("end")]
        return [_identity(first, axis) for axis in axes]
    parts = [_entries(each) for each in node.inputs]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts):
        return unknown
    if node.op_type in ("Concat", "Cast") and first.dtype in (T.INT32, T.INT64):
        return [entry for part in known for entry in part]
    if node.op_type in ("Unsqueeze", "Squeeze", "Reshape"):
        return known[0]
    if len(first.shape or ()) == 1 and all(isinstance(entry, int) for part in known[1:] for entry in part):
        if node.op_type == "Gather":
            return [known[0][at] for at in known[1]]
        if node.op_type == "Slice":
            return known[0][known[1][0] : known[2][0] : known[4][0] if len(known) > 4 else 1]
    return unknown


def _source(site: Site, stretch: _Stretch) -> Expr:
    """Returns the position of each sample in the input.

    The last bit decides ties, so this computes in the same steps as ONNX Runtime, in float32.
    """
    sample, scale = site.iota(stretch.after).cast(T.FLOAT), stretch.scale
    before, after = site.scalar(stretch.before, T.FLOAT), site.scalar(stretch.after, T.FLOAT)
    gaps = site.Max(after - 1, 1)
    if stretch.region:
        start, end = stretch.region
        spread = start * (before - 1) + sample * (end - start) * (before - 1) / gaps
        return site.Where(after > 1, spread, (start + end) * 0.5 * (before - 1))
    centred = (sample + 0.5) / scale - 0.5
    match _coordinates(site):
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return before / 2 * (1 - after / (scale * before)) + (sample + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return site.Where(after > 1, centred, 0)
        case "asymmetric":
            return sample / scale
        case "tf_half_pixel_for_nn":
            return site.Where(scale.equals(1), sample, (sample + 0.5) / scale)
        case _:
            return sample * (before - 1) / gaps


def _clamped(site: Site, places: Expr, stretch: _Stretch) -> Expr:
    return site.Min(site.Max(places, 0), stretch.before - 1)


def _nearest(site: Site, x: Expr, stretch: _Stretch, source: Expr) -> Expr:
    below, rounding = site.Floor(source), _rounding(site)
    goes_up = {
        "floor": source < below,
        "ceil": source > below,
        "round_prefer_floor": ~(source - below - 0.5 < _TIE),
        "round_prefer_ceil": source - below - 0.5 > -_TIE,
    }[rounding]
    if site.node.meta.get("before_opset_11"):
        goes_up = (source > below) & (stretch.scale < 1)
    return site.Gather(x, _clamped(site, below.cast(T.INT64) + goes_up.cast(T.INT64), stretch), axis=stretch.axis)


def _interpolated(site: Site, x: Expr, stretch: _Stretch, source: Expr) -> Expr:
    radius = 1 if site.attribute("mode") == "linear" else 2
    # Antialiasing widens the filter as the image shrinks.
    narrowing = site.Min(stretch.scale, 1) if site.attribute("antialias") else site.constant(1, T.FLOAT)
    reach = site.Ceil(radius / narrowing).cast(T.INT64)
    column = site.Unsqueeze(source, [1])
    places = site.Floor(column).cast(T.INT64) + site.Range(1 - reach, reach + 1, 1)
    distance = site.Abs(places.cast(T.FLOAT) - column) * narrowing
    weights = site.Max(1 - distance, 0) if radius == 1 else _cubic(site, distance)
    inside = _clamped(site, places, stretch)
    if site.attribute("exclude_outside"):
        weights = site.Where(inside.equals(places), weights, 0)
    if site.attribute("exclude_outside") or site.attribute("antialias"):
        weights = weights / site.ReduceSum(weights, [1])
    weights = site.Reshape(weights, [0, -1] + [1] * (site[0].rank - stretch.axis - 1)).cast(x.dtype)
    return site.ReduceSum(site.Gather(x, inside, axis=stretch.axis) * weights, [stretch.axis + 1], keepdims=0)


def _cubic(site: Site, distance: Expr) -> Expr:
    sharpness = site.attribute("cubic_coeff_a", -0.75)
    near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
    return site.Where(distance < 1, near, site.Where(distance < 2, far, 0))
