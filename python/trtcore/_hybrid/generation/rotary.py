"""Rewrites rotary embeddings whose frequencies change as the text grows, so that they have no state or branch."""

import contextlib
import contextvars
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_farthest = contextvars.ContextVar[Tensor]("farthest")


@contextlib.contextmanager
def reaching(position: Tensor) -> Iterator[None]:
    """Tells the embeddings the highest position of a prompt, which they cannot see from one piece of it."""
    token = _farthest.set(position)
    try:
        yield
    finally:
        _farthest.reset(token)


class _NearOrFar(torch.nn.Module):
    """A long RoPE embedding, with one set of frequencies for calls within the first window and one for all others."""

    def __init__(self, embedding: Any) -> None:
        super().__init__()
        self.window = embedding.config.rope_parameters["original_max_position_embeddings"]
        self.near, self.far = _fixed_at(embedding, 0), _fixed_at(embedding, self.window)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        highest = position_ids.max()
        is_far = torch.maximum(highest, _farthest.get(highest)) >= self.window
        pairs = zip(self.far(x, position_ids), self.near(x, position_ids), strict=True)
        return tuple(torch.where(is_far, far, near) for far, near in pairs)


def _fixed_at(embedding: Any, position: int) -> Any:
    """Returns a copy of the embedding that always uses the frequencies that it has at this position."""
    fixed, device = copy.deepcopy(embedding), embedding.inv_freq.device
    fixed(torch.zeros(1, device=device), torch.tensor([[position]], device=device))
    fixed.rope_type = "default"
    return fixed


def settle_rotary_embeddings(model: torch.nn.Module) -> None:
    """Replaces the model's rotary embeddings that have state by ones that have none, in place.

    Dynamic RoPE keeps its first frequencies up to the model's last position, and a generator goes no further.
    """
    for path, module in list(model.named_modules(remove_duplicate=False)):
        kind = getattr(module, "rope_type", None) if hasattr(module, "inv_freq") else None
        if kind == "longrope":
            model.set_submodule(path, _NearOrFar(module))
        elif kind == "dynamic":
            model.set_submodule(path, _fixed_at(module, 0))
