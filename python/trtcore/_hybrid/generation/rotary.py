"""Rewrites rotary embeddings whose frequencies change as the text grows, so that they have no state or branch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _ByLength(torch.nn.Module):
    """A rotary embedding whose frequencies are a function of the highest position in the call.

    `farthest` returns the highest position of a prompt, which cannot be seen from one piece of it.
    """

    def __init__(self, embedding: Any, farthest: Callable[[], Tensor]) -> None:
        super().__init__()
        self.kinds, self.farthest = _kinds(embedding), farthest
        self.near, self.far = copy.deepcopy(embedding), copy.deepcopy(embedding)
        for layers, kind in self.kinds.items():
            _move_to(self.near, 0, layers)
            if kind == "longrope":
                _move_to(self.far, self._settings(layers)["original_max_position_embeddings"], layers)
        self.near.rope_type = "default" if None in self.kinds else dict.fromkeys(self.kinds, "default")

    def _settings(self, layers: str | None) -> dict[str, Any]:
        settings = self.near.config.rope_parameters
        return settings if layers is None else settings[layers]

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        name = "inv_freq" if layer_type is None else f"{layer_type}_inv_freq"
        frequencies, settings = getattr(self.near, name), self._settings(layer_type)
        length = torch.maximum(position_ids.max(), self.farthest()) + 1
        if self.kinds[layer_type] == "longrope":
            is_near = length <= settings["original_max_position_embeddings"]
            frequencies = frequencies.where(is_near, getattr(self.far, name))
        elif self.kinds[layer_type] == "dynamic":
            # Past the last position the base grows, so that the lowest frequency is divided by `stretch`.
            beyond = (length / self.near.config.max_position_embeddings - 1).clamp(min=0)
            stretch = 1 + settings["factor"] * beyond
            frequencies = frequencies.float() / stretch ** torch.linspace(0, 1, len(frequencies), device=x.device)
        embedding = copy.copy(self.near)
        vars(embedding)[name] = frequencies
        return embedding(x, position_ids, *([] if layer_type is None else [layer_type]))


def _move_to(embedding: Any, position: int, layers: str | None) -> None:
    """Calls the embedding, which leaves it with the frequencies that it has at this position."""
    device = next(embedding.buffers()).device
    embedding(torch.zeros(1, device=device), torch.tensor([[position]], device=device), *filter(None, [layers]))


def _kinds(module: torch.nn.Module) -> dict[str | None, Any]:
    """Returns a rotary embedding's kind for each type of layer, or for None if all layers are alike."""
    is_rotary = any(name.endswith("inv_freq") for name in module._buffers)
    kinds = getattr(module, "rope_type", None) if is_rotary else None
    return dict(kinds) if isinstance(kinds, dict) else {None: kinds}


def stretches(model: torch.nn.Module) -> bool:
    """Returns whether the model is made to go past its last position, by dynamic RoPE."""
    return any("dynamic" in _kinds(each).values() for each in model.modules())


def settle_rotary_embeddings(model: torch.nn.Module, farthest: Callable[[], Tensor]) -> None:
    """Replaces the model's rotary embeddings that have state by ones that have none, in place."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if not {"longrope", "dynamic"}.isdisjoint(_kinds(module).values()):
            model.set_submodule(path, _ByLength(module, farthest))
