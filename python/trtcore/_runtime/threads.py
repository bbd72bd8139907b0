"""Tells the runtime how many threads could disturb the recording of a CUDA graph."""

import concurrent.futures.thread
import sys
import threading

# The file and the name of each function in which a thread waits for another.
_WAITS = {(threading.__file__, name) for name in ("wait", "join", "_wait_for_tstate_lock")}
_WAITS.add((concurrent.futures.thread.__file__, "_worker"))


def count_running() -> int:
    """The number of Python threads, this one included, that are not waiting for another."""
    innermost = (frame.f_code for frame in sys._current_frames().values())
    return sum((code.co_filename, code.co_name) not in _WAITS for code in innermost)
