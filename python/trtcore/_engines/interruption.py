"""Lets Ctrl-C stop TensorRT's builder."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def interruptible(api: Any, config: Any) -> Iterator[None]:
    """Makes a build with this configuration stop at its next step after a SIGINT.

    The signal is handled afterwards, since TensorRT would swallow an exception that is raised in one of its callbacks.
    """
    handler, received = signal.getsignal(signal.SIGINT), threading.Event()
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    # If the program installed its own handler, the signal may not be meant to stop the build.
    stops = handler is signal.default_int_handler

    class Monitor(api.IProgressMonitor):
        """A progress monitor that tells the builder to stop once the signal has arrived."""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            pass

        def phase_finish(self, name: str) -> None:
            pass

        def step_complete(self, name: str, step: int) -> bool:
            return not (stops and received.is_set())

    monitor = Monitor()  # TensorRT does not keep it alive
    config.progress_monitor = monitor
    signal.signal(signal.SIGINT, lambda number, frame: received.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received.is_set():
            signal.raise_signal(signal.SIGINT)
