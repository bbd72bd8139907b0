"""Records a function of engines and PyTorch operators as CUDA graphs, one for each input shape that recurs.

PyTorch's `CUDAGraph` is not used, because while it records, drawing random numbers in any other thread raises.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, restored, restoring
from trtcore._base.progress import log

Tensors = Sequence[torch.Tensor]
Function = Callable[[Tensors], Sequence[Any]]
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_dispatch_modes = internals.dispatch_mode_count


class _Pool:
    """A private pool of PyTorch's allocator, whose memory no other code gets, even while it is free."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._key = device.index, torch.cuda.graph_pool_handle()
        self._claims = 0
        # An estimate, since other threads allocate too.
        self.bytes = 0

    @contextlib.contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        reserved = torch.cuda.memory_reserved(self._device)
        internals.begin_allocating_to_pool(*self._key)
        self._claims += 1
        try:
            yield
        finally:
            internals.end_allocating_to_pool(*self._key)
            self.bytes += max(torch.cuda.memory_reserved(self._device) - reserved, 0)

    def release(self) -> None:
        for _ in range(self._claims):
            internals.release_pool(*self._key)


class _Stage:
    """The lanes on whose streams CUDA graphs are recorded.

    Stages are reused, because PyTorch never frees the cuBLAS workspace that it keeps for each stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.lanes = _C.Lanes(device.index)
        self._workspaces = collections.defaultdict[int, _Pool](functools.partial(_Pool, device))

    def reserve_workspaces(self, stream: torch.cuda.Stream) -> None:
        """Allocates the cuBLAS workspaces of the current stream in a private pool.

        torch.compile frees all workspaces, and recorded graphs would go on writing to that memory.
        """
        with self._workspaces[stream.cuda_stream].serving_this_thread():
            square = torch.zeros(8, 8, device=stream.device)
            torch.addmm(square[0], square @ square, square)


_idle_stages = collections.defaultdict[torch.device, collections.deque[_Stage]](collections.deque)


@dataclasses.dataclass
class _RecordedCall:
    """The CUDA graphs of one call, for one set of input shapes and dtypes. Each lane has its own."""

    work: _C.RecordedWork
    # The graphs' own buffers. Each call's inputs are copied to them, and its results from them.
    buffers: list[Tensors] = dataclasses.field(default_factory=list)
    results: Sequence[Any] = ()


class _RecordedCalls(dict[Hashable, _RecordedCall]):
    """The recorded calls of one recorder, by the shapes and dtypes of their inputs.

    Those of one lane take turns to run, and so share one pool of memory. `pools` has them by the lane's stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pools: dict[int, _Pool] = {}
        self.stage: _Stage | None = None

    def take_stage(self) -> _Stage:
        try:
            self.stage = self.stage or _idle_stages[self.device].pop()
        except IndexError:
            self.stage = _Stage(self.device)
        return self.stage

    def close(self) -> None:
        self.clear()  # this waits for their last replays
        for pool in self.pools.values():
            pool.release()
        if self.stage is not None:
            _idle_stages[self.device].append(self.stage)


class Recorder:
    """Calls a function, and replays it as a CUDA graph once the shapes of its inputs have recurred.

    `multiplies` says whether the function may use cuBLAS. With `one_shape`, the first call is already recorded. With
    `side_by_side`, the function changes nothing but its results, so that the calls of several threads may overlap.
    """

    def __init__(self, device: torch.device, *, multiplies: bool, one_shape: bool, side_by_side: bool = False) -> None:
        self._device = device
        self._multiplies = multiplies
        self._one_shape = one_shape
        self._side_by_side = side_by_side
        self._calls_before = 0 if one_shape else _C.CALLS_BEFORE_GRAPH - 1
        self._graphs = _RecordedCalls(device)
        self._calls = collections.Counter[Hashable]()
        self._recording = threading.Lock()
        weakref.finalize(self, self._graphs.close)

    def call(self, function: Function, tensors: Tensors) -> Sequence[Any]:
        """Returns `function(tensors)`, from a CUDA graph if there is one for these shapes.

        The function must be the same each time, do the same work for the same shapes, and change no input.
        """
        if _C.is_being_recorded(self._device.index) or _dispatch_modes() or not all(map(self._takes, tensors)):
            return function(tensors)
        key = tuple((x.shape, x.dtype) for x in tensors)
        if key not in self._graphs and (results := self._record_if_due(key, function, tensors)) is not None:
            return results
        if (graph := self._graphs.get(key)) is None:
            return function(tensors)
        inputs, results = [_dense(x) for x in tensors], _each_tensor(torch.empty_like, graph.results)
        addresses = [x.data_ptr() for x in inputs], [x.data_ptr() for x in _tensors_in(results)]
        try:
            graph.work.replay(*addresses, functools.partial(self._record, graph, function, inputs, None))
        except RuntimeError:
            with restoring():
                raise
        return results

    def _takes(self, x: torch.Tensor) -> bool:
        return type(x) in _PLAIN and x.device == self._device and x.layout == torch.strided and not x.is_nested

    def _record_if_due(self, key: Hashable, function: Function, tensors: Tensors) -> Sequence[Any] | None:
        """Counts a call, and makes the first recording of its shapes once they have recurred.

        Returns the results of the rehearsal, or None if the call was not run, in which case the caller must run it.
        """
        if len(self._calls) >= _C.MOST_COUNTED:
            self._calls.clear()
        if (count := self._calls[key]) < self._calls_before:
            self._calls[key] = count + 1
        # With one shape other threads wait, since running meanwhile would make contexts that nothing uses again.
        if count != self._calls_before or not self._recording.acquire(blocking=self._one_shape):
            return None
        try:
            if len(self._graphs) >= _C.MOST_GRAPHS or key in self._graphs or self._calls[key] != count:
                return None
            graph = _RecordedCall(_C.RecordedWork(self._graphs.take_stage().lanes, self._side_by_side))
            answers = list[Sequence[Any]]()
            # If this refuses the values, the next call tries again.
            if graph.work.record(functools.partial(self._record, graph, function, tensors, answers)):
                self._graphs[key] = graph
            self._calls[key] = count + 1
            return answers[0] if answers else None
        finally:
            self._recording.release()

    def _record(
        self,
        graph: _RecordedCall,
        function: Function,
        tensors: Tensors,
        answers: list[Sequence[Any]] | None,
        draft: _C.Draft,
    ) -> int | None:
        """Runs the call once as a rehearsal, whose results go into `answers`, and records its CUDA graph in one lane.

        Returns the bytes that the lane's graphs take, or None if there is no graph.
        """
        stream, caller = torch.cuda.ExternalStream(draft.stream, self._device), torch.cuda.current_stream(self._device)
        stage, pools = self._graphs.take_stage(), self._graphs.pools
        pool = pools.get(draft.stream) or _Pool(self._device)
        inputs, results, is_rehearsed = list[torch.Tensor](), list[Any](), False

        def rehearse() -> None:
            nonlocal is_rehearsed
            with torch.cuda.stream(stream):
                if self._multiplies:
                    stage.reserve_workspaces(stream)
                with pool.serving_this_thread():
                    inputs.extend(_dense(x).detach().clone() for x in tensors)
                    rehearsed = function(inputs)
            if answers is not None:
                caller.wait_stream(stream)
                answers.append(_each_tensor(lambda x: _dense(x).clone(), rehearsed))
            is_rehearsed = True

        def capture() -> list[torch.Tensor]:
            results.extend(_each_tensor(_dense, function(inputs)))
            return _tensors_in(results)

        try:
            draft.rehearse(rehearse)
            with torch.cuda.stream(stream), pool.serving_this_thread():
                draft.capture(inputs, capture)
            pools[draft.stream] = pool
        except RuntimeError as error:
            # CUDA would report the failure again at the next kernel, so a small one is launched to absorb it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
            if isinstance(restored(error), KeyboardInterrupt):
                raise
            if not is_rehearsed and isinstance(refusal := restored(error), InputError):
                raise refusal from None
            log.info("The calls of shapes %s get no CUDA graph: %s", [list(x.shape) for x in tensors], error)
            return None
        finally:
            if draft.stream not in pools:
                pool.release()
        graph.buffers.append([*inputs, *_tensors_in(results)])
        graph.results = results
        return pool.bytes


def _dense(x: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose memory holds exactly its elements, in row-major order."""
    return x.resolve_conj().resolve_neg().contiguous()


def _tensors_in(results: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in results if isinstance(each, torch.Tensor)]


def _each_tensor(change: Callable[[torch.Tensor], torch.Tensor], results: Sequence[Any]) -> list[Any]:
    return [change(each) if isinstance(each, torch.Tensor) else each for each in results]
