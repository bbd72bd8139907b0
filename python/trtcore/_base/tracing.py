"""While PyTorch traces, it sets flags and patches classes for the whole process. This keeps threads apart."""

import threading

import torch

from trtcore._base import torch_internals as internals

# Held while trtcore traces. Two traces at once would restore each other's patches.
lock = threading.RLock()


def in_this_thread() -> bool:
    """Given that PyTorch's flags say that something is being traced, whether it is the caller."""
    return torch.compiler.is_dynamo_compiling() or internals.active_fake_mode() is not None


def is_exporting_here() -> bool:
    return torch.compiler.is_exporting() and in_this_thread()
