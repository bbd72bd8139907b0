"""Times the calls of a compiled model."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._cli.compiled import Runnable

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p95": 95, "p99": 99, "max": 100}


def measure(model: Runnable, tensors: Sequence[torch.Tensor], iterations: int, warm_up_ms: float) -> dict[str, Any]:
    """Measures a model's latency and throughput on inputs that are already on the device.

    For latency it waits for the GPU after each call, and for throughput only after the last.
    """
    device = model.location.device

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            model.call(tensors)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    seconds(1)  # loads the engines
    while warm_up_ms > 0:
        warm_up_ms -= 1e3 * seconds(1)
    latencies = [1e3 * seconds(1) for _ in range(iterations)]
    percentiles = {name: float(np.percentile(latencies, rank)) for name, rank in _PERCENTILES.items()}
    return {
        "executor": model.location.executor,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "shapes": {each.name: list(tensor.shape) for each, tensor in zip(model.signature.inputs, tensors, strict=True)},
        "iterations": iterations,
        "latency_ms": {"mean": float(np.mean(latencies))} | percentiles,
        "calls_per_second": iterations / seconds(iterations),
    }
