"""Decides whether a compiled module's results are as close to the model's as rounding allows.

A result that misses the tolerance can still pass. The model is run again with a little noise in its values, and an
error is accepted if that noise moves the result about as far.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from trtcore._base.errors import AccuracyError

# For each float type, the coarsest first: the relative L2 error that always passes, and the relative size of one
# rounding. For float32, the rounding allows for fast approximations of functions, and the tolerance for TF32.
_PRECISIONS = {
    torch.bfloat16: (8e-2, 2**-8),
    torch.float16: (2e-2, 2**-11),
    torch.float32: (5e-3, 2**-17),
    torch.float64: (1e-6, 2**-40),
}
_QUANTIZED = {
    "int8_weights": (5e-2, 2**-8),
    "int8": (1.5e-1, 2**-6),
    "fp8": (1.5e-1, 2**-5),
    "int4_weights": (4e-1, 2**-4),
}
# The relative error that TF32 gives the operands of a float32 matrix multiplication.
TF32_ROUNDING = 2**-11
# Multiples of the tolerance: the relative error that always passes in one element, the root mean square of such errors
# that always passes, and the error that counts as none.
_ELEMENT, _EVEN, _NEGLIGIBLE = 8, 2, 1 / 64
# How many times larger than the effect of rounding noise an error may be, in norm and in one element.
_MARGIN, _ELEMENT_MARGIN = 2, 4
# Noise flips near-ties by chance, so it misses some. The elements that it leaves unexplained may number this share of
# those that one noisy run moves too far.
_MISSED = 0.25
_SAMPLE = 1 << 14
# Drawing random numbers is slow on a CPU, so the noise repeats after a prime number of elements.
_NOISE_PERIOD = 131071


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The limits on how far a result may be from the model's.

    `tolerance` is the relative L2 error that always passes, and `rounding` is the relative size of one rounding. With
    `strict`, noise cannot excuse an L2 error above the tolerance, because a more precise build is possible.
    """

    tolerance: float
    rounding: float
    strict: bool = False

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype | None], quantize: str | None = None) -> "Bounds":
        """Returns the bounds for a computation in these dtypes, of which the coarsest decides."""
        present = {each.to_real() for each in dtypes if each is not None}
        floats = next((each for dtype, each in _PRECISIONS.items() if dtype in present), _PRECISIONS[torch.float32])
        tolerance, rounding = map(max, floats, _QUANTIZED.get(quantize or "", floats))
        return cls(tolerance, rounding)

    def narrowed(self, dtypes: Iterable[torch.dtype | None], quantize: str | None) -> "Bounds":
        """Returns the bounds for a part of the graph, which are tighter if that part lacks the coarsest types."""
        own = Bounds.of(dtypes, quantize)
        return Bounds(min(self.tolerance, own.tolerance), own.rounding, self.strict)


def disturbed(tensor: torch.Tensor, rounding: float, generator: torch.Generator) -> torch.Tensor:
    """Returns the tensor with random noise of the size of a few roundings."""
    if not _is_float(tensor) or tensor.layout != torch.strided or tensor.element_size() == 1:
        return tensor
    wide, limits = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), torch.finfo(tensor.dtype)
    count = tensor.numel()
    noise = torch.empty(min(count, _NOISE_PERIOD), dtype=wide.dtype, device=generator.device)
    noise = noise.normal_(0, 2 * rounding, generator=generator).to(wide.device).repeat(count // _NOISE_PERIOD + 1)
    # Zeros move too, so that ties among them break either way.
    moved = wide.abs().add_(limits.tiny).mul_(noise[:count].view(wide.shape)).add_(wide).to(tensor.dtype)
    # The result keeps the tensor's strides, because later views rely on them.
    return torch.where(moved.isfinite(), moved, tensor, out=torch.empty_like(tensor))


def require_dtype(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if got.dtype != want.dtype:
        raise AccuracyError(f"{name} is {want.dtype} in the model, but {got.dtype} in the compiled module")


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """Returns the relative L2 error of a float result, or for other dtypes the share of elements that differ."""
    if got.shape != want.shape:
        return math.inf
    if not _is_float(want):
        return float((got != want).sum()) / max(want.numel(), 1)
    limit, got, want = _limit(want), _numbers(got), _numbers(want)
    ordinary = want.abs() < limit
    if not (_agree_at_extremes(got, want) | ordinary).all():
        return math.inf
    return _ratio((got - want).where(ordinary, 0), want.where(ordinary, 0))


def local_error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """Returns an error that is large even if only a few elements, or only small ones, are wrong.

    It is scaled so that the same tolerance applies to it as to `error_of`.
    """
    if (error := error_of(got, want)) in (0, math.inf):
        return error
    return Comparison(got, want, Bounds.of([want.dtype])).local_error if _is_float(want) else 1


def can_show_fault(result: torch.Tensor) -> bool:
    """Says whether a fault could show in this result, which it could not if that is mostly NaN or all one value."""
    numbers = _numbers(result)
    finite = numbers if numbers.sum().isfinite() else numbers[numbers.isfinite()]
    if len(numbers) < 2:
        return bool((finite != 0).sum() == len(numbers))
    return 2 * len(finite) > len(numbers) and bool(finite.min() < finite.max())


class Comparison:
    """The comparison of one result with the model's.

    If the two differ by too much, `objection` says how, until noisy runs that are passed to `explain` account for it.
    With `finite_only`, the elements that are NaN or infinite in the model's result are ignored.
    """

    def __init__(self, got: torch.Tensor, want: torch.Tensor, bounds: Bounds, finite_only: bool = False) -> None:
        self._got, self._want, self._bounds = got, want, bounds
        self._objections: dict[str, str] = {}
        self._summary: Comparison | None = None
        # The error of single elements, expressed as the smallest tolerance under which they would pass.
        self.local_error = 0.0
        if got.shape != want.shape:
            self._objections["shape"] = f"its shape is {tuple(got.shape)} instead of {tuple(want.shape)}"
        elif not torch.equal(self._as_numbers(got), self._as_numbers(want)):
            self._measure(self._as_numbers(got), self._as_numbers(want), finite_only)

    @property
    def objection(self) -> str | None:
        """A description of how the result differs from the model's, or None if it is close enough."""
        if self._summary is not None and self._summary.objection is None:
            return None
        return next(iter(self._objections.values()), None)

    @property
    def is_final(self) -> bool:
        """Whether the difference is one that no amount of noise can excuse."""
        return "final" in self._objections

    def _as_numbers(self, tensor: torch.Tensor) -> torch.Tensor:
        return _numbers(tensor) if _is_float(tensor) else tensor.reshape(-1).long()

    def _measure(self, got: torch.Tensor, want: torch.Tensor, finite_only: bool) -> None:
        gap, tolerance = got - want, self._bounds.tolerance
        self._odd = torch.zeros(0, dtype=torch.int64, device=got.device)
        self._scale: torch.Tensor | None = None
        self._differing = 0
        if _is_float(self._want):
            gap = self._measure_floats(got, want, gap, finite_only)
        else:
            self._objections["norm"] = f"{int((gap != 0).sum())} of {len(gap)} elements differ"
        self._errors = self._errors_of(gap)
        if self._scale is not None:
            self.local_error = max(self._errors["even"] / _EVEN, float((gap / self._scale).abs_().max()) / _ELEMENT)
            if self._errors["norm"] > tolerance:
                self._objections["final" if self._bounds.strict else "norm"] = (
                    f"the relative L2 error is {self._errors['norm']:.3g}, where {tolerance:g} is allowed"
                )
            if self._errors["even"] > _EVEN * tolerance:
                self._objections["even"] = (
                    f"{self._differing} of {len(gap)} elements are off by about {self._errors['even']:.3g} of their "
                    f"size, where {_EVEN * tolerance:g} is allowed"
                )
        excess = self._excess(gap)
        self._suspects = (excess > 0).nonzero()[:, 0]
        self._unexplained = excess[self._suspects]
        if len(self._suspects):
            at = int(excess.argmax())
            self._objections["elements"] = (
                f"{len(self._suspects)} of {len(gap)} elements differ by more than rounding explains, such as "
                f"{got[at].item():.6g} for {want[at].item():.6g}"
            )

    def _measure_floats(self, got: Any, want: Any, gap: Any, finite_only: bool) -> torch.Tensor:
        """Measures a float result, and returns its difference from the model's where both are ordinary numbers."""
        # Masks hold the most negative finite number, which would outweigh every other element.
        ordinary = want.abs() < _limit(self._want)
        compared = ordinary & got.isfinite()
        self._ordinary = want
        if not compared.all():
            odd = ~compared & ~_agree_at_extremes(got, want)
            self._odd = (odd & want.isfinite() if finite_only else odd).nonzero()[:, 0]
            if len(self._odd):
                at, (found, wanted) = self._odd[0], (int((~each.isfinite()).sum()) for each in (got, want))
                # A misplaced NaN or infinity can be excused only if the model's own result has some too.
                self._objections["odd" if wanted else "final"] = (
                    f"it has {found} NaN or infinite elements, and the model's has {wanted}; "
                    f"one element is {got[at].item():.6g} for {want[at].item():.6g}"
                )
            gap, self._ordinary = gap.where(compared, 0), want.where(compared, 0)
        # A GPU may flush subnormal numbers to 0.
        gap, magnitudes = F.hardshrink(gap, torch.finfo(gap.dtype).tiny), self._ordinary.abs()
        # The tails of sigmoid, GELU and similar functions are only as exact as the 1 that they add or subtract.
        tails = 4 * self._bounds.rounding * min(float(magnitudes.max()), 1) / (_ELEMENT * self._bounds.tolerance)
        typical = _typical(magnitudes)
        # The elements that agree may be a mask, so large that a sample misses the real values.
        if 8 * gap.count_nonzero() < len(gap):
            typical = min(typical, _typical(magnitudes[gap != 0]) or typical)
        self._scale = magnitudes.clamp_(min=max(typical, tails, torch.finfo(self._want.dtype).tiny))
        return gap

    def _errors_of(self, gap: torch.Tensor) -> dict[str, float]:
        """Returns the relative L2 error ("norm"), and the root mean square of the elements' relative errors ("even").

        For a result that is not a float, "norm" is the number of elements that differ.
        """
        if self._scale is None:
            return {"norm": int(gap.count_nonzero())}
        relative = F.hardshrink(gap / self._scale, _NEGLIGIBLE * self._bounds.tolerance)
        # Elements that agree, as those of a mask do, must not dilute the error of the others.
        self._differing = self._differing or int(relative.count_nonzero())
        return {"norm": _ratio(gap, self._ordinary), "even": _norm(relative) / math.sqrt(self._differing or 1)}

    def _excess(self, gap: torch.Tensor) -> torch.Tensor:
        if self._scale is None:
            return gap.double().abs()
        return gap.abs().sub_(self._scale, alpha=_ELEMENT * self._bounds.tolerance)

    def explain(self, noisy: torch.Tensor, quiet: torch.Tensor) -> None:
        """Drops the objections that noise accounts for, given the model's result with noise and without."""
        if self._summary is None and noisy.shape != quiet.shape:
            # Rounding decides which elements the result has, so only their distribution can be compared.
            self._summary = Comparison(_summary(self._got), _summary(self._want), self._bounds, True)
        if self._summary is not None and self._summary.objection:
            self._summary.explain(_summary(noisy), _summary(quiet))
        if not self._got.shape == self._want.shape == noisy.shape == quiet.shape:
            return
        noisy, quiet = self._as_numbers(noisy), self._as_numbers(quiet)
        gap = noisy - quiet
        if self._scale is not None:
            stays = _kind(noisy[self._odd]) == _kind(quiet[self._odd])
            self._odd = self._odd[stays]
            # Where noise gives NaN, it says nothing about how far a number may move.
            gap = gap.where(gap.isfinite() & (quiet.abs() < _limit(self._want)), 0)
        beyond = self._unexplained > _ELEMENT_MARGIN * gap[self._suspects].double().abs()
        self._suspects, self._unexplained = self._suspects[beyond], self._unexplained[beyond]
        explained = {name: self._errors[name] <= _MARGIN * error for name, error in self._errors_of(gap).items()}
        explained["elements"] = len(self._suspects) <= _MISSED * int((self._excess(gap) > 0).sum())
        explained["odd"] = len(self._odd) == 0
        self._objections = {name: text for name, text in self._objections.items() if not explained.get(name)}


# The results of one run of the model, under the same names as the comparisons.
Results = Mapping[str, torch.Tensor]


def first_objection(
    comparisons: Mapping[str, Comparison], noise: Callable[[], Iterable[tuple[Results, Results]]]
) -> tuple[str, str] | None:
    """Returns the name of a result that differs by too much and how it differs, or None if all pass.

    `noise` is called only if needed. It yields pairs of runs of the model: one with noise, and one without.
    """
    pending = {name: each for name, each in comparisons.items() if each.objection}
    final = {name: each for name, each in pending.items() if each.is_final}
    if pending and not final:
        for noisy, quiet in noise():
            for name, each in pending.items():
                each.explain(noisy[name], quiet[name])
            if not (pending := {name: each for name, each in pending.items() if each.objection}):
                break
    return next(((name, str(each.objection)) for name, each in (final or pending).items()), None)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _limit(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).max / 2


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the elements as a vector of float32 or float64, the types for which PyTorch has every operator."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.reshape(-1).to(torch.float64 if real.element_size() == 8 else torch.float32)


def _kind(numbers: torch.Tensor) -> torch.Tensor:
    """Classifies each element: 0 if it is finite, 2 for NaN, and 1 or -1 for an infinity."""
    return numbers.masked_fill(numbers.isfinite(), 0).nan_to_num(2, 1, -1)


def _agree_at_extremes(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return torch.isclose(got, want, rtol=1e-2, equal_nan=True)


def _norm(numbers: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(numbers, dtype=torch.float64))


def _ratio(gap: torch.Tensor, whole: torch.Tensor) -> float:
    part, size = _norm(gap), _norm(whole)
    return 0.0 if part == 0 else part / size if size > 0 and math.isfinite(part) else math.inf


def _sample(numbers: torch.Tensor) -> torch.Tensor:
    """Returns a random sample of the elements, since an evenly spaced one could fall in a single column."""
    if len(numbers) <= _SAMPLE:
        return numbers
    return numbers[torch.randint(len(numbers), (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")]


def _typical(magnitudes: torch.Tensor) -> float:
    """Estimates the typical magnitude of a result, as the median of the magnitudes that are not 0.

    If a minority lies far below the median, as the real values do in a mostly masked tensor, that minority decides.
    """
    sample = _sample(magnitudes)
    ranked = sample[sample > 0].sort().values
    if len(ranked) == 0:
        return 0
    typical, upper = float(ranked[(len(ranked) - 1) // 2]), float(ranked[len(ranked) * 3 // 4])
    for share in (4, 16, 64, 256):
        # If the values were spread evenly around 0, this quantile would be about `upper / share`.
        if (quantile := float(ranked[len(ranked) // share])) * 16 * share < upper:
            typical = upper = quantile
    return typical


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the number of elements and their three quartiles, as one tensor."""
    ranked = _numbers(tensor).double().nan_to_num(0, 0, 0).sort().values
    quartiles = [float(ranked[len(ranked) * part // 4]) if len(ranked) else 0 for part in (1, 2, 3)]
    return torch.tensor([len(ranked), *quartiles], dtype=torch.float64, device="cpu")
