"""Checks, in PyTorch, that generating by steps gives what the real model gives, over the whole range of lengths."""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList
from transformers.modeling_outputs import BaseModelOutput

from trtcore._base.accuracy import error_of
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import UnsupportedError
from trtcore._base.progress import log, silenced
from trtcore._frontends.pytorch.capture.lookalikes import require_copies_alike
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.isolation import may_tell_copies_apart, private_copy
from trtcore._frontends.pytorch.state.loans import Loan
from trtcore._frontends.pytorch.state.snapshot import Snapshot, global_hooks
from trtcore._hybrid.generation import step
from trtcore._hybrid.generation.cache import CachePool, Steps
from trtcore._hybrid.generation.decoding import Decoder, settings_of
from trtcore._hybrid.generation.encoder import encoder_call
from trtcore._hybrid.generation.front import stop_at_decoder
from trtcore._hybrid.generation.layout import Layout, embedding_of, sample_tokens
from trtcore._hybrid.generation.survey import keeps_keys_and_values, sample_call, sample_source, survey

_SHORT_TEXT = 12
# A text of up to this length is compared in float32, and with a padded batch. It is read in pieces of `_PIECE`.
_MIDDLE_TEXT, _PIECE = 524, 512
_NEW_TOKENS, _SOURCE_TOKENS, _PADDED_BATCH = 4, 7, 3
# The real model's memory grows with the square of a prompt's length, so a longer prompt goes in chunks.
_LONGEST_CALL = 8192
# Relative L2 errors. Both sides run in PyTorch, so only rounding and the order of sums may differ.
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 5e-4, 5e-3
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 8e-2}


def tried_layout(model: Any, max_length: int, max_batch: int) -> tuple[Layout, bool]:
    """Returns the layout with which steps give the model's logits, and the `by_operator` to prepare it with.

    Raises UnsupportedError if there is none.
    """
    require_plain_cache(model)
    with silenced("transformers"):
        if model._can_set_attn_implementation():
            try:
                return _tried(model, max_length, max_batch, True), True
            except UnsupportedError as error:
                log.info("The model's own attention is compiled, since with trtcore's %s", error)
        return _tried(model, max_length, max_batch, False), False


def require_plain_cache(model: Any) -> None:
    """Raises UnsupportedError unless keys and values are all that the model carries from token to token."""
    with silenced("transformers"), _as_refusal("a call with tokens alone"):
        is_plain = keeps_keys_and_values(model)
    if not is_plain:
        raise UnsupportedError(
            "it carries another kind of state from token to token than the keys and values of attention, as recurrent "
            "and linear-attention layers do. Use the original model"
        )


def require_faithful_copies(model: Any, layout: Layout) -> list[Loan]:
    """Raises UnsupportedError if copies act differently from the model. Every other check compares only copies.

    Returns what copies still read from the model.
    """
    if not may_tell_copies_apart(Snapshot(model, global_hooks())):
        return []
    text = sample_tokens(model, min(layout.max_length, _SHORT_TEXT))[None]
    calls = [ModelCall.of(model, None, sample_call(model, input_ids=text) | {"use_cache": False}, private=True)]
    if layout.source_layers and (encoding := encoder_call(private_copy(model), layout)):
        method, inputs = encoding
        calls.append(ModelCall.of(types.MethodType(method.__func__, model), inputs, None, private=True))
    return [x for call in calls for x in require_copies_alike(call, call.space.optimal_points()[0], parameters=False)]


def agrees(decoder: Decoder, model: Any) -> bool:
    """Returns whether a compiled decoder gives a model's logits in a short text, or a padded pair of them."""
    layout, model = decoder.pool.steps.layout, _copy(model, False)
    length = min(layout.max_length, _SHORT_TEXT)
    keywords = _request(model, length, min(layout.max_batch, 2) if length >= _SHORT_TEXT // 2 else 1)
    with silenced("transformers"):
        got = decoder.run(GenerationMixin.generate, settings_of(model), (), keywords()).logits
        gap = error_of(torch.stack(got), torch.stack(GenerationMixin.generate(model, **keywords()).logits))
    return gap <= _TOLERANCES.get(decoder.dtype, _TF32_TOLERANCE)


def _tried(model: Any, most: int, batch: int, by_operator: bool) -> Layout:
    with _as_refusal("a first step"):
        layout = survey(model, most, batch, by_operator)
    for length, padded in _texts(most):
        what = f"a {'padded batch' if padded else 'text'} of {length} tokens"
        # Rounding noise hides small differences, so all but long texts are compared in float32.
        widens, dtype = length <= _MIDDLE_TEXT, getattr(torch, layout.dtype)
        dtype = torch.promote_types(dtype, torch.float32) if widens else dtype
        own = dataclasses.replace(
            layout, max_batch=_PADDED_BATCH, piece=min(layout.piece, _PIECE), dtype=dtype_name(dtype)
        )
        with _as_refusal(what):
            real, front, stepped = (_copy(model, widens) for _ in range(3))
            keywords = _request(real, length, _PADDED_BATCH if padded else 1)
            got = _logits_by_steps(front, stepped, own, by_operator, keywords())
            want = torch.stack(GenerationMixin.generate(real, **keywords()).logits)
        if not (gap := error_of(got, want)) <= _tolerance(model.device, dtype):
            raise UnsupportedError(
                f"its logits for {what} change with a cache of fixed length (by {gap:.2g} of their norm). Pass a "
                "smaller max_length, or use the original model"
            )
    return layout


@contextlib.contextmanager
def _as_refusal(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UnsupportedError(f"it does not take a plain cache of keys and values in {what}: {error}") from error


def _texts(most: int) -> Iterator[tuple[int, bool]]:
    """Yields the length of each text to try, and whether it is padded: short, in two pieces, and the longest."""
    for length in sorted({min(most, _SHORT_TEXT), min(most, _MIDDLE_TEXT)}):
        if length >= _SHORT_TEXT // 2:
            yield length, True
    yield most, False


def _request(model: Any, length: int, batch: int) -> Callable[[], dict[str, Any]]:
    """Returns a maker of arguments for `generate` that reach this length, with forced tokens so that ties are moot.

    A batch of several is padded.
    """
    new = min(_NEW_TOKENS, (length + 1) // 2)
    prompt = length - new + 1
    text = sample_tokens(model, batch * (length + 1)).view(batch, -1)
    mask = torch.ones_like(text[:, :prompt])
    if batch > 1:
        mask[0, : prompt // 3] = mask[1, prompt // 3 : -2] = mask[-1, -1] = 0

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, text[:, so_far.shape[1], None] % scores.shape[1], 1)

    def inputs() -> dict[str, Any]:
        if not model.config.is_encoder_decoder:
            return {"input_ids": text[:, :prompt], "attention_mask": mask}
        source: Any = sample_source(model, batch, _SOURCE_TOKENS)
        real = torch.arange(_SOURCE_TOKENS, device=text.device) < _SOURCE_TOKENS - torch.arange(batch).to(text)[:, None]
        return {
            "encoder_outputs": BaseModelOutput(source),
            "attention_mask": real.long() if model.main_input_name == "input_ids" else None,
            "decoder_input_ids": text[:, :prompt],
            "decoder_attention_mask": mask,
            "decoder_start_token_id": int(text[0, 0]),
        }

    is_chunked = prompt > _LONGEST_CALL and not model.config.is_encoder_decoder
    return lambda: {
        **inputs(),
        "logits_processor": LogitsProcessorList([choose]),
        "max_new_tokens": new,
        "prefill_chunk_size": _LONGEST_CALL if is_chunked else None,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }


def _logits_by_steps(front: Any, stepped: Any, layout: Layout, by_operator: bool, keywords: dict[str, Any]) -> Tensor:
    """Generates by steps, with two copies of the model, and returns each new token's logits."""
    stop_at_decoder(front)
    step.prepare(stepped, by_operator)
    functions = embedding_of(front), step.step_function(stepped, layout), types.MethodType(step.read_source, stepped)
    decoder = Decoder(front, CachePool(Steps(layout, front.device, *functions)), getattr(torch, layout.dtype))
    return torch.stack(decoder.run(GenerationMixin.generate, settings_of(front), (), keywords).logits)


def _tolerance(device: torch.device, dtype: torch.dtype) -> float:
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_exact = dtype.itemsize >= 4 and backend.matmul.fp32_precision in ("none", "ieee")
    return _FLOAT32_TOLERANCE if is_exact else _TOLERANCES.get(dtype, _TF32_TOLERANCE)


def _wide(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and tensor.dtype in _TOLERANCES else tensor


class _WideParameters(dict[str, Any]):
    """A module's parameters, each cast to float32 when it is read, so that the model is never whole in float32."""

    def __getitem__(self, name: str) -> Any:
        return _wide(super().__getitem__(name))


def _copy(model: Any, widens: bool) -> Any:
    """Returns a copy of the model with default generation settings, which computes in float32 if it `widens`."""
    model = private_copy(model)
    model.generation_config = GenerationConfig()
    for module in model.modules() if widens else ():
        vars(module)["_parameters"] = _WideParameters(module._parameters)
        vars(module)["_buffers"] = {name: _wide(each) for name, each in module._buffers.items()}
    return model
