"""Converts dtypes and tensors to the names and bytes that the C++ core and the file formats use."""

import numpy as np
import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """Returns a tensor's bytes in row-major order. They share its memory if it is contiguous and on the CPU."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return (raw if raw.is_cpu else host_copy(raw)).numpy()


def host_copy(raw: torch.Tensor) -> torch.Tensor:
    """Copies a vector of bytes to the CPU.

    NumPy allocates the memory because, unlike PyTorch, it asks for huge pages, which fill several times as fast.
    """
    return torch.from_numpy(np.empty(len(raw), np.uint8)).copy_(raw)
