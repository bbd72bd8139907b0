"""Finds TensorRT. Every difference between TensorRT-RTX and classic TensorRT is in this file."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import BuildError, InputError

_DTYPES = {
    "bool": "BOOL",
    "uint8": "UINT8",
    "int8": "INT8",
    "int32": "INT32",
    "int64": "INT64",
    "float16": "HALF",
    "bfloat16": "BF16",
    "float32": "FLOAT",
    "float8_e4m3fn": "FP8",
}
# Layers that some releases lack, with the method that adds each.
_LATER_LAYERS = {
    "attention": "add_attention",
    "cumulative": "add_cumulative",
    "group_normalization": "add_normalization_v2",
    "rotary_embedding": "add_rotary_embedding",
}
_FIRST_WITH_BFLOAT16 = 80
# The first compute capability with each type that some lack.
FIRST_WITH = {"bfloat16": _FIRST_WITH_BFLOAT16, "float8_e4m3fn": 89}
INSTALL_HINT = (
    "pip install 'tensorrt-rtx>=1.6.1,<1.7' for RTX GPUs (Turing or later), or 'tensorrt>=10.3' for data-centre "
    "GPUs and Jetson"
)


class TensorRT:
    """One interface to TensorRT-RTX and classic TensorRT. `api` is NVIDIA's Python module."""

    def __init__(self, api: Any) -> None:
        self.api = api
        self.is_rtx = hasattr(api, "ComputeCapability")
        # This is not a Python logger. TensorRT logs while it holds a lock that other calls take while they hold the
        # GIL, so two threads would wait for each other. It also keeps the first logger that it sees for good.
        self.logger = api.Logger(api.Logger.INTERNAL_ERROR)
        self._first_runtime = api.Runtime(self.logger)
        self._store_makers: dict[torch.device, tuple[Any, Any]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorRT":
        return self

    @property
    def name(self) -> str:
        """The name of the release that an engine is tied to. It includes NVIDIA's switch for TF32."""
        tf32 = " without TF32" if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" else ""
        return f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.api.__version__}{tf32}"

    def error_recorder(self) -> Any:
        """A new error recorder. Its `errors` lists what TensorRT has reported to it."""
        api: Any = self.api

        class ErrorRecorder(api.IErrorRecorder):
            def __init__(self) -> None:
                api.IErrorRecorder.__init__(self)
                self.errors: list[str] = []

            def report_error(self, code: Any, description: str) -> bool:
                self.errors.append(description.strip())
                return False

            def num_errors(self) -> int:
                return len(self.errors)

            def get_error_code(self, index: int) -> Any:
                return api.ErrorCodeTRT.UNSPECIFIED_ERROR

            def get_error_desc(self, index: int) -> str:
                return self.errors[index]

            def has_overflowed(self) -> bool:
                return False

            def clear(self) -> None:
                self.errors.clear()

        return ErrorRecorder()

    def dtype(self, name: str) -> Any:
        return getattr(self.api.DataType, _DTYPES[name])

    def dtype_name(self, dtype: Any) -> str | None:
        return next((name for name, member in _DTYPES.items() if member == dtype.name), None)

    def limits(self, target: Sequence[int]) -> _C.Limits:
        """The layers and dtypes that this release lacks when it builds for these compute capabilities."""
        layers = {kind for kind, method in _LATER_LAYERS.items() if not hasattr(self.api.INetworkDefinition, method)}
        if not self.is_rtx:
            layers.add("grid_sample_3d")
        dtypes = {name for name, member in _DTYPES.items() if not hasattr(self.api.DataType, member)}
        if any(capability < _FIRST_WITH_BFLOAT16 for capability in target):
            dtypes.add("bfloat16")
        return _C.Limits(self.name + "".join(f" for SM{each}" for each in sorted(target)[:1]), layers, dtypes)

    def default_target(self, device: torch.device) -> tuple[int, ...]:
        """The compute capabilities to build for by default. None are needed for Ampere and later."""
        if device.type != "cuda":
            return ()
        capability = capability_of(device)
        return (capability,) if capability < _FIRST_WITH_BFLOAT16 else ()

    def tied_gpu(self, device: torch.device) -> str | None:
        """The model of GPU that an engine built here needs. Only classic TensorRT ties an engine to one."""
        return None if self.is_rtx or device.type != "cuda" else torch.cuda.get_device_name(device)

    def suits(self, device: torch.device, target: Sequence[int], gpu: str | None) -> bool:
        """Whether an engine that this release built for `target`, or on `gpu`, is one for the device."""
        if device.type != "cuda":
            return True
        if not self.is_rtx:
            return gpu == self.tied_gpu(device)
        return capability_of(device) in target if target else not self.default_target(device)

    def create_network(self, builder: Any) -> Any:
        flag = None if self.is_rtx else getattr(self.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return builder.create_network(0 if flag is None else 1 << int(flag))

    def parses(self, op_type: str) -> bool:
        """Whether the ONNX parser knows the operator at all."""
        builder = self.api.Builder(self.logger)
        network = self.create_network(builder)
        return bool(self.api.OnnxParser(network, self.logger).supports_operator(op_type))

    def configure(self, config: Any, target: Sequence[int]) -> None:
        if hasattr(self.api.BuilderFlag, "STRICT_NANS"):
            config.set_flag(self.api.BuilderFlag.STRICT_NANS)
        if not self.is_rtx:
            return
        # REQUIRE_USER_ALLOCATION stays off: with it RTX 1.6.1 crashes on dynamic shapes, and a saved engine
        # refuses an ordinary context. A context whose memory is ours can be recorded without it.
        if target:
            config.num_compute_capabilities = len(target)
        for index, capability in enumerate(target):
            config.set_compute_capability(getattr(self.api.ComputeCapability, f"SM{capability}"), index)

    def check_target(self, target: Sequence[int]) -> None:
        if target and not self.is_rtx:
            raise InputError(f"{self.name} builds for the GPU that is present only; target needs tensorrt-rtx")
        for capability in target:
            known = [name for name in self.api.ComputeCapability.__members__ if name.startswith("SM")]
            if f"SM{capability}" not in known:
                raise InputError(f"{self.name} has no target SM{capability}; it has {', '.join(known)}")

    def add_normalization(self, network: Any, *arguments: Any) -> Any:
        return getattr(network, "add_normalization_v2", network.add_normalization)(*arguments)

    def add_attention(self, network: Any, query: Any, key: Any, value: Any, causal: bool) -> Any:
        softmax = self.api.AttentionNormalizationOp.SOFTMAX
        if not hasattr(network, "add_attention_v2"):
            return network.add_attention(query, key, value, softmax, causal)
        kinds = self.api.CausalMaskKind
        return network.add_attention_v2(query, key, value, softmax, kinds.UPPER_LEFT if causal else kinds.NONE)

    def create_kernel_store(self, device: torch.device) -> Any:
        """A new runtime cache for RTX's compiled kernels, on the current device. Classic engines need none."""
        if not self.is_rtx:
            return None
        if device not in self._store_makers:
            # A store comes from an engine, and should not keep a model's in memory.
            builder = self.api.Builder(self.logger)
            network, config = self.create_network(builder), builder.create_builder_config()
            network.mark_output(network.add_identity(network.add_input("x", self.api.float32, [1])).get_output(0))
            self.configure(config, self.default_target(device))
            engine = self._first_runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
            self._store_makers.setdefault(device, (engine, engine.create_runtime_config()))
        return self._store_makers[device][1].create_runtime_cache()

    def create_context(self, engine: Any, settings: _C.ContextSettings, kernel_store: Any) -> tuple[Any, Any]:
        """An execution context whose memory the caller provides, and an object that must outlive it."""
        user_managed = self.api.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.is_rtx:
            return engine.create_execution_context(user_managed), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        if kernel_store is not None:
            config.set_runtime_cache(kernel_store)
        strategies = self.api.DynamicShapesKernelSpecializationStrategy
        strategy = strategies.EAGER if settings.kernels_per_shape else strategies.NONE
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        return engine.create_execution_context(config), config

    def capturable(self, context: Any, stream: int) -> bool:
        return not self.is_rtx or bool(context.is_stream_capturable(stream))


def capability_of(device: torch.device) -> int:
    """A GPU's compute capability as one number, such as 89 for 8.9."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def find() -> TensorRT:
    """The TensorRT to use: the one that TRTCORE_TENSORRT names, else classic if it imports and has a GPU, else RTX."""
    chosen = os.environ.get("TRTCORE_TENSORRT")
    failures = []
    for name in [chosen] if chosen else ["tensorrt"] * torch.cuda.is_available() + ["tensorrt_rtx"]:
        try:
            return _load(name)
        except (ImportError, OSError) as error:
            failures.append(f"{name}: {error}")
    named = f" TRTCORE_TENSORRT is '{chosen}'." if chosen else ""
    raise BuildError(f"TensorRT does not import ({'; '.join(failures)}).{named} Install it: {INSTALL_HINT}.")


@functools.cache
def _load(name: str) -> TensorRT:
    api = importlib.import_module(name)
    if not hasattr(api, "Builder"):
        raise ImportError("it is not a TensorRT module")
    if not hasattr(api, "ComputeCapability") and tuple(map(int, api.__version__.split(".")[:2])) < (10, 3):
        raise ImportError(f"version {api.__version__} is older than 10.3")
    return TensorRT(api)
