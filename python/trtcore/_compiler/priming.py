"""Has other processes compile the kernels of a placed module's many engines side by side, before any is loaded."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from trtcore._base import _C
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._engines.kernel_workers import KernelWorkers
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.kernels import Kernels
from trtcore._runtime.module import CompiledModule, contents_of

_MOST_WORKERS = 4
# A worker needs GPU memory for CUDA itself, and for one engine at a time.
_WORKER_BYTES, _MOST_ENGINE_BYTES = 1 << 30, 256 << 20
# Placement holds up to this many copies of the weights. The workers may have a share of what is free beside them.
_COPIES_OF_WEIGHTS, _SHARE_OF_FREE_MEMORY = 3, 0.25


@contextlib.contextmanager
def priming(builder: PlanBuilder, whole: CompiledModule, operators: int) -> Iterator[Callable[[CompiledModule], None]]:
    """Starts the workers, and yields a function that has them compile the kernels for a module of `whole`'s family.

    `operators` is the number of unlike operators that might be placed.
    """
    tensorrt, device = builder.tensorrt, builder.location.device
    if (count := _worker_count(builder, whole, operators)) < 2:
        yield lambda fast: None
        return
    gpu = f"GPU-{torch.cuda.get_device_properties(device).uuid}"

    def prime(fast: CompiledModule) -> None:
        if len(plans := _unlike(fast)) < 2:
            return
        with torch.cuda.device(device):
            kernels = Kernels(tensorrt, plans[0], device, builder.cache)
            stores = workers.compile(_C.exclusively(kernels.current), [each.engine for each in plans])
            _C.exclusively(lambda: kernels.add(stores))

    with contextlib.closing(KernelWorkers(count, tensorrt.api.__name__, gpu, tensorrt.empty_plan(device))) as workers:
        yield prime


def _worker_count(builder: PlanBuilder, whole: CompiledModule, operators: int) -> int:
    if not builder.tensorrt.is_rtx or builder.location.executor != "tensorrt":
        return 0
    weights = sum(each.size_bytes or 0 for each in whole.report.engines)
    spare = torch.cuda.mem_get_info(builder.location.device)[0] - _COPIES_OF_WEIGHTS * weights
    return min(
        _MOST_WORKERS, operators, len(os.sched_getaffinity(0)), int(spare * _SHARE_OF_FREE_MEMORY / _WORKER_BYTES)
    )


def _unlike(fast: CompiledModule) -> list[Plan]:
    """Returns one plan of each structure that a worker may load. The longest come first, so that all end together."""
    plans = (Plan.unpack(plan) for plan, _ in contents_of(fast).engines())
    fitting = (each for each in plans if 0 < len(each.engine) <= _MOST_ENGINE_BYTES)
    networks = ((deserialize_structure(bytes(each.network)), each) for each in fitting)
    # Kernels for a size that depends on data are compiled when a call has that size.
    fixed = {x.structure(): plan for x, plan in networks if all(port.smallest == port.largest for port in x.inputs)}
    return [fixed[each] for each in sorted(fixed, key=len, reverse=True)]
