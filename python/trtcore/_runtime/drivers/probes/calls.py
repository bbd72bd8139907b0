"""Describes one call of a probe: its seeded inputs, and a sample of the results that the engine should give."""

import base64
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base.accuracy import Bounds, Comparison
from trtcore._base.dtypes import dtype_name, raw_bytes, torch_dtype

# The kinds of values for a call's inputs, tried in this order. Every model's value checks accept at least one.
FILLINGS = ("mixed", "fractions", "small")
_SAMPLED, _FEWEST_SAMPLED = 512, 32


@dataclasses.dataclass(frozen=True)
class Slot:
    """One input or output of the engine in a call.

    For an output, `sample` holds some expected elements in base64, and `noisy` the same elements from a run with noise.
    For an input that is not made up, `values` holds the elements.
    """

    name: str
    dtype: str
    shape: list[int]
    sample: str | None = None
    noisy: str | None = None
    values: list[int] | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of an engine on seeded inputs, with samples of the expected results.

    `optimum` is the index of the optimal shapes that it uses, or None for the smallest shapes.
    """

    optimum: int | None
    seed: int
    filling: str
    inputs: list[Slot]
    outputs: list[Slot] = dataclasses.field(default_factory=list)
    tolerance: float = 0
    rounding: float = 0

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "Call":
        sides = {side: [Slot(**each) for each in entry[side]] for side in ("inputs", "outputs")}
        return cls(**{**entry, **sides})

    def tensors(self) -> list[torch.Tensor]:
        # NumPy promises that this generator's numbers never change, which PyTorch does not.
        generator = np.random.RandomState(self.seed)
        return [_filled(each, self.filling, generator) for each in self.inputs]

    def expecting(
        self,
        names: Sequence[str],
        results: Sequence[torch.Tensor],
        noisy: Sequence[torch.Tensor] | None,
        bounds: Bounds,
    ) -> "Call":
        """Returns this call with samples of these results as the ones to expect."""
        count, outputs = max(_SAMPLED // len(names), _FEWEST_SAMPLED), []
        for name, plain, *other in zip(names, results, *([noisy] if noisy else []), strict=True):
            samples = [_encoded(self._sample(each, count)) for each in (plain, *other)]
            outputs.append(Slot(name, dtype_name(plain.dtype), list(plain.shape), *samples))
        return dataclasses.replace(self, outputs=outputs, tolerance=bounds.tolerance, rounding=bounds.rounding)

    def objections(self, run: "Run") -> dict[str, str]:
        """Makes the call with `run`, and returns a description of each result that is too far off, by its name."""
        found = {}
        for slot, result in zip(self.outputs, run(self), strict=True):
            if list(result.shape) != slot.shape:
                found[slot.name] = f"its shape is {list(result.shape)} instead of {slot.shape}"
            elif slot.sample:
                want = _decoded(slot.sample, slot.dtype)
                bounds = Bounds(self.tolerance, self.rounding)
                comparison = Comparison(self._sample(result, len(want)), want, bounds, finite_only=True)
                if comparison.objection and slot.noisy:
                    comparison.explain(_decoded(slot.noisy, slot.dtype), want)
                if comparison.objection:
                    found[slot.name] = comparison.objection
        return found

    def _sample(self, result: torch.Tensor, count: int) -> torch.Tensor:
        if result.numel() <= count:
            return result.reshape(-1)
        places = np.random.RandomState(self.seed).randint(result.numel(), size=count, dtype=np.int64)
        return result.reshape(-1)[torch.from_numpy(places)]


# Makes a call on an engine, and returns its results on the CPU.
Run = Callable[[Call], Sequence[torch.Tensor]]


def _filled(slot: Slot, filling: str, generator: np.random.RandomState) -> torch.Tensor:
    dtype, count = torch_dtype(slot.dtype), math.prod(slot.shape)
    if slot.values is not None:
        values = np.array(slot.values)
    elif dtype.is_floating_point:
        low, high = {"mixed": (-1.5, 1.5), "fractions": (0.05, 0.95), "small": (0.001, 0.02)}[filling]
        values = low + (high - low) / 2**16 * generator.randint(2**16, size=count, dtype=np.uint16).astype(np.float32)
    elif filling == "mixed":
        # 0 and 1 are valid as token ids, as indices and in a mask. Each row starts with 1, so that a mask hides no row
        # entirely.
        values = generator.randint(256 if dtype == torch.uint8 else 2, size=count, dtype=np.uint8)
        values[:: max([*slot.shape[-1:], 1])] = 1
    else:
        values = np.full(count, filling == "fractions")
    return torch.from_numpy(values).to(dtype).view(slot.shape)


def _encoded(sample: torch.Tensor) -> str:
    return base64.b64encode(raw_bytes(sample).tobytes()).decode()


def _decoded(text: str, dtype: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch_dtype(dtype))
