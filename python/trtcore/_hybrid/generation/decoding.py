"""Runs the model's own `generate`, with compiled steps in place of its `forward`."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._hybrid.generation.cache import Lender, Store, refuse
from trtcore._hybrid.generation.masks import last_sees_nothing
from trtcore._hybrid.generation.step import CACHE, vocabulary_size

_BYPASSES = "cache", "past_key_values", "cache_implementation", "assistant_model", "prompt_lookup_num_tokens"


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Runs `generate` for a model class, `kind`, with a cache that it borrows from `lend`."""

    kind: type
    lend: Lender
    device: torch.device
    dtype: torch.dtype
    max_batch: int
    vocabulary: int
    positions: float

    @classmethod
    def of(cls, model: Any, lend: Lender, device: torch.device, dtype: torch.dtype, max_batch: int) -> "Decoder":
        return cls(type(model), lend, device, dtype, max_batch, vocabulary_size(model), most_positions(model))

    def generate(self, settings: Mapping[str, Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Runs one call of `generate`. `settings` are the model's attributes, as `settings_of` returns them."""
        call: Any = object.__new__(_stepping(self.kind))
        vars(call).update(settings, _decoder=self, _store=Store(self.lend))
        config = keywords.get("generation_config") or next(iter(args[1:2]), None) or call.generation_config
        for name in (*_BYPASSES, "assistant_early_exit"):
            if keywords.get(name, getattr(config, name, None)) is not None:
                refuse(name)
        try:
            return call.generate(*args, **{**keywords, CACHE: call._store})
        finally:
            call._store.close()


class _Call:
    """A mixin that overrides the model's `forward` with a step, in the object that one call of `generate` runs on."""

    config: Any
    _decoder: Decoder
    _store: Store
    # The highest position so far.
    _farthest = 0

    @property
    def device(self) -> torch.device:
        return self._decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self._decoder.dtype

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        logits_to_keep: int = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        cache_position: Any = None,
        inputs_embeds: Any = None,
        token_type_ids: Any = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        others |= {"inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
        for name in (name for name, value in others.items() if value is not None and value is not False):
            refuse(name)
        if use_cache is False:
            refuse("use_cache=False")
        store, given = self._store, past_key_values if cache is None else cache
        if input_ids is None or logits_to_keep != 1 or not (given is None or given is store):
            refuse("a way of decoding that calls the model itself, such as guidance_scale or token_healing")
        if given is None:  # A model drops its cache when all keys have to be computed again.
            store.reset()
        (batch, count), start = input_ids.shape, store.length
        ids = input_ids.to(self.device, torch.int64)
        if attention_mask is None:
            real = torch.ones_like(ids, dtype=torch.bool)
        else:
            real = attention_mask[:, start : start + count].to(self.device, torch.bool)
        positions = torch.arange(start, start + count)[None] if position_ids is None else position_ids
        if count > 1 or start == 0:
            self._check_prompt(input_ids, attention_mask, positions)
        else:
            self._farthest += 1
        if self._farthest >= (most := self._decoder.positions):
            raise InputError(f"the text has reached position {self._farthest}, but the model has {most} positions")
        logits = store.advance(ids, positions.to(self.device, torch.int64).expand(batch, -1), real)
        return CausalLMOutputWithPast(logits=logits, **{CACHE: store})  # type: ignore[arg-type]

    def _check_prompt(self, ids: Tensor, mask: Tensor | None, positions: Tensor) -> None:
        decoder, (batch, count) = self._decoder, ids.shape
        end = self._store.length + count
        if batch > decoder.max_batch:
            raise InputError(f"there are {batch} sequences, beams included, but max_batch is {decoder.max_batch}")
        if ids.numel() == 0 or ids.dtype not in (torch.int32, torch.int64):
            raise InputError(f"the prompt must hold token ids, but it is {ids.dtype} of shape {tuple(ids.shape)}")
        if mask is not None and (mask.dim() != 2 or len(mask) != batch or mask.shape[1] < end):
            raise InputError(f"attention_mask must have the prompt's shape {(batch, end)}, not {tuple(mask.shape)}")
        if positions.dim() != 2:
            refuse(f"position_ids of {positions.dim()} axes")
        *tokens, self._farthest = torch.stack([*ids.aminmax(), positions.max().to(ids)]).tolist()
        for token in (each for each in tokens if not 0 <= each < decoder.vocabulary):
            raise InputError(f"the prompt has the token {token}, but the vocabulary is 0 to {decoder.vocabulary - 1}")
        # Where a token sees only padding, other kinds of attention average all tokens, but a step gives 0.
        gives_zero = self.config._attn_implementation == "sdpa"
        if not gives_zero and mask is not None and last_sees_nothing(self.config, mask[:, :end].bool()):
            raise UnsupportedError("the end of a prompt has only padding to attend to; pad it on the left")


@functools.cache
def _stepping(kind: type) -> type:
    return type(kind.__name__, (_Call, kind), {"__module__": kind.__module__})


def most_positions(model: Any) -> float:
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return most if most and most > 0 else math.inf


def settings_of(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the attributes for a module that has the model's settings, but none of its layers or hooks."""
    plain = {name: value for name, value in vars(model).items() if not callable(value)}
    return plain | vars(torch.nn.Module()) | {"training": False}
