"""`Source`, the interface through which the compiler uses a model of any framework."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from trtcore._base import _C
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
        """Returns the dtypes that the model computes in."""

    def calibrate(self, settings: Settings, step: Step) -> None:
        """Measures how large the model's values become, if these settings need that."""

    def forget_calibration(self) -> None:
        """Discards the calibration, so that later builds assume that every value is small."""

    def report(self, settings: Settings, step: Step) -> Report:
        """Returns the report that `build` would give, without the sizes of the engines."""

    def engine_graphs(self, settings: Settings) -> Sequence[_C.Graph]:
        """Returns the core's graph for each engine that `build` gives with nothing placed."""

    def build(self, settings: Settings, step: Step) -> CompiledModule:
        """Builds a compiled module, without verifying it."""

    def check(self, fast: CompiledModule, bounds: Bounds, step: Step) -> None:
        """Raises AccuracyError if a module differs from the model on the source's calls, or on variations of them."""

    def check_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        """Raises AccuracyError if a module differs from the model on this one call."""

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
        """Finds an operator at which trtcore's own form of the model is already wrong, before any engine is built."""

    def cut(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Cuts:
        """Returns the model's cuts, one ending at each operator, for finding the one at fault on these tensors."""
