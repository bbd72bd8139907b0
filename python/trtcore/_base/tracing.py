"""Keeps one thread's tracing from affecting other threads.

While PyTorch traces, it sets flags and patches classes for the whole process.
"""

import threading

import torch

from trtcore._base import torch_internals as internals

# Held while trtcore traces. Two traces at once would restore each other's patches.
lock = threading.RLock()


def in_this_thread() -> bool:
    """Says whether the calling thread is the one that is tracing, once PyTorch's flags show that some thread is."""
    return torch.compiler.is_dynamo_compiling() or internals.active_fake_mode() is not None


def is_exporting_here() -> bool:
    return torch.compiler.is_exporting() and in_this_thread()
