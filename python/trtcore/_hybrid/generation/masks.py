"""Reads attention masks that transformers has made for a prompt, outside the engines."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_masks_for_generate

from trtcore._base import torch_internals as internals
from trtcore._hybrid.generation.cache import refuse
from trtcore._hybrid.generation.layout import Layout


class _Extent(Cache):
    """A stand-in cache that tells the mask functions only its size, for the last of `length` tokens."""

    def __init__(self, length: int) -> None:
        super().__init__(layers=[])
        self._length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length - 1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0


def last_sees_nothing(config: Any, real: Tensor) -> bool:
    """Returns whether a sequence's last token has only padding to attend to, in some layer."""
    if real[:, -1].all():
        return False
    config = copy.copy(config.get_text_config(decoder=True))
    # transformers never skips an eager mask as unnecessary.
    config._attn_implementation_internal = "eager"
    embeddings = torch.empty(len(real), 1, 0, dtype=torch.float32, device=real.device)
    masks = create_masks_for_generate(config, embeddings, real, _Extent(real.shape[1]))
    return any(not (each == 0).any(-1).all() for each in internals.tree_leaves(masks))


def masks_by_layer(given: Any, config: Any, layout: Layout, batch: int) -> dict[int, Tensor]:
    """Returns the masks that a front made for its decoder, over all slots, for each layer that has one.

    They let the tokens of a picture see one another, for example. `given` may be a dict, by the type of layer.
    """
    by_type = given if isinstance(given, dict) else {None: given}
    types = config.get_text_config(decoder=True).layer_types if by_type is given else [None] * len(layout.layers)
    masks = {}
    for kind, mask in by_type.items():
        if mask is not None and mask.dim() > 2:
            if not layout.attends_by_operator or mask.shape[1] != 1:
                refuse("a prompt for which the model makes a mask of its own")
            seen = mask if mask.dtype == torch.bool else mask == 0
            masks[kind] = torch.nn.functional.pad(seen, (0, layout.max_length - seen.shape[3])).expand(
                batch, -1, -1, -1
            )
    return {layer: masks[kind] for layer, kind in enumerate(types, len(layout.source_layers)) if kind in masks}
