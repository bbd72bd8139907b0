"""Dtypes as the C++ core and the file formats name them."""

import numpy as np
import torch


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, name)


def is_quantized(computed_in: str) -> bool:
    """Of an operation in a report, whose dtype may be such as "float16 with int8 weights"."""
    return " with " in computed_in


def is_lowered(computed_in: str, precision: str | None) -> bool:
    return computed_in == precision or is_quantized(computed_in)


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """The elements in row-major order, shared with the tensor where it is a contiguous one on the CPU."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    return (raw if raw.is_cpu else host_copy(raw)).numpy()


def host_copy(raw: torch.Tensor) -> torch.Tensor:
    """Of a vector of bytes. Unlike PyTorch, NumPy asks for huge pages, which fill several times as fast."""
    return torch.from_numpy(np.empty(len(raw), np.uint8)).copy_(raw)
