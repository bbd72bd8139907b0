"""Measures the time and the peak extra host memory of cold compilations with verify=False, each in a new process."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from torch import nn

import models
import trtcore

GPU = torch.cuda.is_available()


def _layers(count: int, width: int) -> models.Case:
    """Returns a model of `count` layers, each of two operators, and its input."""
    layers = [each for _ in range(count) for each in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers).eval(), (torch.randn(1, width),)


CASES: dict[str, Callable[[], models.Case]] = {
    "1000-nodes": lambda: _layers(500, 16),
    "4000-nodes": lambda: _layers(2000, 16),
    "10000-nodes": lambda: _layers(5000, 16),
    "2-GiB": lambda: _layers(32, 4096),
}


def measure(name: str, engine_operators: int | None) -> str:
    model, inputs = CASES[name]()
    weights = sum(each.nbytes for each in model.parameters())
    options = {"verify": False, "cache": False, "executor": "tensorrt" if GPU else "reference"}
    trtcore.compile(*_layers(1, 16), **options)  # so that imports are not counted
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    trtcore.compile(model, inputs, engine_operators=engine_operators, **options)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return f"| {name} | {weights / 2**20:.0f} | {seconds:.1f} | {peak / 2**20:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--engine-operators", type=int, help="the option of that name")
    arguments = parser.parse_args()
    print("| Model | Weights, MiB | Seconds | Peak memory, MiB |\n|---|---|---|---|")
    for name in arguments.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, name, arguments.engine_operators).result(), flush=True)


if __name__ == "__main__":
    main()
