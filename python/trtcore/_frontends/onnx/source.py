"""Defines `OnnxSource`, which presents a translated ONNX model to the compiler."""

import contextlib
import dataclasses
import glob
from collections.abc import Sequence

import onnx_ir as ir
import torch

from trtcore._base.accuracy import Bounds
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._compiler.diagnosis import Diagnosis
from trtcore._frontends.onnx.verify import OnnxPair, Original
from trtcore._frontends.pytorch.capture.nodes import module_of, place_of
from trtcore._frontends.pytorch.cuts import first_misread
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.source import TorchSource
from trtcore._frontends.pytorch.verify import Pair
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Place, Repair, Report


class OnnxSource(TorchSource):
    """The compiler's `Source` for the captures of an ONNX model.

    Verification compares with ONNX Runtime on the model itself, or with the captures if nothing else runs the model.
    """

    _original: Original | None
    # The node whose translation a diagnosis has found to be wrong.
    misread: ir.Node | None = None

    def _pair(self, fast: CompiledModule, runner: GraphRunner, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Pair:
        if self._original is None or self._original.session is None:
            return Pair(fast, runner, runner.call, tensors, bounds)
        point = self.space.point_of(tensors)
        is_required = point in self.space.optimal_points() or point not in self._recipe.points
        return OnnxPair(fast, runner, self._original, tensors, bounds, is_required=is_required)

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
        if (original := self._original) is None or original.session is None:
            return None
        runner = self._runner_for(tensors)
        with contextlib.suppress(InputError, UnsupportedError, IndexError, RuntimeError):
            if found := first_misread(runner, tensors, original(tensors), original.steps(tensors), module_of, bounds):
                self.misread, node, error = found
                return Diagnosis(*place_of(node), "converter", error, {"run_in_torch": [glob.escape(module_of(node))]})
        return None


def by_node(report: Report, repairs: Sequence[Repair]) -> None:
    """Has a report list each ONNX node once, and not each operator that it became."""
    report.repairs = list(repairs)
    report.operations = list(dict.fromkeys(dataclasses.replace(each, count=1) for each in report.operations))
    report.fallbacks = list({Place.of(each): each for each in report.fallbacks}.values())
    for index, engine in enumerate(report.engines):
        nodes = {Place.of(each) for each in report.operations if each.engine == index}
        report.engines[index] = dataclasses.replace(engine, operators=len(nodes))
