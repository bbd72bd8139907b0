"""Keeps the length of a slice of a dynamic axis an expression of the input's sizes."""

import contextlib
from typing import Any
from unittest import mock

import torch

from trtcore._base import torch_internals as internals


def sized_slices() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which slices keep known lengths, for tracing without assumptions about sizes.

    In such tracing, PyTorch 2.11 takes the length of `x[:, -1:]` to depend on data, since the axis might be too
    short, and no engine could hold the result. A guard on the axis's length serves instead, or a clamp if that
    length does depend on data. PyTorch 2.14 works the length out itself.
    """
    if torch.__version__ >= "2.14":
        return contextlib.nullcontext()

    known_position = internals.fake_impls._compute_slice_index

    def position(size: Any, index: Any) -> Any:
        if (known := known_position(size, index)) is not None or not isinstance(index, int):
            return known
        return torch.sym_min(index, size) if index >= 0 else torch.sym_max(index + size, 0)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        clamping = mock.patch.object(internals.fake_impls, "_compute_slice_index", position)
        with internals.fx_config.patch(backed_size_oblivious=False), clamping:
            return internals.fake_impls.slice_forward(*args, **kwargs)

    return mock.patch.dict(internals.fake_impls.op_implementations_dict, {torch.ops.aten.slice.Tensor: guarded})
