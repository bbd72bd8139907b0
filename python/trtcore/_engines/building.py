"""Builds a network into a serialised engine."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base import _C
from trtcore._base.cache import Cache
from trtcore._base.errors import BuildError, warn
from trtcore._base.progress import log
from trtcore._engines.group_norms import without_kernel_for_all_gpus
from trtcore._engines.interruption import interruptible
from trtcore._engines.layers import Replay, layer_name
from trtcore._engines.network import Layer, Network, OnnxNetwork, Port
from trtcore._engines.parsed import NO_CONVOLUTION_3D, later_attribute, objection_to
from trtcore._engines.release import CONVOLUTION_3D, TensorRT
from trtcore._engines.substitutes import ATTENTION_APART, Substitute
from trtcore._engines.timings import reusing_timings

# Without a GPU, TensorRT adds this to most refusals, whatever their cause.
_UNRELATED = "CUDA driver version is insufficient"
# Marks the cause of a failure, where the parser itself says only that a layer is missing.
_API_ERROR = "API Usage Error"
# RTX 1.6.1 fails so on an output that is an image without its last axis, beside some matrix products.
_LOST_LAYOUT = "stride_order().size()"
# It fails so on a bfloat16 attention whose queries or keys are a multiple of a tensor, and are also read elsewhere.
_SHARED_SCALING = ("< op->input_size()", "def_tactic_desc")
_FROM_DATA = "it has a size that depends on data"


@dataclasses.dataclass(frozen=True)
class BuildSettings:
    """The settings that an engine depends on, besides its network and the TensorRT release."""

    target: Sequence[int] = ()
    optimization_level: int | None = None
    workspace_bytes: int | None = None
    specialize: bool = False
    tf32: bool = True
    # Whether TensorRT-RTX asks the GPU that is present what it has. The engine is then tied to that model of GPU.
    for_current_gpu: bool = False


@dataclasses.dataclass(frozen=True)
class RefittableSettings(BuildSettings):
    """The settings for an engine whose weights can be replaced after it is built."""


class _Refused(Exception):
    """A failed build, with TensorRT's errors and the layer that caused them if that is known."""

    def __init__(self, errors: list[str], layer: Layer | None) -> None:
        related = [error for error in errors if _UNRELATED not in error] or errors
        super().__init__("; ".join(dict.fromkeys(related)) or "it gave no reason")
        self.layer = layer


def build_engine(
    tensorrt: TensorRT,
    network: Network | OnnxNetwork,
    settings: BuildSettings,
    device: torch.device,
    cache: Cache | None = None,
) -> np.ndarray:
    """Builds a network, and returns the engine's bytes. `cache` keeps the times of classic TensorRT's kernels.

    Raises BuildError. For a network converted from PyTorch, the error names the operator and source line at fault.
    """
    with _on(device):
        try:
            return _attempt(tensorrt, network, settings, device, cache)
        except _Refused as refusal:
            if isinstance(network, OnnxNetwork):
                raise BuildError(str(refusal)) from None
            layer = refusal.layer or _first_failing_layer(tensorrt, network, settings, device)
            remedy = " To keep it out of the engine, name its operator or module in run_in_torch." if layer else ""
            place = f"{layer.origin} (a {layer.kind} layer)" if layer else "the engine"
            raise BuildError(f"{tensorrt.name} failed to build {place}: {refusal}.{remedy}") from None


def try_refittable(tensorrt: TensorRT, network: Network, settings: BuildSettings, device: torch.device) -> Any:
    """The bytes of an engine whose weights can be replaced, or None if TensorRT does not build one."""
    with _on(device):
        try:
            return _attempt(tensorrt, network, RefittableSettings(**dataclasses.asdict(settings)), device)
        except _Refused as refusal:
            warn(f"the engine cannot be made refittable here, so it is built in the ordinary way: {refusal}")
            return None


def output_shapes(tensorrt: TensorRT, network: OnnxNetwork, device: torch.device) -> list[list[int]]:
    """The shapes of a network's outputs, as TensorRT's ONNX parser works them out, with -1 for a size that changes.

    Raises BuildError if the parser refuses the network.
    """
    if (opset := tensorrt.last_opset) and (attribute := later_attribute(network.model, opset)):
        raise BuildError(f"{tensorrt.name} may not know the attribute {attribute}, so export at opset {opset}")
    with _on(device):
        try:
            return _Draft(tensorrt).parse(network)
        except _Refused as refusal:
            raise BuildError(str(refusal)) from None


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _parser_logger(api: Any, errors: list[str]) -> Any:
    """A logger that appends each error to `errors`. It may be a Python one, since the parser logs without a lock."""

    class Logger(api.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.ERROR):
                errors.append(message.strip())
            if int(severity) <= int(api.ILogger.WARNING):
                log.debug("TensorRT: %s", message)

    return Logger()


class _Draft:
    """A network definition, with the objects that must live until it is built."""

    def __init__(self, tensorrt: TensorRT, settings: BuildSettings | None = None) -> None:
        self._tensorrt = tensorrt
        self._settings = settings or BuildSettings()
        self._lacks = tensorrt.lacks(self._settings.target, self._settings.tf32)
        self._builder = tensorrt.create_builder()
        self._definition = tensorrt.create_network(self._builder)
        # Set afterwards, so that the network does not inherit it. The ONNX parser crashes with a network that has one.
        self._builder.error_recorder = self._recorder = tensorrt.error_recorder()
        self._errors: list[str] = self._recorder.errors
        # It owns the weights.
        self._source: Any = None

    def replay(self, network: Network, substitutes: Sequence[Substitute] = ()) -> None:
        """Adds the layers of a network that was converted from PyTorch."""
        self._definition.error_recorder = self._recorder
        replay = self._source = Replay(self._tensorrt, self._definition, network, self._lacks, substitutes)
        for port in network.inputs:
            shape = [low if low == high else -1 for low, high in zip(port.smallest, port.largest, strict=True)]
            replay.tensors[port.tensor] = self._definition.add_input(port.name, self._tensorrt.dtype(port.dtype), shape)
        for index, layer in enumerate(network.layers):
            if CONVOLUTION_3D in self._lacks and layer.kind == "convolution" and len(layer.attributes["size"]) == 3:
                raise _Refused([NO_CONVOLUTION_3D], layer)
            try:
                replay.add(layer, layer_name(layer, index))
                # Reading a shape makes TensorRT check the layer now, while it is known which one is at fault.
                _ = replay.tensors[layer.outputs[0]].shape
            except (AttributeError, TypeError) as error:  # a refused layer is None, and a rejected value a TypeError
                raise _Refused(self._errors or [str(error)], layer) from None
            if self._errors:
                raise _Refused(self._errors, layer)
        for port in network.outputs:
            replay.tensors[port.tensor].name = port.name
            if not replay.tensors[port.tensor].is_network_output:
                self._definition.mark_output(replay.tensors[port.tensor])

    def parse(self, network: OnnxNetwork) -> list[list[int]]:
        """Adds the layers of an ONNX network, and returns the shapes of its outputs."""
        self._logger = _parser_logger(self._tensorrt.api, self._errors)
        parser = self._source = self._tensorrt.api.OnnxParser(self._definition, self._logger)
        with network.on_disk() as path:
            parsed = parser.parse_from_file(path)
        if not parsed or self._errors:
            reasons = [parser.get_error(index).desc().strip() for index in range(parser.num_errors)]
            raise _Refused(
                [error for error in self._errors if _API_ERROR in error][:1] or reasons or self._errors, None
            )
        if any(self._definition.get_input(index).is_shape_tensor for index in range(self._definition.num_inputs)):
            raise _Refused([_FROM_DATA], None)
        if objection := objection_to(self._definition, self._lacks):
            raise _Refused([objection], None)
        outputs = [self._definition.get_output(index) for index in range(self._definition.num_outputs)]
        for port, output in zip(network.outputs, outputs, strict=True):
            if output.dtype != self._tensorrt.dtype(port.dtype) or output.shape.__len__() < 0:
                raise _Refused([*self._errors, f"the parser does not give '{port.name}' as {port.dtype}"], None)
        return [list(output.shape) for output in outputs]

    def compute_outputs_again(self) -> None:
        """Replaces each float output x with max(x, x), which gives it a memory layout of its own."""
        definition, api = self._definition, self._tensorrt.api
        channels_last = 1 << int(api.TensorFormat.HWC8)
        for output in [definition.get_output(index) for index in range(definition.num_outputs)]:
            has_channels_last = output.allowed_formats == channels_last
            definition.unmark_output(output)
            if self._tensorrt.dtype_name(output.dtype) in ("float32", "float16", "bfloat16"):
                name, output.name = output.name, f"{output.name}%inner"
                output = definition.add_elementwise(output, output, api.ElementWiseOperation.MAX).get_output(0)
                output.name = name
            definition.mark_output(output)
            if has_channels_last:
                output.allowed_formats = channels_last

    def build(self, network: Network | OnnxNetwork, device: torch.device, cache: Cache) -> np.ndarray:
        tensorrt = self._tensorrt
        config = _config(tensorrt, self._builder, network, self._settings)
        if self._errors:
            raise _Refused(self._errors, None)
        tensorrt.make_room(device)
        with reusing_timings(tensorrt, config, device, cache), interruptible(tensorrt.api, config):
            # Times that TensorRT has declined are no reason for anything.
            self._errors.clear()
            engine = self._builder.build_serialized_network(self._definition, config)
        # RTX may return an engine without what it reported. Classic reports each kernel that it tries and gives up.
        if engine is None or (self._errors and tensorrt.is_rtx):
            raise _Refused(self._errors, None)
        return np.frombuffer(engine, np.uint8)


def _attempt(
    tensorrt: TensorRT,
    network: Network | OnnxNetwork,
    settings: BuildSettings,
    device: torch.device,
    cache: Cache | None = None,
) -> np.ndarray:
    build = functools.partial(_build, tensorrt, network, settings, device, cache or Cache(None))
    engine = build(())
    substitutes: list[Substitute] = []
    # Writing out one norm may change the layout of another.
    while isinstance(network, Network) and (more := without_kernel_for_all_gpus(network, engine, substitutes)):
        substitutes += more
        engine = build(substitutes)
    return engine


def _build(
    tensorrt: TensorRT,
    network: Network | OnnxNetwork,
    settings: BuildSettings,
    device: torch.device,
    cache: Cache,
    substitutes: Sequence[Substitute],
) -> np.ndarray:
    def drafted() -> _Draft:
        draft = _Draft(tensorrt, settings)
        if isinstance(network, Network):
            draft.replay(network, substitutes)
        else:
            draft.parse(network)
        return draft

    try:
        return drafted().build(network, device, cache)
    except _Refused as refusal:
        attends = isinstance(network, Network) and any(each.kind == "attention" for each in network.layers)
        if attends and ATTENTION_APART not in substitutes and any(each in str(refusal) for each in _SHARED_SCALING):
            return _build(tensorrt, network, settings, device, cache, [*substitutes, ATTENTION_APART])
        if _LOST_LAYOUT not in str(refusal):
            raise
    draft = drafted()
    draft.compute_outputs_again()
    return draft.build(network, device, cache)


def _config(tensorrt: TensorRT, builder: Any, network: Network | OnnxNetwork, settings: BuildSettings) -> Any:
    config = builder.create_builder_config()
    tensorrt.configure(config, settings.target, settings.tf32, settings.for_current_gpu)
    # So that the engine says which layers each of its kernels stands for.
    config.profiling_verbosity = tensorrt.api.ProfilingVerbosity.DETAILED
    if isinstance(settings, RefittableSettings):
        config.set_flag(tensorrt.api.BuilderFlag.REFIT)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.workspace_bytes is not None:
        config.set_memory_pool_limit(tensorrt.api.MemoryPoolType.WORKSPACE, settings.workspace_bytes)
    inputs = {x.name: _C.ShapeRange(x.smallest, x.optimal, x.largest, x.ceilings) for x in network.inputs}
    is_padded = isinstance(network, Network) and bool(network.true_sizes)
    first = int(isinstance(network, Network) and network.only_buckets)
    for ranges in _C.optimization_profiles(inputs, settings.specialize or is_padded)[first:]:
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    return config


def _first_failing_layer(
    tensorrt: TensorRT, network: Network, settings: BuildSettings, device: torch.device
) -> Layer | None:
    """The first layer with which the network no longer builds.

    TensorRT's messages name fused regions at best, so this bisects with networks that are cut short.
    """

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
                _attempt(tensorrt, dataclasses.replace(network, layers=layers, outputs=outputs), settings, device)
        except _Refused:
            return True
        return False

    index = bisect.bisect_left(range(len(network.layers)), True, key=fails)
    return network.layers[index] if index < len(network.layers) else None
