"""The way of a model, from capture to a verified module."""

import dataclasses
import functools

from trtcore._build.maker import Maker, warn_of_reference_executor
from trtcore._capture.coverage import cover
from trtcore._capture.export import Capture
from trtcore._capture.model import Subject
from trtcore._capture.selection import Selection, Tally
from trtcore._capture.space import Point, ShapeSpace
from trtcore._capture.stateful import capture_with_state, require_no_history, settle_call_form
from trtcore._diagnosis.bisection import Diagnosis, explained
from trtcore._diagnosis.captured import diagnose
from trtcore._errors import AccuracyError, InputError
from trtcore._isolation import private_copy
from trtcore._module import CompiledModule
from trtcore._options import Options
from trtcore._precision.calibration import samples
from trtcore._progress import Step
from trtcore._recipe import Recipe
from trtcore._report import Place, Report
from trtcore._runtime.program import preserving
from trtcore._tuning import Tuner


class Compilation:
    def __init__(self, subject: Subject, options: Options, step: Step, tally: Tally | None = None) -> None:
        """`tally` is that of the whole model, if this is one part of it."""
        self._tally = tally
        self._subject = subject
        self._options = options
        self._step = step
        self._maker = Maker(options, subject.device)
        self._in_torch = Selection("run_in_torch", options.run_in_torch, subject.flat.model)
        self._in_fp32 = Selection("keep_fp32", options.keep_fp32, subject.flat.model)
        subject.flat.marks_casts = options.lowers

    def explanation(self) -> Report:
        return self._recipe().explanation(self._step)

    def module(self, updatable: bool = True) -> CompiledModule:
        """To be `updatable`, it keeps a copy of the weights."""
        recipe = self._recipe()
        try:
            fast, recipe = recipe.verified(self._subject.flat.call_eagerly, self._step)
        except AccuracyError as error:
            find = functools.partial(diagnose, recipe.exact(), self._subject.flat.call_eagerly, step=self._step)
            raise explained(error, find) from None
        if self._options.tune:
            fast, recipe = self._tuned(fast, recipe)
        if recipe.subject is not None:
            # Later captures must see the model as it is now.
            recipe = dataclasses.replace(recipe, subject=private_copy(recipe.subject, parameters=True))
        if updatable or recipe.subject is not None:
            fast._take_over(fast, recipe.detached(self._subject.flat.model, fast))
        warn_of_reference_executor(self._options, self._maker.placement)
        return fast

    def diagnosis(self, fast: CompiledModule) -> Diagnosis | None:
        """A module that has no recipe is made again, as its report describes it."""
        subject = self._subject
        if any(spec.example is None for spec in subject.space.specs):
            raise InputError("diagnose needs the tensors on which the results differ, not a trtcore.Input")
        call = subject.flat.form.unflatten(subject.space.examples(subject.space.optimal_points()[0], subject.device))
        tensors = list(fast._form.flatten(*call))
        if fast._recipe is None:
            kept = frozenset(map(Place.of, fast.report.pins))
            recipe = dataclasses.replace(self._recipe(), kept=kept)
            # These inputs must not add pins. Float8 needs some scales, and the first ones are lost.
            for variant in () if self._options.quantize == "fp8" else recipe.variants:
                variant.capture.peaks.clear()
        else:
            fast._program_for(tensors)
            recipe = fast._recipe.moved(fast._recipe.device)
            recipe.weights.require_those_of(subject.flat.model)
        return diagnose(recipe, subject.flat.call_eagerly, tensors, self._step, fast)

    def _tuned(self, fast: CompiledModule, recipe: Recipe) -> tuple[CompiledModule, Recipe]:
        flat = self._subject.flat

        def make(options: Options, maker: Maker) -> tuple[CompiledModule, Recipe]:
            in_torch = Selection("run_in_torch", options.run_in_torch, flat.model)
            return dataclasses.replace(recipe, options=options, maker=maker, in_torch=in_torch).verified(
                flat.call_eagerly, self._step
            )

        with preserving(list(recipe.state.values())):
            return Tuner(recipe.options, self._maker, recipe.space, make, self._step).fastest(fast, recipe)

    def _capture(self, space: ShapeSpace, point: Point) -> Capture:
        self._step(f"Capturing the model for shapes {space.shapes(point)}")
        return capture_with_state(dataclasses.replace(self._subject, space=space), point, self._in_torch)

    def _recipe(self) -> Recipe:
        coverage = cover(self._subject.space, self._capture)
        tally = self._tally or Tally(self._options)
        tally.count([self._in_torch, self._in_fp32], [each.capture.module.graph for each in coverage.variants])
        if self._tally is None:
            tally.warn()
        subject = dataclasses.replace(self._subject, space=coverage.space)
        require_no_history(subject, coverage.trials)
        settle_call_form(subject, coverage.trials[0])
        return Recipe(
            options=dataclasses.replace(self._options, calibration=None),
            maker=self._maker,
            form=subject.flat.form,
            attributes=subject.attributes(),
            space=coverage.space,
            variants=coverage.variants,
            device=subject.device,
            points=coverage.trials,
            samples=samples(self._options.calibration, subject.flat.form, coverage.space),
            in_torch=self._in_torch,
            in_fp32=self._in_fp32,
            subject=subject if coverage.unfinished else None,
        ).prepared(self._step)
