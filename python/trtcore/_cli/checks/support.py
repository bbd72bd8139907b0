"""What the checks share: their outcomes, and comparing a compiled module with its model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

import trtcore
from trtcore._base import torch_internals as internals
from trtcore._base.accuracy import Bounds, error_of
from trtcore._base.dtypes import dtype_name
from trtcore._engines import tensorrt as _tensorrt


class Failed(Exception):
    """A result that is wrong."""


class Skipped(Exception):
    """A check of something that this machine is known to lack."""


def by_name(*checks: Callable[[], None]) -> dict[str, Callable[[], None]]:
    return {each.__name__.replace("_", " "): each for each in checks}


def has_type(dtype: torch.dtype) -> bool:
    first = _tensorrt.find().first_with(dtype_name(dtype))
    return not torch.cuda.is_available() or _tensorrt.capability_of(torch.device("cuda")) >= first


def require_type(dtype: torch.dtype) -> None:
    if not has_type(dtype):
        raise Skipped(f"this GPU has no {dtype_name(dtype)}")


def ranged(low: Sequence[int], optimal: Sequence[int], high: Sequence[int], dtype: Any = torch.float32) -> Any:
    return trtcore.Input(min_shape=tuple(low), opt_shape=tuple(optimal), max_shape=tuple(high), dtype=dtype)


def compiled(model: Any, *inputs: Any, **options: Any) -> Any:
    """A compiled module that has not been verified, so that a wrong result reaches the check."""
    model = model.eval() if isinstance(model, torch.nn.Module) else model
    return trtcore.compile(model, inputs, verify=False, cache=False, progress=False, **options)


def compare(got: Any, want: Any, case: Any = "", tolerance: float | None = None) -> None:
    """Raises Failed unless the results are as near as verification demands, or as `tolerance`."""
    for at, (one, other) in enumerate(zip(*map(internals.tree_leaves, (got, want)), strict=True)):
        most = Bounds.of([other.dtype]).tolerance if tolerance is None else tolerance
        if not (error := error_of(one.cpu(), other)) <= most:
            raise Failed(f"result {at} has the relative error {error:.2g} {case}")


def agree(
    model: Any, *inputs: Any, calls: Iterable[Sequence[torch.Tensor]] = (), tolerance: Any = None, **options: Any
) -> None:
    """Compiles for the inputs, and compares with PyTorch on the CPU for each of the calls, or else for the inputs."""
    fast = compiled(model, *inputs, **options)
    for at, call in enumerate(calls or [inputs]):
        case = f"in call {at}, of shapes {[list(each.shape) for each in call]}"
        compare(fast(*(each.to(fast.device) for each in call)), model(*call), case, tolerance)
