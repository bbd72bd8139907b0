"""Implements `tune=True`, which builds a module with some other options too and keeps the fastest."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import torch

from trtcore._base.cache import digest_of
from trtcore._base.errors import AccuracyError, BuildError, warn
from trtcore._base.progress import Step, log
from trtcore._base.version import __version__
from trtcore._compiler import timing
from trtcore._compiler.settings import Settings
from trtcore._engines.plan import Plan
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.options import Options
from trtcore._spec.report import Alternative
from trtcore._spec.space import ShapeSpace

_ATTENTION = "aten.scaled_dot_product_attention"
_AS_GIVEN = "as given"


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
        if (gpu := timing.timed_gpu(made.builder)) is None:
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
            return json.dumps(timing.milliseconds({name: x for name, (x, _) in modules.items()}, self.space)).encode()

        plans = [Plan.unpack(plan).digest for plan, _ in contents.engines()]
        key = digest_of(__version__, torch.__version__, gpu, contents.signature.text(), *plans, *others)
        # `Cache.fetch` is not used, since the builds in `measure` might need the lock that it holds.
        times = json.loads(bytes(cache.read(entry := f"{key.hex()}.tuning") or b"null"))
        if times is None:
            cache.write(entry, measured := measure())
            times = json.loads(measured)
        best = min(times, key=lambda name: times[name] * (1 - timing.LEAST_GAIN * (name == _AS_GIVEN)))
        fast, made = modules.get(best) or self._made(others[best])
        fast.report.tuning = [Alternative(name, each, name == best) for name, each in times.items()]
        return fast, made

    def _made(self, options: Options) -> tuple[CompiledModule, Settings]:
        builder = self.settings.builder.specializing(options.specialize)
        return self.make(dataclasses.replace(self.settings, options=options, builder=builder))

    def _alternatives(self, fast: CompiledModule) -> dict[str, Options]:
        """Returns the other sets of options to try, each under the text that a user would write to ask for it."""
        given, changes = self.settings.options, dict[str, dict[str, Any]]()
        # Only the optimal shapes are timed, which would favour giving up the buckets that serve the others.
        if self.space.symbols and not given.specialize and not any(each.buckets for each in fast.report.padding):
            changes["specialize=True"] = {"specialize": True}
        # With one shape, attention has been placed already.
        if self.space.symbols and given.fallback and any(each.op == _ATTENTION for each in fast.report.operations):
            changes[f"run_in_torch='{_ATTENTION}'"] = {"run_in_torch": (*given.run_in_torch, _ATTENTION)}
        if given.cuda_graphs:
            # Without a graph, tensors are not copied to fixed buffers and back.
            changes["cuda_graphs=False"] = {"cuda_graphs": False}
        found: dict[str, Options] = {}
        for name, change in changes.items():
            for earlier, options in {"": given, **{f"{key}, ": each for key, each in found.items()}}.items():
                found[earlier + name] = dataclasses.replace(options, **change)
        return found
