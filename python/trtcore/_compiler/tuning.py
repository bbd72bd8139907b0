"""Implements `tune=True`, which builds a module with some other options too and keeps the fastest."""

import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base.cache import digest_of
from trtcore._base.errors import AccuracyError, BuildError, warn
from trtcore._base.operators import is_random
from trtcore._base.progress import Step, log
from trtcore._base.randomness import private_random_numbers
from trtcore._base.version import __version__
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._compiler.settings import Settings
from trtcore._engines.plan import Plan
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.program import preserving
from trtcore._spec.options import Options
from trtcore._spec.report import Alternative
from trtcore._spec.space import ShapeSpace

_ATTENTION = "aten.scaled_dot_product_attention"
_AS_GIVEN = "as given"
# These are enough calls for one shape of a dynamic engine to get its CUDA graph.
_WARM_UP_CALLS = 12
_ROUNDS, _CALLS_IN_A_ROUND = 7, 7
# A smaller gain may be noise.
_LEAST_GAIN = 0.02

Calls = Sequence[Sequence[torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Tuner:
    """Builds and times a module with other options beside the given ones.

    `make` returns a verified module for some settings, with the settings that it ended up with.
    """

    settings: Settings
    space: ShapeSpace
    make: Callable[[Settings], tuple[CompiledModule, Settings]]
    step: Step

    def fastest(self, fast: CompiledModule) -> tuple[CompiledModule, Settings]:
        """Returns the fastest of this module and its alternatives, with its settings. Its report lists the times."""
        made, contents, cache = self.settings, contents_of(fast), self.settings.builder.cache
        if (gpu := _timed_gpu(made.builder)) is None:
            warn("tune=True has no effect, since only engines on a GPU can be timed.")
            return fast, made
        others, modules = self._alternatives(fast), {_AS_GIVEN: (fast, made)}
        if not others:
            return fast, made

        def measure() -> bytes:
            for name, options in others.items():
                self.step(f"Tuning: {name}")
                try:
                    modules[name] = self._made(options)
                except (AccuracyError, BuildError) as error:
                    log.info("%s is left out: %s", name, error)
            calls = [self.space.examples(point, fast.device) for point in self.space.optimal_points()]
            draws = any(is_random(node) for program in contents.programs for node in program.graph.graph.nodes)
            with preserving(contents.state()), private_random_numbers() if draws else contextlib.nullcontext():
                return json.dumps(_milliseconds({name: each for name, (each, _) in modules.items()}, calls)).encode()

        plans = [Plan.unpack(plan).digest for plan, _ in contents.engines()]
        key = digest_of(__version__, torch.__version__, gpu, contents.signature.text(), *plans, *others)
        # `Cache.fetch` is not used, since the builds in `measure` might need the lock that it holds.
        times = json.loads(bytes(cache.read(entry := f"{key.hex()}.tuning") or b"null"))
        if times is None:
            cache.write(entry, measured := measure())
            times = json.loads(measured)
        best = min(times, key=lambda name: times[name] * (1 - _LEAST_GAIN * (name == _AS_GIVEN)))
        fast, made = modules.get(best) or self._made(others[best])
        fast.report.tuning = [Alternative(name, each, name == best) for name, each in times.items()]
        return fast, made

    def _made(self, options: Options) -> tuple[CompiledModule, Settings]:
        builder = self.settings.builder.specializing(options.specialize)
        return self.make(dataclasses.replace(self.settings, options=options, builder=builder))

    def _alternatives(self, fast: CompiledModule) -> dict[str, Options]:
        """Returns the other sets of options to try, each under the text that a user would write to ask for it."""
        given, changes = self.settings.options, dict[str, dict[str, Any]]()
        if self.space.symbols and not given.specialize:
            changes["specialize=True"] = {"specialize": True}
        if given.fallback and any(each.op == _ATTENTION for each in fast.report.operations):
            changes[f"run_in_torch='{_ATTENTION}'"] = {"run_in_torch": (*given.run_in_torch, _ATTENTION)}
        if given.cuda_graphs:
            # Without a graph, tensors are not copied to fixed buffers and back.
            changes["cuda_graphs=False"] = {"cuda_graphs": False}
        found: dict[str, Options] = {}
        for name, change in changes.items():
            for earlier, options in {"": given, **{f"{key}, ": each for key, each in found.items()}}.items():
                found[earlier + name] = dataclasses.replace(options, **change)
        return found


def _timed_gpu(builder: PlanBuilder) -> str | None:
    return torch.cuda.get_device_name(builder.location.device) if builder.location.executor == "tensorrt" else None


def _milliseconds(modules: dict[str, CompiledModule], calls: Calls) -> dict[str, float]:
    """Returns each module's median time for making all the calls.

    The modules take turns, so that a busy machine slows all of them alike.
    """

    def seconds(fast: CompiledModule) -> float:
        start = time.perf_counter()
        for args, kwargs in map(contents_of(fast).form.unflatten, calls):
            fast(*args, **kwargs)
        torch.cuda.current_stream(fast.device).synchronize()
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in modules}
    for count in (_WARM_UP_CALLS, *[_CALLS_IN_A_ROUND] * _ROUNDS):
        for name, fast in modules.items():
            times[name] += [seconds(fast) for _ in range(count)]
    return {name: 1e3 * statistics.median(each[_WARM_UP_CALLS:]) for name, each in times.items()}
