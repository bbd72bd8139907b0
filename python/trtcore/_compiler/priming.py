"""Has other processes compile the kernels of a placed module's many engines side by side, while they are built."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.progress import log
from trtcore._compiler.plan_builder import Listener, PlanBuilder
from trtcore._compiler.settings import Settings
from trtcore._compiler.source import Source
from trtcore._engines.kernel_workers import KernelWorkers
from trtcore._engines.network import Network, OnnxNetwork
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.kernels import Kernels
from trtcore._runtime.module import CompiledModule, contents_of

_MOST_WORKERS = 4
# A worker needs GPU memory for CUDA itself, and for one engine at a time.
_WORKER_BYTES, _MOST_ENGINE_BYTES = 1 << 30, 256 << 20
# Placement holds up to this many copies of the weights. The workers may have a share of what is free beside them.
_COPIES_OF_WEIGHTS, _SHARE_OF_FREE_MEMORY = 3, 0.25
# Builds a module of the family.
Build = Callable[[Settings], CompiledModule]


@contextlib.contextmanager
def priming(source: Source, builder: PlanBuilder, whole: CompiledModule, operators: int) -> Iterator[Build]:
    """Starts the workers, and yields a function that builds a module of `whole`'s family and compiles its kernels.

    `operators` is the number of unlike operators that might be placed.
    """
    tensorrt, device = builder.tensorrt, builder.location.device
    if (count := _worker_count(builder, whole, operators)) < 2:
        yield lambda settings: source.build(settings, log.debug)
        return
    kernels = Kernels(tensorrt, Plan.unpack(contents_of(whole).engines()[0][0]), device, builder.cache)

    def with_tensorrt(function: Callable[..., Any], *arguments: Any) -> Any:
        with torch.cuda.device(device):
            return _C.exclusively(lambda: function(*arguments))

    def merge(stores: Iterable[bytes]) -> None:
        # The store that `whole` is using stays as it is.
        merged = with_tensorrt(tensorrt.create_kernel_store, device)
        if (accepted := [with_tensorrt(merged.deserialize, each) for each in stores]) and all(accepted):
            with_tensorrt(kernels.change_to, merged)

    def build(settings: Settings) -> CompiledModule:
        with workers.compiling(with_tensorrt(kernels.current), merge) as send:
            telling = settings.builder.telling(_sending_unlike(send))
            return source.build(dataclasses.replace(settings, builder=telling), log.debug)

    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    with contextlib.closing(KernelWorkers(count, tensorrt.api.__name__, gpu, tensorrt.empty_plan(device))) as workers:
        yield build


def _worker_count(builder: PlanBuilder, whole: CompiledModule, operators: int) -> int:
    if not builder.tensorrt.is_rtx or builder.location.executor != "tensorrt":
        return 0
    weights = sum(each.size_bytes or 0 for each in whole.report.engines)
    spare = torch.cuda.mem_get_info(builder.location.device)[0] - _COPIES_OF_WEIGHTS * weights
    fitting = int(spare * _SHARE_OF_FREE_MEMORY / _WORKER_BYTES)
    return min(_MOST_WORKERS, operators, len(os.sched_getaffinity(0)), fitting)


def _sending_unlike(send: Callable[[Any], None]) -> Listener:
    """Returns a listener that sends on one engine of each structure, of those that a worker may load."""
    first: dict[bytes, Plan] = {}

    def listen(network: Network | OnnxNetwork, plan: Plan) -> None:
        # Kernels for a size that depends on data are compiled when a call has that size.
        fits = 0 < len(plan.engine) <= _MOST_ENGINE_BYTES and all(x.smallest == x.largest for x in network.inputs)
        if fits and first.setdefault(network.structure(), plan) is plan:
            send(plan.engine)

    return listen
