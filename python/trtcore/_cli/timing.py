"""Times the calls of a compiled model."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from trtcore._cli.compiled import Runnable

_ITERATIONS = 200
_PERCENTILES = 90, 95, 99


@dataclasses.dataclass(frozen=True)
class Load:
    """The calls to time: at least `iterations` and at least `seconds` of them, on each of `streams` threads."""

    iterations: int | None
    warm_up_ms: float
    seconds: float = 0
    idle_ms: float = 0
    streams: int = 1
    # Whether each call copies its inputs from the host, and its results to it.
    transfers: bool = False


class Call(NamedTuple):
    """The milliseconds at which a call started and ended, from the start of the first."""

    start: float
    end: float


class _Caller:
    """One thread's calls of a model, on a stream of its own if there are several."""

    def __init__(self, model: Runnable, tensors: Sequence[torch.Tensor], load: Load) -> None:
        self._model, self._tensors, self._load = model, tensors, load
        self._stream = None
        if (device := model.location.device).type == "cuda":
            self._stream = torch.cuda.Stream(device) if load.streams > 1 else torch.cuda.current_stream(device)
        self._on_host = [x.cpu().pin_memory() for x in tensors] if load.transfers and self._stream else None

    def spans(self, count: int, seconds: float, in_a_row: int = 1) -> list[tuple[float, float]]:
        """Makes at least `count` runs of calls for at least `seconds`, and returns the start and end of each."""
        spans: list[tuple[float, float]] = []
        deadline = time.perf_counter() + seconds
        with torch.cuda.stream(self._stream):
            while len(spans) < count or time.perf_counter() < deadline:
                start = time.perf_counter()
                for _ in range(in_a_row):
                    self._call()
                if self._stream is not None:
                    self._stream.synchronize()
                spans.append((start, time.perf_counter()))
                if self._load.idle_ms:
                    time.sleep(self._load.idle_ms / 1e3)
        return spans

    def _call(self) -> None:
        if self._on_host is None:
            self._model.call(self._tensors)
            return
        device = self._model.location.device
        for result in self._model.results([x.to(device, non_blocking=True) for x in self._on_host]).values():
            result.to("cpu", non_blocking=True)


def measure(
    model: Runnable, tensors: Sequence[torch.Tensor], load: Load, percentiles: Sequence[float] | None = None
) -> tuple[dict[str, Any], list[Call]]:
    """Returns a model's latency and throughput, and the calls whose latency was measured.

    For latency it waits for the GPU after each call, and for throughput only after the last.
    """
    device = model.location.device
    callers = [_Caller(model, tensors, load) for _ in range(load.streams)]
    callers[0].spans(1, 0)  # loads the engines
    with concurrent.futures.ThreadPoolExecutor(load.streams) as pool:

        def together(work: Callable[[_Caller], list[tuple[float, float]]]) -> np.ndarray:
            done = (pool.map if load.streams > 1 else map)(work, callers)
            return 1e3 * np.array(sorted(span for spans in done for span in spans))

        together(lambda caller: caller.spans(0, load.warm_up_ms / 1e3))
        spans = together(lambda caller: caller.spans(load.iterations or _ITERATIONS, load.seconds))
        count = len(spans) // load.streams
        rush = together(lambda caller: caller.spans(1, 0, count))
    latencies = spans[:, 1] - spans[:, 0]
    ranks = {"min": 0, "median": 50, **{f"p{each:g}": each for each in percentiles or _PERCENTILES}, "max": 100}
    summary = {
        "executor": model.location.executor,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "shapes": {each.name: list(tensor.shape) for each, tensor in zip(model.signature.inputs, tensors, strict=True)},
        "iterations": len(spans),
        "latency_ms": {"mean": float(latencies.mean())}
        | {name: float(np.percentile(latencies, rank)) for name, rank in ranks.items()},
        "calls_per_second": 1e3 * count * load.streams / float(np.ptp(rush)),
    }
    return summary, [Call(*each) for each in (spans - spans.min()).tolist()]
