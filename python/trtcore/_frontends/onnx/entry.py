"""Implements `compile`, `explain` and `diagnose` for an ONNX model."""

import copy
import dataclasses
import difflib
import fnmatch
import functools
import glob
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import AccuracyError, BuildError, InputError, UnsupportedError
from trtcore._base.progress import Step, log
from trtcore._compiler.compilation import Compilation
from trtcore._compiler.diagnosis import Diagnosis
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._compiler.precision.samples import samples
from trtcore._compiler.settings import Settings
from trtcore._engines.onnx.graphs import torch_dtype_of
from trtcore._frontends.onnx.capture import Translator
from trtcore._frontends.onnx.inputs import bound
from trtcore._frontends.onnx.parsed import loses_nothing, parsed_module
from trtcore._frontends.onnx.reading import inline_functions, read
from trtcore._frontends.onnx.rebuilder import OnnxRebuilder
from trtcore._frontends.onnx.source import OnnxSource, by_node
from trtcore._frontends.onnx.switch import joined, joined_report, switching_node
from trtcore._frontends.onnx.translation import NodeError, weights_of
from trtcore._frontends.onnx.verify import Original
from trtcore._frontends.pytorch.capture.coverage import Coverage, cover
from trtcore._frontends.pytorch.capture.export import Capture, CaptureError
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.work import warn_of_work_outside
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.input import Input
from trtcore._spec.options import Options
from trtcore._spec.report import Fallback, Repair, Report, listing
from trtcore._spec.space import Point, ShapeSpace

_CPU = torch.device("cpu")
# A model is compiled again for at most this many nodes whose translations verification finds wrong.
_MOST_MISREAD = 2


class OnnxModel:
    """An ONNX model with the call to compile it for."""

    def __init__(self, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options, step: Step) -> None:
        if options.engine_operators:
            raise InputError(
                "engine_operators is for PyTorch models. To cut an ONNX model, name nodes in run_in_torch."
            )
        step("Reading the model")
        self._step, self._model = step, read(model)
        self._form, self._space = bound(self._model, inputs, kwargs, options.dims)
        self._functions = inline_functions(self._model)
        self._original = Original(self._model)
        self._names = sorted({x or "" for node in self._model.graph.all_nodes() for x in (node.op_type, node.name)})
        globs = {name: self._globs(name, getattr(options, name)) for name in ("run_in_torch", "keep_fp32")}
        self._options = dataclasses.replace(options, **globs)
        self._settings = Settings.of(self._options)
        named = [*globs["run_in_torch"], *globs["keep_fp32"]]
        self._translator = Translator(self._model, weights_of(self._model), self._original, named)

    def _globs(self, option: str, entries: Any) -> Any:
        """Returns an option's entries as globs of operators and names. Raises InputError if one names no node."""
        globs = tuple(glob.escape(entry) if entry in self._names else str(entry) for entry in entries)
        for entry in (each for each in globs if not fnmatch.filter(self._names, each)):
            raise InputError(
                f"{option}: {entry!r} is neither an operator nor the name of a node that the model computes."
                + "".join(f" Did you mean '{each}'?" for each in difflib.get_close_matches(entry, self._names, n=1))
            )
        return globs

    def compiled(self) -> CompiledModule:
        (recipe, parsed), location = self._read(), self._settings.builder.location
        if parsed is not None:
            warn_of_reference_executor(self._options, location)
            return parsed
        if self._translator.lost:
            refused = self._report(recipe).fallbacks
            raise UnsupportedError(
                f"{len(refused)} of the model's nodes cannot run in TensorRT:{listing(refused, None)}"
            )
        if (node := switching_node(self._model, recipe)) and (sides := self._sides(node)):
            both = [side._contents(own) for side, own in sides]
            report = joined_report([each.report for each in both], node)
            contents = joined(both, self._model.graph.inputs.index(node.inputs[0]), report, location)
        else:
            contents = self._contents(recipe)
        return CompiledModule(contents, {**recipe.attributes, "device": location.device})

    def _contents(self, recipe: Recipe) -> Contents:
        for attempt in range(_MOST_MISREAD + 1):
            source = self._source(recipe := self._recipe(self._space) if attempt else recipe)
            try:
                fast, settings = Compilation(source, self._settings, self._step).module()
                break
            except AccuracyError:
                if source.misread is None or attempt == _MOST_MISREAD or not self._options.fallback:
                    raise
                self._translator.hosted[source.misread] = "trtcore's translation of it gives other results"
        if source.work_outside:
            warn_of_work_outside(*source.work_outside)
        built = contents_of(fast)
        rebuilder = OnnxRebuilder.after(self._translator, recipe, settings, built)
        return dataclasses.replace(built, rebuilder=rebuilder)

    def report(self) -> Report:
        recipe, parsed = self._read()
        if parsed is None and (node := switching_node(self._model, recipe)) and (sides := self._sides(node)):
            return joined_report([side._report(own) for side, own in sides], node)
        return self._report(recipe) if parsed is None else parsed.report

    def _sides(self, node: ir.Node) -> list[tuple["OnnxModel", Recipe]]:
        """Returns the model for each value of a node's condition, with its recipe, if each is one engine."""
        sides, position = [], self._model.graph.inputs.index(node.inputs[0])
        for truth in (True, False):
            side, specs = copy.copy(self), list(self._space.specs)
            specs[position] = Input(example=(value := torch.full(specs[position].max_shape, truth, device=_CPU)))
            side._space = dataclasses.replace(self._space, specs=specs)
            # Both sides share `baked`, since they must fix the same weights.
            own, decided = self._translator, {position: value.tolist()}
            side._translator = Translator(own.model, own.weights, own.original, own.names, decided, baked=own.baked)
            side._settings = dataclasses.replace(
                self._settings, options=dataclasses.replace(self._settings.options, fallback=False)
            )
            try:
                recipe = side._recipe(side._space)
            except InputError:
                return []
            sides.append((side, recipe))
            if len(recipe.variants) > 1 or recipe.is_unfinished or side._report(recipe).fallbacks:
                return []
        # A side may have tied sizes that the other has not.
        return sides if len({str([x.shape for x in own.space.bindings]) for _, own in sides}) == 1 else []

    def _read(self) -> tuple[Recipe, CompiledModule | None]:
        """Returns the translated model, and the module that TensorRT's parser has made if that must serve instead."""
        parsed = self._parsed(recipe := self._recipe(self._space))
        return self._recipe(self._space) if parsed is None and self._translator.write_out_more() else recipe, parsed

    def diagnosis(self, fast: CompiledModule) -> Diagnosis | None:
        source = self._source(self._recipe(self._space.within(contents_of(fast).signature)))
        example = self._space.examples(self._space.optimal_points()[0], _CPU)
        return Compilation(source, self._settings, self._step).like(fast).diagnosis(fast, example)

    def _report(self, recipe: Recipe) -> Report:
        report = Compilation(self._source(recipe), self._settings, self._step).report()
        report.fallbacks += [Fallback(x.op_type, why, x.name or "", "") for x, why in self._translator.lost.items()]
        return report

    def _source(self, recipe: Recipe) -> OnnxSource:
        return OnnxSource(recipe, self._original, {})

    def _recipe(self, space: ShapeSpace) -> Recipe:
        coverage, graph = self._coverage(space), self._model.graph
        dtypes = filter(None, map(torch_dtype_of, (*graph.inputs, *graph.outputs)))
        calls, decided = samples(self._options.calibration, self._form, coverage.space), self._translator.decided
        changes = (Repair(place.op, place.module, change) for place, change in self._translator.changes.items())
        return Recipe(
            form=self._form,
            attributes={"dtype": next((each for each in dtypes if each.is_floating_point), torch.float32)},
            module_paths=self._names,
            space=coverage.space,
            variants=coverage.variants,
            device=_CPU,
            points=coverage.trials,
            samples=[x for x in calls if all(x[at].tolist() == value for at, value in decided.items())],
            is_unfinished=coverage.unfinished,
            restate=functools.partial(by_node, repairs=[*self._functions, *changes]),
        )

    def _coverage(self, space: ShapeSpace) -> Coverage:
        """Captures the model over its range. A node that fails here, and not in ONNX Runtime, is left to that."""

        def capture(own: ShapeSpace, point: Point) -> Capture:
            self._step(f"Translating the model for shapes {own.shapes(point)}")
            return self._translator.capture(own, point)

        while True:
            try:
                return cover(space, capture)
            except CaptureError as error:
                optimum, cause = space.optimal_points()[0], error.__cause__
                if not isinstance(cause, NodeError) or not self._original.takes(space.examples(optimum, _CPU)):
                    raise InputError(f"the model fails for the shapes {space.shapes(optimum)}: {error}") from error
                self._translator.hosted[cause.node] = f"trtcore's translation of it fails ({cause.reason})"

    def _parsed(self, recipe: Recipe) -> CompiledModule | None:
        """Returns the model as TensorRT's parser reads it, if it needs that and the parser takes it."""
        options, lost, hosted = self._options, self._translator.lost, self._translator.hosted
        # Classic TensorRT has NVIDIA's own plugins, which keep a detector in one engine.
        has_plugin = any(node.op_type.endswith("_TRT") for node in self._model.graph)
        builder = self._settings.builder
        needs_plugin = bool(lost) or (
            has_plugin and not builder.tensorrt.is_rtx and builder.location.executor == "tensorrt"
        )
        has_loops = hosted and hosted.keys() == self._translator.long_loops
        needs_loops = has_loops and not needs_plugin and loses_nothing(self._model, recipe, self._original)
        if options.quantize or options.run_in_torch or not (needs_plugin or needs_loops):
            return None
        translated = self._report(recipe) if options.lowers else builder.new_report()
        self._step("Building an engine with TensorRT's parser")
        source = self._source(recipe)
        try:
            fast = parsed_module(self._model, recipe, self._settings, translated)
            if options.verify and lost:
                raise UnsupportedError(
                    "only TensorRT runs the model's plugins, so nothing can verify it. Pass verify=False."
                )
            elif options.verify:
                source.check(fast, Bounds.of([*source.dtypes(), options.precision]), self._step)
        except (AccuracyError, BuildError) as error:
            log.info("TensorRT's parser does not serve: %s", error)
            return None
        return fast
