"""Keeps the times that classic TensorRT measures for its kernels, so that later builds need not measure them again."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from trtcore._base.cache import Cache, digest_of
from trtcore._engines.release import TensorRT

_lock = threading.Lock()
# By the name of their entry in the cache. These also serve builds that use no cache, such as the trials of a search.
_in_process: dict[str, bytes] = {}


@contextlib.contextmanager
def reusing_timings(tensorrt: TensorRT, config: Any, device: torch.device, cache: Cache) -> Iterator[None]:
    """Gives a build the times of earlier ones, and keeps those that it adds."""
    # TensorRT-RTX measures nothing, and would need a GPU if it were given a timing cache.
    if tensorrt.is_rtx:
        yield
        return
    name = f"{digest_of('kernel timings', tensorrt.name, tensorrt.tied_gpu(device) or '').hex()}.timing"

    def add_known(timings: Any) -> None:
        for data in {_in_process.get(name, b""), bytes(cache.read(name) or b"")} - {b""}:
            # TensorRT declines times from another driver, and those are then replaced.
            if (known := config.create_timing_cache(data)) is not None:
                timings.combine(known, False)

    # Each build has its own, since several may run at once.
    timings = config.create_timing_cache(b"")
    add_known(timings)
    config.set_timing_cache(timings, False)
    yield
    with _lock:
        add_known(timings)
        _in_process[name] = bytes(timings.serialize())
        cache.write(name, _in_process[name])
