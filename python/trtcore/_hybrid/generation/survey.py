"""Finds a model's `Layout` by watching what it does with transformers' cache in a short call."""

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from trtcore._base.dtypes import dtype_name
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._hybrid.generation import step
from trtcore._hybrid.generation.front import decoder_arguments, stop_at_decoder
from trtcore._hybrid.generation.layout import CACHE, Layout, embedding_of, sample_tokens, vocabulary_size
from trtcore._hybrid.generation.rotary import stretches

_SAMPLED_TOKENS = 4
# Some releases of transformers have a dummy for a layer that shares another's keys and values.
_PLAIN_LAYERS = [getattr(cache_utils, f"{kind}Layer", object) for kind in ("Dynamic", "DynamicSlidingWindow", "Dummy")]
# A piece of a prompt has at least this many tokens of each sequence, and more while the batch has under `_PIECE_ROWS`.
_SHORTEST_PIECE, _PIECE_ROWS = 512, 2048
# The least room for an encoder's result, if the model does not say how long that is.
_USUAL_SOURCE = 1024


def most_positions(model: Any) -> int:
    """Returns the number of positions that the model has, or 0 if there is no end to them."""
    config = model.config.get_text_config(decoder=True)
    most = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return most if most and most > 0 and not stretches(model) else 0


def sample_source(model: Any, batch: int, length: int, width: int = 0) -> Tensor:
    """Returns values such as an encoder might give, which are the same in every call."""
    width, generator = width or model.get_encoder().config.hidden_size, torch.Generator().manual_seed(0)
    return torch.randn(batch, length, width, generator=generator, device="cpu").to(embedding_of(model).weight)


def sample_call(model: Any, **text: Tensor) -> dict[str, Any]:
    if not model.config.is_encoder_decoder:
        return text
    source: Any = sample_source(model, 1, _SAMPLED_TOKENS)
    return {f"decoder_{name}": each for name, each in text.items()} | {"encoder_outputs": BaseModelOutput(source)}


def keeps_keys_and_values(model: Any) -> bool:
    """Returns whether the cache that the model makes for itself holds keys and values, and nothing else."""
    call = sample_call(model, input_ids=sample_tokens(model, _SAMPLED_TOKENS)[None])
    cache = private_copy(model)(**call, use_cache=True, return_dict=True).get(CACHE)
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None) or [cache]
    return all(type(each) in _PLAIN_LAYERS for each in layers)


def survey(model: Any, max_length: int, max_batch: int, by_operator: bool) -> Layout:
    """Returns the layout of a model's steps. `by_operator` is as for `step.prepare`."""
    ids = sample_tokens(model, _SAMPLED_TOKENS)[None]
    positions = private_copy(model)._prepare_position_ids_for_generation(ids, {"input_ids": ids})
    stop_at_decoder(front := private_copy(model))
    given = decoder_arguments(front, sample_call(model, input_ids=ids))
    source = given.get("encoder_hidden_states") if model.config.is_encoder_decoder else None
    step.prepare(stepped := private_copy(model), by_operator)
    first, made = step.first_step(stepped, ids, positions, source)
    by_operator = all(each.by_operator for each in first.layers)
    # Otherwise the engines hold a number for each head, token and slot.
    is_lean = by_operator and not first.has_bias
    max_source = getattr(model.config, "max_source_positions", None) or max(max_length, _USUAL_SOURCE)
    return Layout(
        max_length=max_length,
        max_batch=max_batch,
        piece=min(max_length, max(_SHORTEST_PIECE, is_lean * _PIECE_ROWS // max_batch)),
        dtype=dtype_name(first.layers[0].keys.dtype),
        vocabulary=vocabulary_size(model),
        positions=most_positions(model),
        stretches_from=model.config.get_text_config(decoder=True).max_position_embeddings if stretches(model) else 0,
        position_axes=list(positions.shape[:-2]),
        layers=[each.sizes for each in first.layers],
        source_layers=[step.sizes_of(*each) for each in zip(made[::2], made[1::2], strict=True)],
        max_source=0 if source is None else max_source,
        source_width=0 if source is None else source.shape[2],
        attends_by_operator=by_operator,
        takes_embeddings=_takes_embeddings(private_copy(model), ids, given.get("inputs_embeds")),
    )


def _takes_embeddings(model: Any, ids: Tensor, passed_on: Tensor | None) -> bool:
    """Returns whether `inputs_embeds` is just what the embedding gives, and the ids count for nothing else.

    `passed_on` is what the model gives its decoder for these ids. This changes the model.
    """
    embeddings = embedding_of(model)(ids)
    try:
        logits = model(**sample_call(model, inputs_embeds=embeddings)).logits
    except (TypeError, ValueError, AttributeError):
        return False
    # A step takes embeddings in this way.
    embedding_of(model).register_forward_hook(lambda *_: embeddings)
    by_hook = (model(**sample_call(model, input_ids=each)).logits for each in (ids, torch.zeros_like(ids)))
    is_passed_on = passed_on is None or torch.equal(passed_on, embeddings)
    return is_passed_on and all(torch.allclose(logits, each, 2e-2, 1e-3) for each in by_hook)
