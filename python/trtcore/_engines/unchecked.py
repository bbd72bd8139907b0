"""Rebuilds an engine without its value checks and padding, for applications that bind only the model's own tensors."""

import dataclasses
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import UnsupportedError
from trtcore._engines.building import BuildSettings, build_engine
from trtcore._engines.network import Network, OnnxNetwork, deserialize
from trtcore._engines.plan import Plan
from trtcore._engines.tensorrt import find


def engine_without_checks(plan: Plan, device: torch.device) -> Any:
    """Returns the bytes of an engine that is rebuilt without the error flag, and from the network before padding."""
    if not plan.portable:
        raise UnsupportedError(
            "a plain plan has to be built again without this engine's checks of values or its padding, which a module "
            "that was saved with portable=False cannot be. Call save_engine on the result of trtcore.compile."
        )
    network = deserialize(bytes(plan.network), bytes(plan.weights))
    if isinstance(network, Network):
        network = network.unpadded()
    if network.outputs[-1].name == _C.FLAG_NAME:
        network = _without_flag(network)
    if not network.outputs:
        return b""
    settings = BuildSettings(**plan.facts["settings"])
    return build_engine(find(device, settings.target, plan.facts["builder"]), network, settings, device)


def _without_flag(network: Network | OnnxNetwork) -> Network | OnnxNetwork:
    outputs = network.outputs[:-1]
    if isinstance(network, OnnxNetwork):
        import onnx

        model = onnx.ModelProto.FromString(network.model)
        del model.graph.output[-1]
        return dataclasses.replace(network, model=model.SerializeToString(), outputs=outputs)
    needed, layers = {port.tensor for port in outputs}, []
    for layer in reversed(network.layers):
        if needed.intersection(layer.outputs):
            needed.update(layer.inputs)
            layers.append(layer)
    # An input that only a value check reads is kept, so that the engine takes the same inputs as the module.
    return dataclasses.replace(network, layers=layers[::-1], outputs=outputs)
