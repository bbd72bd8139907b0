"""Which earlier tokens each new one attends to. transformers knows the model's windows and chunks, so it is asked."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING, create_masks_for_generate

from trtcore._base import torch_internals as internals


class _Extent(Cache):
    """A cache as masks see it: `length` tokens so far, in room for `room`."""

    def __init__(self, length: Tensor | int, room: int) -> None:
        super().__init__(layers=[])
        self._length, self._room = length, room

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._room, 0


def _visible(config: Any, real: Tensor, length: Tensor | int, count: int) -> Any:
    """Booleans of (batch, 1, count, slots) for the tokens from `length` on; a dict of them if layers differ."""
    config = copy.copy(config.get_text_config())
    # This kind of mask is never left out as needless.
    config._attn_implementation_internal = "eager"
    embeddings = torch.empty(real.shape[0], count, 0, dtype=torch.float32, device=real.device)
    arguments: Any = config, embeddings, real, _Extent(length, real.shape[1])
    if not (kinds := getattr(config, "layer_types", None)):
        return create_masks_for_generate(*arguments) == 0
    # In one order in every process, or the network would not be found in the cache.
    makers: Any = LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    return {kind: makers[kind](*arguments) == 0 for kind in sorted(set(kinds))}


def step_masks(config: Any, real: Tensor, length: Tensor, count: int, dtype: torch.dtype) -> Any:
    """Additive masks over all slots of the cache and then `count` new tokens. `real` has those in their slots."""
    slots = torch.arange(real.shape[1], device=real.device)
    places = (length + torch.arange(count, device=real.device)).clamp(0, real.shape[1] - 1)

    def arranged(visible: Tensor) -> Tensor:
        # Padding that sees nothing gets the last slot, which is still zeros. So no row is empty, and it gives 0.
        blank = ~visible.any(-1, keepdim=True) & (slots == real.shape[1] - 1)
        seen = torch.cat([(visible & (slots < length)) | blank, visible.index_select(-1, places)], -1)
        return torch.where(seen, 0, torch.finfo(dtype).min).to(dtype)

    return internals.tree_map(arranged, _visible(config, real, length, count))


def last_sees_nothing(config: Any, real: Tensor) -> bool:
    """Whether a sequence's last token has only padding to attend to, in some layer."""
    return any(not each.any(-1).all() for each in internals.tree_leaves(_visible(config, real, real.shape[1] - 1, 1)))
