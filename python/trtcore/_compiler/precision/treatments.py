"""Asks the core how each node is to compute."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import warn
from trtcore._spec.options import QUANTIZED_TYPES, Options
from trtcore._spec.report import ComputedIn

BY_HAND = "keep_fp32 names it"
BY_SEARCH = "verify fails unless it keeps its precision"
_LARGEST_HALF = torch.finfo(torch.float16).max
# A float16 convolution whose terms' magnitudes add up to this much on the examples is summed in float32.
LARGEST_HALF_SUM = _LARGEST_HALF / 16


def overflowing_sum(peak: float) -> str:
    """The reason for such a convolution's pin."""
    return f"the magnitudes of its terms add up to {peak:.3g}, and a sum in float16 ends at {_LARGEST_HALF:.0f}"


def peak_of(tensor: Any) -> float:
    """The largest finite magnitude, or 0 for anything but dense floats."""
    if not (isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel()):
        return 0
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return 0
    return float(tensor.abs().nan_to_num_(0, 0).max())


def is_telling(tensor: torch.Tensor) -> bool:
    """Whether an input looks like data rather than like a filler. One value in a vector may be a time step."""
    return bool(
        tensor.numel() and (tensor != (tensor.flatten()[0] if tensor.dim() > 1 and tensor.numel() > 1 else 0)).any()
    )


def telling_key(name: str) -> str:
    """The name under which peaks hold 1 for an input that was ever telling, and else 0."""
    return f"{name}:telling"


def choose_treatments(
    core: Any,
    options: Options,
    peaks: Mapping[int, float],
    casts: Mapping[int, Any],
    kept: Mapping[int, str],
    telling: Mapping[int, bool] | None = None,
) -> dict[int, str]:
    """The nodes that are pinned, those in `kept` among them, with the reasons.

    `telling` says of each input whether calibration ever gave it a tensor that `is_telling`.
    """
    narrow, quantized = (
        dtype_name(options.precision or torch.float32),
        QUANTIZED_TYPES.get(options.quantize or "", "other"),
    )
    found = _C.choose_treatments(core, narrow, quantized, peaks, casts, set(kept), telling or {})
    if blind := sum(reason == _C.UNCALIBRATED for reason in found.values()):
        warn(
            f"{blind} of the layers are not quantised to fp8, since blank inputs such as zeros give them no scale. "
            "Pass real inputs, as the examples or as calibration=[...]."
        )
    return dict(sorted({**found, **kept}.items()))


def treated_dtype(core: Any, node: int, own: str) -> ComputedIn:
    """The types that a node computes in, whose result has the dtype `own` in the model."""
    treatment = _C.treatment(core, node)
    dtype = treatment.narrow if own == "float32" else own
    if not treatment.weight:
        return ComputedIn(dtype)
    return ComputedIn(dtype, "float8 operands" if treatment.activation else "int8 weights")
