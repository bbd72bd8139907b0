"""The way of a model, from capture to a verified module."""

import copy
import dataclasses
from collections.abc import Sequence

import torch

from trtcore import _tensorrt
from trtcore._build.assembly import Assembly, EnginePart, engine_part
from trtcore._build.engine import BuildSettings
from trtcore._build.maker import Maker, warn_of_reference_executor
from trtcore._capture.coverage import Coverage, Variant, cover, variant_at
from trtcore._capture.export import Capture, CaptureError, capture
from trtcore._capture.lowering import Lowered
from trtcore._capture.model import Subject
from trtcore._capture.selection import Selection
from trtcore._capture.space import Point, ShapeSpace
from trtcore._errors import InputError, UnsupportedError, warn
from trtcore._files.cache import Cache
from trtcore._module import CompiledModule
from trtcore._options import Options, place
from trtcore._progress import Step, log
from trtcore._report import Report, listing
from trtcore._runtime.program import Program, describe_tensors
from trtcore._runtime.signature import Signature, parsed
from trtcore._verify import verify


class Compilation:
    def __init__(self, subject: Subject, options: Options, step: Step) -> None:
        self._subject = subject
        self._options = options
        self._step = step
        self._maker = Maker(options, subject.device)
        self._placement = self._maker.placement
        self._in_torch = Selection(options.run_in_torch, subject.flat.model)
        self._report = self._maker.new_report()
        # The compiled module's own copies of the buffers that calls change.
        self._state: dict[str, torch.Tensor] = {}

    def explanation(self) -> Report:
        for variant in self._cover().variants:
            lowered = self._lower(variant)
            parts = [engine_part(lowered, each, self._options) for each in lowered.segments if each.engine]
            self._report.engines += [part.info(None) for part in parts]
        return self._report

    def module(self) -> CompiledModule:
        coverage = self._cover()
        programs = [self._build(variant) for variant in coverage.variants]
        space, device = coverage.space, self._placement.device
        entry = Signature(space.bindings, symbols=space.symbols, cast_inputs=self._options.cast_inputs)
        fast = CompiledModule(
            self._subject.flat.form,
            entry.text(self._placement),
            programs,
            self._report,
            self._subject.attributes() | {"device": device},
            self._recapture if coverage.unfinished else None,
        )
        if self._options.verify:
            self._verify(fast, coverage, programs)
        if coverage.unfinished:
            # Later captures must see the model as it is now.
            self._subject, self._step = copy.deepcopy(self._subject), log.info
        warn_of_reference_executor(self._options, self._placement)
        return fast

    def _capture(self, space: ShapeSpace, point: Point) -> Capture:
        self._step(f"Capturing the model for shapes {space.shapes(point)}")
        return capture(dataclasses.replace(self._subject, space=space), point, self._in_torch)

    def _cover(self) -> Coverage:
        coverage = cover(self._subject.space, self._capture)
        self._subject = dataclasses.replace(self._subject, space=coverage.space)
        for variant in coverage.variants:
            for name, value in _changed_buffers(variant.capture).items():
                self._state[name] = value.to(self._placement.device, copy=True)
        return coverage

    def _lower(self, variant: Variant) -> Lowered:
        self._step("Converting")
        lowered = Lowered(variant, self._state.keys(), self._in_torch, self._maker.limits)
        # Another capture of the same model repeats the fallbacks of the first.
        listed = set(self._report.fallbacks)
        self._report.fallbacks += [each for each in lowered.fallbacks() if each not in listed]
        return lowered

    def _build(self, variant: Variant) -> Program:
        lowered = self._lower(variant)
        refused = [each for each in lowered.fallbacks() if not each.reason.startswith("run_in_torch")]
        if refused and not self._options.fallback:
            raise UnsupportedError(
                f"fallback=False, but {len(refused)} of the model's operators cannot run in TensorRT "
                f"(trtcore.explain lists them all):{listing(refused)}"
            )
        return Assembly(lowered, self._options, self._placement, self._state).program(self._plan)

    def _plan(self, part: EnginePart) -> torch.Tensor:
        self._step(f"Building engine {len(self._report.engines)} ({len(part.network.layers)} layers)")
        plan = self._maker.plan(part.network)
        self._report.engines.append(part.info(len(plan.engine)))
        return plan.pack(self._maker.cache)

    def _verify(self, fast: CompiledModule, coverage: Coverage, programs: Sequence[Program]) -> None:
        for point in coverage.trials:
            shapes = coverage.space.shapes(point)
            self._step(f"Verifying for shapes {shapes}")
            call = [(binding.dtype, shape) for binding, shape in zip(coverage.space.bindings, shapes, strict=True)]
            index = next(index for index, each in enumerate(programs) if parsed(each.signature).accepts(call))
            verify(fast, self._subject, coverage.variants[index].capture, point, list(self._state.values()))

    def _recapture(self, tensors: Sequence[torch.Tensor]) -> Program:
        space = self._subject.space
        with torch.inference_mode(False):
            try:
                late = self._capture(space, space.point_of(tensors))
            except CaptureError as error:
                shapes = [shape for _, shape in describe_tensors(tensors)]
                raise InputError(f"the model does not work for the shapes {shapes}: {error}") from error
            for name in _changed_buffers(late).keys() - self._state.keys():
                raise UnsupportedError(f"at these sizes the model changes '{name}', which other sizes have baked in")
            return self._build(variant_at(space, late))


def _changed_buffers(capture: Capture) -> dict[str, torch.Tensor]:
    return dict(capture.held[node] for node in capture.mutated if node in capture.held)
