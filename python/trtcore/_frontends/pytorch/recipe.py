"""Defines `Recipe`: the captured graphs of a model, from which modules are built without the model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trtcore._base.progress import Step
from trtcore._compiler.precision.samples import samples
from trtcore._frontends.pytorch.capture.coverage import Variant, cover
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.capture.lookalikes import require_copies_alike, require_only_values
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.capture.selection import Selection, Tally
from trtcore._frontends.pytorch.capture.stateful import capture_with_state, require_no_history, settle_call_form
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.state.loans import Loan
from trtcore._spec.call import CallForm
from trtcore._spec.options import Options
from trtcore._spec.report import Report
from trtcore._spec.space import Point, ShapeSpace


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model's captures, which cover its range of shapes, and the calls to calibrate and verify them with."""

    form: CallForm
    # The attributes that pipelines read from the model, such as its `config`.
    attributes: Mapping[str, Any]
    module_paths: Sequence[str]
    space: ShapeSpace
    variants: Sequence[Variant]
    # The device on which the graphs run in PyTorch.
    device: torch.device
    # Calibration and verification use examples at these points, and the user's own calibration data.
    points: Sequence[Point]
    samples: Sequence[Sequence[torch.Tensor]]
    # Whether sizes remain for which no capture was tried.
    is_unfinished: bool
    # Rewrites a report in the terms of the format that the captures were translated from.
    restate: Callable[[Report], None] = lambda report: None
    # What a copy of the model, from which the remaining sizes are captured, reads from the original.
    loans: Sequence[Loan] = ()

    @classmethod
    def captured(cls, model: ModelCall, options: Options, step: Step, tally: Tally | None = None) -> "Recipe":
        """Captures a model over its whole range. `tally` is that of a larger model, if this is one part of it."""
        paths, flat = model.module_paths(), model.flat
        in_torch, in_fp32 = (Selection.of(name, options, paths) for name in ("run_in_torch", "keep_fp32"))
        flat.marks_casts = options.lowers

        def capture(space: ShapeSpace, point: Point) -> Capture:
            step(f"Capturing the model for shapes {space.shapes(point)}")
            return capture_with_state(dataclasses.replace(model, space=space), point, in_torch)

        coverage = cover(model.space, capture)
        counting = tally or Tally(options)
        counting.count([in_torch, in_fp32], [each.capture.module.graph for each in coverage.variants])
        if tally is None:
            counting.warn()
        model = dataclasses.replace(model, space=coverage.space)
        require_no_history(model, coverage.trials)
        settle_call_form(model, coverage.trials)
        loans = []
        if not model.is_internal:
            require_only_values(model, coverage.trials[0])
            if coverage.unfinished:  # the other sizes will be captured from a copy
                loans = require_copies_alike(model, coverage.trials[0])
        return cls(
            form=flat.form,
            attributes=model.attributes(),
            module_paths=paths,
            space=coverage.space,
            variants=coverage.variants,
            device=model.device,
            points=coverage.trials,
            samples=samples(options.calibration, flat.form, coverage.space),
            is_unfinished=coverage.unfinished,
            loans=loans,
        )

    @property
    def captures(self) -> list[Capture]:
        return [variant.capture for variant in self.variants]

    def runner_for(self, tensors: Sequence[torch.Tensor]) -> GraphRunner | None:
        """Returns a runner for the captured graph that accepts these tensors, if there is one."""
        runners = (GraphRunner(each, self.device) for each in self.variants)
        return next((each for each in runners if each.takes(tensors)), None)
