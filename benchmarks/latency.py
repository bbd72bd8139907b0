"""Times one synchronised float16 call of each model with trtcore and its peers, and prints a table.

Each entry has a process of its own. They compile side by side, and are timed one at a time once all of a
batch are ready, so that nothing else uses the GPU or the CPU meanwhile.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import models
import peers

WARM_UP_CALLS = 30
TIMED_CALLS = 200
Entry = tuple[str, str]


def median_milliseconds(call: peers.Call) -> float:
    times = []
    for _ in range(WARM_UP_CALLS + TIMED_CALLS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP_CALLS:])


@torch.no_grad()
def run_entry(entry: Entry, pipe: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the table alone goes to standard output
    torch.set_num_threads(1)
    model, inputs = models.load(entry[0])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model(*inputs)
    call = peers.PEERS[entry[1]](model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs))
    for _ in range(4):
        error = float((call().float() - expected).norm() / expected.norm())
    pipe.send("ready")
    pipe.recv()
    pipe.send({"ms": median_milliseconds(call), "error": error})
    pipe.recv()


def run_batch(entries: list[Entry], patience: float) -> dict[Entry, Any]:
    """An entry that crashes, or is not ready in time, has no result."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torchvision"])
    running = {}
    for entry in entries:
        ours, theirs = context.Pipe()
        running[entry] = context.Process(target=run_entry, args=(entry, theirs)), ours
        running[entry][0].start()
        theirs.close()

    deadline, ready = time.monotonic() + patience, []
    for entry, (process, pipe) in running.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(0, deadline - time.monotonic())) and pipe.recv():
                ready.append(entry)
                continue
        process.kill()
    results = {}
    for entry in ready:
        with contextlib.suppress(EOFError, OSError):
            running[entry][1].send("go")
            results[entry] = running[entry][1].recv()
    for process, _ in running.values():
        process.kill()
    for process, _ in running.values():
        process.join()
    return results


def table(results: dict[Entry, Any], rows: list[str], columns: list[str], key: str, form: str) -> str:
    lines = [["Model", *columns], ["---"] * (len(columns) + 1)]
    for row in rows:
        lines.append(
            [row, *(format(results[row, each][key], form) if (row, each) in results else "failed" for each in columns)]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    parser.add_argument(
        "--batch", type=int, default=7, help="entries that compile at once; each needs 2 GB of GPU memory"
    )
    parser.add_argument("--patience", type=float, default=900, help="seconds that a batch may take to compile")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")

    entries = [(model, peer) for model in arguments.models for peer in arguments.peers]
    results: dict[Entry, Any] = {}
    for first in range(0, len(entries), arguments.batch):
        results |= run_batch(entries[first : first + arguments.batch], arguments.patience)
    if arguments.json:
        arguments.json.write_text(json.dumps([{"model": m, "peer": p, **result} for (m, p), result in results.items()]))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\nMilliseconds, median of {TIMED_CALLS}:\n")
    print(table(results, arguments.models, arguments.peers, "ms", ".3f"))
    print("\nRelative L2 error against float32:\n")
    print(table(results, arguments.models, arguments.peers, "error", ".4f"))


if __name__ == "__main__":
    main()
