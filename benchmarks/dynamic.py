"""Times requests of random sizes in float16: trtcore beside eager, Inductor and engines of one fixed size."""

import argparse
import contextlib
import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import harness
import models
import trtcore

REQUESTS = 300
Size = tuple[int, ...]
Tensors = tuple[torch.Tensor, ...]


class MeanPooling(nn.Module):
    """A sentence encoder of the size of MiniLM-L6, which averages the tokens that its mask shows."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.encoder = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        hidden = self.encoder(tokens, attention_mask=mask).last_hidden_state
        weights = mask[..., None].to(hidden.dtype)
        return F.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1))


def tokens(batch: int, length: int) -> Tensors:
    return (torch.randint(1000, 20000, (batch, length)),)


def sentences(batch: int, length: int) -> Tensors:
    return *tokens(batch, length), (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()


def images(batch: int) -> Tensors:
    return (torch.randn(batch, 3, 224, 224).half(),)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model with the range of its requests. `spread` has the sizes, spread over that range, that get fixed builds."""

    model: Callable[[], nn.Module]
    inputs: Callable[..., Tensors]
    smallest: Size
    optimal: Size
    largest: Size
    spread: tuple[Size, ...]

    def request(self, size: Size) -> Tensors:
        return tuple(x.to(models.DEVICE) for x in self.inputs(*size))

    def ranges(self) -> tuple[trtcore.Input, ...]:
        ends = {"min_shape": self.smallest, "opt_shape": self.optimal, "max_shape": self.largest}
        return tuple(
            trtcore.Input(**{name: (*size, *x.shape[len(size) :]) for name, size in ends.items()}, example=x)
            for x in self.request(self.optimal)
        )


TEXTS = (1, 8), (8, 128), (16, 256), ((2, 153), (4, 29), (7, 235), (10, 111), (13, 70), (15, 194))
BATCHES = (1,), (8,), (32,), ((3,), (8,), (14,), (19,), (25,), (30,))
WORKLOADS = {
    "bert": Workload(lambda: models.load("bert-1x128")[0], tokens, *TEXTS),
    "mean-pooling": Workload(MeanPooling, sentences, *TEXTS),
    "resnet50": Workload(lambda: models.load("resnet50-b1")[0], images, *BATCHES),
}
PEERS = ("eager", "inductor", "unpadded", "trtcore")
FIXED = tuple(f"fixed-{index}" for index in range(len(TEXTS[-1])))


def compiled(model: nn.Module, workload: Workload, peer: str) -> Any:
    if peer in FIXED:
        harness.make_trtcore_time_alone()
        return trtcore.compile(model, workload.request(workload.spread[FIXED.index(peer)]), verify=False, cache=False)
    if peer in ("eager", "inductor"):
        # cuDNN's attention would spend 50 ms on planning each new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return model if peer == "eager" else torch.compile(model, dynamic=True)
    # This is what a graph gets that cannot be padded.
    refusal = mock.patch("trtcore._base._C.pad", side_effect=trtcore.UnsupportedError("the benchmark refuses"))
    with refusal if peer == "unpadded" else contextlib.nullcontext():
        return trtcore.compile(model, workload.ranges(), cache=False).warmup()


def prepare(name: str, peer: str) -> Callable[[], harness.Figures]:
    workload, draws = WORKLOADS[name], random.Random(0)
    torch.manual_seed(0)
    model = workload.model().to(models.DEVICE).eval()
    spread = [workload.request(size) for size in workload.spread]
    expected = harness.in_float32(model, [x.float() if x.is_floating_point() else x for x in spread[0]])
    start = time.perf_counter()
    call = compiled(model.half(), workload, peer)
    if peer in FIXED:
        call(*(inputs := spread[FIXED.index(peer)]))
        return lambda: {"ms": harness.median_milliseconds(lambda: call(*inputs))}
    error = harness.relative_error(call(*spread[0]), expected)
    seconds = time.perf_counter() - start
    sizes = [tuple(map(draws.randint, workload.smallest, workload.largest)) for _ in range(2 * REQUESTS)]
    for size in sizes[:REQUESTS]:
        call(*workload.request(size))
    requests = [workload.request(size) for size in sizes[REQUESTS:]]

    def figures() -> harness.Figures:
        times = [harness.milliseconds(call, *inputs) for inputs in requests]
        steady = [harness.median_milliseconds(functools.partial(call, *inputs), 40, 10) for inputs in spread]
        found = {"mean": statistics.mean(times), "p99": statistics.quantiles(times, n=100)[-1], "error": error}
        return found | {"seconds": seconds} | dict(zip(FIXED, steady, strict=True))

    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--no-fixed", action="store_true", help="leave out the builds for one size")
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    names, peers, fixed = arguments.workloads, arguments.peers, () if arguments.no_fixed else FIXED
    results = harness.measure(prepare, names, (*peers, *fixed), arguments)
    harness.print_table(f"Milliseconds, mean of {REQUESTS} requests", results, names, peers, "mean", ".2f")
    harness.print_table("Milliseconds, 99th percentile", results, names, peers, "p99", ".2f")
    harness.print_table("Seconds to compile, warm up and answer once", results, names, peers, "seconds", ".1f")
    harness.print_table("Relative L2 error against float32", results, names, peers, "error", ".4f")
    if fixed:
        ratios = {
            (name, peer): {"ratio": statistics.mean(own[each] / results[name, each]["ms"] for each in fixed)}
            for (name, peer), own in results.items()
            if peer in peers and all((name, each) in results for each in fixed)
        }
        harness.print_table("Time at a size that recurs, over a fixed build's", ratios, names, peers, "ratio", ".2f")


if __name__ == "__main__":
    main()
