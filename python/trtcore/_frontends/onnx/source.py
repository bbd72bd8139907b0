"""Defines `OnnxSource`, which presents a translated ONNX model to the compiler."""

import collections
import contextlib
import dataclasses
import glob
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._base.accuracy import Bounds
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.progress import Step
from trtcore._compiler.diagnosis import MEASURES, Diagnosis
from trtcore._compiler.settings import Settings
from trtcore._frontends.onnx.verify import Original
from trtcore._frontends.pytorch.capture.nodes import module_of
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.source import TorchSource
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place, Repair, Report


class OnnxSource(TorchSource):
    """The compiler's `Source` for the captures of an ONNX model.

    Verification compares with ONNX Runtime on the model itself, or with the captures if nothing else runs the model.
    """

    def __init__(self, recipe: Recipe, original: Original | None, repairs: Sequence[Repair]) -> None:
        super().__init__(recipe, None, {})
        self._model, self._repairs = original, repairs
        # The node whose translation a diagnosis has found to be wrong.
        self.misread: ir.Node | None = None

    def report(self, settings: Settings, step: Step) -> Report:
        return by_node(super().report(settings, step), self._repairs)

    def build(self, settings: Settings, step: Step) -> CompiledModule:
        by_node((fast := super().build(settings, step)).report, self._repairs)
        return fast

    def check(self, fast: CompiledModule, bounds: Bounds, step: Step) -> None:
        if self._model is None or not self._model.runs:
            return super().check(fast, bounds, step)
        return self._model.verify_all(fast, self.space, self._recipe.points, self._recipe.samples[:1], bounds, step)

    def check_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        if self._model is None or not self._model.runs:
            return super().check_call(fast, tensors, bounds)
        return self._model.verify_call(fast, tensors, bounds)

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
        """Finds the first node with a result that none of the operators written for it gives."""
        if self._model is None or not self._model.runs:
            return None
        runner, by_name = self._runner_for(tensors), collections.defaultdict[str, list[Any]](list)

        def keep(node: Node, result: Any) -> Any:
            by_name[module_of(node)] += filter(torch.is_tensor, internals.tree_leaves(result))
            return result

        with contextlib.suppress(InputError, UnsupportedError, IndexError, RuntimeError):
            results = runner.run(tensors, keep)
            pairs = self._model.pairs(results, tensors)
            measure = next((each for each in MEASURES if any(each(*pair) > bounds.tolerance for pair in pairs)), None)
            for node, want in self._model.intermediates(tensors) if measure else ():
                alike = [got for got in by_name[node.name or ""] if (got.shape, got.dtype) == (want.shape, want.dtype)]
                if measure and alike and (error := min(measure(got, want) for got in alike)) > bounds.tolerance:
                    self.misread = node
                    place = Place(node.op_type, node.name or "", "")
                    return Diagnosis(*place, "converter", error, {"run_in_torch": [glob.escape(place.module)]})
        return None


def by_node(report: Report, repairs: Sequence[Repair]) -> Report:
    """Has a report list each ONNX node once, and not each operator that it became."""
    report.repairs = list(repairs)
    report.operations = list(dict.fromkeys(dataclasses.replace(each, count=1) for each in report.operations))
    report.fallbacks = list({Place.of(each): each for each in report.fallbacks}.values())
    for index, engine in enumerate(report.engines):
        nodes = {Place.of(each) for each in report.operations if each.engine == index}
        report.engines[index] = dataclasses.replace(engine, operators=len(nodes))
    return report
