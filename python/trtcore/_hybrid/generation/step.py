"""Defines the step function that is compiled: one call of the model for new tokens, with a cache of fixed length."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from trtcore._hybrid.generation.masks import step_masks
from trtcore._hybrid.generation.rotary import reaching
from trtcore._spec.input import Input

# The name of the model's cache argument, which differs between releases of transformers.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
# A longer prompt goes in pieces, which bounds the engine's scratch memory.
LONGEST_PIECE = 512
_USUAL_PROMPT = 128
_SAMPLED_TOKENS = 4


class _Window(Cache):
    """The cache that the model sees in one step: all of `past`, then the new keys and values, which it collects."""

    def __init__(self, past: Tensor | None = None, length: Tensor | int = 0) -> None:
        super().__init__(layers=[])
        self._past = past
        self._length = length
        self.new: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        index = len(self.new)
        self.new += [key_states, value_states]
        if self._past is None:
            return key_states, value_states
        return torch.cat([self._past[index], key_states], -2), torch.cat([self._past[index + 1], value_states], -2)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length


def step(
    model: Any, ids: Tensor, positions: Tensor, progress: Tensor, real: Tensor, past: Tensor
) -> tuple[Tensor, Tensor]:
    """Runs the model on new tokens, and returns the last token's logits and the new rows for the cache.

    `progress` holds the number of tokens in `past`, and the highest position of a prompt that goes in pieces. `real`
    tells tokens from padding in each slot, including the slots of the new tokens.
    """
    length, farthest = progress[0], progress[1]
    window = _Window(past, length)
    masks = step_masks(model.config, real, length, ids.shape[1], past.dtype)
    keywords = {"position_ids": positions, "attention_mask": masks, CACHE: window, "use_cache": True}
    with reaching(farthest):
        logits = model(ids, **keywords, logits_to_keep=1, return_dict=True).logits
    return logits[:, -1:], torch.stack(window.new)


def sample_tokens(model: Any, count: int) -> Tensor:
    """Returns `count` token ids that are spread over the vocabulary."""
    return torch.arange(1, count + 1, device=model.device) * 7919 % vocabulary_size(model)


def vocabulary_size(model: Any) -> int:
    return getattr(model.get_input_embeddings(), "num_embeddings", None) or model.config.get_text_config().vocab_size


def _sample_rows(model: Any) -> Tensor:
    """Returns the keys and values of a few tokens, in the shape (2 * layers, 1, heads, tokens, head size)."""
    window = _Window()
    model(sample_tokens(model, _SAMPLED_TOKENS)[None], use_cache=True, **{CACHE: window})
    return torch.stack(window.new)


def cache_like(model: Any, length: int) -> Tensor:
    """Returns a meta tensor with the shape and dtype of the cache for one sequence."""
    rows = _sample_rows(model)
    return rows.new_empty(*rows.shape[:3], length, rows.shape[4], device="meta")


def step_inputs(model: Any, length: int, batch: int) -> list[Input]:
    """Returns the Inputs to compile `step` for, with one profile for decoding and one for prompts."""
    longest = min(length, LONGEST_PIECE)

    def tokens(example: Tensor) -> Input:
        optimal = [(batch, 1), (batch, min(_USUAL_PROMPT, longest))]
        names = "batch", "tokens"
        return Input(
            min_shape=(1, 1), opt_shape=optimal, max_shape=(batch, longest), example=example[None], names=names
        )

    def cached(example: Tensor, axis: int) -> Input:
        names = ["batch" if at == axis else None for at in range(example.dim())]
        largest = [batch if name else size for name, size in zip(names, example.shape, strict=True)]
        return Input(min_shape=example.shape, opt_shape=largest, max_shape=largest, example=example, names=names)

    # Verification and calibration need keys and values of the magnitude that the model really makes.
    rows, slots = _sample_rows(model), torch.arange(length, device=model.device)
    past = rows[:, :, :, slots % rows.shape[3]]
    progress = Input(example=torch.tensor([length // 2, 0], device=model.device))
    return [
        tokens(sample_tokens(model, longest)),
        tokens(slots[:longest]),
        progress,
        cached(slots[None] >= 0, 0),
        cached(past, 1),
    ]
