"""Chooses one token after another, greedily or at random, while the GPU always has the next step to work on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxLengthCriteria, SuppressTokensLogitsProcessor


class _Suppressor:
    """A `SuppressTokensLogitsProcessor` that finds its tokens once. The original waits for the GPU in every call."""

    def __init__(self, processor: Any, ids: Tensor, logits: Tensor) -> None:
        self._hidden = processor(ids, torch.zeros_like(logits)).isinf()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        return scores.masked_fill(self._hidden, -torch.inf)


class _Mailbox:
    """Brings tensors to the host without waiting for the work that is queued after them."""

    def __init__(self, like: Tensor) -> None:
        self._event = torch.cuda.Event() if like.is_cuda else None
        self._letter = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)

    def post(self, tensor: Tensor) -> None:
        self._letter.copy_(tensor, non_blocking=True)
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(tensor.device))

    def collect(self) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
        return self._letter.clone()


def sample(
    ids: Tensor,
    logits: Tensor,
    advance: Callable[[Tensor], Tensor],
    has_room: Callable[[], bool],
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> dict[str, Any]:
    """Continues `ids` from the prompt's `logits`, and returns the sequences, the scores and the logits.

    `advance` takes the sequences so far, and queues the step for their last tokens. That is done before the host
    learns whether the text has ended, so one step may be wasted. The processors, the criteria and the random numbers
    are used exactly as transformers uses them.
    """
    most = min((each.max_length for each in criteria if type(each) is MaxLengthCriteria), default=torch.inf)
    criteria = [each for each in criteria if type(each) is not MaxLengthCriteria]
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    padding = config._pad_token_tensor.to(ids.device) if pads else None
    logits = logits.to(ids.device)
    processors = LogitsProcessorList(
        _Suppressor(each, ids, logits) if type(each) is SuppressTokensLogitsProcessor else each for each in processors
    )
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    tokens_box, ended_box = _Mailbox(ended.long()), _Mailbox(ended)
    while True:
        scores = processors(ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
        if padding is not None and len(ids) > 1:
            tokens = padding.where(ended, tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        if streamer is not None:
            tokens_box.post(tokens)
        for criterion in criteria:
            ended = ended | criterion(ids, all_scores)
        ended_box.post(ended)

        is_last = ids.shape[1] >= most
        ahead = advance(ids) if not is_last and has_room() else None
        if streamer is not None:
            streamer.put(tokens_box.collect())
        if is_last or ended_box.collect().all():
            break
        logits = (advance(ids) if ahead is None else ahead).to(ids.device)
    if streamer is not None:
        streamer.end()
    return {"sequences": ids, "scores": all_scores, "logits": all_logits}
