"""Builds a network into a serialised engine. Any error that TensorRT logs fails the build."""

import bisect
import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._build.layers import Replay
from trtcore._errors import BuildError
from trtcore._network import Layer, Network, Port
from trtcore._progress import log
from trtcore._tensorrt import TensorRT

# Without a GPU, TensorRT adds this to most refusals, whatever their cause.
_UNRELATED = "CUDA driver version is insufficient"


@dataclasses.dataclass(frozen=True)
class BuildSettings:
    """Everything but the network and the TensorRT release that an engine depends on."""

    target: Sequence[int] = ()
    optimization_level: int | None = None
    workspace_bytes: int | None = None


class _Refused(Exception):
    """TensorRT's errors, and the layer that caused them if that is known."""

    def __init__(self, errors: list[str], layer: Layer | None) -> None:
        related = [error for error in errors if _UNRELATED not in error] or errors
        super().__init__("; ".join(dict.fromkeys(related)) or "it gave no reason")
        self.layer = layer


def build_engine(tensorrt: TensorRT, network: Network, settings: BuildSettings, device: torch.device) -> np.ndarray:
    """The engine's bytes. Raises BuildError with the operator and the source line at fault."""
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        try:
            return _attempt(tensorrt, network, settings)
        except _Refused as refusal:
            layer = refusal.layer or _first_failing_layer(tensorrt, network, settings)
            remedy = " To keep it out of the engine, name its operator or module in run_in_torch." if layer else ""
            place = f"{layer.origin} (a {layer.kind} layer)" if layer else "the engine"
            raise BuildError(f"{tensorrt.name} failed to build {place}: {refusal}.{remedy}") from None


def _logger(api: Any, errors: list[str]) -> Any:
    class Logger(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                errors.append(message.strip())
            if int(severity) <= int(api.ILogger.WARNING):
                log.debug("TensorRT: %s", message)

    return Logger()


def _attempt(tensorrt: TensorRT, network: Network, settings: BuildSettings) -> np.ndarray:
    errors: list[str] = []
    logger = _logger(tensorrt.api, errors)
    builder = tensorrt.api.Builder(logger)
    definition = tensorrt.create_network(builder)
    replay = Replay(tensorrt, definition, network)
    for port in network.inputs:
        shape = [low if low == high else -1 for low, high in zip(port.smallest, port.largest, strict=True)]
        replay.tensors[port.tensor] = definition.add_input(port.name, tensorrt.dtype(port.dtype), shape)
    for index, layer in enumerate(network.layers):
        try:
            replay.add(layer, f"{layer.kind}_{index}")
            # Reading a shape makes TensorRT check the layer now, while it is known which one is at fault.
            _ = replay.tensors[layer.outputs[0]].shape
        except (AttributeError, TypeError) as error:  # a refused layer is None, and a rejected value a TypeError
            errors = errors or [str(error)]
        if errors:
            raise _Refused(errors, layer)
    for port in network.outputs:
        replay.tensors[port.tensor].name = port.name
        definition.mark_output(replay.tensors[port.tensor])

    engine = builder.build_serialized_network(definition, _config(tensorrt, builder, network, settings))
    if engine is None or errors:
        raise _Refused(errors, None)
    return np.frombuffer(engine, np.uint8)


def _config(tensorrt: TensorRT, builder: Any, network: Network, settings: BuildSettings) -> Any:
    config = builder.create_builder_config()
    dynamic = [port for port in network.inputs if port.smallest != port.largest]
    tensorrt.configure(config, settings.target)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.workspace_bytes is not None:
        config.set_memory_pool_limit(tensorrt.api.MemoryPoolType.WORKSPACE, settings.workspace_bytes)
    for index in range(len(dynamic[0].optimal) if dynamic else 0):
        profile = builder.create_optimization_profile()
        for port in dynamic:
            profile.set_shape(port.name, port.smallest, port.optimal[index], port.largest)
        config.add_optimization_profile(profile)
    return config


def _first_failing_layer(tensorrt: TensorRT, network: Network, settings: BuildSettings) -> Layer | None:
    """TensorRT's messages name fused regions at best, so this bisects with networks that are cut short."""

    def fails(last: int) -> bool:
        layers = network.layers[: last + 1]
        # A loop is tried whole or not at all.
        while sum((layer.kind == "loop") - (layer.kind == "loop_end") for layer in layers):
            layers = network.layers[: len(layers) + 1]
        read = {tensor for layer in layers for tensor in layer.inputs}
        loose = [layer for layer in layers if layer.kind != "constant" and layer.outputs[0] not in read]
        outputs = [Port(layer.outputs[0], f"cut{layer.outputs[0]}", layer.dtype, [], [], []) for layer in loose]
        try:
            if outputs:
                _attempt(tensorrt, dataclasses.replace(network, layers=layers, outputs=outputs), settings)
        except _Refused:
            return True
        return False

    index = bisect.bisect_left(range(len(network.layers)), True, key=fails)
    return network.layers[index] if index < len(network.layers) else None
