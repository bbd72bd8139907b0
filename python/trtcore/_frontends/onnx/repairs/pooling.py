"""Repairs pooling that TensorRT's layer lacks or counts differently, by gathering windows one axis at a time."""

import dataclasses
from typing import Any

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr, lowest, volume

_GATHERED = "its windows are gathered"


@dataclasses.dataclass(frozen=True)
class _Windows:
    """The pooling windows along one axis.

    `places` has a row of positions for each window. The mask `inside` tells which of them lie in the input, and
    `padded` which lie in the input or its padding.
    """

    axis: int
    places: Expr
    inside: Expr
    padded: Expr

    def of(self, x: Expr, fill: float) -> Expr:
        """Gathers the windows of `x`, with `fill` at the positions outside it."""
        return x.writer.Where(self.inside, x.writer.Gather(x, self.places, axis=self.axis), fill)

    def reduced(self, op_type: str, windows: Expr) -> Expr:
        return windows.writer.op(op_type, windows, [self.axis + 1], keepdims=0)


@rule("MaxPool", change=_GATHERED)
def max_pool(site: Site) -> Replacement:
    if _suits_layer(site) and not site.needs(1):
        return None
    x, count = site[0], volume(site[0].shape)
    best = x if x.is_float else x.cast(T.INT32)
    places = site.Reshape(site.iota(count), x.shape)
    for windows in reversed(_windows(site)):
        candidates = windows.of(best, lowest(best.dtype))
        best = windows.reduced("ReduceMax", candidates)
        is_best = candidates.equals(site.Unsqueeze(best, [windows.axis + 1])) & windows.inside
        places = windows.reduced("ReduceMin", site.Where(is_best, windows.of(places, 0), count))
    if site.attribute("storage_order"):
        planes, turned = places, site.scalar(0)
        for size in reversed(x.shape[2:]):
            planes, turned = planes / size, turned * size + planes.remainder(size)
        places = planes * volume(x.shape[2:]) + turned
    return best.cast(x.dtype), places


@rule("AveragePool", change=_GATHERED)
def average_pool(site: Site) -> Replacement:
    counts_padding = site.attribute("count_include_pad", 0)
    # TensorRT merges two averages of one tensor even if only one of them counts the padding.
    others = [node for node in site[0].value.consumers() if node.op_type == "AveragePool"]
    has_twin = not counts_padding and any(node.attributes.get_int("count_include_pad") for node in others)
    if _suits_layer(site) and not site.attribute("ceil_mode") and not has_twin:
        return None
    mean = site[0].widened()
    for windows in _windows(site):
        counted = (windows.padded if counts_padding else windows.inside).cast(mean.dtype)
        mean = windows.reduced("ReduceSum", windows.of(mean, 0)) / site.ReduceSum(counted, [1], keepdims=0)
    return mean.cast(site[0].dtype)


@rule("LpPool", change=_GATHERED)
def norm_pool(site: Site) -> Replacement:
    power = site.attribute("p", 2)
    total = site.Pow(site.Abs(site[0].widened()), power)
    for windows in _windows(site):
        total = windows.reduced("ReduceSum", windows.of(total, 0))
    return site.Pow(total, 1 / power).cast(site[0].dtype)


@rule("MaxUnpool", change="written as a scatter")
def max_unpool(site: Site) -> Replacement:
    if site.optional(2) is not None:
        return None
    x = site[0]
    axes = zip(x.shape[2:], _geometry(site), strict=True)
    shape = x.shape[:2] + [(size - 1) * stride + kernel - sum(pads) for size, (kernel, stride, _, *pads) in axes]
    blank = site.full([volume(shape)], 0, x.dtype)
    return site.Reshape(site.ScatterElements(blank, site.Reshape(site[1], [-1]), site.Reshape(x, [-1])), shape)


def _geometry(site: Site) -> list[tuple[int, int, int, int, int]]:
    """Returns, for each axis, the window size, the stride, the dilation, and the padding before and after."""
    kernel = site.attribute("kernel_shape")
    axes, pads = len(kernel), site.attribute("pads") or [0] * 2 * len(kernel)
    strides, dilations = (site.attribute(name) or [1] * axes for name in ("strides", "dilations"))
    return list(zip(kernel, strides, dilations, pads[:axes], pads[axes:], strict=True))


def _suits_layer(site: Site) -> bool:
    # In ceil mode TensorRT keeps a last window that starts in the padding, and ONNX drops it.
    return (
        site[0].is_float
        and not site.refused
        and all(
            dilation == 1 and (not site.attribute("ceil_mode") or after + stride <= kernel)
            for kernel, stride, dilation, _, after in _geometry(site)
        )
    )


def _windows(site: Site) -> list[_Windows]:
    x, automatic, found = site[0], site.attribute("auto_pad", "NOTSET"), []
    for axis, (kernel, stride, dilation, *pads) in enumerate(_geometry(site), start=2):
        length, span = site.scalar(x.size(axis)), (kernel - 1) * dilation + 1
        before: Any
        after: Any
        before, after = (0, 0) if automatic == "VALID" else pads
        if automatic.startswith("SAME"):
            total = site.Max((length - 1) / stride * stride + span - length, 0)
            before = (total + int(automatic == "SAME_LOWER")) / 2
            after = total - before
        room = length + before + after - span
        count = room / stride + 1
        if site.attribute("ceil_mode"):
            count = site.Min((room + (stride - 1)) / stride, (length + before - 1) / stride) + 1
        places = site.iota(count, 0, 2) * stride + site.iota(kernel) * dilation - before
        inside = site.Min(site.Max(places, 0), length - 1)
        trailing = [0, 0] + [1] * (x.rank - axis - 1)
        masks = (site.Reshape(mask, trailing) for mask in (inside.equals(places), places < length + after))
        found.append(_Windows(axis, inside, *masks))
    return found
