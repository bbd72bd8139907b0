"""`Settings`: all that decides how one module is built, apart from the model."""

import dataclasses

import torch

from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._spec.options import Options
from trtcore._spec.report import Place


@dataclasses.dataclass(frozen=True)
class Settings:
    """The user's options, the builder that they ask for, and the compiler's own choices."""

    options: Options
    builder: PlanBuilder
    # The operators that the search has pinned to float32.
    pinned: frozenset[Place] = frozenset()

    @classmethod
    def of(cls, options: Options, near: torch.device | None = None) -> "Settings":
        """The settings to begin with. `near` is the device that the model is on."""
        # Calibration data goes to the source, and no module should keep it alive through these.
        return cls(dataclasses.replace(options, calibration=None), PlanBuilder(options, near))

    def exact(self) -> "Settings":
        """The same settings, in the model's own precision."""
        return dataclasses.replace(self, options=self.options.exact())
