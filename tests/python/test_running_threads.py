"""The runtime learns how many threads could disturb the recording of a CUDA graph."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from trtcore._runtime.threads import count_running


def settles_at(count):
    deadline = time.monotonic() + 10
    while count_running() != count and time.monotonic() < deadline:
        time.sleep(0.01)
    return count_running() == count


def test_threads_that_wait_for_another_are_not_counted():
    before, done, lock = count_running(), threading.Event(), threading.Lock()

    def blocked_in_its_own_code():
        with lock:
            pass

    with ThreadPoolExecutor(3) as pool:
        with lock:
            pool.submit(done.wait, 30)
            pool.submit(blocked_in_its_own_code)
            assert settles_at(before + 1)
        assert settles_at(before)
        done.set()
