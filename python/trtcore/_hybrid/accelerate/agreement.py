"""Decides whether an engine's results for one call are the original's, as far as rounding allows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.accuracy import TF32_ROUNDING, Bounds, Comparison, Results, disturbed, first_objection
from trtcore._base.modes import Rehearsing
from trtcore._frontends.pytorch.dependence import is_product_operator
from trtcore._hybrid.accelerate.engine import tensors_in

_NOISY_RUNS = 4


class _Rounding(Rehearsing):
    """A dispatch mode that adds the noise of rounding to the result of each product."""

    def __init__(self, rounding: float) -> None:
        super().__init__()
        self._rounding, self._generator = rounding, torch.Generator("cpu").manual_seed(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not is_product_operator(func) or func._schema.is_mutable:
            return result
        return internals.tree_map_only(torch.Tensor, lambda x: disturbed(x, self._rounding, self._generator), result)


def agree(got: Sequence[torch.Tensor], want: Sequence[torch.Tensor], bounds: Bounds, again: Callable[[], Any]) -> bool:
    """Compares two lists of results. `again` calls the original, to see how far rounding alone moves its results."""
    if len(got) != len(want):
        return False
    ours, theirs = _by_position(got), _by_position(want)

    def noise() -> Iterator[tuple[Results, Results]]:
        rounding = _Rounding(max(bounds.rounding, TF32_ROUNDING))
        for _ in range(_NOISY_RUNS):
            try:
                with rounding:
                    noisy = tensors_in(again())
            except (RuntimeError, IndexError, ValueError):  # the noise made a value invalid
                continue
            if len(noisy) == len(want):
                yield _by_position(noisy), theirs

    return first_objection({at: Comparison(ours[at], theirs[at], bounds) for at in theirs}, noise) is None


def _by_position(tensors: Sequence[torch.Tensor]) -> Results:
    return {str(at): each.cpu() for at, each in enumerate(tensors)}
