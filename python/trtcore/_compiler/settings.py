"""`Settings`, which holds everything besides the model that decides how a module is built."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch

from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._spec.options import Options
from trtcore._spec.report import Place


class Timing(NamedTuple):
    """The milliseconds that an operator takes in TensorRT, and outside it."""

    inside: float
    outside: float

    @property
    def gain(self) -> float:
        return self.inside - self.outside


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of one build: the user's options, the plan builder for them, and the compiler's own choices."""

    options: Options
    builder: PlanBuilder
    # The operators that the search has pinned to float32.
    pinned: frozenset[Place] = frozenset()
    # The layers that are left out of quantisation, with the reason for each.
    unquantized: Mapping[Place, str] = dataclasses.field(default_factory=dict)
    # The operators that run outside the engines because they are faster there, by their keys in the C++ core.
    placed: Mapping[str, Timing] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, options: Options, near: torch.device | None = None) -> "Settings":
        """Returns the initial settings for these options. `near` is the device that the model is on."""
        # The source holds the calibration data. A module keeps its settings, and must not keep that data alive.
        return cls(dataclasses.replace(options, calibration=None), PlanBuilder(options, near))

    def exact(self) -> "Settings":
        """Returns these settings without lower precision."""
        return dataclasses.replace(self, options=self.options.exact())
