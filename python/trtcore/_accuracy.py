"""Decides whether a result is as near to the original model's as rounding allows."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import torch

from trtcore._errors import AccuracyError

# For the coarsest float type in a graph: the relative L2 error that always passes, and one rounding.
# float32 allows for TF32, which rounds as float16 does.
_PRECISIONS = {torch.bfloat16: (8e-2, 2**-8), torch.float16: (2e-2, 2**-11), torch.float32: (5e-3, 2**-11)}
_QUANTIZED = {"int8_weights": (5e-2, 2**-8), "fp8": (1.5e-1, 2**-5)}
# How many times larger than the effect of rounding noise an error may be.
_MARGIN = 2


@dataclasses.dataclass(frozen=True)
class Bounds:
    """With `strict`, noise excuses no float result: where it matters, more precision is to be had."""

    tolerance: float
    rounding: float
    strict: bool = False

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype | None], quantize: str | None = None) -> "Bounds":
        """For a graph that holds these dtypes."""
        present = {*dtypes, torch.float32}
        floats = next(each for dtype, each in _PRECISIONS.items() if dtype in present)
        tolerance, rounding = map(max, floats, _QUANTIZED.get(quantize or "", floats))
        return cls(tolerance, rounding)

    def objection(self, got: torch.Tensor, want: torch.Tensor, noise: Callable[[], Iterable[float]]) -> str | None:
        """How the result differs, if by too much. `noise` gives the errors that rounding alone brings about."""
        error, is_float = error_of(got, want), want.is_floating_point() or want.is_complex()
        if error <= (self.tolerance if is_float else 0):
            return None
        if not (self.strict and is_float) and any(error <= _MARGIN * each for each in noise()):
            return None
        return _describe(_computable(got), _computable(want), error, self.tolerance)

    def disturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        """As if by a few roundings."""
        if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.element_size() == 1:
            return tensor
        wide = tensor.to(torch.float64 if tensor.dtype == torch.float64 else torch.float32)
        # Zeros move too, so that ties among them break either way.
        noise = (wide.abs() + torch.finfo(tensor.dtype).tiny) * torch.randn_like(wide) * 2 * self.rounding
        return torch.where(wide.abs() < torch.finfo(tensor.dtype).max / 2, (wide + noise).to(tensor.dtype), tensor)


def require_dtype(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if got.dtype != want.dtype:
        raise AccuracyError(f"{name} is {want.dtype} in the model, but {got.dtype} in the compiled module")


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """The relative L2 error of floats, or the share of other elements that differ."""
    if got.shape != want.shape:
        return math.inf
    got, want = _computable(got), _computable(want)
    if not (want.is_floating_point() or want.is_complex()):
        return float((got != want).sum()) / max(want.numel(), 1)
    got, want = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (got, want))
    # Masks hold the lowest finite number, which would drown every other element.
    ordinary = want.isfinite() & (want.abs() < torch.finfo(want.dtype).max / 2)
    if not ordinary.all():
        if not torch.allclose(got[~ordinary].double(), want[~ordinary].double(), rtol=1e-2, equal_nan=True):
            return math.inf
        got, want = got[ordinary], want[ordinary]
    gap, size = (float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (got.double() - want, want))
    return 0.0 if gap == 0 else gap / size if size > 0 and math.isfinite(gap) else math.inf


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has next to no operators for float8."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _describe(got: torch.Tensor, want: torch.Tensor, error: float, tolerance: float) -> str:
    if got.shape != want.shape:
        return f"its shape is {tuple(got.shape)} instead of {tuple(want.shape)}"
    if not (want.is_floating_point() or want.is_complex()):
        return f"{int((got != want).sum())} of {want.numel()} elements differ"
    if not torch.equal(got.isfinite(), want.isfinite()):
        found, wanted = (int((~x.isfinite()).sum()) for x in (got, want))
        return f"it has {found} NaN or infinite elements, and the model's has {wanted}"
    return f"the relative L2 error is {error:.3g}, where {tolerance:g} is allowed"
