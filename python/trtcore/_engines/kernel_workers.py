"""Shares many engines among processes that compile their kernels, since a process loads one engine at a time."""

import contextlib
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import IMapIterator, ThreadPool
from pathlib import Path
from typing import Any

from trtcore._base.progress import log

_PROGRAM = Path(__file__).with_name("kernel_worker.py")
# If no worker finishes in so long, the rest are taken to hang.
_SECONDS_TO_START, _SECONDS_FOR_ENGINE = 30, 5


class _Worker:
    """One process that runs `kernel_worker.py`, and the connection to it."""

    def __init__(self, module: str, gpu: str, empty_plan: bytes) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        # Unlike the connection, a file takes any amount before the process is there to read it.
        with theirs, tempfile.TemporaryFile() as setup:
            pickle.dump((list(map(str, sys.path)), module, empty_plan), setup)
            setup.seek(0)
            # With these flags it imports nothing from the working folder, and runs no hooks of installed packages.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", _PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": gpu},
                stdin=setup,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    def compile(self, known: bytes, waiting: queue.SimpleQueue[Any]) -> bytes:
        """Takes engines from a shared queue until it meets None. Returns its store, unless it got none or has ended."""
        had_work = False
        try:
            self._connection.send_bytes(known)
            while (engine := waiting.get()) is not None:
                self._connection.send_bytes(engine)
                self._connection.recv_bytes()
                had_work = True
            self._connection.send_bytes(b"")
            store = self._connection.recv_bytes()
            return store if had_work else b""
        except (EOFError, OSError):
            log.info("A process that compiles kernels has ended early")
            return b""

    def end(self) -> None:
        self._process.kill()
        # The driver takes a moment to release a process, which the compile need not wait for.
        threading.Thread(target=self._process.wait, daemon=True).start()


class KernelWorkers:
    """Processes that compile kernels for TensorRT-RTX's Python `module`, on the GPU with the UUID `gpu`.

    They only save time. Whatever they leave undone is compiled when its engine is loaded.
    """

    def __init__(self, count: int, module: str, gpu: str, empty_plan: bytes) -> None:
        self._workers: list[_Worker] = []
        # Where Python is embedded or frozen, this is the application, which must not be started again.
        if not Path(sys.executable or "").name.startswith("python"):
            return
        try:
            for _ in range(count):
                self._workers.append(_Worker(module, gpu, empty_plan))
        except OSError as error:
            log.info("Only %d processes could be started to compile kernels: %s", len(self._workers), error)

    @contextlib.contextmanager
    def compiling(self, known: bytes, receive: Callable[[Iterable[bytes]], None]) -> Iterator[Callable[[Any], None]]:
        """Yields a function that passes an engine to the next free process, which starts from the `known` kernels.

        At the end of the block, `receive` gets an iterator that gives each process's store as soon as it is ready.
        """
        waiting, workers = queue.SimpleQueue[Any](), list(self._workers)
        with ThreadPool(len(workers) or 1) as pool:
            stores = pool.imap_unordered(lambda each: each.compile(known, waiting), workers)
            try:
                yield waiting.put
            finally:
                for _ in workers:
                    waiting.put(None)
            receive(self._in_time(stores, _SECONDS_TO_START + _SECONDS_FOR_ENGINE * waiting.qsize()))

    def _in_time(self, stores: IMapIterator, seconds: float) -> Iterator[bytes]:
        try:
            for _ in self._workers:
                if store := stores.next(seconds):
                    yield store
        except multiprocessing.TimeoutError:
            self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()
