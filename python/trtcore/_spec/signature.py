"""Helpers for signatures. The C++ core defines `Signature`: the inputs, outputs and options of a call."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._base.sizes import evaluate
from trtcore._spec.options import Location, Options

# The last output of an engine with checks: the number of the first that failed, counted from 1, or else -1.
FLAG = _C.Binding(_C.FLAG_NAME, "int32", ())


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> _C.Signature:
    """The signature that a text describes. Operators take signatures as text, and files hold them as text."""
    return _C.Signature.parse(text)


def located(signature: _C.Signature, location: Location) -> _C.Signature:
    """A copy of the signature for this device and executor."""
    return signature.located(str(location.device), location.executor)


def built_with(signature: _C.Signature, options: Options) -> _C.Signature:
    """A copy of the signature for an engine that was built with these options."""
    return signature.replace(cuda_graphs=options.cuda_graphs, specialized=options.specialize)


def printable(name: str) -> str:
    """A form of a name or message that fits on one line of a signature, and that TensorRT takes."""
    return name.encode("unicode_escape").decode().strip() or "_"


def solve(signature: _C.Signature, shapes: Sequence[Any]) -> dict[str, Any]:
    """The values of the symbols, found from the inputs' shapes. Sizes may be ints, SymInts or FX proxies."""
    symbols = {}
    for name, (index, axis, scale, offset) in signature.sources.items():
        size = shapes[index][axis]
        symbols[name] = size if (scale, offset) == (1, 0) else (size - offset) // scale
    return symbols


def zeros(binding: _C.Binding, symbols: Mapping[str, Any], device: torch.device | str) -> torch.Tensor:
    """A tensor of zeros that fits the binding. One with open sizes can be made only while tracing."""
    shape = [
        torch.library.get_ctx().new_dynamic_size() if size == _C.OPEN_SIZE else evaluate(size, symbols)
        for size in binding.shape
    ]
    return torch.zeros(shape, dtype=torch_dtype(binding.dtype), device=device)
