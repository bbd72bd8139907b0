"""Dtypes as the C++ core and the file formats name them."""

import numpy as np
import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """The elements in row-major order, shared with the tensor where it is a contiguous one on the CPU."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
