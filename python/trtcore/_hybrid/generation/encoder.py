"""Compiles the encoder of an encoder-decoder, if the shapes of its inputs can be known without an example."""

import functools
import math
import types
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from trtcore._base.errors import InputError
from trtcore._hybrid.generation.cache import refuse, require_tokens
from trtcore._hybrid.generation.front import takes_text
from trtcore._hybrid.generation.layout import Layout
from trtcore._hybrid.generation.step import ranged
from trtcore._spec.input import Input

_USUAL_TEXT = 128
_SAMPLED_TOKENS = 4


def _encode_text(model: Any, embeddings: Tensor, mask: Tensor) -> Tensor:
    return model.get_encoder()(inputs_embeds=embeddings, attention_mask=mask)[0]


def _encode_sound(model: Any, features: Tensor) -> Tensor:
    return model.get_encoder()(features)[0]


def encoder_call(model: Any, layout: Layout) -> tuple[Any, list[Input]] | None:
    """Returns a method of the model that runs its encoder, with the Inputs to compile it for, or None."""
    encoder, batch = model.get_encoder(), layout.max_batch
    if takes_text(model):
        most = min(layout.max_source, getattr(encoder.config, "max_position_embeddings", None) or layout.max_source)
        embedding = encoder.get_input_embeddings()
        ids = torch.arange(most, device=model.device)[None] * 7919 % len(embedding.weight)
        few = ids[:, :_SAMPLED_TOKENS]
        if not torch.allclose(encoder(few)[0], _encode_text(model, embedding(few), torch.ones_like(few)), 2e-2, 1e-3):
            return None
        optima = [{"batch": batch, "tokens": min(most, _USUAL_TEXT)}]
        names, examples = ["batch", "tokens", None], (embedding(ids), torch.ones_like(ids))
        inputs = [ranged(each, names[: each.dim()], optima, batch=batch, tokens=most) for each in examples]
        return types.MethodType(_encode_text, model), inputs
    if not (bins := getattr(encoder.config, "num_mel_bins", None)):
        return None
    # A spectrogram of one fixed length, which the convolutions shorten to the source's.
    frames = layout.max_source * math.prod(x.stride[0] for x in encoder.modules() if isinstance(x, torch.nn.Conv1d))
    features = torch.randn(1, bins, frames, generator=torch.Generator().manual_seed(0), device="cpu")
    features = features.to(model.device, model.dtype)
    try:
        encoder(features[..., : frames // 2])
    except ValueError:
        optima = [{"batch": each} for each in dict.fromkeys([1, batch])]
        return types.MethodType(_encode_sound, model), [ranged(features, ["batch", None, None], optima, batch=batch)]
    return None


def use_engines(front: Any, fast: Any) -> None:
    """Makes the front's encoder call a module that was compiled from `encoder_call`."""
    encoder = front.get_encoder()
    name, embed = front.main_input_name, encoder.get_input_embeddings() if takes_text(front) else None

    # `generate` reads from the signature which arguments the encoder takes.
    @functools.wraps(types.MethodType(type(encoder).forward, object()))
    def forward(first: Any = None, attention_mask: Any = None, inputs_embeds: Any = None, **others: Any) -> Any:
        first = others.pop(name, first)
        for other, value in others.items():
            if isinstance(value, Tensor) or (value is True and other.startswith("output_")):
                refuse(other)
        if embed is None:
            return BaseModelOutput(fast(first.to(fast.device)))
        if inputs_embeds is None:
            require_tokens(first, len(embed.weight))
            inputs_embeds = embed(first.to(fast.device))
        if attention_mask is None:
            attention_mask = torch.ones(inputs_embeds.shape[:2])
        try:
            return BaseModelOutput(fast(inputs_embeds.to(fast.device), attention_mask.to(fast.device, torch.int64)))
        except InputError as error:
            raise InputError(f"the encoder's text does not fit max_length and max_batch: {error}") from None

    encoder.forward = forward
