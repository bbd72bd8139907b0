"""Makes the attention masks for a step. It asks transformers, which knows the model's windows and chunks."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING, create_masks_for_generate

from trtcore._base import torch_internals as internals


class _Extent(Cache):
    """A stand-in cache that tells the mask functions only its sizes: `length` tokens so far, in `room` slots."""

    def __init__(self, length: Tensor | int, room: int) -> None:
        super().__init__(layers=[])
        self._length, self._room = length, room

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._room, 0


def _visible(config: Any, real: Tensor, length: Tensor | int, count: int) -> Any:
    """Returns which slots each of `count` tokens from `length` on attends to.

    The result is a bool tensor of shape (batch, 1, count, slots), or a dict of them if the layers differ in kind.
    """
    config = copy.copy(config.get_text_config())
    # transformers never skips an eager mask as unnecessary.
    config._attn_implementation_internal = "eager"
    embeddings = torch.empty(real.shape[0], count, 0, dtype=torch.float32, device=real.device)
    arguments: Any = config, embeddings, real, _Extent(length, real.shape[1])
    if not (kinds := getattr(config, "layer_types", None)):
        return create_masks_for_generate(*arguments) == 0
    # Sorted, so that every process makes the same network and finds it in the cache.
    mask_functions: Any = LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING
    return {kind: mask_functions[kind](*arguments) == 0 for kind in sorted(set(kinds))}


def step_masks(config: Any, real: Tensor, length: Tensor, count: int, dtype: torch.dtype) -> Any:
    """Returns additive masks over all slots of the cache followed by `count` new tokens.

    `real` tells tokens from padding in each slot, and already has the new tokens in theirs.
    """
    slots = torch.arange(real.shape[1], device=real.device)
    places = (length + torch.arange(count, device=real.device)).clamp(0, real.shape[1] - 1)

    def arranged(visible: Tensor) -> Tensor:
        # Padding that sees nothing attends to the last slot, which is still zeros. So no row is empty, and the result
        # there is 0.
        blank = ~visible.any(-1, keepdim=True) & (slots == real.shape[1] - 1)
        seen = torch.cat([(visible & (slots < length)) | blank, visible.index_select(-1, places)], -1)
        return torch.where(seen, 0, torch.finfo(dtype).min).to(dtype)

    return internals.tree_map(arranged, _visible(config, real, length, count))


def last_sees_nothing(config: Any, real: Tensor) -> bool:
    """Returns whether a sequence's last token has only padding to attend to, in some layer."""
    return any(not each.any(-1).all() for each in internals.tree_leaves(_visible(config, real, real.shape[1] - 1, 1)))
