"""`PlanBuilder`, which turns networks into plans as the options of one compilation ask."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import torch

from trtcore._base.cache import Cache
from trtcore._base.errors import InputError, UnsupportedError, warn
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.building import BuildSettings
from trtcore._engines.network import Network, OnnxNetwork
from trtcore._engines.plan import DUE, NEVER, Plan, make_plan
from trtcore._engines.refit import Update
from trtcore._runtime.drivers.probes.checking import encoded
from trtcore._runtime.drivers.probes.making import make_trial
from trtcore._spec.options import CURRENT_GPU, QUANTIZED_TYPES, Location, Options, locate
from trtcore._spec.report import Report

_MOST_BUILDS_AT_ONCE = 8
Part = TypeVar("Part")
Built = TypeVar("Built")
Listener = Callable[[Network | OnnxNetwork, Plan], None]


class PlanBuilder:
    """Builds the plans of one compilation, for its device, executor, targets and cache.

    `near` is the device that the model is on.
    """

    def __init__(self, options: Options, near: torch.device | None) -> None:
        self.location = locate(options.device, options.executor, near)
        device, for_current_gpu = self.location.device, options.target == CURRENT_GPU
        if for_current_gpu and device.type != "cuda":
            raise InputError("target='current' needs a GPU. Name its compute capability instead, such as '8.9'.")
        target = () if for_current_gpu else options.target
        self.tensorrt = _tensorrt.find(device, target)
        self.tensorrt.check_target(target, device)
        self.settings = BuildSettings(
            target or self.tensorrt.default_target(device),
            options.optimization_level,
            options.workspace_bytes,
            options.specialize,
            options.tf32,
            for_current_gpu,
        )
        self.cache = Cache.of(options.cache)
        self._update: Update | None = None
        self._require_types(options)
        self._precision = options.precision_name
        self._quantize = options.quantize
        self._verifies = options.verify
        self._makes_probes = True
        self._facts: dict[str, Any] = {}
        self._listener: Listener | None = None

    def lacking(self, dtype: str) -> tuple[str, int] | None:
        """Returns the name and compute capability of a target or GPU that cannot compute with this type, if any."""
        targets = {f"the target SM{each}": each for each in self.settings.target}
        if self.location.executor == "tensorrt":
            targets[torch.cuda.get_device_name(self.location.device)] = _tensorrt.capability_of(self.location.device)
        return next((each for each in targets.items() if each[1] < self.tensorrt.first_with(dtype)), None)

    def _require_types(self, options: Options) -> None:
        wanted = {
            f"precision={options.precision}": options.precision_name,
            f"quantize={options.quantize!r}": QUANTIZED_TYPES.get(options.quantize or ""),
        }
        for option, dtype in wanted.items():
            if dtype and (found := self.lacking(dtype)):
                raise UnsupportedError(
                    f"{option} needs compute capability {self.tensorrt.first_with(dtype) / 10} or later, and "
                    f"{found[0]} has {found[1] / 10}. Every GPU takes precision=torch.float16."
                )

    @property
    def limits(self) -> Any:
        return self.tensorrt.limits(self.settings.target, self._precision is not None)

    def uncached(self) -> "PlanBuilder":
        """Returns a builder that uses no cache and makes no probes, for engines unlikely to be wanted again."""
        builder = copy.copy(self)
        builder.cache, builder._makes_probes = Cache.of(False), False
        return builder

    def specializing(self, specialize: bool) -> "PlanBuilder":
        builder = copy.copy(self)
        builder.settings = dataclasses.replace(self.settings, specialize=specialize)
        return builder

    def of_family(self, name: str) -> "PlanBuilder":
        """Returns a builder whose engines, which must have fixed shapes, share the kernels that TensorRT compiles."""
        builder = copy.copy(self)
        builder._facts = {"family": name}
        return builder

    def telling(self, listener: Listener) -> "PlanBuilder":
        """Returns a builder that passes each network and its plan to a function, in the thread that has built it."""
        builder = copy.copy(self)
        builder._listener = listener
        return builder

    def updating(self, update: Update) -> "PlanBuilder":
        """Returns an uncached builder that refits the update's old engines where it can."""
        builder = self.uncached()
        builder._update = update
        return builder

    def on_reference_executor(self) -> "PlanBuilder":
        builder = self.uncached()
        builder.location = Location(self.location.device, "reference")
        return builder

    def new_report(self) -> Report:
        return Report(self.location.executor, self.tensorrt.name, precision=self._precision, quantize=self._quantize)

    def map(self, build: Callable[[Part], Built], parts: Sequence[Part]) -> Iterable[Built]:
        """Calls a function that builds a plan on each part. For a GPU, several builds run at once."""
        if len(parts) < 2 or self._update or self.location.executor != "tensorrt":
            return map(build, parts)
        with ThreadPool(min(len(parts), _MOST_BUILDS_AT_ONCE, os.cpu_count() or 1)) as pool:
            return pool.map(build, parts, chunksize=1)

    def plan(self, network: Network | OnnxNetwork) -> Plan:
        facts = self._facts | self._check_for(network)
        refits = self._update if self.location.executor == "tensorrt" else None
        if refits and isinstance(network, Network) and network.outputs:
            plan = refits.plan(self.tensorrt, network, self.settings, self.location.device, **facts)
            if plan is not None:
                return plan
        plan = make_plan(self.tensorrt, network, self.settings, self.location.device, self.cache, facts)
        if self._listener:
            self._listener(network, plan)
        return plan

    def _check_for(self, network: Network | OnnxNetwork) -> dict[str, Any]:
        """Returns the plan's facts about its check at first use.

        Verification cannot run an engine without a GPU, so such an engine is checked where it is first used.
        """
        if not self._verifies:
            return {"check": NEVER}
        if self.location.executor == "tensorrt" or not network.outputs:
            return {}
        return {"check": DUE, "probe": [encoded(make_trial(network, 0))] if self._makes_probes else []}


def warn_of_reference_executor(options: Options, location: Location) -> None:
    if location.executor == "reference" and options.executor == "auto":
        warn(
            "there is no GPU, so the engines were built but results come from the slow reference executor. "
            "Pass executor='reference' to silence this."
        )
