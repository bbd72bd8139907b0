"""Tells whether other threads of the program may have changed an object, and which objects are made for them."""

import contextlib
import queue
import sys
import threading
import time
import traceback
import types
from typing import Any

from trtcore._frontends.pytorch.state.code import is_installed
from trtcore._frontends.pytorch.state.holders import own_attribute

LOCKS = (type(threading.Lock()), type(threading.RLock()))
QUEUES = (queue.Queue, queue.SimpleQueue)
# The background threads of notebooks, debuggers, progress bars and PyTorch run often, but none of the program's code.
_HOUSEKEEPING = {"IPython", "_pydevd_bundle", "debugpy", "execnet", "ipykernel", "torch", "tqdm"}


class OtherThreads:
    """The program's other threads, as they are now."""

    def __init__(self) -> None:
        self._times: dict[int, int] = {}
        self.are_in_users_code = False
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # which would keep all its callers alive in a cycle
        for thread in threading.enumerate():
            if thread.ident in frames and thread.native_id:
                self._note(thread.native_id, frames[thread.ident], thread is threading.main_thread())

    def _note(self, native_id: int, frame: types.FrameType, is_main: bool) -> None:
        stack = [each for each, _ in traceback.walk_stack(frame)]
        is_users = is_main or not all(is_installed(each.f_code.co_filename) for each in stack)
        if is_users or _HOUSEKEEPING.isdisjoint(str(x.f_globals.get("__name__")).partition(".")[0] for x in stack):
            self.are_in_users_code |= is_users
            # This is Linux's clock of a thread. `pthread_getcpuclockid` crashes for one that has just ended.
            with contextlib.suppress(OSError):
                self._times[native_id] = time.clock_gettime_ns(~native_id << 3 | 6)

    def have_run(self) -> bool:
        """Returns whether any has run, started or ended since."""
        return OtherThreads()._times != self._times


def is_for_threads(value: Any) -> bool:
    """Returns whether an object is a queue or holds a lock, and so is meant to be changed by several threads."""
    attributes = own_attribute(value, "__dict__")
    held = list(attributes.values()) if isinstance(attributes, dict) else []
    return isinstance(value, QUEUES) or any(type(each) in (*LOCKS, threading.Condition) for each in held)
