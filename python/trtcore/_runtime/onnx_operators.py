"""The two operators that a translated ONNX model may call besides PyTorch's. Both are written in Python."""

import base64
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._base.dtypes import torch_dtype
from trtcore._base.onnx_extra import require_onnx
from trtcore._engines.network import OnnxNetwork

_library = torch.library.Library("trtcore", "FRAGMENT")
_library.define("run_onnx(str model, Tensor[] inputs, str results, Device device) -> Tensor[]")
_library.define("suppress(Tensor boxes, Tensor scores, Tensor most, Tensor overlap, Tensor least) -> Tensor")
run_onnx, suppress = torch.ops.trtcore.run_onnx.default, torch.ops.trtcore.suppress.default
# Suppression compares at most about this many pairs of boxes at once.
_MOST_PAIRS = 1 << 22


@functools.lru_cache(maxsize=256)
def session_for(model: str) -> Any:
    """Returns the session for a ModelProto in base64."""
    require_onnx()
    from trtcore._runtime.drivers.onnx_runtime import Session

    return Session(OnnxNetwork(base64.b64decode(model), [], [], {}))


def _run_onnx(model: str, inputs: Sequence[Tensor], results: str, device: torch.device) -> list[Tensor]:
    return [each.to(device) for each in session_for(model).run([each.cpu() for each in inputs])]


def _fake_run_onnx(model: str, inputs: Sequence[Tensor], results: str, device: torch.device) -> list[Tensor]:
    """`results` is JSON with the dtype and the shape of each result, where a size that may change is null."""
    fresh = torch.library.get_ctx().new_dynamic_size
    return [
        torch.empty([fresh() if size is None else size for size in shape], dtype=torch_dtype(dtype), device=device)
        for dtype, shape in json.loads(results)
    ]


def _suppress(boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor) -> Tensor:
    """Returns the batch, class and number of each box that non-maximum suppression keeps, as ONNX orders them.

    `boxes` is (batch, count, 4) with the lower corner first, and `scores` is (batch, classes, count). All classes are
    worked on together, a block of boxes at a time, on the tensors' own device.
    """
    ranked, order = scores.flatten(0, 1).sort(dim=1, descending=True, stable=True)
    (groups, count), classes, candidates = ranked.shape, scores.shape[1], ranked > least
    batches = torch.arange(groups, device=boxes.device).unsqueeze(1) // max(classes, 1)
    kept, earlier = torch.zeros_like(candidates), boxes.new_zeros(groups, 0, 4)
    longest = int((candidates.any(0) * torch.arange(1, count + 1, device=boxes.device)).max()) if ranked.numel() else 0
    step = max(math.isqrt(_MOST_PAIRS // max(groups, 1)), 32)
    for start in range(0, longest, step):
        part = slice(start, min(start + step, longest))
        block = boxes[batches, order[:, part]]
        kept[:, part] = _unsuppressed(block, candidates[:, part] & ~_overlaps(earlier, block, overlap).any(1), overlap)
        if part.stop == longest or bool(((counts := kept.sum(1)) >= most).all()):
            break
        # An empty box, which overlaps nothing, fills the rows that have kept fewer.
        is_kept, places = (x[:, : int(counts.max())] for x in kept.byte().sort(dim=1, descending=True, stable=True))
        earlier = boxes[batches, order.gather(1, places)] * is_kept.unsqueeze(2)
    group, rank = (kept & (kept.cumsum(1) <= most)).nonzero().unbind(1)
    return torch.stack([group // max(classes, 1), group % max(classes, 1), order[group, rank]], 1)


def _overlaps(a: Tensor, b: Tensor, limit: Tensor) -> Tensor:
    """Returns, for each pair of boxes in each group, whether their intersection over union is above the limit."""
    a, b = a.unsqueeze(2), b.unsqueeze(1)
    shared = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0).prod(-1)
    return shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared) > limit


def _unsuppressed(boxes: Tensor, candidates: Tensor, limit: Tensor) -> Tensor:
    """Returns the candidates that no earlier kept box overlaps.

    Each round settles at least one more box, and a few rounds usually settle all.
    """
    hides, kept = _overlaps(boxes, boxes, limit).triu(1), candidates
    while not torch.equal(kept, following := candidates & ~(hides & kept.unsqueeze(2)).any(1)):
        kept = following
    return kept


def _fake_suppress(boxes: Tensor, *_: Tensor) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), 3, dtype=torch.int64)


_library.impl("run_onnx", _run_onnx, "CompositeExplicitAutograd")
_library.impl("suppress", _suppress, "CompositeExplicitAutograd")
torch.library.register_fake(run_onnx, _fake_run_onnx, lib=_library)
torch.library.register_fake(suppress, _fake_suppress, lib=_library)
for _name in ("run_onnx", "suppress"):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
