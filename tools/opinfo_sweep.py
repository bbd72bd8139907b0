"""Compares trtcore with eager PyTorch on PyTorch's own operator samples (OpInfo).

    python tools/opinfo_sweep.py --jobs 8 --write           # everything, and record it in tools/opinfo_results.tsv
    python tools/opinfo_sweep.py --dtypes float32 'linalg.*'
    python tools/opinfo_sweep.py --slice SEED               # the tenth that pytest ran, by the seed that it printed

It runs on TensorRT where there is a GPU, and exits with 1 if a result is wrong or something crashes. With the versions
and settings of the recorded sweep, it also does so if a case that was wholly in an engine no longer is.
"""

import argparse
import collections
import concurrent.futures as futures
import contextlib
import fnmatch
import gc
import multiprocessing
import os
import queue
import random
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from opinfo_results import DTYPES, FAILURES, Outcome, Results, is_in_slice, read_results, write_results

_START_SECONDS = 600


def _serve(connection: Connection, samples: int, seed: int) -> None:
    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if torch.cuda.is_available():
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances are those of float32
    # Importing OpInfo freezes PyTorch's flags, so it comes last.
    import opinfo_cases

    # Otherwise every full collection walks all of OpInfo.
    gc.freeze()
    connection.send((opinfo_cases.cases(), opinfo_cases.environment()))
    with contextlib.suppress(EOFError):
        while True:
            connection.send(opinfo_cases.run(*connection.recv(), samples, seed))


class Worker:
    """A process that runs cases, and is replaced when it dies or hangs."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._launch()

    def _launch(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = (theirs, self._options.samples, self._options.seed)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._greeting: tuple[list[tuple[str, str]], str] | None = None

    def greeting(self) -> tuple[list[tuple[str, str]], str]:
        """Waits for the process. Gives the cases that this PyTorch has, and what they run on."""
        if self._greeting is None:
            if not self._connection.poll(_START_SECONDS):
                raise TimeoutError("a worker did not start")
            self._greeting = self._connection.recv()
        return self._greeting

    def run(self, case: tuple[str, str]) -> Outcome:
        self.greeting()
        try:
            self._connection.send(case)
            finished = self._connection.poll(self._options.timeout)
            outcome = self._connection.recv() if finished else Outcome("crash", "it did not finish in time")
        except (EOFError, ConnectionError):
            self._process.join()
            outcome = Outcome("crash", f"the process died with code {self._process.exitcode}")
        # After a CUDA error, nothing else works in the same process.
        if outcome.status == "crash":
            self._process.kill()
            self._launch()
        return outcome


def _sweep(workers: list[Worker], cases: list[tuple[str, str]], is_late: Callable[[], bool]) -> Iterator[tuple]:
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(case: tuple[str, str]) -> tuple[tuple[str, str], Outcome | None]:
        worker = idle.get()
        try:
            return case, None if is_late() else worker.run(case)
        finally:
            idle.put(worker)

    with futures.ThreadPoolExecutor(len(workers)) as threads:
        for done in futures.as_completed([threads.submit(run, case) for case in cases]):
            yield done.result()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="*", default=["*"], help="names of OpInfo entries, or globs")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=(*DTYPES, "bfloat16", "int32", "uint8", "int8"))
    parser.add_argument(
        "--recorded", nargs="+", metavar="STATUS", help="only cases recorded so, such as whole or wrong"
    )
    parser.add_argument("--slice", metavar="SEED", help="only about a tenth of the cases, chosen by this text")
    parser.add_argument("--samples", type=int, default=6, help="most samples of an entry, all in one compile")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples and their values")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one case")
    parser.add_argument("--budget", type=float, default=float("inf"), help="start no case after this many seconds")
    parser.add_argument("--write", action="store_true", help="record the outcomes")
    parser.add_argument("--verbose", action="store_true", help="print every case that is not wholly in an engine")
    options = parser.parse_args()
    if options.write and not set(options.dtypes) <= set(DTYPES):
        parser.error(f"only {', '.join(DTYPES)} are recorded")
    return options


def main() -> bool:
    options, started = _options(), time.monotonic()
    recorded_method, recorded = read_results()
    workers = [Worker(options) for _ in range(options.jobs)]
    known, environment = workers[0].greeting()
    cases = [
        (name, dtype)
        for wanted in options.dtypes
        for name, dtype in known
        if dtype == wanted
        and any(fnmatch.fnmatchcase(name, pattern) for pattern in options.entries)
        and (not options.recorded or recorded.get((name, dtype), Outcome("new")).status in options.recorded)
        and (options.slice is None or is_in_slice((name, dtype), options.slice))
    ]
    # In a random order, a budget cuts the sweep short without leaving out whole families.
    random.Random(options.seed).shuffle(cases)
    if not cases:
        sys.exit("no OpInfo entry matches")

    method = f"{environment}, up to {options.samples} samples of each entry"
    is_comparable = method == recorded_method and options.seed == 0 and not options.write
    passed = True
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case, outcome in _sweep(workers, cases, lambda: time.monotonic() - started > options.budget):
        counts[case[1]][outcome.status if outcome else "not run"] += 1
        if outcome is None:
            continue
        is_lost = is_comparable and recorded.get(case) == Outcome("whole") != outcome
        fails = is_lost or outcome.status in FAILURES
        passed &= not fails
        if fails or (options.verbose and outcome.status != "whole"):
            print(outcome.status.upper() + " (was whole)" * is_lost, *case, outcome.detail, flush=True)
        if options.write:
            recorded[case] = outcome
            write_results(Results(method, recorded))
    print(f"{environment}, {time.monotonic() - started:.0f} s")
    for dtype, counted in counts.items():
        print(f"{dtype}:", ", ".join(f"{count} {status}" for status, count in counted.most_common()))
    return passed


if __name__ == "__main__":
    sys.exit(not main())
