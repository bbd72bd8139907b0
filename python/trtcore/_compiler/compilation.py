"""`Compilation`: the one procedure that takes any source to a verified module."""

import dataclasses
import functools
from collections.abc import Sequence, Set

import torch

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError
from trtcore._base.progress import Step, log
from trtcore._base.randomness import private_random_numbers
from trtcore._compiler.diagnosis import Diagnosis, explained, guilty, unplaced
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._compiler.precision.search import places_to_keep
from trtcore._compiler.settings import Settings
from trtcore._compiler.source import Source
from trtcore._compiler.tuning import Tuner
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place, Report


class Compilation:
    """Calibrates, builds, verifies, searches for pins, diagnoses and tunes.

    A first compile, new weights and a size that is captured late all go through it.
    """

    def __init__(self, source: Source, settings: Settings, step: Step) -> None:
        self._source = source
        self._settings = settings
        self._step = step

    def report(self) -> Report:
        """The report that `module` would give."""
        self._source.calibrate(self._settings, self._step)
        return self._source.report(self._settings, self._step)

    def module(self) -> tuple[CompiledModule, Settings]:
        """The module that a user asked for, and the settings that it was built with in the end."""
        fast, settings = self.verified()
        if settings.options.tune:
            fast, settings = Tuner(settings, self._source.space, self._searched, self._step).fastest(fast)
        warn_of_reference_executor(settings.options, settings.builder.placement)
        return fast, settings

    def verified(self) -> tuple[CompiledModule, Settings]:
        """A module that has passed `verify` but is not tuned. An AccuracyError names the operator at fault."""
        self._source.calibrate(self._settings, self._step)
        try:
            return self._searched(self._settings)
        except AccuracyError as error:
            raise explained(error, functools.partial(self._fault, self._settings.exact())) from None

    def diagnosis(self, fast: CompiledModule, tensors: Sequence[torch.Tensor]) -> Diagnosis | None:
        """The first operator at which a module of this source and these settings is wrong on these tensors."""
        try:
            self._source.check_call(fast, tensors, dataclasses.replace(self._bounds(self._settings), strict=True))
        except AccuracyError as error:
            return self._fault(self._settings, tensors) or unplaced(error)
        return None

    def like(self, fast: CompiledModule) -> "Compilation":
        """A compilation that builds what the report of a module describes, whose own source is lost."""
        self._source.calibrate(self._settings, self._step)
        # Today's inputs must not add pins. Float8 needs some scales, and the first ones are lost.
        if self._settings.options.quantize != "fp8":
            self._source.forget_calibration()
        settings = dataclasses.replace(self._settings, pinned=frozenset(map(Place.of, fast.report.pins)))
        return Compilation(self._source, settings, self._step)

    def _bounds(self, settings: Settings) -> Bounds:
        return Bounds.of([*self._source.dtypes(), settings.options.precision], settings.options.quantize)

    def _searched(self, settings: Settings) -> tuple[CompiledModule, Settings]:
        """Builds a module, and builds it again with pins if it passes `verify` only so."""
        source, bounds = self._source, self._bounds(settings)
        check = functools.partial(source.check, step=self._step)

        def attempt(pinned: Set[Place]) -> CompiledModule:
            trial = Settings(settings.options, settings.builder.uncached(), frozenset(pinned))
            return source.build(trial, log.debug)

        fast = source.build(settings, self._step)
        if settings.options.verify and (pinned := places_to_keep(fast, attempt, check, bounds, self._step)):
            settings = dataclasses.replace(settings, pinned=settings.pinned | pinned)
            check(fast := source.build(settings, self._step), bounds)
        return fast, settings

    def _fault(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Diagnosis | None:
        # An operator that runs in the model's own runtime is one of the remedies.
        settings = dataclasses.replace(settings, options=dataclasses.replace(settings.options, fallback=True))
        with torch.no_grad(), private_random_numbers():
            misread = self._source.fault_in_reading(tensors, self._bounds(settings.exact()))
            return misread or guilty(self._source.cut(settings, tensors), self._step)
