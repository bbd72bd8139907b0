"""Applies the rule of `cast_inputs` for Python code that converts a call's tensors itself."""

import torch

from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import restoring
from trtcore._runtime.operators import check_cast


def cast_input(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Converts a tensor to `dtype`. Raises InputError if a value would change by more than rounding."""
    if tensor.dtype != dtype:
        with restoring():
            check_cast(tensor.detach(), dtype_name(dtype), name)
    return tensor.to(dtype)
