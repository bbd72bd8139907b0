"""Makes the plan for a network with new weights by refitting its old engine, where TensorRT can."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base.progress import log
from trtcore._engines.building import BuildSettings, try_refittable
from trtcore._engines.network import Network
from trtcore._engines.packed_weights import views_in
from trtcore._engines.plan import Plan, describe_build, plan_of
from trtcore._engines.release import TensorRT


@dataclasses.dataclass(frozen=True)
class Update:
    """One update of a module's weights.

    `earlier` holds the plans that it replaces. With `refit`, an engine that cannot be refitted yet is built as a
    refittable one, which is slow.
    """

    earlier: Sequence[Plan]
    refit: bool

    def plan(
        self, tensorrt: TensorRT, network: Network, settings: BuildSettings, device: torch.device, **facts: Any
    ) -> Plan | None:
        """Returns the network's plan with a refittable engine, or None if an ordinary build must make it.

        It needs a GPU.
        """
        refittable = [each for each in self.earlier if each.facts.get("refittable")]
        if not refittable and not self.refit:
            return None
        description = network.description()
        old = next((each for each in refittable if memoryview(each.network) == description), None)
        engine = None if old is None else _refitted(tensorrt, old, network, device)
        if engine is None and self.refit:
            engine = try_refittable(tensorrt, network, settings, device)
        if engine is None:
            return None
        about = describe_build(tensorrt, settings, device, refittable=True, **facts)
        return plan_of(about, lambda: engine, network)


def _refitted(tensorrt: TensorRT, old: Plan, network: Network, device: torch.device) -> Any:
    """Returns the bytes of the old engine with the network's new weights.

    It refits a copy, so calls can continue meanwhile. It returns None if TensorRT refuses, or if a weight that TensorRT
    baked in has changed.
    """
    api = tensorrt.api
    with torch.cuda.device(device):
        runtime = api.Runtime(tensorrt.logger)
        if (engine := runtime.deserialize_cuda_engine(old.engine)) is None:
            return None
        refitter = api.Refitter(engine, tensorrt.logger)
        names = network.weights.keys() & refitter.get_all_weights()
        if baked := network.weights.keys() - names:
            before = views_in(old.weights)
            if not all(np.array_equal(before[name], network.weights[name]) for name in baked):
                return None
        for name in names:
            like = refitter.get_weights_prototype(name)
            if not refitter.set_named_weights(
                name, api.Weights(like.dtype, network.weights[name].ctypes.data, like.size)
            ):
                return None
        if not refitter.refit_cuda_engine() or (serialized := engine.serialize()) is None:
            return None
    log.info("Refitted %d weights", len(names))
    return np.frombuffer(serialized, np.uint8)
