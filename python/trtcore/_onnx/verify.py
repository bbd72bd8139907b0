"""Compares a compiled ONNX model with ONNX Runtime on the model as it came."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
import torch

from trtcore._accuracy import Bounds, error_of, require_dtype
from trtcore._capture.space import Point, ShapeSpace
from trtcore._dtypes import raw_bytes
from trtcore._errors import AccuracyError, InputError, warn
from trtcore._module import CompiledModule
from trtcore._onnx.graphs import TORCH_DTYPES, downstream, is_random, to_torch
from trtcore._onnx.session import Session
from trtcore._onnx.storage import network_of

_NOISY_RUNS = 4
# These round floats to bytes, where a near tie may go either way.
_ROUNDING = ("DynamicQuantizeLinear", "QLinear", "QuantizeLinear", "Resize")


class Original:
    def __init__(self, model: ir.Model, space: ShapeSpace) -> None:
        self._space = space
        self._network = network_of(model.graph, model.ir_version, functions=list(model.functions.values()))
        self._names = [str(value.name) for value in model.graph.outputs]
        random = downstream(model.graph, filter(is_random, model.graph))
        self._is_random = [value.producer() in random for value in model.graph.outputs]
        rounded = downstream(model.graph, [node for node in model.graph if node.op_type.startswith(_ROUNDING)])
        self._is_rounded = [value.producer() in rounded for value in model.graph.outputs]

    @functools.cached_property
    def session(self) -> Session:
        return Session(self._network)

    def trials(self) -> list[Point]:
        """The optimal sizes, the smallest, the largest and odd ones."""
        symbols = self._space.symbols
        points = [
            *self._space.optimal_points(),
            {each.name: each.low for each in symbols},
            {each.name: each.high for each in symbols},
            {each.name: min((each.low + each.optimal[0]) // 2 | 1, each.high) for each in symbols},
        ]
        return [point for index, point in enumerate(points) if point not in points[:index]]

    def verify(
        self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds, required: bool = True
    ) -> None:
        try:
            expected = self.session.run(tensors)
        except InputError as refusal:
            if required:
                raise InputError(f"{refusal}. Pass real example inputs, or verify=False.") from None
            warn(f"verify skips sizes in the range that ONNX Runtime refuses: {refusal}")
            return
        returned = fast(*(tensor.to(fast.device) for tensor in tensors))
        for index, (name, want) in enumerate(zip(self._names, expected, strict=True)):
            got = (returned[name] if isinstance(returned, dict) else returned).cpu()
            require_dtype(f"output '{name}'", got, want)
            noise = functools.partial(self._noise, tensors, index, want, bounds)
            if self._is_random[index] or (self._is_rounded[index] and _within_one(got, want)):
                continue
            if objection := bounds.objection(got, want, noise):
                shapes = [tuple(each.shape) for each in tensors]
                error = AccuracyError(
                    f"for input shapes {shapes}, output '{name}' differs from ONNX Runtime's: {objection}"
                )
                error.inputs = tensors
                raise error

    def _noise(
        self, tensors: Sequence[torch.Tensor], index: int, quiet: torch.Tensor, bounds: Bounds
    ) -> Iterator[float]:
        """How far a result moves when the inputs and the weights are rounded otherwise."""
        initializers = onnx.load_from_string(self._network.model).graph.initializer
        dtypes = {
            each.external_data[0].value: ir.DataType(each.data_type) for each in initializers if each.external_data
        }
        floats = {
            name: dtype
            for name, dtype in dtypes.items()
            if dtype in TORCH_DTYPES and dtype.is_floating_point() and dtype.bitwidth > 8
        }
        for seed in range(_NOISY_RUNS):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                weights = self._network.weights | {
                    name: raw_bytes(bounds.disturbed(to_torch(self._network.weights[name].view(dtype.numpy()))))
                    for name, dtype in floats.items()
                }
                inputs = [bounds.disturbed(tensor) for tensor in tensors]
            try:
                yield error_of(Session(dataclasses.replace(self._network, weights=weights)).run(inputs)[index], quiet)
            except InputError:  # an input may be a scale or a count
                continue


def _within_one(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Whether bytes differ by one step at most, and half of them not at all."""
    if want.dtype not in (torch.uint8, torch.int8) or got.shape != want.shape:
        return False
    return bool(((got.int() - want.int()).abs() <= 1).all()) and error_of(got, want) < 0.5
