"""Rules for the operators that end a detector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import harmless, is_given, padded, repaired, rule, widened
from trtcore._frontends.onnx.tracing.sizes import is_equal, is_sure
from trtcore._frontends.onnx.tracing.tracer import current
from trtcore._runtime.onnx_operators import suppress

aten = torch.ops.aten


def _corners(boxes: Tensor, is_centred: Any) -> Tensor:
    """Returns boxes as their lower corner and their upper one."""
    a, b = boxes.float().split(2, -1)
    return torch.cat([a - b / 2, a + b / 2] if is_centred else [torch.minimum(a, b), torch.maximum(a, b)], -1)


def _suppressed(boxes: Tensor, scores: Tensor, *limits: Tensor) -> Tensor:
    tracer, arguments = current(), (boxes, scores.float(), *(each.reshape(()) for each in limits))
    return tracer.record(suppress, arguments, {}, tracer.blank([tracer.size_from_data(), 3], torch.int64))


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Any = None,
    overlap: Any = None,
    least: Any = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    given = zip((most, overlap, least), (0, 0.0, -torch.inf), strict=True)
    limits = (each if is_given(each) else torch.tensor(default) for each, default in given)
    return _suppressed(_corners(boxes, center_point_box), scores, *limits)


@rule("EfficientNMS_TRT")
@rule("EfficientNMS_TRT", domain="TRT")
@rule("EfficientNMS_TRT", domain="trt.plugins")
@rule("EfficientNMS_TRT", domain="trt")
def efficient_suppression(
    boxes: Tensor,
    scores: Tensor,
    anchors: Tensor | None = None,
    *,
    max_output_boxes: int,
    iou_threshold: float,
    score_threshold: float,
    background_class: Any = -1,
    box_coding: int = 0,
    score_activation: int = 0,
    class_agnostic: int = 0,
    plugin_version: str = "1",
    plugin_namespace: str = "",
) -> tuple[Tensor, ...]:
    """TensorRT's plugin. It gives the count of the best boxes, and those with their scores and classes, then zeros."""
    repaired("written as non-maximum suppression and a choice of the best boxes")
    (batch, count, classes), dtype = scores.shape, boxes.dtype
    boxes = boxes.float().reshape(batch, count, -1, 4)
    if anchors is not None:
        boxes = _decoded(boxes, anchors.float().reshape(anchors.shape[0], count, 1, 4), box_coding)
    boxes = _corners(boxes, box_coding).expand(batch, count, classes, 4)
    scores = scores.float().sigmoid() if score_activation else scores.float()
    scores = scores.masked_fill(torch.arange(classes) == int(np.ravel(background_class)[0]), -torch.inf)
    # Each class is a group of its own, unless all compete. The plugin's limits are inclusive.
    order, groups = ((0, 1, 2), batch) if class_agnostic else ((0, 2, 1), batch * classes)
    boxes, scores = boxes.permute(*order, 3).reshape(groups, -1, 4), scores.permute(order).reshape(groups, 1, -1)
    limits = (
        torch.tensor(float(np.nextafter(np.float32(x), np.float32(-np.inf)))) for x in (iou_threshold, score_threshold)
    )
    kept = _suppressed(boxes, scores, torch.tensor(max_output_boxes), *limits)
    is_kept = aten.index_put(torch.full(scores.shape, False), list(kept.unbind(1)), torch.tensor(True))
    left = scores.masked_fill(~is_kept, -torch.inf).reshape(batch, -1)
    best, places = padded(
        left, [0], [0 if is_sure(left.shape[1] >= max_output_boxes) else max_output_boxes], -torch.inf
    ).topk(max_output_boxes)
    is_missing, places = best == -torch.inf, places.clamp(max=count * classes - 1)
    chosen = boxes.reshape(batch, -1, 4).gather(1, places.unsqueeze(2).expand(-1, -1, 4))
    return (
        (~is_missing).long().sum(1, True).int(),
        chosen.masked_fill(is_missing.unsqueeze(2), 0).to(dtype),
        best.masked_fill(is_missing, 0).to(dtype),
        (places % classes if class_agnostic else places // count).masked_fill(is_missing, 0).int(),
    )


def _decoded(offsets: Tensor, anchors: Tensor, is_centred: int) -> Tensor:
    if not is_centred:
        return _corners(offsets, False) + _corners(anchors, False)
    (shift, growth), (centre, size) = offsets.split(2, -1), anchors.split(2, -1)
    return torch.cat([shift * size + centre, growth.exp() * size], -1)


@rule("RoiAlign")
def align_regions(
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
    opset: int,
) -> Tensor:
    if mode != "avg" or sampling_ratio <= 0:
        raise NotImplementedError("trtcore aligns regions only by averaging a fixed number of samples")
    repaired("written as a sampling of the image, and an average")
    is_centred = coordinate_transformation_mode == "half_pixel" or (opset >= 16 and not coordinate_transformation_mode)
    (batch, channels, height, width), count = x.shape, regions.shape[0]
    ends = (widened(regions) * spatial_scale - 0.5 * is_centred).reshape(count, 4, 1).unbind(1)

    def samples(start: Tensor, end: Tensor, bins: int, size: Any) -> tuple[Tensor, Tensor]:
        span = end - start if is_centred else (end - start).clamp(min=1)
        places = start + span * ((torch.arange(bins * sampling_ratio) + 0.5) / (bins * sampling_ratio))
        return places.clamp(0, size - 1), (places < -1) | (places > size)

    (columns, beside), (rows, beyond) = (
        samples(ends[0], ends[2], output_width, width),
        samples(ends[1], ends[3], output_height, height),
    )
    current().require((images >= 0) & (images < batch), "an index is out of range.")
    # The images are sampled as one, each below the last. A sample outside its image moves outside them all.
    rows = rows if is_equal(batch, 1) else rows + harmless(images, 0).unsqueeze(1) * height
    across = ((columns * 2 + 1) / width - 1).masked_fill(beside, -4).unsqueeze(1)
    down = ((rows * 2 + 1) / (batch * height) - 1).masked_fill(beyond, -4).unsqueeze(2)
    shape = [count, down.shape[1], across.shape[2]]
    grid = torch.stack([across.expand(shape), down.expand(shape)], 3).reshape(1, count, shape[1] * shape[2], 2)
    image = widened(x).transpose(0, 1).reshape(1, channels, batch * height, width)
    found = aten.grid_sampler_2d(image, grid, 0, 0, False)
    bins = found.reshape(channels, count, output_height, sampling_ratio, output_width, sampling_ratio)
    return bins.mean([3, 5]).transpose(0, 1).to(x.dtype)
