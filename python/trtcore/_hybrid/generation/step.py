"""Defines the step that is compiled: one call of the model's own `forward` for new tokens, over a cache in place.

The model is told that the cache has all its slots, so it makes its own masks and biases for all of them. If it then
hands what the cache returned to transformers' attention interface, the operator `attend` does the work. Otherwise
the model's own attention is compiled, and reads every slot.
"""

import contextvars
import dataclasses
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache, EncoderDecoderCache, PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from trtcore._hybrid.generation import operators
from trtcore._hybrid.generation.experts import mix_experts
from trtcore._hybrid.generation.layout import CACHE, Layout, Sizes, embedding_of, parameters_of, sample_tokens
from trtcore._hybrid.generation.rotary import settle_rotary_embeddings
from trtcore._spec.input import Input

_USUAL_PROMPT, _FEW_TOKENS = 128, 3
# The names under which transformers knows a step's attention. The second stands in for "sdpa", which caps no scores.
_CAPPED, _UNCAPPED = "trtcore", "trtcore_uncapped"


@dataclasses.dataclass
class _Layer:
    """One layer of the cache in a step: all its `keys` and `values`, and the new ones, which a source has none of."""

    index: int
    sizes: Sizes
    new: tuple[Tensor, Tensor] | tuple[None, None]
    keys: Tensor
    values: Tensor
    by_operator: bool = False


@dataclasses.dataclass
class Step:
    """What the model's hooks and its attention need to know of the step that is under way."""

    embeddings: Tensor
    length: Tensor
    farthest: Tensor
    real: Tensor
    source: Tensor | None
    source_real: Tensor | None
    layers: list[_Layer] = dataclasses.field(default_factory=list)
    has_bias: bool = False
    # Layers share masks, so each is prepared once. The model's own mask is kept so that its id stays taken.
    masks: dict[tuple[int, bool], tuple[Any, Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    def add_layer(self, sizes: Sizes, dtype: torch.dtype, new: Any = (None, None)) -> _Layer:
        real, index = self.source_real if new[0] is None else self.real, len(self.layers)
        self.layers.append(_Layer(index, sizes, new, *operators.cached(real, *new, self.length, index, sizes, dtype)))
        return self.layers[-1]

    def mask_and_spans(self, mask: Tensor | None, is_source: bool) -> tuple[Tensor, Tensor]:
        if (id(mask), is_source) not in self.masks:
            real: Any = self.source_real if is_source else self.real
            seen = (real[:, None, None] if mask is None else mask).expand(-1, 1, self.embeddings.shape[1], -1)
            self.masks[id(mask), is_source] = mask, seen, operators.spans_of(seen)
        return self.masks[id(mask), is_source][1:]


_step = contextvars.ContextVar[Step]("step")


class _TextCache(Cache):
    """The cache of the text so far, as the model sees it in a step."""

    def __init__(self, step: Step) -> None:
        super().__init__(layers=[])
        self._step = step

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new = key_states.to(value_states.dtype), value_states
        layer = self._step.add_layer(sizes_of(*new), value_states.dtype, new)
        return layer.keys, layer.values

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._step.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._step.real.shape[1], 0

    @property
    def is_compileable(self) -> bool:
        return True  # so that transformers never leaves a mask out


class _SourceCache(Cache):
    """The cache of the source. It is either complete, or collects the keys and values that the model makes."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.made: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.made += [key_states, value_states]
        return key_states, value_states


def sizes_of(keys: Tensor, values: Tensor) -> Sizes:
    return [keys.shape[1], keys.shape[3], values.shape[3]]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, caps: bool, **settings: Any
) -> tuple[Tensor, None]:
    step, mask, bias, sinks = _step.get(), attention_mask, settings.get("position_bias"), settings.get("s_aux")
    scale, softcap = settings.get("scaling") or query.shape[-1] ** -0.5, float((caps and settings.get("softcap")) or 0)
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else bias + mask
    layer = next((each for each in step.layers if each.keys is key and each.values is value), None)
    is_source = layer is not None and layer.new[0] is None
    if layer is None or not (is_source if mask is None else mask.shape[1] == 1):
        return operators.attention(query, key, value, mask, bias, sinks, scale, softcap), None
    layer.by_operator, step.has_bias = True, step.has_bias or bias is not None
    bias = None if bias is None else bias.expand(-1, *query.shape[1:3], key.shape[2])
    tensors = query.to(key.dtype), *layer.new, step.length, *step.mask_and_spans(mask, is_source), bias, sinks
    return operators.attend(*tensors, layer.index, layer.sizes, float(scale), softcap), None


def _mask(**arguments: Any) -> Any:
    arguments.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(**arguments)


for _name in (_CAPPED, _UNCAPPED):
    AttentionInterface.register(_name, functools.partial(_attention, caps=_name == _CAPPED))
    AttentionMaskInterface.register(_name, _mask)
ExpertsInterface.register(_CAPPED, mix_experts)


def _with_source(decoder: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    given = {"encoder_hidden_states": _step.get().source, "encoder_attention_mask": _step.get().source_real}
    return args, {name: given.get(name, value) for name, value in keywords.items()}


def prepare(model: Any, by_operator: bool) -> None:
    """Changes a private copy of a model, so that it can make steps. `by_operator` also replaces its attention."""
    settle_rotary_embeddings(model, lambda: _step.get().farthest)
    embedding_of(model).register_forward_hook(lambda *_: _step.get().embeddings)
    if (head := model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(lambda _, args: (args[0][:, -1:], *args[1:]))
    if model.config.is_encoder_decoder:
        model.get_decoder().register_forward_pre_hook(_with_source, with_kwargs=True)
    for config in (getattr(each, "config", None) for each in model.modules()):
        if isinstance(config, PreTrainedConfig):
            config._experts_implementation_internal = _CAPPED
            if by_operator and config._attn_implementation not in (_CAPPED, _UNCAPPED):
                config._attn_implementation_internal = _UNCAPPED if config._attn_implementation == "sdpa" else _CAPPED


def run(model: Any, step: Step, ids: Tensor, positions: Tensor, source: _SourceCache | None) -> Tensor:
    """Calls a prepared model, and returns the logits of the last token."""
    cache: Cache = _TextCache(step)
    keywords: dict[str, Any] = {"input_ids": ids, "attention_mask": step.real, "position_ids": positions}
    if source is not None:
        keywords = {f"decoder_{name}": value for name, value in keywords.items()}
        if "decoder_position_ids" not in parameters_of(model.forward):
            del keywords["decoder_position_ids"]
        # The model may pass this through layers of its own, whose result `_with_source` replaces.
        width = getattr(model.get_encoder().config, "hidden_size", None) or step.embeddings.shape[2]
        keywords["encoder_outputs"] = BaseModelOutput(step.embeddings.new_zeros(ids.shape[0], 1, width))
        cache = EncoderDecoderCache(cache, source)
        source.layers = list[Any](step.layers)  # the model reads their `keys` and `values`
        cache.is_updated = dict.fromkeys(range(len(step.layers)), True)
    token = _step.set(step)
    try:
        return model(**keywords, **{CACHE: cache}, use_cache=True, return_dict=True).logits[:, -1].float()
    finally:
        _step.reset(token)


def step_function(model: Any, layout: Layout) -> Any:
    """Returns the step of a prepared model, as a method of it."""

    def step(
        model: Any,
        embeddings: Tensor,
        ids: Tensor,
        positions: Tensor,
        length: Tensor,
        farthest: Tensor,
        real: Tensor,
        source_real: Tensor | None = None,
    ) -> Tensor:
        """Adds tokens to a cache that holds `length`, and returns the logits of the last one.

        `farthest` is the highest position of a prompt that goes in pieces. `real` and `source_real` tell tokens from
        padding in each slot.
        """
        # The operators write from this slot on, whatever values verification tries.
        length = length.clamp(0, layout.max_length - 1).minimum(length.new_full((), layout.max_length) - ids.shape[1])
        if source_real is None:
            return run(model, Step(embeddings, length, farthest, real, None, None), ids, positions, None)
        source = embeddings.new_zeros(()).expand(*source_real.shape, layout.source_width)
        own = Step(embeddings, length, farthest, real, source, source_real)
        for sizes in layout.source_layers:
            own.add_layer(sizes, getattr(torch, layout.dtype))
        return run(model, own, ids, positions, _SourceCache())

    return types.MethodType(step, model)


def first_step(model: Any, ids: Tensor, positions: Tensor, source: Tensor | None) -> tuple[Step, list[Tensor]]:
    """Makes a step with an empty cache. Returns it, and the keys and values that the model made of the source."""
    real, zero = torch.ones_like(ids, dtype=torch.bool), ids.new_zeros(())
    source_real = None if source is None else source.new_ones(source.shape[:2], dtype=torch.bool)
    step, cache = Step(embedding_of(model).forward(ids), zero, zero, real, source, source_real), _SourceCache()
    run(model, step, ids, positions, None if source is None else cache)
    return step, cache.made


def read_source(model: Any, source: Tensor) -> list[Tensor]:
    """Returns the keys and values that each layer makes of a source. Capturing drops the rest of the step."""
    ids = source.new_zeros(source.shape[0], 1, dtype=torch.int64)
    return first_step(model, ids, ids, source)[1]


def ranged(example: Tensor, names: Sequence[str | None], optima: Sequence[dict[str, int]], **most: int) -> Input:
    """Returns an Input whose named axes go from 1 to `most`."""

    def shape(sizes: dict[str, int]) -> list[int]:
        return [sizes[name] if name else size for name, size in zip(names, example.shape, strict=True)]

    low, optimal = shape(dict.fromkeys(most, 1)), list(map(shape, optima))
    return Input(min_shape=low, opt_shape=optimal, max_shape=shape(most), example=example, names=names)


def step_inputs(model: Any, layout: Layout) -> list[Input]:
    """Returns the Inputs to compile a step for, with profiles for decoding one sequence and all, and for prompts."""
    batch, piece = layout.max_batch, layout.piece
    # The profile that takes every other shape is tuned for the first.
    points = dict.fromkeys([(batch, min(_USUAL_PROMPT, piece)), (batch, 1), (1, 1), (batch, piece)])
    optima = [{"batch": sequences, "tokens": tokens} for sequences, tokens in points]

    def each(example: Tensor, *names: str | None) -> Input:
        return ranged(example, names, optima, batch=batch, tokens=piece)

    ids = sample_tokens(model, piece)[None]
    positions = torch.arange(piece, device=ids.device).repeat(*layout.position_axes, 1, 1)
    slots = (ids.new_ones(1, count, dtype=torch.bool) for count in (layout.max_length, layout.max_source) if count)
    return [
        each(embedding_of(model).forward(ids), "batch", "tokens", None),
        each(ids, "batch", "tokens"),
        each(positions, *[None] * len(layout.position_axes), "batch", "tokens"),
        Input(example=ids.new_zeros(())),
        Input(example=ids.new_zeros(())),
        *(each(real, "batch", None) for real in slots),
    ]


def later_steps(inputs: Sequence[Input], layout: Layout) -> list[tuple[list[Tensor], dict[str, Any]]]:
    """Returns calls to verify a step on, in the middle of a padded text and at sizes that have no profile of their own.

    The compiler would try only an empty cache, and the ends of the ranges.
    """
    examples: Any = [each.example for each in inputs]
    embeddings, ids, positions, zero, _, *slots = examples
    length, calls = layout.max_length // 2, list[tuple[list[Tensor], dict[str, Any]]]()
    batch = min(2, layout.max_batch)
    for count in sorted({1, min(_FEW_TOKENS, layout.piece, layout.max_length - length)}):
        picks = torch.arange(batch * count, device=ids.device).view(batch, count) % layout.piece
        real = [each.repeat(batch, 1) for each in slots]
        for each in real:
            each[-1, : min(length, each.shape[1]) // 2] = False
        own_positions = positions[..., :count].expand(*layout.position_axes, batch, -1) + length
        calls.append(([embeddings[0, picks], ids[0, picks], own_positions, zero + length, zero, *real], {}))
    return calls
