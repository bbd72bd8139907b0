"""Chooses between TensorRT-RTX and classic TensorRT."""

import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence

import torch

from trtcore._base.errors import BuildError
from trtcore._engines.installing import CHOICE, CLASSIC, RTX, choice_hint, install_hint
from trtcore._engines.release import TensorRT, capability_of

# The compute capabilities in NVIDIA's support list for TensorRT-RTX.
_RTX_SUPPORTS = (75, 86, 89, 120, 121)


def find(device: torch.device | None = None, target: Sequence[int] = (), built_by: str | None = None) -> TensorRT:
    """The TensorRT to use on a device, or on the current one. docs/tensorrt.md gives the order of preference.

    `built_by` is the name of the release that built an engine. Raises BuildError if no TensorRT starts.
    """
    modules = _preferred(device, target)
    if built_by and (module := RTX if built_by.startswith("TensorRT-RTX") else CLASSIC) in modules:
        found = _candidate(module, modules, device)
        if isinstance(found, TensorRT) and found.name == built_by:
            return found
    return next(usable(device, target))


def usable(device: torch.device | None = None, target: Sequence[int] = ()) -> Iterator[TensorRT]:
    """Yields each TensorRT that starts, the preferred one first. Raises BuildError if there is none."""
    modules, failures = _preferred(device, target), []
    for module in modules:
        if isinstance(found := _candidate(module, modules, device), TensorRT):
            yield found
        else:
            failures.append(f"{module}: {found}")
    if len(failures) == len(modules):
        named = f" {choice_hint()}" if os.environ.get(CHOICE) else ""
        raise BuildError(f"no TensorRT starts ({'; '.join(failures)}).{named} {install_hint()}")


def survey() -> dict[str, str]:
    """For each TensorRT module that could be chosen, the name of its release or the reason why it does not start."""
    modules = _preferred(None, ())
    found = {each: _candidate(each, modules, None) for each in modules}
    return {module: each if isinstance(each, str) else each.name for module, each in found.items()}


def _preferred(device: torch.device | None, target: Sequence[int]) -> list[str]:
    if chosen := os.environ.get(CHOICE):
        return [chosen]
    if not torch.cuda.is_available() or importlib.util.find_spec(CLASSIC) is None:
        return [RTX]
    capability = capability_of(_gpu(device))
    if set(target) - {capability}:
        return [RTX]
    return [RTX, CLASSIC] if capability in _RTX_SUPPORTS else [CLASSIC, RTX]


def _gpu(device: torch.device | None) -> torch.device:
    return device if device is not None and device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


def _candidate(module: str, modules: Sequence[str], device: torch.device | None) -> TensorRT | str:
    """A module's TensorRT, or the reason to pass it over. It is tried on the GPU only if there is another."""
    found = _start(module)
    if len(modules) > 1 and isinstance(found, TensorRT) and not found.runs_on(_gpu(device)):
        return f"{found.name} opens no engine on this GPU, as when it is built for a later CUDA than the driver's"
    return found


@functools.cache
def _start(module: str) -> TensorRT | str:
    """The TensorRT in a Python module, or the reason why there is none."""
    try:
        api = importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    if not hasattr(api, "Builder"):
        return "it is not a TensorRT module"
    if not hasattr(api, "ComputeCapability") and tuple(map(int, api.__version__.split(".")[:2])) < (10, 3):
        return f"version {api.__version__} is older than 10.3"
    try:
        return TensorRT(api)
    except TypeError:  # the bindings' way of saying that TensorRT made no runtime
        return f"version {api.__version__} cannot start CUDA, as when it is built for a later CUDA than the driver's"
