"""Holds the key-value cache of a generator, in memory that does not move."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._hybrid.generation import step
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.recorder import Recorder

_MOST_SPARE = 4
# A function that lends the slots for a batch of a given size.
Lender = Callable[[int], contextlib.AbstractContextManager["Slots"]]


class Slots:
    """The memory of one key-value cache, with the step function that fills it.

    `rows` has the shape (2 * layers, batch, heads, the most tokens, head size), and `like` is the same with a batch
    of 1. `run` is the step function. With a `recorder`, the step for one token becomes a CUDA graph that uses the
    rows in place.
    """

    def __init__(self, run: Any, like: Tensor, batch: int, device: torch.device, recorder: Recorder | None) -> None:
        self._run = run
        self._recorder = recorder
        # The tensors may be made under inference_mode, and used again outside it.
        with torch.inference_mode(False):
            self.rows = torch.zeros(len(like), batch, *like.shape[2:], dtype=like.dtype, device=device)
            self.real = torch.zeros(batch, like.shape[3], dtype=torch.bool, device=device)
            self._progress = torch.zeros(2, dtype=torch.int64, device=device)
            self._length, self._farthest = self._progress[0], self._progress[1]

    def clear(self) -> None:
        for each in (self.rows, self.real, self._progress):
            each.zero_()

    def advance(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        """Adds new tokens to the cache, and returns the logits of the last one."""
        if ids.shape[1] == 1 and self._recorder is not None:
            return self._recorder.call(self._advance, (ids, positions, real))[0]
        if ids.shape[1] <= step.LONGEST_PIECE:
            return self._advance((ids, positions, real))[0]
        self._farthest.copy_(positions.max())
        for piece in zip(*(each.split(step.LONGEST_PIECE, 1) for each in (ids, positions, real)), strict=True):
            logits = self._advance(piece)[0]
        self._farthest.zero_()
        return logits

    def _advance(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        ids, positions, real = tensors
        places = self._length + torch.arange(ids.shape[1], device=ids.device)
        self.real.index_copy_(1, places, real)
        logits, new = self._run(ids, positions, self._progress, self.real, self.rows)
        self.rows.index_copy_(3, places, new)
        self._length += ids.shape[1]
        return [logits]


class CachePool:
    """A pool that lends `Slots` for one compiled module, whose engines never change.

    It keeps the last few that were returned, since recording their CUDA graph takes as long as many tokens.
    """

    def __init__(self, fast: CompiledModule, like: Tensor) -> None:
        self.fast = fast
        self.like = like
        self._spare = collections.deque[Slots](maxlen=_MOST_SPARE)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lend(self, batch: int) -> Iterator[Slots]:
        slots = self._take(batch)
        yield slots
        # The next borrower may be on another stream.
        if slots.rows.is_cuda:
            torch.cuda.current_stream(slots.rows.device).synchronize()
        with self._lock:
            self._spare.append(slots)

    def _take(self, batch: int) -> Slots:
        with self._lock:
            if (slots := next((each for each in self._spare if len(each.real) == batch), None)) is not None:
                self._spare.remove(slots)
        if slots is not None:
            slots.clear()
            return slots
        fast, contents = self.fast, contents_of(self.fast)
        programs = contents.programs
        recordable = all(each.recordable for each in programs) and not contents.captures_late
        multiplies = any(each.multiplies for each in programs)
        recorder = Recorder(fast.device, multiplies=multiplies, one_shape=True) if recordable else None
        return Slots(fast, self.like, batch, fast.device, recorder)


class Store(Cache):
    """The cache of one call of `generate`, as transformers sees it. It borrows slots from `lend` during that call."""

    def __init__(self, lend: Lender) -> None:
        super().__init__(layers=[])
        self._lend: Lender | None = lend
        self._loan = contextlib.ExitStack()
        self._slots: Slots | None = None
        self.length = 0

    def __bool__(self) -> bool:
        return True

    def advance(self, ids: Tensor, positions: Tensor, real: Tensor) -> Tensor:
        if self._lend is None:
            refuse("the cache of a call that has ended")
        self._slots = self._slots or self._loan.enter_context(self._lend(len(ids)))
        if (end := self.length + ids.shape[1]) > (most := self._slots.real.shape[1]):
            raise InputError(f"the text has reached {end} tokens, but was compiled with max_length={most}")
        logits = self._slots.advance(ids, positions, real)
        self.length = end
        return logits

    def reset(self) -> None:
        self._loan.close()
        self._slots, self.length = None, 0

    def close(self) -> None:
        self._loan.close()
        self._lend = self._slots = None

    @property
    def is_compileable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._slots is not None:
            self._slots.rows.copy_(self._slots.rows[:, beam_idx])
            self._slots.real.copy_(self._slots.real[beam_idx])

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("a way of decoding that cuts, repeats or writes to the cache")

    update = crop = batch_repeat_interleave = batch_select_indices = _refuse_change


def refuse(what: str) -> NoReturn:
    """Raises UnsupportedError for a feature of `generate` that the engines cannot serve."""
    raise UnsupportedError(
        f"generate cannot use the engines with {what}. Leave it out, as in generate(input_ids, attention_mask=mask, "
        "max_new_tokens=20), or call the original model."
    )
