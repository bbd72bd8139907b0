"""Gets daemon threads out of their calls at exit. Python would kill them inside C++, which aborts the process."""

import sys
import threading
import time
import traceback
from types import CodeType

_PATIENCE_SECONDS = 10
begun = False


def dismiss_daemon() -> None:
    """Ends the calling thread quietly if it is a daemon."""
    if threading.current_thread().daemon:
        raise SystemExit


def wait_for_calls(function: CodeType) -> None:
    """Begins the shutdown, and waits a limited time until no thread is running `function`.

    It looks at the threads' stacks, so that calls need not pay for being counted.
    """
    global begun
    begun, deadline = True, time.monotonic() + _PATIENCE_SECONDS
    while threading.active_count() > 1 and time.monotonic() < deadline:
        # Sleep before looking, since a thread between two calls may still be freeing tensors.
        time.sleep(0.01)
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if not any(frame.f_code is function for frame in frames):
            return
