"""Times modules and single operators on the GPU, for the choices that are made by measurement."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from trtcore._base.operators import is_random
from trtcore._base.randomness import private_random_numbers
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.profiling import hold_up_stream
from trtcore._runtime.program import preserving
from trtcore._runtime.recorder import Recorder
from trtcore._spec.space import ShapeSpace

Name = TypeVar("Name", bound=Hashable)
# A smaller gain in a whole call may be noise.
LEAST_GAIN = 0.02
# These are enough calls for one shape of a range to get its CUDA graph. A module for one shape needs only two.
_WARM_UP_CALLS = 12
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_FOR_ROUNDS = 5, 40, 0.2
_RUNS_IN_A_ROW = 6
_SECONDS_TO_ENQUEUE = 0.001


def timed_gpu(builder: PlanBuilder) -> str | None:
    """Returns the name of the GPU on which the builder's engines can be timed, if there is one."""
    return torch.cuda.get_device_name(builder.location.device) if builder.location.executor == "tensorrt" else None


def milliseconds(modules: Mapping[Name, CompiledModule], space: ShapeSpace) -> dict[Name, float]:
    """Returns each module's time for one call at each optimal point. The modules share their state."""
    first = next(iter(modules.values()))
    contents, device = contents_of(first), first.device
    # A call may change its inputs, which are the user's examples.
    examples = ([x.clone() for x in space.examples(point, device)] for point in space.optimal_points())
    calls = [contents.form.unflatten(each) for each in examples]
    draws = any(is_random(node) for program in contents.programs for node in program.graph.graph.nodes)

    def make_calls(fast: CompiledModule) -> None:
        for args, kwargs in calls:
            fast(*args, **kwargs)

    with torch.no_grad(), preserving(contents.state()), private_random_numbers() if draws else contextlib.nullcontext():
        for fast in [*modules.values()] * (_WARM_UP_CALLS if space.symbols else 2):
            make_calls(fast)
        return in_turns({name: functools.partial(make_calls, fast) for name, fast in modules.items()}, device)


def in_turns(calls: Mapping[Name, Callable[[], Any]], device: torch.device) -> dict[Name, float]:
    """Returns the least milliseconds of each call on the GPU. They take turns, so a busy machine slows all alike.

    The GPU's clock times them, since the host's would also count their wait for a GPU that another process is using.
    """
    least, stream = dict.fromkeys(calls, math.inf), torch.cuda.current_stream(device)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.synchronize()
    end = time.perf_counter() + _SECONDS_FOR_ROUNDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
        for name, call in calls.items():
            before.record(stream)
            call()
            after.record(stream)
            after.synchronize()
            least[name] = min(least[name], before.elapsed_time(after))
    return least


def kernel_milliseconds(launch: Callable[[], Any], device: torch.device) -> float:
    """Returns the time that the GPU spends on the kernels that a function launches, when they are in a CUDA graph."""

    def in_a_row(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for _ in range(_RUNS_IN_A_ROW):
            launch()
        return []

    replay = functools.partial(Recorder(device, multiplies=True, one_shape=True).call, in_a_row, [])
    replay()
    return _on_gpu(replay) / _RUNS_IN_A_ROW


def _on_gpu(replay: Callable[[], Any]) -> float:
    """Returns the least milliseconds between the start and the end of some work on the current stream."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_FEWEST_ROUNDS)]
    hold_up_stream(_SECONDS_TO_ENQUEUE)
    for event in events:
        replay()
        event.record()
    events[-1].synchronize()
    return min(before.elapsed_time(after) for before, after in itertools.pairwise(events))
