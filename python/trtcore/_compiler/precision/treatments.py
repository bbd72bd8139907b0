"""Asks the C++ core for each node's treatment: the types in which it computes, and whether it is quantised."""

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
# A float16 convolution accumulates in float32 if, on the examples, the magnitudes of its terms add up to this much.
LARGEST_HALF_SUM = _LARGEST_HALF / 16


def overflowing_sum(peak: float) -> str:
    """Returns the reason, for the report, why a convolution whose terms add up to `peak` is pinned."""
    return f"the magnitudes of its terms add up to {peak:.3g}, and a sum in float16 ends at {_LARGEST_HALF:.0f}"


def peak_of(tensor: Any) -> float:
    """Returns the largest finite magnitude in a tensor, or 0 for anything but a dense float tensor."""
    if not (isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and tensor.numel()):
        return 0
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return 0
    return float(tensor.abs().nan_to_num_(0, 0).max())


def is_telling(tensor: torch.Tensor) -> bool:
    """Says whether an input looks like real data rather than a filler such as zeros.

    A vector or scalar may hold one value throughout, as a time step does, provided that the value is not 0.
    """
    return bool(
        tensor.numel() and (tensor != (tensor.flatten()[0] if tensor.dim() > 1 and tensor.numel() > 1 else 0)).any()
    )


def telling_key(name: str) -> str:
    """Returns the key under which the peaks hold 1 if this input ever looked like real data, and 0 otherwise."""
    return f"{name}:telling"


def choose_treatments(
    core: _C.Graph,
    options: Options,
    peaks: Mapping[int, float],
    casts: Mapping[int, Any],
    kept: Mapping[int, str],
    telling: Mapping[int, bool] | None = None,
) -> dict[int, str]:
    """Chooses the precision of each node in the C++ graph, and returns the pinned nodes with the reason for each.

    The nodes in `kept` are always pinned. `telling` says for each input whether calibration ever gave it real data, as
    `is_telling` decides.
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


def treated_dtype(core: _C.Graph, node: int, own: str) -> ComputedIn:
    """Returns the types that a node computes in. `own` is the dtype of its result in the model."""
    treatment = _C.treatment(core, node)
    dtype = treatment.narrow if own == "float32" else own
    if not treatment.weight:
        return ComputedIn(dtype)
    return ComputedIn(dtype, "float8 operands" if treatment.activation else "int8 weights")
