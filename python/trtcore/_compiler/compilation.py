"""`Compilation`, the procedure that turns any `Source` into a verified module."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError, BuildError
from trtcore._base.progress import Step, log
from trtcore._base.randomness import private_random_numbers
from trtcore._compiler.diagnosis import Diagnosis, explained, guilty, unplaced
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._compiler.precision.gains import QuantizationTimer
from trtcore._compiler.precision.search import Kept, places_to_keep
from trtcore._compiler.precision.treatments import BY_SEARCH
from trtcore._compiler.settings import Settings
from trtcore._compiler.source import Source
from trtcore._compiler.tuning import Tuner
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place, Report


class Compilation:
    """One compilation of a model, which calibrates, builds, places, verifies, searches for pins and diagnoses.

    A first compilation, an update of the weights and the late capture of a size all go through it.
    """

    def __init__(self, source: Source, settings: Settings, step: Step) -> None:
        self._source = source
        self._settings = settings
        self._step = step

    def report(self) -> Report:
        """Returns the report that the compiled module would have."""
        self._source.calibrate(self._settings, self._step)
        return self._source.report(self._settings, self._step)

    def module(self) -> tuple[CompiledModule, Settings]:
        """Returns the fastest verified module, and the settings that it was built with."""
        self._source.calibrate(self._settings, self._step)
        fast, settings = self._placed()
        if settings.options.tune:
            fast, settings = Tuner(settings, self._source.space, self._searched, self._step).fastest(fast)
        warn_of_reference_executor(settings.options, settings.builder.location)
        return fast, settings

    def verified(self) -> tuple[CompiledModule, Settings]:
        """Returns a verified module for the given settings, with nothing timed, and the settings with its pins.

        If verification fails, the AccuracyError names the operator at fault.
        """
        self._source.calibrate(self._settings, self._step)
        return self._explained(self._settings, None)

    def diagnosis(self, fast: CompiledModule, tensors: Sequence[torch.Tensor]) -> Diagnosis | None:
        """Finds the first operator at which `fast` is wrong on these tensors, or returns None if it is right.

        `fast` must have been compiled from this source with these settings.
        """
        try:
            self._source.check_call(fast, tensors, dataclasses.replace(self._bounds(self._settings), strict=True))
        except AccuracyError as error:
            return self._fault(self._settings, tensors) or unplaced(error)
        return None

    def like(self, fast: CompiledModule) -> "Compilation":
        """Returns a compilation that rebuilds the engines of `fast` with the pins in its report.

        It is for diagnosing a module whose original source is no longer at hand.
        """
        # The current inputs must not add pins.
        self._source.forget_calibration()
        pins = {Place.of(each): each.reason for each in fast.report.pins}
        narrow = {Place.of(each) for each in fast.report.operations if each.dtype == fast.report.precision}
        # A pin of the lower precision is a layer that was only left out of quantisation.
        settings = dataclasses.replace(self._settings, pinned=frozenset(pins.keys() - narrow), unquantized=pins)
        return Compilation(self._source, settings, self._step)

    def _bounds(self, settings: Settings) -> Bounds:
        return Bounds.of([*self._source.dtypes(), settings.options.precision], settings.options.quantize)

    def _placed(self) -> tuple[CompiledModule, Settings]:
        """Returns the verified module in which each heavy operator runs where it is fastest, and its settings."""
        fast, settings = QuantizationTimer(self._source, self._settings, self._step).fastest()
        whole = dataclasses.replace(self._settings, unquantized=settings.unquantized)
        if settings.placed:
            try:
                return self._searched(settings, fast)
            except (AccuracyError, BuildError) as error:
                log.info("All operators stay in TensorRT: %s", error)
                fast = None
        return self._explained(whole, fast)

    def _explained(self, settings: Settings, built: CompiledModule | None) -> tuple[CompiledModule, Settings]:
        try:
            return self._searched(settings, built)
        except AccuracyError as error:
            raise explained(error, functools.partial(self._fault, self._settings.exact())) from None

    def _searched(self, settings: Settings, built: CompiledModule | None = None) -> tuple[CompiledModule, Settings]:
        """Verifies a module, which it first builds if necessary, and builds it again if it needs more pins."""
        source, bounds = self._source, self._bounds(settings)
        check = functools.partial(source.check, step=self._step)

        def keeping(kept: Kept) -> Settings:
            unquantized = {**dict.fromkeys(kept.unquantized, BY_SEARCH), **settings.unquantized}
            return dataclasses.replace(settings, pinned=settings.pinned | kept.pinned, unquantized=unquantized)

        def attempt(kept: Kept) -> CompiledModule:
            return source.build(dataclasses.replace(keeping(kept), builder=settings.builder.uncached()), log.debug)

        fast = source.build(settings, self._step) if built is None else built
        if settings.options.verify and any(kept := places_to_keep(fast, attempt, check, bounds, self._step)):
            settings = keeping(kept)
            check(fast := source.build(settings, self._step), bounds)
        return fast, settings

    def _fault(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Diagnosis | None:
        # Fallbacks must be allowed, since the search runs operators in the model's own runtime.
        settings = dataclasses.replace(settings, options=dataclasses.replace(settings.options, fallback=True))
        with torch.no_grad(), private_random_numbers():
            misread = self._source.fault_in_reading(tensors, self._bounds(settings.exact()))
            return misread or guilty(self._source.cut(settings, tensors), self._step)
