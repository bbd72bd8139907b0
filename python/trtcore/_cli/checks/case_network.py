"""`CaseNetwork`, a network that is written layer by layer, with inputs to run it on."""

import itertools
from typing import Any

import numpy as np
import torch

from trtcore._base import _C
from trtcore._base.cache import Cache
from trtcore._base.dtypes import dtype_name, raw_bytes
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.building import BuildSettings
from trtcore._engines.network import ABSENT, Layer, Network, Port
from trtcore._engines.plan import make_plan
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.operators import execute
from trtcore._spec.options import locate
from trtcore._spec.signature import located


class CaseNetwork:
    """A network written layer by layer. A tensor operand becomes an input, and an int names an earlier result."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.weights: dict[str, np.ndarray] = {}
        self.inputs: dict[int, torch.Tensor] = {}
        # The tensor and dtype of each output, by a label that says what computed it.
        self.results: dict[str, tuple[int, str]] = {}
        self._ids = itertools.count()

    def inner(self, kind: str, *operands: Any, dtype: Any = None, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a layer, and returns its result or a list of several."""
        dtype = dtype or next(each.dtype for each in operands if isinstance(each, torch.Tensor))
        ids = [next(self._ids) for _ in range(outputs)]
        self.layers.append(Layer(kind, [*map(self._id, operands)], ids, dtype_name(dtype), attributes, kind))
        return ids[0] if outputs == 1 else ids

    def add(self, kind: str, *operands: Any, **attributes: Any) -> None:
        """Adds a layer whose result is an output."""
        self.show(self.inner(kind, *operands, **attributes), self.layers[-1].dtype)

    def show(self, tensor: int, dtype: str) -> None:
        layer = self.layers[-1]
        label = f"{len(self.results)} {layer.kind} {layer.attributes}"
        self.results[label] = self.inner("identity", tensor, dtype=getattr(torch, dtype)), dtype

    def constant(self, values: Any) -> int:
        values, name = torch.as_tensor(values), str(len(self.weights))
        self.weights[name] = raw_bytes(values)
        return self.inner("constant", dtype=values.dtype, shape=list(values.shape), weights=name)

    def _id(self, operand: Any) -> int:
        if not isinstance(operand, torch.Tensor):
            return ABSENT if operand is None else operand
        known = next((tensor for tensor, value in self.inputs.items() if value is operand), None)
        self.inputs[tensor := next(self._ids) if known is None else known] = operand
        return tensor

    def network(self) -> Network:
        inputs = [
            Port(tensor, f"in{tensor}", dtype_name(x.dtype), [*x.shape], [[*x.shape]], [*x.shape])
            for tensor, x in self.inputs.items()
        ]
        outputs = [Port(tensor, f"out{tensor}", dtype, [], [], []) for tensor, dtype in self.results.values()]
        return Network(self.layers, inputs, outputs, self.weights)

    def expected(self) -> list[torch.Tensor]:
        """The results as the reference executor's interpreter computes them."""
        return run_network(self.network(), list(self.inputs.values()))

    def run(self) -> list[torch.Tensor]:
        """Builds an engine, and returns its results, which come from the reference executor if there is no GPU."""
        network, location = self.network(), locate(None, "auto")
        signature = _C.Signature(
            [_C.Binding(port.name, port.dtype, port.largest) for port in network.inputs],
            [_C.Binding(x.name, x.dtype, [*y.shape]) for x, y in zip(network.outputs, self.expected(), strict=True)],
        )
        tensorrt, device = _tensorrt.find(location.device), location.device
        plan = make_plan(tensorrt, network, BuildSettings(tensorrt.default_target(device)), device, Cache(None))
        inputs = [each.to(device) for each in self.inputs.values()]
        return [each.cpu() for each in execute(plan.pack(Cache(None)), located(signature, location).text(), inputs, [])]
