"""Implements `compile`, `explain` and `diagnose` for a PyTorch model that can be captured whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import InputError
from trtcore._base.progress import Step
from trtcore._compiler.compilation import Compilation
from trtcore._compiler.diagnosis import Diagnosis
from trtcore._compiler.settings import Settings
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._frontends.pytorch.rebuilder import TorchRebuilder
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.source import TorchSource
from trtcore._frontends.pytorch.work import warn_of_work_outside
from trtcore._runtime.module import CompiledModule, contents_of, program_for
from trtcore._spec.options import Options
from trtcore._spec.report import Report


def compile_whole(model: ModelCall, options: Options, step: Step) -> CompiledModule:
    recipe, source, settings = _captured(model, options, step, None)
    fast, settings = Compilation(source, settings, step).module()
    if source.work_outside:
        warn_of_work_outside(*source.work_outside)
    return _updatable(model, recipe, source, fast, settings)


def compile_part(
    model: ModelCall, options: Options, step: Step, tally: Tally, calls: Sequence[Any], updatable: bool
) -> CompiledModule:
    """Compiles one part of a larger model, as a module that never captures during a call.

    `calls` are further real calls, as positional and keyword arguments, to calibrate and verify it on. With
    `updatable`, or if it has ranges that may grow, the module keeps a copy of the weights.
    """
    settings = Settings.of(options, model.device)
    recipe = Recipe.captured(model, options, step, tally)
    flat = (recipe.form.flatten(*call) for call in calls)
    samples = [tensors for tensors in flat if recipe.runner_for(tensors) is not None]
    recipe = dataclasses.replace(recipe, samples=samples, is_unfinished=False)
    source = TorchSource.starting(recipe, model.flat.call_eagerly, settings)
    fast, settings = Compilation(source, settings, step).module()
    # The compilation has verified the first.
    for tensors in samples[1:] if options.verify else ():
        source.check_call(fast, tensors, Bounds.of([*source.dtypes(), options.precision], options.quantize))
    return (
        _updatable(model, recipe, source, fast, settings)
        if updatable or any(each.observed for each in recipe.captures)
        else fast
    )


def _updatable(
    model: ModelCall, recipe: Recipe, source: TorchSource, fast: CompiledModule, settings: Settings
) -> CompiledModule:
    built = contents_of(fast)
    rebuilder = TorchRebuilder.of(model, recipe, settings, source.state, built)
    return CompiledModule(dataclasses.replace(built, rebuilder=rebuilder), {**recipe.attributes, "device": fast.device})


def explain_whole(model: ModelCall, options: Options, step: Step, tally: Tally | None = None) -> Report:
    _, source, settings = _captured(model, options, step, tally)
    return Compilation(source, settings, step).report()


def diagnose_whole(fast: CompiledModule, model: ModelCall, options: Options, step: Step) -> Diagnosis | None:
    """Finds the operator at fault on the model's examples, in the module's own captures if it still has them."""
    space = model.space
    if any(spec.example is None for spec in space.specs):
        raise InputError("diagnose needs the tensors on which the results differ, not a trtcore.Input")
    call = model.flat.form.unflatten(space.examples(space.optimal_points()[0], model.device))
    tensors = contents_of(fast).form.flatten(*call)
    if contents_of(fast).rebuilder is None:
        _, source, settings = _captured(model, options, step, None)
        return Compilation(source, settings, step).like(fast).diagnosis(fast, tensors)
    program_for(fast, tensors)  # this captures these sizes if necessary
    rebuilder = contents_of(fast).rebuilder
    assert isinstance(rebuilder, TorchRebuilder)
    rebuilder = rebuilder.where_captured()
    rebuilder.weights.require_those_of(model.flat.model)
    source = TorchSource(rebuilder.recipe, model.flat.call_eagerly, rebuilder.live_state)
    return Compilation(source, rebuilder.settings, step).diagnosis(fast, tensors)


def _captured(
    model: ModelCall, options: Options, step: Step, tally: Tally | None
) -> tuple[Recipe, TorchSource, Settings]:
    settings = Settings.of(options, model.device)
    recipe = Recipe.captured(model, options, step, tally)
    return recipe, TorchSource.starting(recipe, model.flat.call_eagerly, settings), settings
