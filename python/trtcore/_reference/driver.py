"""The runtime's driver for the reference executor. It sees the plan's network and never the model."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._dtypes import torch_dtype
from trtcore._errors import LoadError
from trtcore._network import Network
from trtcore._reference.interpreter import run_network
from trtcore._runtime.tensorrt_driver import Buffer


class ReferenceDriver:
    def __init__(self, digest: bytes, sections: Sequence[memoryview], signature: Any) -> None:
        _, _, description, weights = sections
        if not description:
            raise LoadError("the module was saved with portable=False, so only TensorRT on a GPU can run it")
        self._network = Network.deserialize(bytes(description), bytes(weights))

    def create_context(self, profile: int, use: Any, stream: int) -> "_Context":
        return _Context(self._network)


class _Context:
    """Serves one call. It computes in `bind`, since that is how it learns the outputs' shapes."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._results: list[tuple[torch.Tensor, int]] = []

    def bind(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scratch: int) -> list[list[int]]:
        tensors = [
            _tensor_at(address, shape, torch_dtype(port.dtype))
            for port, (_, shape, address) in zip(self._network.inputs, inputs, strict=True)
        ]
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            results = run_network(self._network, tensors)
        self._results = [
            (result.contiguous(), address) for result, (_, _, address) in zip(results, outputs, strict=True)
        ]
        return [list(result.shape) for result in results]

    def enqueue(self, stream: int) -> None:
        for result, address in self._results:
            ctypes.memmove(address, result.data_ptr(), result.nbytes)


def _tensor_at(address: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if address == 0 or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
