"""Cuts an ONNX model short, to find the node at fault for a wrong result."""

import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtcore._base.accuracy import Bounds, error_of
from trtcore._base.progress import log
from trtcore._compiler.diagnosis import CutMode, Measure
from trtcore._compiler.settings import Settings
from trtcore._engines.onnx.graphs import downstream, is_random, operands, origin, torch_dtype_of
from trtcore._frontends.onnx.assembly import Assembly
from trtcore._frontends.onnx.verify import Original
from trtcore._spec.report import Place
from trtcore._spec.space import ShapeSpace


class OnnxCuts:
    """The cuts of an ONNX model: copies that end after one of its nodes, each of which can be compiled and compared."""

    def __init__(
        self,
        model: ir.Model,
        space: ShapeSpace,
        peaks: Mapping[str, float],
        settings: Settings,
        tensors: Sequence[torch.Tensor],
    ) -> None:
        self._model = model
        self._space, self._peaks, self._settings = space, peaks, settings
        self._tensors = tensors
        prepared, options = Assembly(model, space, peaks), settings.options
        self._types = {x.name: x.type for node in prepared.model.graph for x in node.outputs if torch_dtype_of(x)}
        random = downstream(model.graph, filter(is_random, model.graph))
        self._ends = [
            index
            for index, node in enumerate(model.graph)
            if node not in random and any(value.name in self._types for value in node.outputs)
        ]
        self._types = {
            x.name: self._types[x.name] for at in self._ends for x in model.graph[at].outputs if x.name in self._types
        }
        self.places = [Place(*origin(model.graph[index]), "") for index in self._ends]
        self.tolerance = Bounds.of([*prepared.dtypes(), options.precision], options.quantize).tolerance
        self.measure: Measure = error_of
        self.on_tensorrt = settings.builder.location.executor == "tensorrt"
        self.is_lowered = options.lowers
        self.is_narrow = not prepared.dtypes().isdisjoint({torch.float16, torch.bfloat16})

    def error(self, index: int, mode: CutMode) -> float:
        """Compiles the cut with this index, and returns its largest error against ONNX Runtime."""
        cut = self._cut(self._ends[index])
        settings = mode.applied_to(self._settings)
        if mode is CutMode.ALONE:
            others = [node.name for node in cut.graph if node.name != self.places[index].module]
            settings = dataclasses.replace(settings, options=dataclasses.replace(settings.options, run_in_torch=others))
        fast = Assembly(cut, self._space, self._peaks).module(settings, log.debug)
        returned = fast(*(each.to(fast.device) for each in self._tensors))
        results = returned.values() if isinstance(returned, dict) else [returned]
        expected = Original(cut, self._space).session.run(self._tensors)
        return max(self.measure(got.cpu(), want) for got, want in zip(results, expected, strict=True))

    def _cut(self, end: int) -> ir.Model:
        cut = self._model.clone()
        nodes = list(cut.graph)
        later = {*cut.graph.outputs, *nodes[end].outputs, *(x for node in nodes[end + 1 :] for x in operands(node))}
        live = [
            value for node in nodes[: end + 1] for value in node.outputs if value in later and value.name in self._types
        ]
        for value in live:
            value.type = self._types[value.name]
        cut.graph.outputs[:] = live
        RemoveUnusedNodesPass()(cut)
        return cut
