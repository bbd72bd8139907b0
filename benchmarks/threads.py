"""Counts the float16 calls per second that one thread and four threads make, each waiting for its own result."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import harness
import models
import trtcore

THREADS = 4
WARM_UP_SECONDS = 2
TIMED_SECONDS = 1
# The operator that each model's split form leaves to PyTorch.
SPLIT_AT = {"resnet50-b1": "aten.max_pool2d", "bert-1x128": "aten.scaled_dot_product_attention"}
KINDS = ("eager", "trtcore", "trtcore, split", "trtcore, a module for each thread")
Call = Callable[[], Any]


def calls_per_second(calls: Sequence[Call], seconds: float, own_streams: bool = False) -> float:
    """Repeats each call in a thread of its own, and returns the rate of all together."""

    @torch.no_grad()
    def repeat(call: Call) -> int:
        count, stream = 0, torch.cuda.Stream() if own_streams else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            while time.perf_counter() < start + seconds:
                call()
                stream.synchronize()
                count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as pool:
        start = time.perf_counter()
        return sum(pool.map(repeat, calls)) / (time.perf_counter() - start)


def _changed(model: torch.nn.Module, number: int) -> torch.nn.Module:
    """Returns a copy with one other weight, since modules of the same weights would share their engine."""
    other = copy.deepcopy(model)
    next(other.parameters()).view(-1)[0] += number
    return other


def prepare(name: str, kind: str) -> Callable[[], harness.Figures]:
    model, inputs = models.halved(*models.load(name))
    modules = [model]
    if kind.endswith("each thread"):
        modules += [_changed(model, number) for number in range(1, THREADS)]
    if kind != "eager":
        harness.make_trtcore_time_alone()
        options = {"run_in_torch": SPLIT_AT[name]} if kind.endswith("split") else {}
        modules = [trtcore.compile(each, inputs, verify=False, cache=False, **options).warmup() for each in modules]
    calls = [lambda at=at: modules[at % len(modules)](*inputs) for at in range(THREADS)]

    def figures() -> harness.Figures:
        calls_per_second(calls[:1], TIMED_SECONDS / 5)
        one = calls_per_second(calls[:1], TIMED_SECONDS)
        calls_per_second(calls, WARM_UP_SECONDS)
        shared, own = (calls_per_second(calls, TIMED_SECONDS, own_streams) for own_streams in (False, True))
        return {"one": one, "shared": shared, "own": own, "gain": shared / one}

    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SPLIT_AT, default=list(SPLIT_AT))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    results = harness.measure(prepare, arguments.models, arguments.kinds, arguments)
    for title, key, form in [
        ("Calls per second from one thread", "one", ",.0f"),
        (f"From {THREADS} threads on the default stream", "shared", ",.0f"),
        ("That rate, relative to one thread's", "gain", ".2f"),
        (f"From {THREADS} threads, each on its own stream", "own", ",.0f"),
    ]:
        harness.print_table(title, results, arguments.models, arguments.kinds, key, form)


if __name__ == "__main__":
    main()
