"""The runtime's driver for the reference executor. It sees the plan's network and never the model."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import torch

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import LoadError
from trtcore._base.onnx_extra import require_onnx
from trtcore._engines.network import Network, Port, deserialize
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.drivers.tensorrt import Buffer

_Run = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class ReferenceDriver:
    """The driver that runs a plan's network on the CPU: layer by layer, or in ONNX Runtime if it is ONNX."""

    def __init__(self, digest: bytes, sections: Sequence[memoryview], signature: _C.Signature) -> None:
        _, _, description, weights = sections
        if not description:
            raise LoadError("the module was saved with portable=False, so only TensorRT on a GPU can run it")
        network = deserialize(bytes(description), bytes(weights))
        self._ports = network.inputs
        if isinstance(network, Network):
            self._run: _Run = functools.partial(run_network, network)
        else:
            require_onnx()
            from trtcore._runtime.drivers.onnx_runtime import Session

            self._run = Session(network, like_engine=not signature.host).run

    def create_context(self, profile: int, use: _C.Use, stream: int) -> "_Context":
        return _Context(self._ports, self._run)


class _Context:
    """The context for one call. It computes the results in the first `bind`, since that must return their shapes."""

    def __init__(self, ports: Sequence[Port], run: _Run) -> None:
        self._ports = ports
        self._run = run
        self._results: list[torch.Tensor] = []
        self._outputs: Sequence[Buffer] = ()

    def bind(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scratch: int) -> list[list[int]]:
        self._outputs = outputs
        if not self._results:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                tensors = [
                    _tensor_at(address, shape, torch_dtype(port.dtype))
                    for port, (_, shape, address) in zip(self._ports, inputs, strict=True)
                ]
                self._results = [result.contiguous() for result in self._run(tensors)]
        return [list(result.shape) for result in self._results]

    def enqueue(self, stream: int) -> None:
        for result, (_, _, address) in zip(self._results, self._outputs, strict=True):
            ctypes.memmove(address, result.data_ptr(), result.nbytes)


def _tensor_at(address: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if address == 0 or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
