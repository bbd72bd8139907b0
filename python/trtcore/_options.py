"""The options of `compile`, checked and resolved against this machine."""

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._errors import BuildError, InputError

_EXECUTORS = ("auto", "tensorrt", "reference")


@dataclasses.dataclass
class Options:
    run_in_torch: Sequence[Any] = ()
    fallback: bool = True
    verify: bool = True
    cast_inputs: bool = False
    cuda_graphs: bool = True
    cache: bool | str | os.PathLike[str] = True
    progress: bool = True
    executor: str = "auto"
    dims: Mapping[str, Any] | None = None
    device: torch.device | str | int | None = None
    target: Any = None
    optimization_level: int | None = None
    workspace_bytes: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in given.keys() - names:
            nearest = difflib.get_close_matches(name, names, n=1)
            hint = f"Did you mean '{nearest[0]}'?" if nearest else f"The options are {', '.join(names)}."
            raise TypeError(f"'{name}' is not an option. {hint} The model's own keywords go in kwargs={{...}}.")
        return cls(**given)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool and getattr(self, field.name) not in (True, False):
                raise InputError(f"{field.name} must be True or False, not {getattr(self, field.name)!r}")
        several = isinstance(self.run_in_torch, list | tuple | set | frozenset)
        self.run_in_torch = tuple(self.run_in_torch) if several else (self.run_in_torch,)
        if self.optimization_level not in (None, *range(6)):
            raise InputError(f"optimization_level must be from 0 to 5, not {self.optimization_level!r}")
        if self.workspace_bytes is not None and not (
            isinstance(self.workspace_bytes, int) and self.workspace_bytes >= 0
        ):
            raise InputError(f"workspace_bytes must be a whole number of bytes, not {self.workspace_bytes!r}")
        self.target = _capabilities(self.target)


def _capabilities(target: Any) -> tuple[int, ...]:
    """Takes 89, 8.9, "8.9", "sm_89" or (8, 9), or a list of these."""
    if target is None:
        return ()
    if isinstance(target, list | tuple):
        if len(target) == 2 and all(isinstance(part, int) and part < 20 for part in target):
            return (10 * target[0] + target[1],)
        return tuple(capability for each in target for capability in _capabilities(each))
    digits = re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)", str(target).lower())
    if digits is None:
        raise InputError(f"target must name compute capabilities, such as '8.9' or ['8.6', '12.0'], not {target!r}")
    return (int("".join(digits.groups())),)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where results live, and what runs the engines: "tensorrt" or "reference"."""

    device: torch.device
    executor: str


def place(device: torch.device | str | int | None, executor: str, near: torch.device | None = None) -> Placement:
    """Resolves the `device` and `executor` options. `near` is where the model already is."""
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
        return Placement(torch.device("cuda", index), "reference" if executor == "reference" else "tensorrt")
    if chosen.type != "cpu":
        raise InputError(f"device is '{chosen}', but PyTorch sees {gpus} NVIDIA GPUs here")
    if executor == "tensorrt" and gpus == 0:
        remedy = "Install an NVIDIA driver" if torch.version.cuda else "Install a CUDA build of torch"
        raise BuildError(f"executor='tensorrt' needs a GPU, and PyTorch sees none. {remedy}, or use executor='auto'.")
    if executor != "reference" and gpus > 0:
        raise InputError("TensorRT runs on a GPU only; with device='cpu' also pass executor='reference'")
    return Placement(torch.device("cpu"), "reference")
