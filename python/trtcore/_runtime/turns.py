"""Makes calls that change the same state take turns, on the host and on the GPU, so that no update is lost."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from trtcore._base import _C

_by_tensor = WeakIdKeyDictionary()
_assigning = threading.Lock()


class Turns:
    """A queue for the calls that change one set of state tensors."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._finished = torch.cuda.Event() if device.type == "cuda" else None
        self._last_stream: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Runs the block after all earlier ones, both on the host and on the GPU.

        If the block is being recorded in a CUDA graph, whoever launches that graph must order it.
        """
        with self._lock:
            if self._finished is None or _C.is_being_recorded(self._device.index):
                yield
                return
            stream = torch.cuda.current_stream(self._device)
            if self._last_stream is not None and stream != self._last_stream:
                stream.wait_event(self._finished)
            try:
                yield
            finally:
                self._finished.record(stream)
                self._last_stream = stream


def turns_for(state: Sequence[torch.Tensor]) -> list[Turns]:
    """Returns the queues, in locking order, in which a change of these tensors must wait.

    There is nearly always one.
    """
    if not state:
        return []
    with _assigning:
        shared = next((_by_tensor[each] for each in state if each in _by_tensor), None) or Turns(state[0].device)
        return sorted({_by_tensor.setdefault(each, shared) for each in state}, key=id)
