"""A context for a plain plan with several profiles, whose ranges a signature cannot tell apart."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trtcore._base import _C
from trtcore._base.errors import InputError

# One profile: the smallest, optimal and largest shape of each input that changes.
Ranges = Mapping[str, Sequence[Sequence[int]]]


class AnyProfile:
    """A driver's context that gives each call to a context for the nearest profile that takes its shapes."""

    def __init__(self, profiles: Sequence[Ranges], create_context: Callable[[int], Any], scratch_bytes: int) -> None:
        self._profiles = profiles
        self._context_for = functools.cache(create_context)
        self._scratch_bytes = scratch_bytes
        self._bound: Any = None

    def scratch_bytes(self) -> int:
        return self._scratch_bytes

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], scratch: int) -> list[list[int]]:
        shapes = {name: shape for name, shape, _ in inputs}
        distances = [_distance(each, shapes) for each in self._profiles]
        if min(distances) == math.inf:
            ranges = (" and ".join(f"{low} to {high}" for low, _, high in each.values()) for each in self._profiles)
            reason = f"the engine's profiles take {', or '.join(ranges)}"
            raise InputError(_C.describe_refused_shapes(list(shapes.items()), reason))
        self._bound = self._context_for(distances.index(min(distances)))
        return self._bound.bind(inputs, outputs, scratch)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bound, name)


def _distance(ranges: Ranges, shapes: Mapping[str, Sequence[int]]) -> float:
    """How far the shapes are from a profile's optimal ones, which is infinite if the profile does not take them."""
    return sum(
        abs(math.log1p(size) - math.log1p(optimal)) if low <= size <= high else math.inf
        for name, bounds in ranges.items()
        for size, low, optimal, high in zip(shapes[name], *bounds, strict=True)
    )
