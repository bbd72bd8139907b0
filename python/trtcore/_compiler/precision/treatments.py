"""Asks the C++ core for each node's treatment: the types in which it computes, and whether it is quantised."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name
from trtcore._spec.options import Options
from trtcore._spec.report import ComputedIn

BY_HAND = "keep_fp32 names it"
BY_SEARCH = "verify fails unless it keeps its precision"
# The values of `quantize` under which the outliers of a product's input are moved into its weights.
SMOOTHED = ("int8", "int4_weights")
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


def features_key(name: str) -> str:
    """Returns the key under which the peaks of a product's input are kept for each index of its last axis."""
    return f"{name}:features"


def choose_treatments(
    core: _C.Graph, options: Options, peaks: Mapping[int, float], casts: Mapping[int, Any], kept: Mapping[int, str]
) -> dict[int, str]:
    """Chooses the precision of each node in the C++ graph, and returns the pinned nodes with the reason for each.

    The nodes in `kept` are always pinned.
    """
    narrow, form = dtype_name(options.precision or torch.float32), getattr(_C.Format, str(options.quantize).upper())
    return dict(sorted({**_C.choose_treatments(core, narrow, form, peaks, casts, set(kept)), **kept}.items()))


def treated_dtype(core: _C.Graph, node: int, own: str) -> ComputedIn:
    """Returns the types that a node computes in. `own` is the dtype of its result in the model."""
    treatment = _C.treatment(core, node)
    dtype = treatment.narrow if own == "float32" else own
    if treatment.stored == _C.Stored.NONE:
        return ComputedIn(dtype)
    return ComputedIn(dtype, f"{treatment.stored.name.lower()} {'operands' if treatment.rounds_input else 'weights'}")
