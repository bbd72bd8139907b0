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
from trtcore._base.sizes import evaluate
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
        self._signature = signature
        if isinstance(network, Network):
            self._run: _Run = functools.partial(run_network, network)
        else:
            require_onnx()
            from trtcore._runtime.drivers.onnx_runtime import Session

            self._run = Session(network, like_engine=not signature.host).run

    def create_context(self, profile: int, use: _C.Use, stream: int) -> "_Context":
        if self._signature.padding is None or profile == 0:
            return _Context(self._ports, self._run)
        buckets = [port.optimal[profile - 1] for port in self._ports]
        return _Context(self._ports, functools.partial(self._run_padded, buckets))

    def _run_padded(self, buckets: Sequence[list[int]], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs a call in a bucket, as the runtime does on a GPU, but with the worst that the padding could hold."""
        results = self._run([poisoned(x, shape) for x, shape in zip(inputs, buckets, strict=True)])
        symbols = {each.name: size for each, size in zip(self._signature.symbols, inputs[-1].tolist(), strict=True)}
        outputs = [each for each in self._signature.outputs if each.bound]
        shapes = [[evaluate(size, symbols) for size in each.shape] for each in outputs]
        # The flag comes last, and has no binding.
        return [x[_corner(shape)] for x, shape in zip(results, shapes, strict=False)] + results[len(shapes) :]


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


def poisoned(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns the tensor padded to this shape, with values that would show in a result or trip a value check."""
    if x.is_floating_point():
        poison = [math.nan, math.inf, torch.finfo(x.dtype).max, -math.inf, 1]
    elif x.dtype == torch.bool:
        poison = [True, True, False]
    else:
        poison = [torch.iinfo(x.dtype).max, 0, torch.iinfo(x.dtype).min, 1, 0]
    count = math.prod(shape)
    padded = torch.tensor(poison, dtype=x.dtype).repeat(count // len(poison) + 1)[:count].view(shape)
    padded[_corner(x.shape)] = x
    return padded


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _tensor_at(address: int, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    if address == 0 or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
