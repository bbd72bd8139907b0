"""Keeps the length of a slice of a dynamic axis an expression of the input's sizes."""

import contextlib
from typing import Any
from unittest import mock

import torch

from trtcore._base import torch_internals as internals


def sized_slices() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which slices keep known lengths, for tracing without assumptions about sizes.

    In such tracing, PyTorch 2.11 takes the length of `x[:, -1:]` to depend on data, since the axis might be too
    short, and no engine could hold the result. A guard on the axis's length serves instead. PyTorch 2.14 works the
    length out itself.
    """
    if torch.__version__ >= "2.14":
        return contextlib.nullcontext()

    def guarded(*args: Any, **kwargs: Any) -> Any:
        with internals.fx_config.patch(backed_size_oblivious=False):
            return internals.fake_impls.slice_forward(*args, **kwargs)

    return mock.patch.dict(internals.fake_impls.op_implementations_dict, {torch.ops.aten.slice.Tensor: guarded})
