"""Checks the options of `compile`, and resolves the device and the executor on this machine."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from trtcore._base.dtypes import dtype_name, torch_dtype
from trtcore._base.errors import BuildError, InputError
from trtcore._spec.mistakes import FOREIGN_OPTIONS
from trtcore._spec.report import Report

_EXECUTORS = ("auto", "tensorrt", "reference")
# The value of `target` that asks for the GPU that is present.
CURRENT_GPU = "current"
# The type that each value of `quantize` stores.
QUANTIZED_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn", "int8_weights": "int8", "int4_weights": "int4"}


@dataclasses.dataclass
class Options:
    """The options of `compile`, checked and normalised. docs/api.md describes each."""

    precision: torch.dtype | None = None
    keep_fp32: Sequence[Any] = ()
    quantize: str | None = None
    calibration: Any = None
    run_in_torch: Sequence[Any] = ()
    fallback: bool = True
    verify: bool = True
    tune: bool = False
    cast_inputs: bool = False
    cuda_graphs: bool = True
    specialize: bool = False
    cache: bool | str | os.PathLike[str] = True
    progress: bool = True
    executor: str = "auto"
    dims: Mapping[str, Any] | None = None
    device: torch.device | str | int | None = None
    target: Any = None
    optimization_level: int | None = None
    workspace_bytes: int | None = None
    engine_operators: int | None = None
    tf32: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Makes options from the user's keywords. An unknown one raises a TypeError that suggests the nearest."""
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The options are {', '.join(names)}."
            hint = FOREIGN_OPTIONS.get(name, hint)
            raise TypeError(f"'{name}' is not an option. {hint} The model's own keywords go in kwargs={{...}}.")
        return cls(**given)

    @classmethod
    def behind(cls, report: Report, device: torch.device) -> "Options":
        """Returns the options that can be recovered from a compiled module's report and device."""
        precision = torch_dtype(report.precision) if report.precision else None
        return cls(precision=precision, quantize=report.quantize, executor=report.executor, device=device)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool and getattr(self, field.name) not in (True, False):
                raise InputError(f"{field.name} must be True or False, not {getattr(self, field.name)!r}")
        self.run_in_torch, self.keep_fp32 = _several(self.run_in_torch), _several(self.keep_fp32)
        self._check_precision()
        if self.optimization_level not in (None, *range(6)):
            raise InputError(f"optimization_level must be from 0 to 5, not {self.optimization_level!r}")
        if self.workspace_bytes is not None and not (
            isinstance(self.workspace_bytes, int) and self.workspace_bytes >= 0
        ):
            raise InputError(f"workspace_bytes must be a whole number of bytes, not {self.workspace_bytes!r}")
        if self.engine_operators is not None and not (
            isinstance(self.engine_operators, int) and self.engine_operators > 0
        ):
            raise InputError(f"engine_operators must be a whole number above 0, not {self.engine_operators!r}")
        self.target = CURRENT_GPU if self.target == CURRENT_GPU else _capabilities(self.target)

    def _check_precision(self) -> None:
        if self.precision not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise InputError(f"precision must be torch.float16, torch.bfloat16 or None, not {self.precision!r}")
        self.precision = None if self.precision == torch.float32 else self.precision
        if self.quantize not in (None, *QUANTIZED_TYPES):
            raise InputError(f"quantize must be {', '.join(map(repr, QUANTIZED_TYPES))} or None, not {self.quantize!r}")
        if self.calibration is None:
            return
        if isinstance(self.calibration, torch.Tensor | Mapping | str) or not isinstance(self.calibration, Iterable):
            kind = type(self.calibration).__name__
            raise InputError(f"calibration must be an iterable of inputs, such as [x] or [(x, y)], not one {kind}")
        if not self.lowers:
            raise InputError("calibration has no effect without precision or quantize")
        self.calibration = list(self.calibration)
        if not self.calibration:
            raise InputError("calibration is empty")

    def exact(self) -> "Options":
        """Returns these options without lower precision, so that the engines compute in the model's own."""
        return dataclasses.replace(self, precision=None, quantize=None, calibration=None)

    @property
    def precision_name(self) -> str | None:
        return None if self.precision is None else dtype_name(self.precision)

    @property
    def lowers(self) -> bool:
        """Whether the options ask for lower precision than the model's."""
        return bool(self.precision or self.quantize)


def _several(entries: Any) -> tuple[Any, ...]:
    return tuple(entries) if isinstance(entries, list | tuple | set | frozenset) else (entries,)


def _capabilities(target: Any) -> tuple[int, ...]:
    """Parses the option `target` into compute capabilities such as 89.

    It takes 89, 8.9, "8.9", "sm_89" or (8, 9), or a list of these.
    """
    if target is None:
        return ()
    if isinstance(target, list | tuple):
        if len(target) == 2 and all(isinstance(part, int) and part < 20 for part in target):
            return (10 * target[0] + target[1],)
        return tuple(capability for each in target for capability in _capabilities(each))
    digits = re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)", str(target).lower())
    if digits is None:
        raise InputError(f"target must name compute capabilities, such as '8.9', or be 'current', not {target!r}")
    return (int("".join(digits.groups())),)


@dataclasses.dataclass(frozen=True)
class Location:
    """The device that holds a module's results, and its executor: "tensorrt" or "reference"."""

    device: torch.device
    executor: str


def locate(device: torch.device | str | int | None, executor: str, near: torch.device | None = None) -> Location:
    """Resolves the options `device` and `executor`. `near` is the device that the model is on."""
    if executor not in _EXECUTORS:
        raise InputError(f"executor must be one of {_EXECUTORS}, not {executor!r}")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        device = "cpu" if gpus == 0 else near if near is not None and near.type == "cuda" else "cuda"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device must be such as 'cuda:0', not {device!r}") from None

    if chosen.type == "cuda" and (chosen.index or 0) < gpus:
        index = torch.cuda.current_device() if chosen.index is None else chosen.index
        return Location(torch.device("cuda", index), "reference" if executor == "reference" else "tensorrt")
    if chosen.type != "cpu":
        raise InputError(f"device is '{chosen}', but PyTorch sees {gpus} NVIDIA GPUs here")
    if executor == "tensorrt" and gpus == 0:
        remedy = "Install an NVIDIA driver" if torch.version.cuda else "Install a CUDA build of torch"
        raise BuildError(f"executor='tensorrt' needs a GPU, and PyTorch sees none. {remedy}, or use executor='auto'.")
    if executor != "reference" and gpus > 0:
        raise InputError("TensorRT runs on a GPU only; with device='cpu' also pass executor='reference'")
    return Location(torch.device("cpu"), "reference")
