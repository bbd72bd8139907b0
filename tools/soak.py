"""Puts compiled modules under load, on the GPU if there is one. It fails at a wrong result, or if memory grows."""

import argparse
import ctypes
import faulthandler
import gc
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

import trtcore

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
MOST_ROWS = 32
# TF32 rounds as float16 does. Another call's result is off by about 1.
TOLERANCE = 1e-2 if ON_GPU else 1e-4
MOST_GROWTH_MIB = 32
# An option of mallopt.
_M_TRIM_THRESHOLD = -1

Case = tuple[torch.Tensor, torch.Tensor]


def new_model(width: int) -> torch.nn.Module:
    layers = torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.LayerNorm(width)
    return torch.nn.Sequential(*layers).to(DEVICE).eval().requires_grad_(False)


def compiled(model: Any, split: bool = True) -> trtcore.CompiledModule:
    """Compiles the model for a range of shapes. If `split`, it is two engines with a fallback between them."""
    width = model[0].in_features
    spec = trtcore.Input(min_shape=(1, width), opt_shape=(8, width), max_shape=(MOST_ROWS, width))
    executor = "tensorrt" if ON_GPU else "reference"
    in_torch = ["aten.tanh"] if split else []
    return trtcore.compile(model, spec, run_in_torch=in_torch, executor=executor, verify=False, cache=False)


def cases_of(model: Any) -> list[Case]:
    inputs = [torch.randn(rows, model[0].in_features).to(DEVICE) for rows in range(1, MOST_ROWS + 1) for _ in range(4)]
    return [(x, model(x).cpu()) for x in inputs]


def matches(result: torch.Tensor, expected: torch.Tensor) -> bool:
    return result.shape == expected.shape and torch.allclose(result.cpu(), expected, TOLERANCE, TOLERANCE)


def keep_no_free_memory() -> None:
    """Stops glibc from keeping up to 64 MiB free in each thread's heap, which malloc_trim does not give back."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 0)


def memory_mib() -> tuple[float, float]:
    """Returns the memory in use on the host and on the GPU, after the allocators have given back what is free."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
    return psutil.Process().memory_info().rss / 2**20, (total - free) / 2**20


def growth_since(before: tuple[float, float]) -> tuple[float, ...]:
    return tuple(now - then for now, then in zip(memory_mib(), before, strict=True))


def _stream_of(thread: int) -> Any:
    """A context manager that gives every second thread its own stream, and leaves the others on the default one."""
    return torch.cuda.stream(torch.cuda.Stream() if ON_GPU and thread % 2 == 0 else None)


def _refuses(fast: trtcore.CompiledModule, x: torch.Tensor) -> bool:
    try:
        fast(random.choice([x.double(), x[0], x[:, 1:], x.repeat(MOST_ROWS + 1, 1)]))
    except trtcore.InputError:
        return True
    return False


def call_from_threads(fast: trtcore.CompiledModule, cases: list[Case], threads: int, calls: int) -> int:
    """Calls a module from several threads, and returns the number of wrong answers.

    Results are read in batches, so that calls overlap and any memory that they share shows up.
    """

    def work(thread: int) -> int:
        wrong, count = 0, calls // threads
        with _stream_of(thread):
            for first in range(0, count, 16):
                chosen = random.choices(cases, k=min(16, count - first))
                results = [(fast(x), expected) for x, expected in chosen]
                wrong += not _refuses(fast, chosen[0][0])
                wrong += sum(not matches(*pair) for pair in results)
        return wrong

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)))


def load_call_and_drop(rounds: int, width: int = 1024) -> int:
    """Loads, calls and drops modules, and returns the number of wrong answers.

    One round in ten compiles a new model, and the others load its file.
    """
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "soak.trtcore")
        for number in range(rounds):
            if number % 10 == 0:
                fast = compiled(model := new_model(width))
                trtcore.save(fast, path)
            else:
                fast = trtcore.load(path, executor="tensorrt" if ON_GPU else "reference", cache=False)
            x = torch.randn(1 + number % MOST_ROWS, width).to(DEVICE)
            wrong += not matches(fast(x), model(x).cpu())
            del fast
    return wrong


def replace_while_called(rounds: int, threads: int) -> int:
    """Swaps weights and modules while threads call them, and counts the answers that match neither set of weights."""
    models, stop = [new_model(64), new_model(64)], threading.Event()
    x = torch.randn(5, 64).to(DEVICE)
    answers, serving = [each(x).cpu() for each in models], [compiled(models[0])]

    def work(thread: int) -> int:
        wrong = 0
        with _stream_of(thread):
            while not stop.wait(0.002):
                result = serving[0](x)
                wrong += not any(matches(result, answer) for answer in answers)
        return wrong

    with ThreadPoolExecutor(threads) as pool:
        callers = [pool.submit(work, thread) for thread in range(threads)]
        try:
            for _ in range(rounds):
                serving[0].update_weights(models[1].state_dict())
                serving[0] = compiled(models[0])
        finally:
            stop.set()
        return sum(each.result() for each in callers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--patience", type=int, default=1800, help="seconds after which it counts as a deadlock")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(options.patience, exit=True)
    keep_no_free_memory()

    model = new_model(64)
    fast, cases = compiled(model), cases_of(model)
    wrong = call_from_threads(fast, cases, options.threads, options.calls // 50)
    for threads in (1 << power for power in range(options.threads.bit_length())):
        start = time.perf_counter()
        wrong += call_from_threads(fast, cases, threads, options.calls // 50)
        print(f"{threads} threads: {options.calls // 50 / (time.perf_counter() - start):.0f} checked calls a second")
    wrong += load_call_and_drop(min(MOST_ROWS, options.rounds)) + replace_while_called(1, options.threads)

    whole, half = compiled(model, split=False), options.calls // 2
    # Lanes take memory, so they are added before it is measured.
    wrong += sum(call_from_threads(each, cases, options.threads, half) for each in (fast, whole))

    trials = {
        f"{half} calls of a split module": lambda: call_from_threads(fast, cases, options.threads, half),
        f"{half} calls of one engine": lambda: call_from_threads(whole, cases, options.threads, half),
        f"{options.rounds} modules": lambda: load_call_and_drop(options.rounds),
        f"{options.rounds // 20} swaps": lambda: replace_while_called(options.rounds // 20, options.threads),
    }
    grew = False
    for name, trial in trials.items():
        before, failures = memory_mib(), trial()
        host, gpu = growth_since(before)
        print(f"{name}: {failures} wrong, host {host:+.1f} MiB, GPU {gpu:+.1f} MiB", flush=True)
        wrong, grew = wrong + failures, grew or max(host, gpu) > MOST_GROWTH_MIB
    sys.exit(f"{wrong} results were wrong" if wrong else "memory grew" if grew else 0)


if __name__ == "__main__":
    main()
