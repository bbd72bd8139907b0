"""Runs the model's own `generate`, with compiled steps in place of its `forward`."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import CausalLMOutputWithPast

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._hybrid.generation.cache import CachePool, Store, refuse, require_tokens
from trtcore._hybrid.generation.front import decoder_arguments
from trtcore._hybrid.generation.layout import CACHE
from trtcore._hybrid.generation.masks import last_sees_nothing, masks_by_layer
from trtcore._hybrid.generation.sampling import sample

_OWN_CACHES = "cache", "past_key_values"
_BYPASSES = "prompt_lookup_num_tokens", "assistant_early_exit", "token_healing"
_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"
# The arguments of `forward` that describe the text. An encoder-decoder has "decoder_" before them.
_TEXT = "input_ids", "inputs_embeds", "attention_mask", "position_ids"
_SOURCE = "encoder_hidden_states", "encoder_attention_mask"
# Those that make no difference to a step.
_IGNORED = "use_cache", "return_dict", "logits_to_keep", "cache_position"
# What a model overrides if the inputs of a step are more than the last token and the next position.
_PREPARATIONS = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """Runs a model's methods for generating on its `front`, with caches from `pool`."""

    front: Any
    pool: CachePool
    dtype: torch.dtype

    def run(
        self,
        method: Any,
        settings: Mapping[str, Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        must_fit: bool = False,
    ) -> Any:
        """Calls a function such as the class's `generate`. `settings` are as `settings_of` returns them.

        With `must_fit`, a text that might outgrow the cache raises InputError before it begins.
        """
        for name in (*_OWN_CACHES, "assistant_model", "return_token_timestamps"):
            if keywords.get(name) is not None and keywords[name] is not False:
                refuse(name)
        call: Any = object.__new__(_stepping(self.front.__class__))
        layers = {name: vars(self.front)[name] for name in ("_modules", "_parameters", "_buffers")}
        with torch.no_grad(), Store(self.pool) as store:
            vars(call).update(settings, **layers, _decoder=self, _store=store, _must_fit=must_fit)
            return method(call, *args, **keywords)


class _Call:
    """A mixin that overrides the model's `forward` with steps, in the object that one call of `generate` runs on."""

    config: Any
    _decoder: Decoder
    _store: Store
    _must_fit: bool

    @property
    def device(self) -> torch.device:
        return self._decoder.pool.steps.device

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    def _prepare_cache_for_generation(
        self, config: Any, model_kwargs: dict[str, Any], *args: Any, **sizes: Any
    ) -> None:
        for name in (*_BYPASSES, *_OUTPUTS):
            if getattr(config, name, None):
                refuse(name)
        # A model's own preference, such as "hybrid", changes no result.
        if config.cache_implementation not in (None, self._decoder.front.generation_config.cache_implementation):
            refuse("cache_implementation")
        length, most = (
            sizes_of_text(config, model_kwargs, *args, **sizes)[1],
            self._decoder.pool.steps.layout.max_length,
        )
        if self._must_fit and length > most:
            raise InputError(f"the text may reach {length} tokens, but the cache has room for {most}")
        if config.use_cache is False:
            refuse("use_cache=False")
        if config.guidance_scale not in (None, 1):
            refuse("guidance_scale")
        # Some models generate several texts in one call, such as one for each part of a recording.
        self._store.reset()
        model_kwargs[CACHE] = self._store

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **keywords: Any,
    ) -> Any:
        outputs = self._prefill(input_ids, generation_config, keywords)
        is_plain = all(getattr(type(self), name) is getattr(GenerationMixin, name) for name in _PREPARATIONS)

        def advance(ids: Tensor) -> Tensor:
            nonlocal keywords
            if is_plain:
                return self._store.follow(ids[:, -1:])
            keywords = self._update_model_kwargs_for_generation(outputs, keywords, self.config.is_encoder_decoder)
            return self(**self.prepare_inputs_for_generation(ids, next_sequence_length=1, **keywords)).logits[:, -1]

        ways = logits_processor, stopping_criteria, generation_config, streamer
        made = sample(input_ids, outputs.logits[:, -1], advance, self._store.has_room, *ways)
        if not generation_config.return_dict_in_generate:
            return made["sequences"]
        return (GenerateEncoderDecoderOutput if self.config.is_encoder_decoder else GenerateDecoderOnlyOutput)(**made)

    def _beam_search(self, *args: Any, **keywords: Any) -> Any:
        made = super()._beam_search(*args, **keywords)  # type: ignore[misc]
        # The cache goes back to the pool, so the result must not hold it.
        return made if isinstance(made, Tensor) else dataclasses.replace(made, **{CACHE: None})

    def _forward(self, keywords: dict[str, Any]) -> CausalLMOutputWithPast:
        keywords = {name: each for name, each in keywords.items() if each is not None and each is not False}
        store, given = self._store, keywords.pop(CACHE, None)
        if given is None and self.config.is_encoder_decoder:
            return CausalLMOutputWithPast(logits=self._all_logits(keywords))
        if given is not store and (given is not None or keywords.get("logits_to_keep") != 1):
            refuse("a way of decoding that calls the model itself")
        if given is None:  # A model drops its cache when all keys have to be computed again.
            store.reset()
        logits = _read(self._decoder, store, self._text_of(keywords, store))
        return CausalLMOutputWithPast(logits=logits[:, None], **{CACHE: store})  # type: ignore[arg-type]

    def _all_logits(self, keywords: dict[str, Any]) -> Tensor:
        """Returns the logits of every token, for a call beside the text, as when a language or silence is detected."""
        with Store(self._decoder.pool) as store:
            text = self._text_of(keywords, store)
            if "inputs_embeds" in text:
                refuse("decoder_inputs_embeds")
            each_token = ("input_ids", "position_ids")
            logits = [
                _read(self._decoder, store, text | {x: text[x][..., at : at + 1] for x in each_token if x in text})
                for at in range(text["input_ids"].shape[1])
            ]
        return torch.stack(logits, 1)

    def _text_of(self, keywords: dict[str, Any], store: Store) -> dict[str, Any]:
        """Returns the decoder's inputs in a call of the model. It runs the front if there is more than text."""
        prefix, layout = "decoder_" * self.config.is_encoder_decoder, self._decoder.pool.steps.layout
        text = {name: keywords[prefix + name] for name in _TEXT if prefix + name in keywords}
        new = text.get("input_ids", text.get("inputs_embeds"))
        if new is None:
            refuse("a call that has no tokens")
        if store.get_seq_length() > 0 and new.shape[1] == 1:
            return text
        if "input_ids" in text:
            require_tokens(new, layout.vocabulary)
        for name in (name for name in _OUTPUTS if name in keywords):
            refuse(name)
        others = [each for name, each in keywords.items() if name not in _TEXT + _IGNORED]
        if not prefix and not internals.tree_leaves(others):
            return text
        moved = internals.tree_map_only(Tensor, lambda each: each.to(self.device), keywords)
        given = decoder_arguments(self._decoder.front, moved | {CACHE: store})
        for name in given.keys() - {*_TEXT, *_IGNORED, *(_SOURCE if prefix else ())}:
            # A model passes on the arguments that it does not know, such as those that were meant for its front.
            is_read = name in inspect.signature(self._decoder.front.get_decoder().forward).parameters
            if is_read and any(isinstance(each, Tensor) for each in internals.tree_leaves(given[name])):
                refuse(name)
        positions, own = given.get("position_ids"), moved.get(prefix + "position_ids")
        if positions is not None and (own is None or not torch.equal(positions, own)):
            refuse("a prompt for which the model works out positions of its own")
        text |= {name: given[name] for name in ("inputs_embeds", *_SOURCE) if given.get(name) is not None}
        return text | {"masks": masks_by_layer(given.get("attention_mask"), self.config, layout, len(new))}


def sizes_of_text(
    generation_config: Any,
    model_kwargs: Mapping[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> tuple[int, int, int]:
    """Returns the sequences, the most tokens and the source's tokens, for a call of `_prepare_cache_for_generation`."""
    source = model_kwargs.get("encoder_outputs")
    each = max(generation_config.num_beams, generation_config.num_return_sequences)
    return batch_size * each, max_cache_length, 0 if source is None else source[0].shape[1]


def _read(decoder: Decoder, store: Store, text: Mapping[str, Any]) -> Tensor:
    """Checks the decoder's inputs, adds them to the cache, and returns the logits of the last token."""
    layout, device, config = decoder.pool.steps.layout, decoder.pool.steps.device, decoder.front.config
    ids, embeddings, mask, positions = (text[name].to(device) if name in text else None for name in _TEXT)
    if embeddings is not None:
        if not layout.takes_embeddings:
            refuse("inputs_embeds or a picture, for this model")
        ids = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.int64) if ids is None else ids
    assert ids is not None
    (batch, count), start = ids.shape, store.get_seq_length()
    end = start + count
    positions = torch.arange(start, end, device=device)[None] if positions is None else positions.long()
    if count > 1 or start == 0:
        if mask is not None and (mask.dim() != 2 or len(mask) != batch or mask.shape[1] < end):
            raise InputError(f"attention_mask must have the prompt's shape {(batch, end)}, not {tuple(mask.shape)}")
        if positions.dim() < 2 or list(positions.shape[:-2]) not in ([], list(layout.position_axes)):
            refuse(f"position_ids of shape {tuple(positions.shape)}")
        # Where a token sees only padding, other kinds of attention average all tokens, but a step gives 0.
        if (
            config._attn_implementation != "sdpa"
            and mask is not None
            and last_sees_nothing(config, mask[:, :end].bool())
        ):
            raise UnsupportedError("the end of a prompt has only padding to attend to; pad it on the left")
        store.farthest = int(positions.max())
    else:
        store.farthest += 1
    slots = store.slots(batch, count)
    if start == 0 and layout.source_layers:
        source, real = (text.get(name) for name in _SOURCE)
        assert source is not None
        if source.shape[1] > layout.max_source:
            raise InputError(
                f"the encoder gives {source.shape[1]} tokens, but there is room for {layout.max_source}. Compile "
                "with a larger max_length."
            )
        slots.read_source(source, real)
    positions, real = positions.expand(*layout.position_axes, batch, -1), None if mask is None else mask[:, start:end]
    return slots.read(ids.long(), embeddings, positions, real, text.get("masks", {}))


@functools.cache
def _stepping(kind: Any) -> type:
    def forward(self: _Call, input_ids: Any = None, **keywords: Any) -> CausalLMOutputWithPast:
        return self._forward({"input_ids": input_ids, **keywords})

    # `generate` reads from the signature which arguments the model takes.
    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    return type(kind.__name__, (_Call, kind), {"__module__": kind.__module__, "forward": forward})


def settings_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the attributes for a module that has the model's settings, but none of its layers or hooks."""
    plain = {name: value for name, value in vars(model).items() if not callable(value)}
    return plain | vars(torch.nn.Module()) | {"training": False}
