"""Defines `OnnxSource`, which presents an ONNX model to the compiler."""

import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.accuracy import Bounds
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.progress import Step
from trtcore._compiler.diagnosis import Cuts
from trtcore._compiler.precision.samples import samples
from trtcore._compiler.settings import Settings
from trtcore._frontends.onnx.assembly import Assembly
from trtcore._frontends.onnx.cuts import OnnxCuts
from trtcore._frontends.onnx.inputs import shape_space
from trtcore._frontends.onnx.precision import peaks_in
from trtcore._frontends.onnx.reading import read
from trtcore._frontends.onnx.selection import require_known
from trtcore._frontends.onnx.verify import Original
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.call import CallForm
from trtcore._spec.options import Options
from trtcore._spec.report import Report

_CPU = torch.device("cpu")


class OnnxSource:
    """The compiler's `Source` for an ONNX model or its path.

    Verification compares with ONNX Runtime on the unchanged model.

    With `like`, engines are built for the ranges of that module, and the inputs are only examples.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None,
        options: Options,
        step: Step,
        like: CompiledModule | None = None,
    ) -> None:
        step("Reading the model")
        self._model = read(model)
        given = self._given = shape_space(self._model.graph.inputs, inputs, kwargs, options.dims)
        self.space = given if like is None else given.within(contents_of(like).signature)
        self._original = Original(self._model, given)
        form = CallForm.of_tensors([str(value.name) for value in self._model.graph.inputs])
        self._samples = samples(options.calibration, form, given)
        self._peaks: dict[str, float] = {}
        # Preparing a model takes long, so the copy that is calibrated also serves the first build.
        self._unused: Assembly | None = Assembly(self._model, self.space, self._peaks)
        self._dtypes = self._unused.dtypes()
        for option in ("run_in_torch", "keep_fp32"):
            require_known(self._unused.model.graph, option, getattr(options, option))

    def example(self) -> list[torch.Tensor]:
        """Returns the example's tensors."""
        return self._given.examples(self._given.optimal_points()[0], _CPU)

    def dtypes(self) -> set[torch.dtype | None]:
        return self._dtypes

    def calibrate(self, settings: Settings, step: Step) -> None:
        self._unused = self._assembly()
        examples = (self._given.examples(point, _CPU) for point in self._original.trials())
        model, calls = self._unused.model, itertools.chain(examples, self._samples)
        if settings.options.lowers:
            step("Calibrating")
            self._peaks.update(peaks_in(model, calls))
        elif torch.float16 in self._dtypes:
            # Without peaks, every convolution sums in float32.
            with contextlib.suppress(InputError, UnsupportedError):
                self._peaks.update(peaks_in(model, calls, sums_only=True))

    def forget_calibration(self) -> None:
        self._peaks.update(dict.fromkeys(self._peaks, 0.0))

    def report(self, settings: Settings, step: Step) -> Report:
        """Returns the report. This builds the engines, since only then does TensorRT tell what it refuses."""
        report = self._assembly().report(settings, step)
        report.engines = [dataclasses.replace(each, size_bytes=None) for each in report.engines]
        return report

    def engine_graphs(self, settings: Settings) -> list[_C.Graph]:
        return []

    def build(self, settings: Settings, step: Step) -> CompiledModule:
        return self._assembly().module(settings, step)

    def check(self, fast: CompiledModule, bounds: Bounds, step: Step) -> None:
        space = self._given
        for point in self._original.trials():
            step(f"Verifying for shapes {space.shapes(point)}")
            self._original.verify(fast, space.examples(point, _CPU), bounds, point in space.optimal_points())
        for tensors in self._samples[:1]:
            self._original.verify(fast, tensors, bounds)

    def check_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        self._original.verify_call(fast, tensors, bounds)

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        """Finds no fault, since an ONNX model is not captured and its cuts include its repairs."""

    def cut(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Cuts:
        return OnnxCuts(self._model, self.space, self._peaks, settings, tensors)

    def _assembly(self) -> Assembly:
        assembly, self._unused = self._unused, None
        return assembly or Assembly(self._model, self.space, self._peaks)
