"""Runs a Hugging Face causal model's `generate` through engines."""

import copy
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

import trtcore
from trtcore._accuracy import Bounds, error_of
from trtcore._errors import InputError, UnsupportedError
from trtcore._generation.cache import Shelf, Slots, Store, refuse
from trtcore._input import Input
from trtcore._module import CompiledModule

# A longer prompt goes in pieces, which bounds the engine's scratch memory.
_LONGEST_PIECE = 512
_USUAL_PROMPT = 128
_TRIAL_LENGTH = 4
# Releases of transformers differ in what they call it.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class _Window(Cache):
    """What the model sees in one step: the whole of `past`, then the new keys and values, which it collects."""

    def __init__(self, past: Tensor | None) -> None:
        super().__init__(layers=[])
        self._past = past
        self.new: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        index = len(self.new)
        self.new += [key_states, value_states]
        if self._past is None:
            return key_states, value_states
        return torch.cat([self._past[index], key_states], -2), torch.cat([self._past[index + 1], value_states], -2)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0


def _step(
    model: Any, ids: Tensor, positions: Tensor, real: Tensor, filled: Tensor, past: Tensor
) -> tuple[Tensor, Tensor]:
    """The last token's logits, and the rows for the cache. `real` and `filled` tell tokens from padding."""
    order = torch.arange(ids.shape[1], device=ids.device)
    # Padding sees itself, so that no row of the mask is empty.
    among_new = (real[:, None] & (order[:, None] > order)) | (order[:, None] == order)
    seen = torch.cat([filled[:, None].expand(-1, ids.shape[1], -1), among_new], -1)
    mask = torch.where(seen, 0, torch.finfo(past.dtype).min).to(past.dtype)[:, None]
    window = _Window(past)
    keywords = {"position_ids": positions, "attention_mask": mask, _CACHE: window, "use_cache": True}
    return model(ids, **keywords, logits_to_keep=1, return_dict=True).logits[:, -1:], torch.stack(window.new)


class _Generator:
    """Goes before the model's own class, in an object that has the model's settings but none of its layers."""

    _fast: CompiledModule
    _like: Tensor
    _shelf: Shelf
    _max_batch: int

    @property
    def device(self) -> torch.device:
        return self._fast.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def report(self) -> Any:
        return self._fast.report

    def update_weights(self, state_dict: Mapping[str, Tensor], *, refit: bool = False) -> None:
        self._fast.update_weights(state_dict, refit=refit)
        self._shelf = Shelf(self._fast, self._like)  # the graphs on the old one have the old engines

    def generate(self, *args: Any, **keywords: Any) -> Any:
        for name in ("cache", "past_key_values", "cache_implementation", "assistant_model", "prompt_lookup_num_tokens"):
            if keywords.get(name) is not None:
                refuse(name)
        store = Store(self._shelf)
        try:
            return super().generate(*args, **keywords | {_CACHE: store})  # type: ignore[misc]
        finally:
            store.close()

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
        **others: Any,
    ) -> CausalLMOutputWithPast:
        for name in (name for name, value in others.items() if value is not None and value is not False):
            refuse(name)
        if use_cache is False:
            refuse("use_cache=False")
        store = past_key_values if cache is None else cache
        if input_ids is None or not isinstance(store, Store) or logits_to_keep != 1:
            raise UnsupportedError("this model gives one token at a time, so call its generate(input_ids, ...)")
        batch, count = input_ids.shape
        if batch > self._max_batch:
            raise InputError(f"there are {batch} sequences, beams included, but max_batch is {self._max_batch}")
        ids = input_ids.to(self.device, torch.int64)
        real = torch.ones_like(ids) if attention_mask is None else attention_mask[:, -count:].to(self.device)
        if position_ids is None:
            position_ids = torch.arange(store.length, store.length + count)[None]
        tensors = ids, position_ids.to(self.device).expand(batch, -1), real.bool()
        for piece in zip(*(each.split(_LONGEST_PIECE, 1) for each in tensors), strict=True):
            logits = store.advance(*piece)
        return CausalLMOutputWithPast(logits=logits, **{_CACHE: store})  # type: ignore[arg-type]


def _cache_of(model: Any, length: int) -> Tensor:
    """A meta tensor like the cache of one sequence. Raises UnsupportedError unless steps give what the model does."""
    config = model.config.get_text_config()
    if config.is_encoder_decoder or (getattr(config, "sliding_window", None) or length) < length:
        raise UnsupportedError("it has an encoder, or a sliding window that is shorter than max_length")
    if length > (most := getattr(config, "max_position_embeddings", None) or length):
        raise InputError(f"max_length is {length}, but the model has {most} positions")
    ids = torch.arange(_TRIAL_LENGTH, device=model.device)[None] + 1
    want, window = model(ids, use_cache=False).logits[:, -1:], _Window(None)
    try:
        model(ids[:, :1], use_cache=True, **{_CACHE: window})
        first = torch.stack(window.new)
        like = first.new_empty(*first.shape[:3], max(length, _TRIAL_LENGTH), first.shape[4], device="meta")
        slots = Slots(types.MethodType(_step, model), like, 1, model.device, None)
        for part in ids.split(_TRIAL_LENGTH - 1, 1):
            got = slots.advance(part, part - 1, part > 0)
    except Exception as error:
        raise UnsupportedError(f"it does not take a plain cache of keys and values: {error}") from error
    if error_of(got, want) > Bounds.of([like.dtype]).tolerance:
        raise UnsupportedError("its results change with a cache of fixed length")
    return like[:, :, :, :length]


def compile_generator(model: Any, max_length: int, max_batch: int, options: Mapping[str, Any]) -> Any:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise InputError(f"model must be a causal language model of transformers, not {type(model).__name__}")
    if model.training:
        raise InputError("the model is in training mode; call `.eval()` on it before compiling")
    if not all(isinstance(each, int) and each > 0 for each in (max_length, max_batch)):
        raise InputError(f"max_length and max_batch must be 1 or more, not {max_length!r} and {max_batch!r}")
    try:
        with torch.no_grad():
            like = _cache_of(model, max_length)
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(model).__name__} cannot generate through engines, since {error}") from error

    fast = trtcore.compile(types.MethodType(_step, model), _inputs(model, like, max_batch), **options)
    generator: Any = object.__new__(type(type(model).__name__, (_Generator, type(model)), {}))
    torch.nn.Module.__init__(generator)
    own = {"config": copy.deepcopy(model.config), "generation_config": copy.deepcopy(model.generation_config)}
    own["generation_config"].update(cache_implementation=None, use_cache=True)
    settings = {
        name: value for name, value in vars(model).items() if name not in vars(generator) and not callable(value)
    }
    vars(generator).update(
        settings | own, _fast=fast, _like=like, _shelf=Shelf(fast, like), _max_batch=max_batch, training=False
    )
    return generator


def _inputs(model: Any, like: Tensor, batch: int) -> list[Input]:
    """Of `_step`, with one profile for decoding and one for prompts."""
    length = like.shape[3]
    longest = min(length, _LONGEST_PIECE)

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

    # Verify and calibration need keys and values of the size that the model really makes.
    order, window = torch.arange(longest, device=model.device), _Window(None)
    ids = order * 7919 % model.config.get_text_config().vocab_size
    with torch.no_grad():
        model(ids[None, :_TRIAL_LENGTH], use_cache=True, **{_CACHE: window})
    rows, slots = torch.stack(window.new), torch.arange(length, device=model.device)
    past, filled = rows[:, :, :, slots % rows.shape[3]], slots[None] < _TRIAL_LENGTH
    return [tokens(ids), tokens(order), tokens(order >= 0), cached(filled, 0), cached(past, 1)]
