"""One interface to a release of TensorRT, which knows how TensorRT-RTX and the classic releases differ."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import BuildError, InputError
from trtcore._engines.installing import choice_hint, install_hint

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
    "int4": "INT4",
}
# Layers that some releases lack, with the method that adds each.
_LATER_LAYERS = {
    "attention": "add_attention",
    "cumulative": "add_cumulative",
    "group_normalization": "add_normalization_v2",
    "rotary_embedding": "add_rotary_embedding",
}
# The other things that a release or a GPU may lack. csrc/network knows the first two by these names.
FLOAT32_PRODUCT = "float32_matmul"
CONVOLUTION_3D = "convolution_3d"
INTEGER_NEGATION = "integer_negation"
STRIDED_DILATION = "strided_dilated_convolution"
FULL_FLOAT32 = "float32_without_tf32"

_AMPERE = 80
# The first compute capability with each type that some lack.
_FIRST_WITH = {"bfloat16": _AMPERE, "float8_e4m3fn": 89}


class TensorRT:
    """One interface to TensorRT-RTX and classic TensorRT. `api` is NVIDIA's Python module."""

    def __init__(self, api: Any) -> None:
        self.api = api
        self.is_rtx = hasattr(api, "ComputeCapability")
        # This is not a Python logger. TensorRT logs while it holds a lock that other calls take while they hold the
        # GIL, so two threads would wait for each other. It also keeps the first logger that it sees for good.
        self.logger = api.Logger(api.Logger.INTERNAL_ERROR)
        self._first_runtime = api.Runtime(self.logger)
        self._idle_builder: Any = None
        self._empty_engines: dict[torch.device, Any] = {}
        self._store_makers: dict[torch.device, Any] = {}
        if not self.is_rtx:
            # Neither the parser nor the runtime registers NVIDIA's own plugins, such as EfficientNMS_TRT.
            api.init_libnvinfer_plugins(self.logger, "")

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorRT":
        return self

    @property
    def name(self) -> str:
        """The name of the release that an engine is tied to. It includes NVIDIA's switch for TF32."""
        tf32 = " without TF32" if _is_tf32_overridden() else ""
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

            def get_num_errors(self) -> int:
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

    def lacks(self, target: Sequence[int], tf32: bool = True) -> set[str]:
        """The kinds of layer, and the other things, that this release lacks for these compute capabilities."""
        lacks = {kind for kind, method in _LATER_LAYERS.items() if not hasattr(self.api.INetworkDefinition, method)}
        if not self.is_rtx:
            return lacks | {"grid_sample_3d", INTEGER_NEGATION}
        # RTX builds all of these. Then it refuses to run them, returns zeros, or ignores its builder's TF32 flag.
        lacks.add(STRIDED_DILATION)
        if any(each < _AMPERE for each in target):
            lacks |= {FLOAT32_PRODUCT, CONVOLUTION_3D}
        if not tf32 and not _is_tf32_overridden() and max(target, default=_AMPERE) >= _AMPERE:
            lacks.add(FULL_FLOAT32)
        return lacks

    def limits(self, target: Sequence[int], lowers: bool = False) -> _C.Limits:
        """What the converters must do without. `lowers` says that float32 operators may yet get a narrower type."""
        # The substitute for attention is faster than what a converter would write.
        layers = self.lacks(target) - {"attention"} - ({FLOAT32_PRODUCT} if lowers else set())
        dtypes = {name for name, member in _DTYPES.items() if not hasattr(self.api.DataType, member)}
        if any(capability < _AMPERE for capability in target):
            dtypes.add("bfloat16")
        return _C.Limits(self.name + "".join(f" for SM{each}" for each in sorted(target)[:1]), layers, dtypes)

    def first_with(self, dtype: str) -> int:
        """The first compute capability on which this release computes with a type, or with weights stored in it."""
        return _FIRST_WITH.get(dtype, _AMPERE if self.is_rtx and dtype in ("int8", "int4") else 0)

    def default_target(self, device: torch.device) -> tuple[int, ...]:
        """The compute capabilities to build for by default. None are needed for Ampere and later."""
        if device.type != "cuda":
            return ()
        capability = capability_of(device)
        return (capability,) if capability < _AMPERE else ()

    def tied_gpu(self, device: torch.device, for_current_gpu: bool = False) -> str | None:
        """The model of GPU that an engine built here needs. TensorRT-RTX ties an engine to one only if asked."""
        is_tied = device.type == "cuda" and (for_current_gpu or not self.is_rtx)
        return torch.cuda.get_device_name(device) if is_tied else None

    def suits(self, device: torch.device, target: Sequence[int], gpu: str | None) -> bool:
        """Whether an engine that this release built for `target`, or on `gpu`, is one for the device."""
        if device.type != "cuda":
            return True
        if gpu is not None or not self.is_rtx:
            return gpu == torch.cuda.get_device_name(device)
        return capability_of(device) in target if target else not self.default_target(device)

    def create_builder(self) -> Any:
        if self.is_rtx:
            return self.api.Builder(self.logger)
        try:
            # Classic takes seconds to load its library of kernels, and unloads it with the last builder.
            if self._idle_builder is None:
                self._idle_builder = self.api.Builder(self.logger)
            return self.api.Builder(self.logger)
        except TypeError:  # the bindings' way of saying that TensorRT made none
            raise BuildError(f"{self.name} does not start its builder. {choice_hint()} {install_hint()}") from None

    def create_network(self, builder: Any) -> Any:
        flag = None if self.is_rtx else getattr(self.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return builder.create_network(0 if flag is None else 1 << int(flag))

    @property
    def last_opset(self) -> int | None:
        """The last ONNX opset that the parser is known to read, for the releases before ONNX's attention."""
        return 20 if "attention" in self.lacks(()) else None

    def configure(self, config: Any, target: Sequence[int], tf32: bool = True, for_current_gpu: bool = False) -> None:
        if hasattr(self.api.BuilderFlag, "STRICT_NANS"):
            config.set_flag(self.api.BuilderFlag.STRICT_NANS)
        if not self.is_rtx:
            if not tf32:
                config.clear_flag(self.api.BuilderFlag.TF32)
            return
        # REQUIRE_USER_ALLOCATION stays off: with it RTX 1.6.1 crashes on dynamic shapes, and a saved engine
        # refuses an ordinary context. A context whose memory is ours can be recorded without it.
        names = ["CURRENT"] if for_current_gpu else [f"SM{each}" for each in target]
        if names:
            config.num_compute_capabilities = len(names)
        for index, name in enumerate(names):
            config.set_compute_capability(getattr(self.api.ComputeCapability, name), index)

    def check_target(self, target: Sequence[int], device: torch.device) -> None:
        if not self.is_rtx:
            if target and (device.type != "cuda" or set(target) != {capability_of(device)}):
                raise InputError(
                    f"{self.name} builds only for the GPU that is present, so this target needs tensorrt-rtx. "
                    f"{choice_hint()}"
                )
            return
        known = [name for name in self.api.ComputeCapability.__members__ if name.startswith("SM")]
        for capability in target:
            if f"SM{capability}" not in known:
                raise InputError(f"{self.name} has no target SM{capability}; it has {', '.join(known)} and 'current'")

    def make_room(self, device: torch.device) -> None:
        """Frees the GPU memory that PyTorch keeps spare, since classic's builder skips kernels that it cannot time."""
        if not self.is_rtx and device.type == "cuda":
            torch.cuda.empty_cache()

    def add_normalization(self, network: Any, *arguments: Any) -> Any:
        return getattr(network, "add_normalization_v2", network.add_normalization)(*arguments)

    def add_attention(self, network: Any, query: Any, key: Any, value: Any, causal: bool) -> Any:
        softmax = self.api.AttentionNormalizationOp.SOFTMAX
        if not hasattr(network, "add_attention_v2"):
            return network.add_attention(query, key, value, softmax, causal)
        kinds = self.api.CausalMaskKind
        return network.add_attention_v2(query, key, value, softmax, kinds.UPPER_LEFT if causal else kinds.NONE)

    def empty_plan(self, device: torch.device) -> bytes:
        """The bytes of an engine that does nothing, or none if TensorRT does not build one for the device."""
        builder = self.create_builder()
        network, config = self.create_network(builder), builder.create_builder_config()
        network.mark_output(network.add_identity(network.add_input("x", self.api.float32, [1])).get_output(0))
        self.configure(config, self.default_target(device))
        plan = builder.build_serialized_network(network, config)
        return b"" if plan is None else bytes(plan)

    def _empty_engine(self, device: torch.device) -> Any:
        """An engine that does nothing, on the current device, or None if TensorRT does not open one there."""
        if device not in self._empty_engines:
            plan = self.empty_plan(device)
            self._empty_engines[device] = self._first_runtime.deserialize_cuda_engine(plan) if plan else None
        return self._empty_engines[device]

    def runs_on(self, device: torch.device) -> bool:
        """Whether it opens engines on a GPU. Unlike classic, RTX starts even with a driver that is too old for it."""
        if not self.is_rtx:
            return True
        with torch.cuda.device(device):
            return _C.exclusively(lambda: self._empty_engine(device)) is not None

    def create_kernel_store(self, device: torch.device) -> Any:
        """A new runtime cache for RTX's compiled kernels, on the current device. Classic engines need none."""
        if not self.is_rtx:
            return None
        if device not in self._store_makers:
            # A store comes from an engine, and should not keep a model's in memory.
            self._store_makers[device] = self._empty_engine(device).create_runtime_config()
        return self._store_makers[device].create_runtime_cache()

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
        """Whether an engine may be recorded in a CUDA graph. Classic cannot tell, so there the runtime tries."""
        return not self.is_rtx or bool(context.is_stream_capturable(stream))


def capability_of(device: torch.device) -> int:
    """A GPU's compute capability as one number, such as 89 for 8.9."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _is_tf32_overridden() -> bool:
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
