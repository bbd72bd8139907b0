"""Measures the entries of a benchmark's table, each in a process of its own.

They compile side by side. While one is timed the others are suspended, so that nothing else uses the GPU or the CPU.
Compilers that time their own choices take turns to do that.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import filelock
import psutil
import torch

WARM_UP_CALLS = 30
TIMED_CALLS = 200
# Fast calls are timed for longer, since the host's speed wavers.
LEAST_TIMED_MILLISECONDS = 500
MOST_TIMED_SECONDS = 300
_TIMING = filelock.FileLock(Path(tempfile.gettempdir(), f"trtcore-benchmark-{os.getuid()}.lock"))
# Set in an entry whose turn has come, for which the parent holds that lock.
_is_alone = threading.Event()
# One cell of a table, named by its row and its column.
Entry = tuple[str, str]
Figures = dict[str, float]
# Compiles an entry, and gives the function that measures it.
Prepare = Callable[[str, str], Callable[[], Figures]]


@contextlib.contextmanager
def timing_alone() -> Iterator[None]:
    """Waits until no other process of a benchmark is timing anything. It also serves as a decorator."""
    with contextlib.nullcontext() if _is_alone.is_set() else _TIMING.acquire(poll_interval=0.002):
        yield


def make_trtcore_time_alone() -> None:
    """Makes the choices that trtcore takes by measurement wait for their turn."""
    from trtcore._compiler import operator_times, timing

    for module, name in (timing, "in_turns"), (timing, "_on_gpu"), (operator_times, "timed_kernels"):
        setattr(module, name, timing_alone()(getattr(module, name)))


def milliseconds(call: Callable[..., Any], *inputs: Any) -> float:
    """Times one call, from an idle GPU until its work has ended."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(*inputs)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


def median_milliseconds(call: Callable[[], Any], timed: int = TIMED_CALLS, warm_up: int = WARM_UP_CALLS) -> float:
    times = [milliseconds(call) for _ in range(warm_up + timed)][warm_up:]
    more = int(LEAST_TIMED_MILLISECONDS / statistics.median(times)) - timed
    return statistics.median(times + [milliseconds(call) for _ in range(more)])


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.to(want) - want).norm() / want.norm())


def in_float32(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return model(*inputs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch", type=int, default=7, help="entries that compile at once; each needs 2 GB of GPU memory"
    )
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for the next entry to compile")
    parser.add_argument("--json", type=Path, help="also write the results here")


def measure(
    prepare: Prepare, rows: Sequence[str], columns: Sequence[str], arguments: argparse.Namespace
) -> dict[Entry, Figures]:
    """Measures every entry of a table. One that crashes, or is not ready in time, is left out of the results."""
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU.")
    entries = [(row, column) for row in rows for column in columns]
    results = {}
    for entry, figures in run_entries(prepare, entries, arguments.batch, arguments.patience):
        results[entry] = figures
        # A run that is cut short keeps what it has measured.
        if arguments.json:
            arguments.json.write_text(json.dumps([{"model": m, "peer": p, **x} for (m, p), x in results.items()]))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return results


@torch.no_grad()
def _run_entry(prepare: Prepare, entry: Entry, pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the table alone goes to standard output
    torch.set_num_threads(1)
    figures = prepare(*entry)
    pipe.send("ready")
    pipe.recv()
    _is_alone.set()
    pipe.send(figures())
    pipe.recv()


@contextlib.contextmanager
def _suspended(pids: Iterable[int]) -> Iterator[None]:
    """Suspends these processes and their children for the length of the block."""
    stopped, found = [], list(pids)
    try:
        while found:
            with contextlib.suppress(psutil.NoSuchProcess):
                (process := psutil.Process(found.pop())).suspend()
                stopped.append(process)
                found += [child.pid for child in process.children()]
        yield
    finally:
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def run_entries(
    prepare: Prepare, entries: list[Entry], at_once: int, patience: float
) -> Iterator[tuple[Entry, Figures]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    waiting, running = collections.deque(entries), {}

    def end(pipe: Connection) -> None:
        _, process = running.pop(pipe)
        process.kill()
        process.join()

    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                entry, (ours, theirs) = waiting.popleft(), context.Pipe()
                (process := context.Process(target=_run_entry, args=(prepare, entry, theirs))).start()
                running[ours] = entry, process
                theirs.close()
            pipe = next(iter(wait(running, patience) or running))
            others = [process.pid for each, (_, process) in running.items() if each is not pipe and process.is_alive()]
            with contextlib.suppress(EOFError, OSError):
                if pipe.poll() and pipe.recv():
                    with timing_alone(), _suspended(others):
                        pipe.send("go")
                        figures = pipe.poll(MOST_TIMED_SECONDS) and pipe.recv()
                    if figures:
                        yield running[pipe][0], figures
            end(pipe)
    finally:
        for pipe in list(running):
            end(pipe)


def print_table(
    title: str, results: dict[Entry, Figures], rows: Sequence[str], columns: Sequence[str], key: str, form: str
) -> None:
    lines = [["Model", *columns], ["---"] * (len(columns) + 1)]
    for row in rows:
        lines.append(
            [row, *(format(results[row, each][key], form) if (row, each) in results else "failed" for each in columns)]
        )
    print(f"\n{title}:\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def print_times_and_errors(results: dict[Entry, Figures], rows: Sequence[str], columns: Sequence[str]) -> None:
    print_table(f"Milliseconds, median of at least {TIMED_CALLS}", results, rows, columns, "ms", ".3f")
    print_table("Relative L2 error against float32", results, rows, columns, "error", ".4f")
