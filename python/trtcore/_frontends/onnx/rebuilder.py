"""Defines `OnnxRebuilder`, which lets a compiled ONNX model take new weights, and sizes that were not captured."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base.errors import InputError
from trtcore._base.progress import log
from trtcore._compiler.compilation import Compilation
from trtcore._compiler.settings import Settings
from trtcore._frontends.onnx.capture import Translator
from trtcore._frontends.onnx.source import OnnxSource, by_node
from trtcore._frontends.onnx.translation import tensor_of
from trtcore._frontends.onnx.verify import Original
from trtcore._frontends.pytorch.capture.coverage import Variant, cover_rest, variant_at
from trtcore._frontends.pytorch.capture.export import CaptureError
from trtcore._frontends.pytorch.rebuilder import TorchRebuilder
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.weights import Weights
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import contents_of
from trtcore._spec.space import Point


@dataclasses.dataclass(frozen=True)
class OnnxRebuilder(TorchRebuilder):
    """The rebuilder of a translated model. Its weights have the names of the model's initializers."""

    # These two are kept only while sizes remain that have not been captured, and the second until the weights change.
    translator: Translator | None = None
    original: Original | None = None

    @classmethod
    def after(
        cls, translator: Translator, original: Original, recipe: Recipe, settings: Settings, built: Contents
    ) -> TorchRebuilder:
        late = (translator, original) if recipe.is_unfinished else ()
        return cls(recipe, settings, _weights(translator), {}, None, *late)._on_host(built)

    @property
    def captures_late(self) -> bool:
        return self.translator is not None

    def with_sizes(self, contents: Contents, tensors: Sequence[torch.Tensor]) -> Contents:
        assert self.translator is not None
        recipe, translator = self.recipe, copy.copy(self.translator)
        own = self.weights.tensors
        translator.weights = {value: own.get(str(value.name), x) for value, x in translator.weights.items()}
        try:
            variant = variant_at(recipe.space, translator.capture(recipe.space, recipe.space.point_of(tensors)))
        except CaptureError as error:
            shapes = [list(each.shape) for each in tensors]
            raise InputError(f"the model does not work for the shapes {shapes}: {error}") from error
        call = [each.detach().to("cpu", spec.dtype) for each, spec in zip(tensors, recipe.space.specs, strict=True)]
        alone = dataclasses.replace(recipe, variants=[variant], points=[], samples=[call])
        added = contents_of(Compilation(OnnxSource(alone, self.original, ()), self.settings, log.info).verified()[0])
        report = copy.deepcopy(contents.report)
        report.include(added.report)
        rebuilder = dataclasses.replace(self, recipe=dataclasses.replace(recipe, variants=[*recipe.variants, variant]))
        programs = (*contents.programs, *added.programs)
        return dataclasses.replace(contents, programs=programs, report=report, rebuilder=rebuilder)

    def with_all_sizes(self, contents: Contents) -> Contents:
        latest: Any = contents

        def add(point: Point) -> Variant:
            nonlocal latest
            latest = latest.rebuilder.with_sizes(latest, self.recipe.space.examples(point, torch.device("cpu")))
            return latest.rebuilder.recipe.variants[-1]

        is_whole = cover_rest(self.recipe.space, self.recipe.variants, add)
        return _changed(latest, translator=None, original=None) if is_whole else latest

    def with_weights(self, contents: Contents, weights: Mapping[str, torch.Tensor], refit: bool) -> Contents:
        return _changed(_like(super().with_weights(contents, weights, refit), contents), original=None)

    def with_room(self, contents: Contents, *arguments: Any) -> Contents:
        return _like(super().with_room(contents, *arguments), contents)

    def unplaced(self, contents: Contents) -> Contents:
        return _like(super().unplaced(contents), contents)


def _changed(contents: Any, **fields: Any) -> Contents:
    return dataclasses.replace(contents, rebuilder=dataclasses.replace(contents.rebuilder, **fields))


def _like(new: Contents, old: Contents) -> Contents:
    by_node(new.report, old.report.repairs)
    return new


def _weights(translator: Translator) -> Weights:
    """Returns the model's initializers. One that the graph's form depends on, or that shares its name, is fixed."""
    values = [value for graph in translator.model.graphs() for value in graph.initializers.values()]
    counts, tensors, fixed = collections.Counter(value.name for value in values), {}, {}
    for value in values:
        name = str(value.name)
        if value in translator.weights and name not in translator.baked and counts[name] == 1:
            tensors[name] = translator.weights[value]
        elif value.const_value is not None:
            with contextlib.suppress(NotImplementedError):
                fixed[name] = tensor_of(value.const_value)
    return Weights(tensors, [*tensors, *fixed], fixed)
