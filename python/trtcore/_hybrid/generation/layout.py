"""Defines `Layout`, the facts about a model and its cache that a generator needs, and that its file keeps."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

# The name of the model's cache argument, which differs between releases of transformers.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
# A layer's heads, the width of a key, and the width of a value.
Sizes = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes that a generator was compiled for, and what its model does with tokens and the cache."""

    max_length: int
    max_batch: int
    # The most tokens of a prompt that one step reads, which bounds the engines' scratch memory.
    piece: int
    # The name of the type of keys and values.
    dtype: str
    vocabulary: int
    # The number of positions that the model has, or 0 if there is no end to them.
    positions: int
    # The number of positions past which dynamic RoPE stretches, or 0 if the model has none.
    stretches_from: int
    # The axes that `position_ids` has before the batch.
    position_axes: Sequence[int]
    # The layers that attend to the text so far.
    layers: Sequence[Sizes]
    # The layers that attend to the source, which is the result of an encoder. They are numbered first.
    source_layers: Sequence[Sizes]
    max_source: int
    source_width: int
    # Whether every layer attends through the operator `attend`, and not in the engines.
    attends_by_operator: bool
    # Whether `inputs_embeds` means the same as the result of the model's embedding.
    takes_embeddings: bool


def embedding_of(model: Any) -> Any:
    """Returns the module that embeds the tokens that the model generates."""
    return (model.get_decoder() if model.config.is_encoder_decoder else model).get_input_embeddings()


def vocabulary_size(model: Any) -> int:
    return getattr(embedding_of(model), "num_embeddings", None) or model.config.get_text_config(decoder=True).vocab_size


def sample_tokens(model: Any, count: int) -> Tensor:
    """Returns `count` token ids that are spread over the vocabulary."""
    return torch.arange(1, count + 1, device=model.device) * 7919 % vocabulary_size(model)


def parameters_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
