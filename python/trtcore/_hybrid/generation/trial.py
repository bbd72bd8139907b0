"""Checks, in PyTorch, that generating by steps gives what the real model gives, over the whole range of lengths."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from trtcore._base.accuracy import error_of
from trtcore._base.errors import UnsupportedError
from trtcore._base.progress import silenced
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._hybrid.generation import step
from trtcore._hybrid.generation.cache import Slots
from trtcore._hybrid.generation.decoding import Decoder, settings_of
from trtcore._hybrid.generation.rotary import settle_rotary_embeddings

_SHORT_TEXT = 12
_TWO_PIECES = step.LONGEST_PIECE + _SHORT_TEXT
_NEW_TOKENS = 4
# The real model's memory grows with the square of a prompt's length, so a longer prompt goes in chunks.
_LONGEST_CALL = 8192
# Relative L2 errors. Both sides run in PyTorch, so only rounding and the order of sums may differ.
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 5e-4, 5e-3
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 8e-2}


def require_same_text(model: Any, most: int) -> None:
    """Raises UnsupportedError if the steps' logits differ from the model's in a text of up to `most` tokens."""
    for length, padded in _texts(most):
        what = f"a {'padded batch' if padded else 'text'} of {length} tokens"
        keywords = _request(model, length, padded)
        try:
            with silenced("transformers"):
                got, dtype = _logits_by_steps(_copy_for(model, length), length, keywords)
                want = torch.stack(_copy_for(model, length).generate(**keywords).logits)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UnsupportedError(f"it does not take a plain cache of keys and values in {what}: {error}") from error
        if not (gap := error_of(got, want)) <= _tolerance(model.device, dtype):
            advice = "Pass a smaller max_length" if length > _SHORT_TEXT else "Use the original model"
            raise UnsupportedError(
                f"its logits for {what} change with a cache of fixed length (by {gap:.2g} of their norm). {advice}"
            )


def _texts(most: int) -> Iterator[tuple[int, bool]]:
    """Yields the length of each text to try, and whether it is padded: short, in two pieces, and the longest."""
    for length in sorted({min(most, _SHORT_TEXT), min(most, _TWO_PIECES)}):
        if length >= _SHORT_TEXT // 2:
            yield length, True
    yield most, False


def _request(model: Any, length: int, padded: bool) -> dict[str, Any]:
    """Returns arguments for `generate` that fill a cache of this length, with forced tokens so that ties are moot."""
    new = min(_NEW_TOKENS, (length + 1) // 2)
    prompt, batch = length - new + 1, 3 if padded else 1
    text = step.sample_tokens(model, batch * (length + 1)).view(batch, -1)
    mask = torch.ones_like(text[:, :prompt])
    if padded:
        mask[0, : prompt // 3] = mask[1, prompt // 3 : -2] = mask[2, -1] = 0

    def choose(so_far: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(1, text[:, so_far.shape[1], None] % scores.shape[1], 1)

    return {
        "input_ids": text[:, :prompt],
        "attention_mask": mask,
        "logits_processor": LogitsProcessorList([choose]),
        "max_new_tokens": new,
        "prefill_chunk_size": _LONGEST_CALL if prompt > _LONGEST_CALL else None,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }


def _logits_by_steps(model: Any, length: int, keywords: dict[str, Any]) -> tuple[Tensor, torch.dtype]:
    """Generates by steps, and returns each new token's logits and the cache's dtype. This changes the model."""
    settle_rotary_embeddings(model)
    like, batch = step.cache_like(model, length), len(keywords["input_ids"])

    def lend(batch: int) -> contextlib.nullcontext[Slots]:
        return contextlib.nullcontext(Slots(types.MethodType(step.step, model), like, batch, model.device, None))

    decoder = Decoder.of(model, lend, model.device, like.dtype, batch)
    return torch.stack(decoder.generate(settings_of(model), (), keywords).logits), like.dtype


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


def _copy_for(model: Any, length: int) -> Any:
    """Returns a copy of the model with default generation settings.

    It computes in float32 unless the text is long, since rounding noise hides small differences.
    """
    model = private_copy(model)
    model.generation_config = GenerationConfig()
    for module in model.modules() if length <= _TWO_PIECES else ():
        vars(module)["_parameters"] = _WideParameters(module._parameters)
        vars(module)["_buffers"] = {name: _wide(each) for name, each in module._buffers.items()}
    return model
