"""`Source`: what the compiler needs from a model, whichever framework it comes from."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from trtcore._base.accuracy import Bounds
from trtcore._base.progress import Step
from trtcore._compiler.diagnosis import Cuts, Diagnosis
from trtcore._compiler.settings import Settings
from trtcore._runtime.module import CompiledModule
from trtcore._spec.report import Report
from trtcore._spec.space import ShapeSpace


class Source(Protocol):
    """A model, together with the calls on which it is calibrated and verified."""

    space: ShapeSpace

    def dtypes(self) -> Iterable[torch.dtype | None]:
        """The dtypes that the model computes in."""

    def calibrate(self, settings: Settings, step: Step) -> None:
        """Measures how large the model's values get, as far as these settings need to know."""

    def forget_calibration(self) -> None:
        """Makes later builds take every value to be small."""

    def report(self, settings: Settings, step: Step) -> Report:
        """The report that `build` would give, without the sizes of the engines."""

    def build(self, settings: Settings, step: Step) -> CompiledModule:
        """A module that has not been verified."""

    def check(self, fast: CompiledModule, bounds: Bounds, step: Step) -> None:
        """Raises AccuracyError if a module differs from the model on the source's calls, or on variations of them."""

    def check_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        """Raises AccuracyError if a module differs from the model on this one call."""

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
        """The operator at which trtcore's own form of the model is wrong already, before any engine is built."""

    def cut(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Cuts:
        """The model cut short after each of its operators, for finding the one at fault on these tensors."""
