"""Times BERT 1x128 in float16 with the check of its token ids, and with a clamp that makes the check needless."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import harness
import models
import trtcore

ROUNDS = 7


def until_return(call: Callable[[], Any]) -> float:
    """Returns the median milliseconds until a call returns to the host, starting from an idle GPU."""
    times = []
    for _ in range(harness.TIMED_CALLS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.no_grad()
def main() -> None:
    model, (ids,) = models.halved(*models.load("bert-1x128"))
    last = model.get_submodule("model.embeddings.word_embeddings").num_embeddings - 1
    forms = model, lambda ids: model(ids.clamp(0, last))
    # Placement might choose differently for the two.
    calls = [functools.partial(trtcore.compile(form, (ids,), verify=False, fallback=False), ids) for form in forms]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, measure in (("Synchronised", harness.median_milliseconds), ("Until the call returns", until_return)):
        rounds = [[measure(call) for call in calls] for _ in range(ROUNDS)]
        checked, clamped = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{name}: {checked:.4f} ms with the check, {clamped:.4f} ms without, a ratio of {checked / clamped:.3f}")


if __name__ == "__main__":
    main()
