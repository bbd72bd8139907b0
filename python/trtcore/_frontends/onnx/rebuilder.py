"""Defines `OnnxRebuilder`, which lets a compiled ONNX model take new weights, and sizes that were not captured."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping

import torch

from trtcore._compiler.settings import Settings
from trtcore._frontends.onnx.capture import Translator
from trtcore._frontends.onnx.source import OnnxSource
from trtcore._frontends.onnx.translation import tensor_of
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.rebuilder import State, TorchRebuilder
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.weights import Weights
from trtcore._runtime.contents import Contents
from trtcore._spec.space import Point


class OnnxRebuilder(TorchRebuilder):
    """The rebuilder of a translated model, whose `model` is a `Translator`. Weights have the initializers' names."""

    @classmethod
    def after(cls, translator: Translator, recipe: Recipe, settings: Settings, built: Contents) -> TorchRebuilder:
        kept = translator if recipe.is_unfinished else None
        return cls(recipe, settings, _weights(translator), {}, kept)._on_host(built)

    def _capture_at(self, point: Point) -> Capture:
        latest = {value: self.weights.tensors.get(str(value.name), x) for value, x in self.model.weights.items()}
        return dataclasses.replace(self.model, weights=latest).capture(self.recipe.space, point)

    def _late_source(self, recipe: Recipe, state: State) -> OnnxSource:
        return OnnxSource(recipe, self.model.original, state)

    def _model_with(self, weights: Mapping[str, torch.Tensor]) -> Translator:
        # ONNX Runtime has the old weights.
        return dataclasses.replace(self.model, original=None)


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
