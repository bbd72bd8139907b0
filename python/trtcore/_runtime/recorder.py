"""Records a function of engines and PyTorch operators as CUDA graphs, one for each input shape that recurs.

PyTorch's `CUDAGraph` is not used, because while it records, drawing random numbers in any other thread raises.
"""

import collections
import contextlib
import dataclasses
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
        self._key = device.index, torch.cuda.graph_pool_handle()
        self._claims = 0

    @contextlib.contextmanager
    def serving_this_thread(self) -> Iterator[None]:
        internals.begin_allocating_to_pool(*self._key)
        self._claims += 1
        try:
            yield
        finally:
            internals.end_allocating_to_pool(*self._key)

    def release(self) -> None:
        for _ in range(self._claims):
            internals.release_pool(*self._key)


class _Stage:
    """A stream on which CUDA graphs are recorded.

    Stages are reused, because PyTorch never frees the cuBLAS workspace that it keeps for each stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.lane = _C.Lane(device.index)
        self.stream = torch.cuda.ExternalStream(self.lane.stream, device)
        self._workspaces = _Pool(device)

    def reserve_workspaces(self) -> None:
        """Allocates the stream's cuBLAS workspaces in a private pool.

        torch.compile frees all workspaces, and recorded graphs would go on writing to that memory.
        """
        with self._workspaces.serving_this_thread():
            square = torch.zeros(8, 8, device=self.stream.device)
            torch.addmm(square[0], square @ square, square)


_idle_stages = collections.defaultdict[torch.device, collections.deque[_Stage]](collections.deque)


@dataclasses.dataclass(frozen=True)
class _RecordedCall:
    """The CUDA graph of one call, for one set of input shapes and dtypes."""

    recording: Any
    # The graph's own buffers. Each call's inputs are copied to them, and its results from them.
    inputs: Tensors
    results: Sequence[Any]

    def replay(self, tensors: Tensors) -> list[Any]:
        inputs, results = [_dense(x) for x in tensors], _each_tensor(torch.empty_like, self.results)
        try:
            self.recording.replay([x.data_ptr() for x in inputs], [x.data_ptr() for x in _tensors_in(results)])
        except RuntimeError:
            with restoring():
                raise
        return results


class _RecordedCalls(dict[Hashable, _RecordedCall]):
    """The recorded calls of one recorder, by the shapes and dtypes of their inputs.

    They take turns to run, and so share one pool of memory.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = _Pool(device)
        self.stage: _Stage | None = None

    def take_stage(self) -> _Stage:
        try:
            self.stage = self.stage or _idle_stages[self.device].pop()
        except IndexError:
            self.stage = _Stage(self.device)
        return self.stage

    def close(self) -> None:
        self.clear()  # this waits for their last replays
        self.pool.release()
        if self.stage is not None:
            _idle_stages[self.device].append(self.stage)


class Recorder:
    """Calls a function, and replays it as a CUDA graph once the shapes of its inputs have recurred.

    `multiplies` says whether the function may use cuBLAS. With `one_shape`, the first call is already recorded.
    """

    def __init__(self, device: torch.device, *, multiplies: bool, one_shape: bool) -> None:
        self._device = device
        self._multiplies = multiplies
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
        if (graph := self._graphs.get(key)) is not None:
            return graph.replay(tensors)
        if len(self._calls) >= _C.MOST_COUNTED:
            self._calls.clear()
        if (count := self._calls[key]) < self._calls_before:
            self._calls[key] = count + 1
        elif count == self._calls_before and self._recording.acquire(blocking=False):
            try:
                self._calls[key] = count + 1
                if (results := self._record(key, function, tensors)) is not None:
                    return results
            finally:
                self._recording.release()
        return function(tensors)

    def _takes(self, x: torch.Tensor) -> bool:
        return type(x) in _PLAIN and x.device == self._device and x.layout == torch.strided and not x.is_nested

    def _record(self, key: Hashable, function: Function, tensors: Tensors) -> Sequence[Any] | None:
        """Runs the call once as a rehearsal, records its CUDA graph, and returns the rehearsal's results.

        Returns None if the call was not run, in which case the caller must run it.
        """
        if len(self._graphs) >= _C.MOST_GRAPHS or key in self._graphs:
            return None
        stage, pool, caller = self._graphs.take_stage(), self._graphs.pool, torch.cuda.current_stream(self._device)
        recording, answer = _C.Recording(stage.lane), None
        inputs, results = list[torch.Tensor](), list[Any]()

        def rehearse() -> None:
            nonlocal answer
            with torch.cuda.stream(stage.stream):
                if self._multiplies:
                    stage.reserve_workspaces()
                with pool.serving_this_thread():
                    inputs.extend(_dense(x).detach().clone() for x in tensors)
                    rehearsed = function(inputs)
            caller.wait_stream(stage.stream)
            answer = _each_tensor(lambda x: _dense(x).clone(), rehearsed)

        def record() -> list[torch.Tensor]:
            results.extend(_each_tensor(_dense, function(inputs)))
            return _tensors_in(results)

        try:
            recording.rehearse(rehearse)
            with torch.cuda.stream(stage.stream), pool.serving_this_thread():
                recording.capture(inputs, record)
        except RuntimeError as error:
            # CUDA would report the failure again at the next kernel, so a small one is launched to absorb it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
            if isinstance(restored(error), KeyboardInterrupt):
                raise
            if answer is None and isinstance(refusal := restored(error), InputError):
                self._calls[key] = self._calls_before  # the values were at fault, so the next call tries again
                raise refusal from None
            log.info("The calls of shapes %s get no CUDA graph: %s", [list(x.shape) for x in tensors], error)
            return answer
        self._graphs[key] = _RecordedCall(recording, inputs, results)
        return answer


def _dense(x: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose memory holds exactly its elements, in row-major order."""
    return x.resolve_conj().resolve_neg().contiguous()


def _tensors_in(results: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in results if isinstance(each, torch.Tensor)]


def _each_tensor(change: Callable[[torch.Tensor], torch.Tensor], results: Sequence[Any]) -> list[Any]:
    return [change(each) if isinstance(each, torch.Tensor) else each for each in results]
