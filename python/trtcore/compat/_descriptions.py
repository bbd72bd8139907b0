"""Torch-TensorRT's classes that describe inputs, types and devices."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import trtcore
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._spec.space import ShapeSpace
from trtcore.compat._rules import screened

_ENDS = "min_shape", "opt_shape", "max_shape"


class dtype:
    """PyTorch's dtypes under Torch-TensorRT's names."""

    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    f16 = fp16 = float16 = half = torch.float16
    f32 = fp32 = float32 = float = torch.float32
    f64 = fp64 = float64 = double = torch.float64
    bf16 = bfloat16 = torch.bfloat16
    f8 = fp8 = float8 = torch.float8_e4m3fn
    f4 = fp4 = float4 = torch.float4_e2m1fn_x2
    b = bool = torch.bool
    unknown = None


class memory_format:
    """PyTorch's memory formats under Torch-TensorRT's names."""

    linear = contiguous = NCHW = torch.contiguous_format
    hwc = channels_last = NHWC = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d


class EngineCapability(enum.IntEnum):
    """The kinds of engine. Only the first, which is false, can be built."""

    STANDARD = default = 0
    SAFETY = safe_gpu = 1
    DLA_STANDALONE = safe_dla = 2


class DeviceType(enum.Enum):
    """The kinds of device. Only the first runs engines here."""

    GPU = enum.auto()
    DLA = enum.auto()


class Device:
    """A GPU, given by a text such as "cuda:1" or "gpu:1", or by `gpu_id`. A DLA raises UnsupportedError."""

    def __init__(
        self,
        spec: Any = None,
        *,
        gpu_id: int | None = None,
        dla_core: int | None = None,
        device_type: DeviceType | None = None,
        allow_gpu_fallback: bool = False,
    ) -> None:
        kind, _, index = str("gpu" if spec is None else spec).lower().partition(":")
        # A dict for a GPU often has a dla_core too.
        names_core = device_type is None and dla_core is not None and dla_core >= 0
        if kind == "dla" or device_type is DeviceType.DLA or names_core:
            raise UnsupportedError(
                "a DLA is refused, since trtcore builds for the GPU only. Name a GPU, as in 'cuda:0'."
            )
        if kind not in ("gpu", "cuda") or not (index or "0").isdecimal():
            raise InputError(f"a Device must be such as 'cuda:0', not {spec!r}")
        self.device_type, self.gpu_id = DeviceType.GPU, int(index) if index else gpu_id

    def __repr__(self) -> str:
        return f"Device(gpu_id={self.gpu_id})"


class Input(trtcore.Input):
    """A `trtcore.Input` that also takes the keywords of Torch-TensorRT's.

    An input of integers or booleans needs no `example` here. Without one, it is verified on values in `tensor_domain`,
    or else on ones.
    """

    __module__ = "trtcore.compat"

    def __init__(
        self,
        shape: Any = None,
        *,
        format: Any = None,
        name: str = "",
        tensor_domain: Sequence[float] | None = None,
        torch_tensor: torch.Tensor | None = None,
        shared_dims: Mapping[int, str] | None = None,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
        **described: Any,
    ) -> None:
        described = screened(described | ({} if format in (None, torch.contiguous_format) else {"format": format}))
        described |= _covering(profiles) if profiles else {}
        if torch_tensor is not None:
            described["example"] = torch_tensor
        low = described.get("min_shape", shape)
        if shared_dims and low is not None:
            described["names"] = [shared_dims.get(axis, shared_dims.get(axis - len(low))) for axis in range(len(low))]
        elif hasattr(low, "_fields") and (high := described.get("max_shape")):
            described["names"] = [axis if a != b else None for axis, a, b in zip(low._fields, low, high, strict=False)]
        kind, is_blank = described.get("dtype"), described.get("example") is None
        if isinstance(kind, torch.dtype) and not kind.is_floating_point and low is not None and is_blank:
            described["example"] = torch.ones([1] * len(low), dtype=kind)
        super().__init__(shape, **described)
        if tensor_domain is not None and is_blank:
            drawn = torch.empty(self.opt_shapes[0], dtype=torch.float64)
            drawn.uniform_(*tensor_domain, generator=torch.Generator().manual_seed(0))
            self.example = (drawn if self.dtype.is_floating_point else drawn.floor()).to(self.dtype)
        self.name = name

    @classmethod
    def from_tensor(cls, t: torch.Tensor, disable_memory_format_check: bool = False) -> "Input":
        return cls(example=t)

    @classmethod
    def from_tensors(cls, ts: Sequence[torch.Tensor], disable_memory_format_check: bool = False) -> list["Input"]:
        return list(map(cls.from_tensor, ts))

    @property
    def shape(self) -> Any:
        """The one shape, or a dict of the three shapes of a range."""
        ends = self.min_shape, self.opt_shapes[0], self.max_shape
        return self.min_shape if self.min_shape == self.max_shape else dict(zip(_ENDS, ends, strict=True))

    def example_tensor(self, optimization_profile_field: str | None = None) -> torch.Tensor:
        """Returns a tensor for one of "min_shape", "opt_shape" and "max_shape", which is by default the second."""
        ends = dict(zip(_ENDS, (self.min_shape, self.opt_shapes[0], self.max_shape), strict=True))
        return example_of(self, ends[optimization_profile_field or "opt_shape"])


def example_of(spec: trtcore.Input, shape: Sequence[int]) -> torch.Tensor:
    """Returns the tensor of this shape on which an input would be verified."""
    space = ShapeSpace.of([("input", trtcore.Input(shape, dtype=spec.dtype, example=spec.example))])
    return space.examples({}, torch.device("cpu"))[0]


def _covering(profiles: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, Any]:
    """Returns the one range that covers several profiles, with the optimal shape of each."""
    low, optimal, high = ([each[end] for each in profiles] for end in _ENDS)
    smallest, largest = list(map(min, zip(*low, strict=True))), list(map(max, zip(*high, strict=True)))
    return {"min_shape": smallest, "opt_shape": optimal, "max_shape": largest}
