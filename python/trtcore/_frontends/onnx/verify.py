"""Has verification compare a compiled ONNX model with ONNX Runtime on the unchanged model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import Node

from trtcore._base.accuracy import Results, error_of
from trtcore._base.errors import InputError, UnsupportedError, warn
from trtcore._base.modes import Drawing
from trtcore._base.operators import DRAWS_KEY
from trtcore._base.progress import log
from trtcore._engines.onnx.dependence import delicate_values
from trtcore._engines.onnx.graphs import results, torch_dtype_of
from trtcore._engines.onnx.storage import network_of
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.dependence import downstream
from trtcore._frontends.pytorch.verify import Pair
from trtcore._runtime.drivers.onnx_runtime import Session
from trtcore._spec.structure import describe

# ONNX's random numbers cannot be repeated, so a result may differ by this many times as much as two runs do.
_CHANCE = 32
# These operators round floats to bytes, so a near-tie may go either way.
_ROUNDING = ("DynamicQuantizeLinear", "QLinear", "QuantizeLinear", "Resize")


class _Refusal(InputError):
    """Raised when ONNX Runtime, and not the compiled module, refuses a call."""


class Original:
    """An ONNX model as the user gave it, run by ONNX Runtime."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = [str(value.name) for value in model.graph.outputs]

    @functools.cached_property
    def session(self) -> Session | None:
        """The session, or None unless ONNX Runtime or ONNX's reference implementation has all the operators."""
        try:
            return Session(network_of(self.model))
        except UnsupportedError as reason:
            log.info("Verification compares with the translated model: %s", reason)
            return None

    def __call__(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        assert self.session is not None
        try:
            return dict(zip(self.names, self.session.run(tensors), strict=True))
        except InputError as error:
            raise _Refusal(str(error)) from None

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        with contextlib.suppress(_Refusal):
            return self.session is not None and bool(self(tensors))
        return False

    def steps(self, tensors: Sequence[Tensor]) -> Iterator[tuple[str, ir.Node, Tensor]]:
        """Yields each tensor that the model's nodes give, in order, after its node's name and that node."""
        copy = self.model.clone()
        nodes = zip(copy.graph, self.model.graph, strict=True)
        values = {value: node for twin, node in nodes for value in results(twin) if torch_dtype_of(value)}
        copy.graph.outputs[:] = values
        for node, result in zip(values.values(), Session(network_of(copy)).run(tensors), strict=True):
            yield node.name or "", node, result


class OnnxPair(Pair):
    """A compiled module and ONNX Runtime, which draws its own random numbers and rounds to bytes in its own way.

    Unless the example `is_required`, ONNX Runtime may refuse it, which only gives a warning.
    """

    _whose = "ONNX Runtime's"
    _original: Original

    def __init__(self, *arguments: Any, is_required: bool) -> None:
        super().__init__(*arguments)
        self._is_required = is_required
        self._rounded = downstream(self._capture, lambda node: place_of(node).op.startswith(_ROUNDING))
        # For a model that draws random numbers, its results in a second run of the latest call.
        self._again: Results = {}

    def verify(self) -> None:
        try:
            super().verify()
        except _Refusal as refusal:
            if self._is_required:
                raise InputError(f"{refusal}. Pass real example inputs, or verify=False.") from None
            warn(f"verify skips sizes in the range that ONNX Runtime refuses: {refusal}")
            return
        # The translation can make the module's own draws, unless ONNX Runtime makes some of them.
        if self._random and not any(DRAWS_KEY in node.meta for node in self._random):
            Pair(self._fast, self._graph, self._graph.call, self._tensors, self._bounds).verify()

    def _fixed(self) -> set[int]:
        delicate = delicate_values(graph := self._original.model.graph)
        return {at for at, value in enumerate(graph.inputs) if value in delicate}

    def _call_original(self, tensors: Sequence[Tensor]) -> tuple[dict[str, Tensor], Drawing]:
        self._again = super()._call_original(tensors)[0] if self._random else {}
        return super()._call_original(tensors)

    def _outcomes(self, tensors: Sequence[Tensor], returned: Any, side: int) -> dict[str, Tensor]:
        leaves: list[tuple[str, Any]] = []
        for name in dict.fromkeys(self._original.names):
            describe(returned[name] if isinstance(returned, dict) else returned, f"output '{name}'", leaves)
        return {name: leaf.cpu() for name, leaf in leaves}

    def _is_compared(self, name: str, node: Node, got: Tensor, want: Tensor, by_chance: bool) -> bool:
        if by_chance:
            return got.shape == want.shape and _spreads(want, self._again[name])
        return not (node in self._rounded and _within_one(got, want))

    def _noise(self, tensors: Sequence[Tensor], *others: Any) -> Iterator[tuple[Results, Results]]:
        for rounded in super()._noise(tensors, *others):
            if first := self._again:
                second = super()._call_original(tensors)[0]
                spreading = (name for name in first if _spreads(first[name], second[name]))
                yield {**first, **{x: first[x].float().lerp(second[x].float(), _CHANCE) for x in spreading}}, first
            yield rounded


def _spreads(one: Tensor, other: Tensor) -> bool:
    """Returns whether two runs differ in most elements. If they do not, a few runs cannot measure the spread."""
    return one.is_floating_point() and one.shape == other.shape and bool(2 * (one != other).sum() > one.numel())


def _within_one(got: Tensor, want: Tensor) -> bool:
    """Returns whether 8-bit integer results differ by at most 1, and at least half of them not at all."""
    if want.dtype not in (torch.uint8, torch.int8) or got.shape != want.shape:
        return False
    return bool(((got.int() - want.int()).abs() <= 1).all()) and error_of(got, want) < 0.5
