"""The way of an ONNX model, from its file to a verified module."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from trtcore._accuracy import Bounds
from trtcore._build.maker import Maker, warn_of_reference_executor
from trtcore._call import CallForm
from trtcore._diagnosis.bisection import Diagnosis, explained, guilty, unplaced
from trtcore._errors import AccuracyError, InputError, UnsupportedError
from trtcore._module import CompiledModule
from trtcore._onnx.assembly import Assembly, Order
from trtcore._onnx.cuts import Cuts
from trtcore._onnx.inputs import shape_space
from trtcore._onnx.precision import peaks_in
from trtcore._onnx.reading import read
from trtcore._onnx.selection import require_known
from trtcore._onnx.verify import Original
from trtcore._options import Options
from trtcore._precision.calibration import samples
from trtcore._precision.search import places_to_keep
from trtcore._progress import Step, log
from trtcore._report import Place, Report
from trtcore._tuning import Tuner

_CPU = torch.device("cpu")


class OnnxCompilation:
    def __init__(
        self, source: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options, step: Step
    ) -> None:
        self._options = options
        self._step = step
        maker = Maker(options, None)
        step("Reading the model")
        self._model = read(source)
        space = self._space = shape_space(self._model.graph.inputs, inputs, kwargs, options.dims)
        self._original = Original(self._model, space)
        form = CallForm.of_tensors([str(value.name) for value in self._model.graph.inputs])
        self._samples = samples(options.calibration, form, space)
        self._order = Order(space, options, maker)
        self._assembly = Assembly(self._model, self._order, step)
        for option in ("run_in_torch", "keep_fp32"):
            require_known(self._assembly.model.graph, option, getattr(options, option))
        self._bounds = Bounds.of([*self._assembly.dtypes(), options.precision], options.quantize)
        calls = itertools.chain((space.examples(point, _CPU) for point in self._original.trials()), self._samples)
        if options.lowers:
            step("Calibrating")
            self._order.peaks.update(peaks_in(self._assembly.model, calls))
        elif torch.float16 in self._assembly.dtypes():
            # Without them, every convolution sums in float32.
            with contextlib.suppress(InputError, UnsupportedError):
                self._order.peaks.update(peaks_in(self._assembly.model, calls, sums_only=True))

    def explanation(self) -> Report:
        """TensorRT tells what it refuses only when it builds, so this builds too."""
        report = self._assembly.report()
        report.engines = [dataclasses.replace(each, size_bytes=None) for each in report.engines]
        return report

    def module(self) -> CompiledModule:
        fast, order = self._assembly.module(), self._order
        try:
            if self._options.verify and (
                kept := places_to_keep(fast, self._attempt, self._check, self._bounds, self._step)
            ):
                fast, order = self._verified(dataclasses.replace(order, kept=kept))
        except AccuracyError as error:
            raise explained(error, functools.partial(self._guilty, self._order.exact())) from None
        if self._options.tune:
            fast = self._tuned(fast, order)
        warn_of_reference_executor(self._options, self._order.maker.placement)
        return fast

    def diagnosis(self, fast: CompiledModule) -> Diagnosis | None:
        """The module is made again, as its report describes it."""
        tensors = self._space.examples(self._space.optimal_points()[0], _CPU)
        try:
            self._original.verify_call(fast, tensors, dataclasses.replace(self._bounds, strict=True))
        except AccuracyError as error:
            kept = frozenset(map(Place.of, fast.report.pins))
            # These inputs must not add pins.
            peaks = self._order.peaks if self._options.quantize == "fp8" else dict.fromkeys(self._order.peaks, 0.0)
            order = dataclasses.replace(self._order, space=self._space.within(fast._entry), peaks=peaks, kept=kept)
            return self._guilty(order, tensors) or unplaced(error)
        return None

    def _verified(self, order: Order) -> tuple[CompiledModule, Order]:
        fast = Assembly(self._model, order, self._step).module()
        if self._options.verify:
            self._check(fast, self._bounds)
        return fast, order

    def _tuned(self, fast: CompiledModule, order: Order) -> CompiledModule:
        def make(options: Options, maker: Maker) -> tuple[CompiledModule, Order]:
            return self._verified(dataclasses.replace(order, options=options, maker=maker))

        return Tuner(self._options, order.maker, self._space, make, self._step).fastest(fast, order)[0]

    def _attempt(self, kept: Set[Place]) -> CompiledModule:
        order = dataclasses.replace(self._order, kept=frozenset(kept), maker=self._order.maker.uncached())
        return Assembly(self._model, order, log.debug).module()

    def _check(self, fast: CompiledModule, bounds: Bounds) -> None:
        for point in self._original.trials():
            self._step(f"Verifying for shapes {self._space.shapes(point)}")
            self._original.verify(
                fast, self._space.examples(point, _CPU), bounds, point in self._space.optimal_points()
            )
        for tensors in self._samples[:1]:
            self._original.verify(fast, tensors, bounds)

    def _guilty(self, order: Order, tensors: Sequence[torch.Tensor]) -> Diagnosis | None:
        return guilty(Cuts(self._model, order, tensors), self._step)
