"""Holds the key-value cache of a generator, in memory that does not move, and adds tokens to it by steps."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._hybrid.generation.layout import Layout, Sizes
from trtcore._hybrid.generation.operators import Memory
from trtcore._runtime.recorder import Recorder

_MOST_SPARE = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """The functions that fill a cache, compiled or not. `recordable` says whether a step may be a CUDA graph."""

    layout: Layout
    device: torch.device
    embed: Callable[[Tensor], Tensor]
    step: Callable[..., Tensor]
    read_source: Callable[[Tensor], Sequence[Tensor]] | None
    recordable: bool = False


class _Rows:
    """The keys and values of several layers. Those of one shape are one tensor, so that one kernel can move them."""

    def __init__(self, layers: Sequence[Sizes], batch: int, slots: int, like: Tensor) -> None:
        shapes = [(batch, heads, slots, width) for heads, *widths in layers for width in widths]
        blocks = {shape: like.new_zeros(count, *shape) for shape, count in collections.Counter(shapes).items()}
        unused = {shape: iter(block) for shape, block in blocks.items()}
        self.blocks = list(blocks.values())
        self.tensors = [next(unused[shape]) for shape in shapes]


class Slots:
    """The memory of one cache, for one size of batch, with the CUDA graph that adds one token to each sequence."""

    def __init__(self, steps: Steps, batch: int) -> None:
        layout, device = steps.layout, steps.device
        self.batch = batch
        # The number of slots that the text and the source take.
        self.length = self._source_length = 0
        self._steps = steps
        self._recorder = Recorder(device, multiplies=True, one_shape=True) if steps.recordable else None
        # The tensors may be made under inference_mode, and used again outside it.
        with torch.inference_mode(False):
            like = torch.empty(0, dtype=getattr(torch, layout.dtype), device=device)
            self._text = _Rows(layout.layers, batch, layout.max_length, like)
            self._source = _Rows(layout.source_layers, batch, layout.max_source, like)
            # Empty slots count as tokens. A causal mask hides them, and a generated token then needs no mark.
            self._real = like.new_ones(batch, layout.max_length, dtype=torch.bool)
            self._source_real = like.new_zeros(batch, layout.max_source, dtype=torch.bool)
            self._length, self._farthest = (like.new_zeros((), dtype=torch.int64) for _ in range(2))
            self._next_positions = like.new_zeros(*layout.position_axes, batch, 1, dtype=torch.int64)
        tensors = self._source.tensors + self._text.tensors
        self._memory = Memory(list(zip(tensors[::2], tensors[1::2], strict=True)))

    def clear(self) -> None:
        """Empties the cache. A hidden slot still counts in some forms of attention if it holds NaN."""
        for rows, used in ((self._text, self.length), (self._source, self._source_length)):
            for block in rows.blocks:
                block[:, :, :, :used] = 0
        self._real.fill_(True)
        self._source_real.fill_(False)
        self._length.zero_()
        self._farthest.zero_()
        self.length = self._source_length = 0

    def reorder(self, sequences: Tensor) -> None:
        """Puts beams in another order. They stay among the beams of one prompt, so padding and source stay too."""
        for used in (block[:, :, :, : self.length] for block in self._text.blocks):
            used.copy_(used[:, sequences.to(used.device)])

    def read_source(self, source: Tensor, real: Tensor | None) -> None:
        assert self._steps.read_source is not None
        count = self._source_length = source.shape[1]
        self._source_real[:, :count] = True if real is None else real
        for rows, made in zip(self._source.tensors, self._steps.read_source(source), strict=True):
            rows[:, :, :count] = made

    def read(
        self,
        ids: Tensor,
        embeddings: Tensor | None,
        positions: Tensor,
        real: Tensor | None,
        masks: Mapping[int, Tensor],
    ) -> Tensor:
        """Adds tokens to the cache, and returns the logits of the last. `masks` replace the model's, by layer."""
        start, count = self.length, ids.shape[1]
        if real is not None:
            self._real[:, start : start + count] = real
        if count == 1 and embeddings is None and not masks:
            self._next_positions.copy_(positions)
            return self.follow(ids)
        embeddings, farthest = self._steps.embed(ids) if embeddings is None else embeddings, positions.max()
        for piece in _pieces(start, count, self._steps.layout.piece, masks):
            self._length.fill_(start + piece.start)
            memory = Memory(self._memory.layers, {layer: each[:, :, piece] for layer, each in masks.items()})
            logits = self._step(memory, embeddings[:, piece], ids[:, piece], positions[..., piece], farthest)
            self.length = start + piece.stop
        self._next_positions.copy_(positions[..., -1:] + 1)
        if first := self._steps.layout.stretches_from:
            # After padding on the right, positions fall back. The stretch stays, unless they fall below its start.
            self._farthest.copy_(farthest * (self._next_positions.max() + 1 >= first))
        return logits

    def follow(self, ids: Tensor) -> Tensor:
        """Adds one token to each sequence, at its next position, and returns the logits without waiting for them."""
        (logits,) = self._follow([ids]) if self._recorder is None else self._recorder.call(self._follow, [ids])
        self.length += 1
        return logits

    def _follow(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        # A sequence that has ended goes on with the padding token, which need not be in the vocabulary.
        ids = tensors[0].clamp(0, self._steps.layout.vocabulary - 1)
        logits = self._step(self._memory, self._steps.embed(ids), ids, self._next_positions, self._farthest)
        self._next_positions += 1
        return [logits]

    def _step(self, memory: Memory, embeddings: Tensor, ids: Tensor, positions: Tensor, farthest: Tensor) -> Tensor:
        real = (self._real, self._source_real) if self._source.tensors else (self._real,)
        with memory.in_use():
            logits = self._steps.step(embeddings, ids, positions, self._length, farthest, *real)
        self._length += ids.shape[1]
        return logits


def _pieces(start: int, count: int, longest: int, masks: Mapping[int, Tensor]) -> Iterator[slice]:
    """Cuts `count` tokens into pieces, but never between a token and a later one that it sees."""
    ends: Sequence[int] = range(1, count + 1)
    if masks and count > longest:
        seen = torch.stack([each.any(0)[0, :, start : start + count] for each in set(masks.values())]).any(0)
        places = torch.arange(1, count + 1, device=seen.device)
        ends = places[(seen * places).amax(1).cummax(0).values <= places].tolist()
    first = 0
    while first < count:
        if (end := max((each for each in ends if each <= first + longest), default=0)) <= first:
            refuse(f"more than {longest} tokens that all attend to one another")
        # A whole piece has a CUDA graph and faster kernels, so a long last one starts early, with some tokens again.
        is_filled = first > 0 and not masks and 2 * (end - first) > longest
        yield slice(end - longest if is_filled else first, first := end)


class CachePool:
    """A pool that lends `Slots` for one set of steps, whose engines never change.

    It keeps the last few that were returned, since recording their CUDA graph takes as long as many tokens.
    """

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self._spare = collections.deque[Slots](maxlen=_MOST_SPARE)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lend(self, batch: int) -> Iterator[Slots]:
        """Lends an empty cache. After an error it is dropped, since a step may have stopped halfway."""
        with self._lock:
            if (slots := next((each for each in self._spare if each.batch == batch), None)) is not None:
                self._spare.remove(slots)
        yield (slots := slots or Slots(self.steps, batch))
        slots.clear()
        # The next borrower may be on another stream.
        if self.steps.device.type == "cuda":
            torch.cuda.current_stream(self.steps.device).synchronize()
        with self._lock:
            self._spare.append(slots)


class Store(Cache):
    """The cache of one text, as `generate` sees it. It borrows slots from `pool`, and checks that tokens fit them."""

    def __init__(self, pool: CachePool) -> None:
        super().__init__(layers=[])
        self._pool, self._layout = pool, pool.steps.layout
        self._loan = contextlib.ExitStack()
        self._slots: Slots | None = None
        # The highest position so far.
        self.farthest = 0

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._slots = None
        self._loan.__exit__(*failure)

    def reset(self) -> None:
        self.__exit__(None, None, None)

    def slots(self, batch: int, count: int) -> Slots:
        """Returns the slots, or raises InputError if they have no room for `count` more tokens up to `farthest`."""
        layout = self._layout
        if batch > layout.max_batch:
            raise InputError(f"there are {batch} sequences, beams included, but max_batch is {layout.max_batch}")
        if (end := self.get_seq_length() + count) > layout.max_length:
            raise InputError(f"the text has reached {end} tokens, but was compiled with max_length={layout.max_length}")
        if 0 < layout.positions <= self.farthest:
            raise InputError(
                f"the text has reached position {self.farthest}, but the model has {layout.positions} positions"
            )
        self._slots = self._slots or self._loan.enter_context(self._pool.lend(batch))
        return self._slots

    def has_room(self) -> bool:
        """Returns whether one more token fits."""
        return self.get_seq_length() < self._layout.max_length and not 0 < self._layout.positions <= self.farthest + 1

    def follow(self, ids: Tensor) -> Tensor:
        self.farthest += 1
        return self.slots(len(ids), 1).follow(ids.to(self._pool.steps.device))

    @property
    def is_compileable(self) -> bool:
        return False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self._slots is None else self._slots.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._slots is not None:
            self._slots.reorder(beam_idx)

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("a way of decoding that cuts, repeats or writes to the cache")

    update = crop = batch_repeat_interleave = batch_select_indices = _refuse_change


def require_tokens(ids: Tensor, vocabulary: int) -> None:
    """Raises InputError unless a prompt holds token ids. On a GPU, a wrong one would end the process's use of CUDA."""
    if ids.numel() == 0 or ids.dtype not in (torch.int32, torch.int64):
        raise InputError(f"the prompt must hold token ids, but it is {ids.dtype} of shape {tuple(ids.shape)}")
    for token in (each for each in torch.stack(ids.aminmax()).tolist() if not 0 <= each < vocabulary):
        raise InputError(f"the prompt has the token {token}, but the vocabulary is 0 to {vocabulary - 1}")


def refuse(what: str) -> NoReturn:
    """Raises UnsupportedError for a feature of `generate` that the engines cannot serve."""
    raise UnsupportedError(
        f"generate cannot use the engines with {what}. Leave it out, as in generate(input_ids, attention_mask=mask, "
        "max_new_tokens=20), or call the original model."
    )
