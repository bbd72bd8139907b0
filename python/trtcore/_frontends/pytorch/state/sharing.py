"""Finds the NumPy arrays that share memory with each other or with tensors, and copies them so that they still do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trtcore._frontends.pytorch.state.snapshot import Snapshot

# The widest alignment that a dtype asks for.
_ALIGNMENT = 16


def sharing_memory(state: Snapshot) -> list[list[Any]]:
    """Returns each group of arrays and tensors whose memory overlaps, if there is an array in it."""
    arrays = [each for each in state.each(np.ndarray) if type(each) is np.ndarray and not each.dtype.hasobject]
    if not arrays:
        return []
    groups: list[list[Any]] = []
    reached = 0
    for each in sorted((*(x for x in arrays if x.size), *filter(_may_be_numpys, state.tensors)), key=_bounds):
        start, end = _bounds(each)
        if start >= reached:
            groups.append([])
        groups[-1].append(each)
        reached = max(reached, end)
    return [group for group in groups if len(group) > 1 and any(isinstance(each, np.ndarray) for each in group)]


def ids_sharing_memory(state: Snapshot) -> set[int]:
    """Returns the ids of the arrays and tensors in all those groups."""
    return {id(each) for group in sharing_memory(state) for each in group}


def copied_together(group: Sequence[Any]) -> list[Any]:
    """Returns copies of a group's arrays and tensors, which overlap as the originals do."""
    starts, ends = zip(*map(_bounds, group), strict=True)
    origin = min(starts) - min(starts) % _ALIGNMENT
    memory = np.zeros(max(ends) - origin, np.uint8)

    def copied(each: Any) -> Any:
        old = _as_array(each)
        new = np.ndarray(old.shape, old.dtype, memory, old.ctypes.data - origin, old.strides)
        new[...] = old
        if isinstance(each, np.ndarray):
            return new
        storage = torch.from_numpy(new).untyped_storage()
        return each.new_empty(0).set_(storage, each.storage_offset(), each.shape, each.stride())

    return list(map(copied, group))


def _may_be_numpys(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    # PyTorch stops a storage from resizing once NumPy reaches its memory.
    return tensor.is_cpu and tensor.numel() > 0 and not tensor.untyped_storage().resizable()


def _as_array(value: Any) -> np.ndarray:
    """Returns an array as it is, or the bytes of a tensor's whole storage."""
    if isinstance(value, np.ndarray):
        return value
    return value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()


def _bounds(value: Any) -> tuple[int, int]:
    """Returns the address of the first byte, and that after the last."""
    array = _as_array(value)
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data
    return start + sum(x for x in steps if x < 0), start + sum(x for x in steps if x > 0) + array.itemsize
