"""The keys and values of the tokens so far, which stay in one place."""

import collections
import copy
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from trtcore._errors import InputError, UnsupportedError
from trtcore._module import CompiledModule
from trtcore._runtime.recorder import Recorder

_MOST_SPARE = 4


class Slots:
    """The memory of a cache. `rows` is (2 * layers, batch, heads, the most tokens, size); `like` has a batch of 1.

    With a `recorder`, the step for one token becomes a CUDA graph that reads and writes the rows where they are.
    """

    def __init__(self, step: Any, like: Tensor, batch: int, device: torch.device, recorder: Recorder | None) -> None:
        self._step = step
        self._recorder = recorder
        # They may be made under inference_mode, and used again outside it.
        with torch.inference_mode(False):
            self.rows = torch.zeros(len(like), batch, *like.shape[2:], dtype=like.dtype, device=device)
            self.filled = torch.zeros(batch, like.shape[3], dtype=torch.bool, device=device)
            self._length = torch.zeros((), dtype=torch.int64, device=device)

    def clear(self) -> None:
        for each in (self.rows, self.filled, self._length):
            each.zero_()

    def advance(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        if self._recorder is None or ids.shape[1] > 1:
            return self._advance((ids, positions, real))[0]
        return self._recorder.call(self._advance, (ids, positions, real))[0]

    def _advance(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        ids, positions, real = tensors
        logits, new = self._step(ids, positions, real, self.filled, self.rows)
        places = self._length + torch.arange(ids.shape[1], device=ids.device)
        self.rows.index_copy_(3, places, new)
        self.filled.index_copy_(1, places, real)
        self._length += ids.shape[1]
        return [logits]


class Shelf:
    """Lends slots. It keeps the last few that came back, since recording their graph takes as long as many tokens."""

    def __init__(self, fast: CompiledModule, like: Tensor) -> None:
        self._fast = fast
        self._like = like
        self._spare = collections.deque[Slots](maxlen=_MOST_SPARE)
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shelf":
        return Shelf(copy.deepcopy(self._fast, memo), self._like)

    def take(self, batch: int) -> Slots:
        with self._lock:
            if (slots := next((each for each in self._spare if len(each.filled) == batch), None)) is not None:
                self._spare.remove(slots)
        if slots is not None:
            slots.clear()
            return slots
        fast, programs = self._fast, list(self._fast._programs)
        recordable = all(each.recordable for each in programs) and not fast._captures_late
        multiplies = any(each.multiplies for each in programs)
        recorder = Recorder(fast.device, multiplies=multiplies, one_shape=True) if recordable else None
        return Slots(fast, self._like, batch, fast.device, recorder)

    def give_back(self, slots: Slots) -> None:
        # The next to take them may be on another stream.
        if slots.rows.is_cuda:
            torch.cuda.current_stream(slots.rows.device).synchronize()
        with self._lock:
            self._spare.append(slots)


class Store(Cache):
    """The cache of one call of `generate`, as transformers sees it. It has slots while that call lasts."""

    def __init__(self, shelf: Shelf) -> None:
        super().__init__(layers=[])
        self.shelf: Shelf | None = shelf
        self.slots: Slots | None = None
        self.length = 0

    def advance(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        if self.shelf is None:
            refuse("the cache of a call that has ended")
        self.slots = self.slots or self.shelf.take(len(ids))
        if (end := self.length + ids.shape[1]) > (most := self.slots.filled.shape[1]):
            raise InputError(f"the text has reached {end} tokens, but was compiled with max_length={most}")
        logits = self.slots.advance(ids, positions, real)
        self.length = end
        return logits

    def close(self) -> None:
        if self.shelf is not None and self.slots is not None:
            self.shelf.give_back(self.slots)
        self.shelf = self.slots = None

    @property
    def is_compileable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.slots is not None:
            self.slots.rows.copy_(self.slots.rows[:, beam_idx])
            self.slots.filled.copy_(self.slots.filled[beam_idx])


def refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"generate cannot use the engines with {what}. Leave it out, as in generate(input_ids, attention_mask=mask, "
        "max_new_tokens=20), or call the original model."
    )
