"""Makes plans as the options of one compile ask."""

from typing import Any

import torch

from trtcore import _tensorrt
from trtcore._build.engine import BuildSettings
from trtcore._build.plan import Plan, make_plan
from trtcore._errors import warn
from trtcore._files.cache import Cache
from trtcore._network import Network, OnnxNetwork
from trtcore._options import Options, Placement, place
from trtcore._report import Report


class Maker:
    """`near` is the device that the model is on."""

    def __init__(self, options: Options, near: torch.device | None) -> None:
        self.placement = place(options.device, options.executor, near)
        self.tensorrt = _tensorrt.find()
        self.tensorrt.check_target(options.target)
        self.settings = BuildSettings(
            options.target or self.tensorrt.default_target(self.placement.device),
            options.optimization_level,
            options.workspace_bytes,
        )
        self.cache = Cache.of(options.cache)

    @property
    def limits(self) -> Any:
        return self.tensorrt.limits(self.settings.target)

    def new_report(self) -> Report:
        return Report(self.placement.executor, self.tensorrt.name)

    def plan(self, network: Network | OnnxNetwork) -> Plan:
        return make_plan(self.tensorrt, network, self.settings, self.placement.device, self.cache)


def warn_of_reference_executor(options: Options, placement: Placement) -> None:
    if placement.executor == "reference" and options.executor == "auto":
        warn(
            "there is no GPU, so the engines were built but results come from the slow reference executor. "
            "Pass executor='reference' to silence this."
        )
