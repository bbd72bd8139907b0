"""Decides whether results are as near to the original model's as rounding allows."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from trtcore._base.errors import AccuracyError

# For each float type, the coarsest first: the relative L2 error that always passes, and one rounding. That of float32
# allows for fast forms of functions, and its tolerance for TF32.
_PRECISIONS = {
    torch.bfloat16: (8e-2, 2**-8),
    torch.float16: (2e-2, 2**-11),
    torch.float32: (5e-3, 2**-17),
    torch.float64: (1e-6, 2**-40),
}
_QUANTIZED = {"int8_weights": (5e-2, 2**-8), "fp8": (1.5e-1, 2**-5)}
# One rounding of the operands of a float32 product.
TF32_ROUNDING = 2**-11
# In tolerances: the relative error of one element that always passes, their root mean square, and one that is as none.
_ELEMENT, _EVEN, _NEGLIGIBLE = 8, 2, 1 / 64
# How many times larger than the effect of rounding noise an error may be, in norm and in one element.
_MARGIN, _ELEMENT_MARGIN = 2, 4
# Noise finds near-ties by chance, so it misses some: at most this share of those that one run flips.
_MISSED = 0.25
_SAMPLE = 1 << 14
# Drawing is slow on a CPU, so noise repeats, after a prime number of elements.
_NOISE_PERIOD = 131071


@dataclasses.dataclass(frozen=True)
class Bounds:
    """How far a result may be off. With `strict`, noise excuses no error in norm: more precision is to be had."""

    tolerance: float
    rounding: float
    strict: bool = False

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype | None], quantize: str | None = None) -> "Bounds":
        """For what is computed in these dtypes."""
        present = {each.to_real() for each in dtypes if each is not None}
        floats = next((each for dtype, each in _PRECISIONS.items() if dtype in present), _PRECISIONS[torch.float32])
        tolerance, rounding = map(max, floats, _QUANTIZED.get(quantize or "", floats))
        return cls(tolerance, rounding)

    def narrowed(self, dtypes: Iterable[torch.dtype | None], quantize: str | None) -> "Bounds":
        """For a part of the graph, which may be free of its coarsest types."""
        own = Bounds.of(dtypes, quantize)
        return Bounds(min(self.tolerance, own.tolerance), own.rounding, self.strict)


def disturbed(tensor: torch.Tensor, rounding: float, generator: torch.Generator) -> torch.Tensor:
    """The tensor as if after a few roundings."""
    if not _is_float(tensor) or tensor.layout != torch.strided or tensor.element_size() == 1:
        return tensor
    wide, limits = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), torch.finfo(tensor.dtype)
    count = tensor.numel()
    noise = torch.empty(min(count, _NOISE_PERIOD), dtype=wide.dtype, device=generator.device)
    noise = noise.normal_(0, 2 * rounding, generator=generator).to(wide.device).repeat(count // _NOISE_PERIOD + 1)
    # Zeros move too, so that ties among them break either way.
    moved = wide.abs().add_(limits.tiny).mul_(noise[:count].view(wide.shape)).add_(wide).to(tensor.dtype)
    # Views that follow rely on the layout.
    return torch.where(moved.isfinite(), moved, tensor, out=torch.empty_like(tensor))


def require_dtype(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if got.dtype != want.dtype:
        raise AccuracyError(f"{name} is {want.dtype} in the model, but {got.dtype} in the compiled module")


def error_of(got: torch.Tensor, want: torch.Tensor) -> float:
    """The relative L2 error of floats, or the share of other elements that differ."""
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
    """An error that few elements, or small ones, suffice for. It is to be held against the same tolerance."""
    if (error := error_of(got, want)) in (0, math.inf):
        return error
    return Comparison(got, want, Bounds.of([want.dtype])).local_error if _is_float(want) else 1


def is_telling(result: torch.Tensor) -> bool:
    """Whether a fault could show in the result. It could not if that is mostly NaN, or all one value."""
    numbers = _numbers(result)
    finite = numbers if numbers.sum().isfinite() else numbers[numbers.isfinite()]
    if len(numbers) < 2:
        return bool((finite != 0).sum() == len(numbers))
    return 2 * len(finite) > len(numbers) and bool(finite.min() < finite.max())


class Comparison:
    """One result beside the model's. Its `objection` stands until enough noisy runs of the model have explained it.

    With `finite_only`, the elements that the model makes NaN or infinite do not count.
    """

    def __init__(self, got: torch.Tensor, want: torch.Tensor, bounds: Bounds, finite_only: bool = False) -> None:
        self._got, self._want, self._bounds = got, want, bounds
        self._objections: dict[str, str] = {}
        self._summary: Comparison | None = None
        # The error of single elements, as a tolerance that it would just meet.
        self.local_error = 0.0
        if got.shape != want.shape:
            self._objections["shape"] = f"its shape is {tuple(got.shape)} instead of {tuple(want.shape)}"
        elif not torch.equal(self._as_numbers(got), self._as_numbers(want)):
            self._measure(self._as_numbers(got), self._as_numbers(want), finite_only)

    @property
    def objection(self) -> str | None:
        """How the result differs, if by too much."""
        if self._summary is not None and self._summary.objection is None:
            return None
        return next(iter(self._objections.values()), None)

    @property
    def is_final(self) -> bool:
        """Whether no noise could explain the objection."""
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
        """Gives the gap between those elements that are ordinary numbers on both sides."""
        # Masks hold the lowest finite number, which would drown every other element.
        ordinary = want.abs() < _limit(self._want)
        compared = ordinary & got.isfinite()
        self._ordinary = want
        if not compared.all():
            odd = ~compared & ~_agree_at_extremes(got, want)
            self._odd = (odd & want.isfinite() if finite_only else odd).nonzero()[:, 0]
            if len(self._odd):
                at, (found, wanted) = self._odd[0], (int((~each.isfinite()).sum()) for each in (got, want))
                # Only a model that has left its domain itself can be excused for leaving it elsewhere.
                self._objections["odd" if wanted else "final"] = (
                    f"it has {found} NaN or infinite elements, and the model's has {wanted}; "
                    f"one element is {got[at].item():.6g} for {want[at].item():.6g}"
                )
            gap, self._ordinary = gap.where(compared, 0), want.where(compared, 0)
        # A GPU may take subnormal numbers for 0.
        gap, magnitudes = F.hardshrink(gap, torch.finfo(gap.dtype).tiny), self._ordinary.abs()
        # The tails of sigmoid, GELU and their kin are only as exact as the 1 that is added or taken away.
        tails = 4 * self._bounds.rounding * min(float(magnitudes.max()), 1) / (_ELEMENT * self._bounds.tolerance)
        typical = _typical(magnitudes)
        if 8 * gap.count_nonzero() < len(gap):  # the rest may be a mask, too wide for a sample to see behind
            typical = min(typical, _typical(magnitudes[gap != 0]) or typical)
        self._scale = magnitudes.clamp_(min=max(typical, tails, torch.finfo(self._want.dtype).tiny))
        return gap

    def _errors_of(self, gap: torch.Tensor) -> dict[str, float]:
        """The error in norm, and with each element weighed by its own size."""
        if self._scale is None:
            return {"norm": int(gap.count_nonzero())}
        relative = F.hardshrink(gap / self._scale, _NEGLIGIBLE * self._bounds.tolerance)
        # Elements that agree, as those of a mask do, must not thin out the error of the others.
        self._differing = self._differing or int(relative.count_nonzero())
        return {"norm": _ratio(gap, self._ordinary), "even": _norm(relative) / math.sqrt(self._differing or 1)}

    def _excess(self, gap: torch.Tensor) -> torch.Tensor:
        if self._scale is None:
            return gap.double().abs()
        return gap.abs().sub_(self._scale, alpha=_ELEMENT * self._bounds.tolerance)

    def explain(self, noisy: torch.Tensor, quiet: torch.Tensor) -> None:
        """Drops the objections that this effect of noise accounts for."""
        if self._summary is None and noisy.shape != quiet.shape:
            # Rounding decides which elements there are, so only their distribution can be compared.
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
            # Noise that gives NaN says nothing about how far a number may move.
            gap = gap.where(gap.isfinite() & (quiet.abs() < _limit(self._want)), 0)
        beyond = self._unexplained > _ELEMENT_MARGIN * gap[self._suspects].double().abs()
        self._suspects, self._unexplained = self._suspects[beyond], self._unexplained[beyond]
        explained = {name: self._errors[name] <= _MARGIN * error for name, error in self._errors_of(gap).items()}
        explained["elements"] = len(self._suspects) <= _MISSED * int((self._excess(gap) > 0).sum())
        explained["odd"] = len(self._odd) == 0
        self._objections = {name: text for name, text in self._objections.items() if not explained.get(name)}


# One run of the model: its results, by the names of the comparisons.
Results = Mapping[str, torch.Tensor]


def first_objection(
    comparisons: Mapping[str, Comparison], noise: Callable[[], Iterable[tuple[Results, Results]]]
) -> tuple[str, str] | None:
    """The name of a result that differs by too much, and how. `noise` gives noisy runs, each with the quiet one."""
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
    """The elements as a vector of real numbers, in a type that PyTorch has every operator for."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.reshape(-1).to(torch.float64 if real.element_size() == 8 else torch.float32)


def _kind(numbers: torch.Tensor) -> torch.Tensor:
    """0 for a finite number, and one value each for NaN and the infinities."""
    return numbers.masked_fill(numbers.isfinite(), 0).nan_to_num(2, 1, -1)


def _agree_at_extremes(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return torch.isclose(got, want, rtol=1e-2, equal_nan=True)


def _norm(numbers: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(numbers, dtype=torch.float64))


def _ratio(gap: torch.Tensor, whole: torch.Tensor) -> float:
    part, size = _norm(gap), _norm(whole)
    return 0.0 if part == 0 else part / size if size > 0 and math.isfinite(part) else math.inf


def _sample(numbers: torch.Tensor) -> torch.Tensor:
    """Not evenly spaced, which could meet one column only."""
    if len(numbers) <= _SAMPLE:
        return numbers
    return numbers[torch.randint(len(numbers), (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu")]


def _typical(magnitudes: torch.Tensor) -> float:
    """The median of those that are not 0; or less, if a minority lies far below it, as do the values behind a mask."""
    sample = _sample(magnitudes)
    ranked = sample[sample > 0].sort().values
    if len(ranked) == 0:
        return 0
    typical, upper = float(ranked[(len(ranked) - 1) // 2]), float(ranked[len(ranked) * 3 // 4])
    for share in (4, 16, 64, 256):
        # Values that spread evenly about 0 have this one at about `upper / share`.
        if (lower := float(ranked[len(ranked) // share])) * 16 * share < upper:
            typical = upper = lower
    return typical


def _summary(tensor: torch.Tensor) -> torch.Tensor:
    """How many elements there are, and their quartiles."""
    ranked = _numbers(tensor).double().nan_to_num(0, 0, 0).sort().values
    quartiles = [float(ranked[len(ranked) * part // 4]) if len(ranked) else 0 for part in (1, 2, 3)]
    return torch.tensor([len(ranked), *quartiles], dtype=torch.float64, device="cpu")
