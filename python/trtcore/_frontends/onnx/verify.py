"""Verifies a compiled ONNX model by comparing it with ONNX Runtime on the unchanged model."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from trtcore._base.accuracy import TF32_ROUNDING, Bounds, Comparison, Results, error_of, first_objection, require_dtype
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import AccuracyError, InputError, UnsupportedError, warn
from trtcore._base.progress import Step, log
from trtcore._compiler.variations import check_varied
from trtcore._engines.onnx.dependence import Dependence
from trtcore._engines.onnx.graphs import results, torch_dtype_of
from trtcore._engines.onnx.noise import add_noise
from trtcore._engines.onnx.storage import network_of, typed
from trtcore._runtime.drivers.onnx_runtime import Session, joined
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.report import Report
from trtcore._spec.space import Point, ShapeSpace

_NOISY_RUNS = 12
# ONNX's random numbers cannot be repeated, so a result may differ by this many times as much as two runs do.
_CHANCE = 32


class Original:
    """An ONNX model as the user gave it, run by ONNX Runtime."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names = [str(value.name) for value in model.graph.outputs]

    @functools.cached_property
    def session(self) -> Session:
        return Session(network_of(self._model.graph, self._model.ir_version))

    @functools.cached_property
    def runs(self) -> bool:
        """Whether ONNX Runtime, or ONNX's reference implementation, has all the model's operators."""
        try:
            return self.session is not None
        except UnsupportedError as reason:
            log.info("Verification compares with the translated model: %s", reason)
            return False

    def takes(self, tensors: Sequence[torch.Tensor]) -> bool:
        with contextlib.suppress(InputError):
            return self.runs and self.session.run(tensors) is not None
        return False

    @functools.cached_property
    def _dependence(self) -> Dependence:
        return Dependence(typed(self._model).graph)

    def verify_all(
        self,
        fast: CompiledModule,
        space: ShapeSpace,
        points: Sequence[Point],
        samples: Sequence[Sequence[torch.Tensor]],
        bounds: Bounds,
        step: Step,
    ) -> None:
        """Verifies a module on the examples at these points, and on the user's own calls."""
        optima = space.optimal_points()
        for point in points:
            step(f"Verifying for shapes {space.shapes(point)}")
            # The largest sizes of a range are slow, and other values there show few faults that smaller sizes miss.
            thorough = math.prod(point.values()) <= math.prod(optima[0].values())
            self._verify(fast, space.examples(point, torch.device("cpu")), bounds, point in optima, thorough)
        for tensors in samples:
            self._verify(fast, tensors, bounds, True, True)

    def _verify(
        self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds, required: bool, thorough: bool
    ) -> None:
        """Raises AccuracyError if `fast` and the model differ by more than rounding, on these or on varied inputs.

        If ONNX Runtime refuses the inputs, that is an InputError when `required`, and otherwise a warning.
        """
        try:
            expected = self.session.run(tensors)
        except InputError as refusal:
            if required:
                raise InputError(f"{refusal}. Pass real example inputs, or verify=False.") from None
            warn(f"verify skips sizes in the range that ONNX Runtime refuses: {refusal}")
            return

        def compare(given: Sequence[torch.Tensor], varied: bool) -> Sequence[torch.Tensor]:
            return self._compare(fast, given, self.session.run(given) if varied else expected, bounds, varied)

        is_lowered = bool(fast.report.precision or fast.report.quantize)
        check_varied(compare, tensors, self._dependence.delicate_inputs(), thorough=thorough, calibrated=is_lowered)

    def verify_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        """Compares `fast` with the model on this one call, without varying the inputs."""
        self._compare(fast, tensors, self.session.run(tensors), bounds, False)

    def pairs(self, results: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[tuple[Any, Any]]:
        """Returns each of a call's results that does not depend on random numbers, with the model's."""
        found = zip(self._dependence.graph.outputs, results, self.session.run(tensors), strict=False)
        return [(got, want) for value, got, want in found if value not in self._dependence.random]

    def intermediates(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[ir.Node, torch.Tensor]]:
        """Yields the results of the model's nodes in order, but for those that depend on random numbers."""
        graph = typed(self._model).graph
        random, nodes = Dependence(graph).random, dict(zip(graph, self._model.graph, strict=True))
        values = {x: nodes[node] for node in graph for x in results(node) if torch_dtype_of(x) and x not in random}
        graph.outputs[:] = values
        return zip(values.values(), Session(network_of(graph, self._model.ir_version)).run(tensors), strict=True)

    def _compare(
        self,
        fast: CompiledModule,
        tensors: Sequence[torch.Tensor],
        expected: Sequence[torch.Tensor],
        bounds: Bounds,
        varied: bool,
    ) -> Sequence[torch.Tensor]:
        args, kwargs = contents_of(fast).form.unflatten(tensor.to(fast.device) for tensor in tensors)
        returned, comparisons = fast(*args, **kwargs), {}
        bounds, known = dataclasses.replace(bounds, strict=bounds.strict and not varied), self._dependence
        again = expected if known.random.isdisjoint(known.graph.outputs) else self.session.run(tensors)
        for name, value, want, other in zip(self._names, known.graph.outputs, expected, again, strict=True):
            got = joined(returned[name] if isinstance(returned, dict) else returned).cpu()
            require_dtype(f"output '{name}'", got, want)
            if value in known.random and not (_spreads(want, other) and got.shape == want.shape):
                continue
            if not (value in known.rounded and _within_one(got, want)):
                own = _bounds_of(value, known, bounds, fast.report)
                own = dataclasses.replace(own, strict=own.strict and value not in known.random)
                comparisons[name] = Comparison(got, want, own, varied)
        noise = functools.partial(self._noise, tensors, expected, bounds, fast.report)
        if found := first_objection(comparisons, noise):
            shapes = [tuple(each.shape) for each in tensors]
            raise AccuracyError(
                f"for input shapes {shapes}, output '{found[0]}' differs from ONNX Runtime's: {found[1]}"
            )
        return expected

    def _noise(
        self, tensors: Sequence[torch.Tensor], quiet: Sequence[torch.Tensor], bounds: Bounds, report: Report
    ) -> Iterator[tuple[Results, Results]]:
        """Yields results of runs with added noise, each paired with the results without noise.

        They show what rounding alone can do: near-ties flip, and cancellation amplifies errors.
        """
        model = typed(self._model)
        known = Dependence(model.graph)
        roundings = {
            value: max(_bounds_of(value, known, bounds, report).rounding, TF32_ROUNDING * (value in known.factors))
            for value in known.data()
        }
        add_noise(model.graph, roundings)
        try:
            session = Session(network_of(model.graph, model.ir_version))
        except UnsupportedError:
            return
        for _ in range(_NOISY_RUNS):
            try:
                noisy = session.run(tensors)
            except InputError:  # the noise has moved a value beyond what the model accepts
                continue
            for at, value in enumerate(model.graph.outputs):
                if value in known.random and _spreads(quiet[at], noisy[at]):
                    noisy[at] = quiet[at].float().lerp(noisy[at].float(), _CHANCE)
            yield dict(zip(self._names, noisy, strict=True)), dict(zip(self._names, quiet, strict=True))


def _bounds_of(value: ir.Value, known: Dependence, bounds: Bounds, report: Report) -> Bounds:
    if value in known.untyped:
        return bounds
    dtypes = known.dtypes_of(value)
    if value not in known.lowerable and value not in known.factors:
        return bounds.narrowed(dtypes, None)
    return bounds.narrowed([*dtypes, torch_dtype(report.precision or "float32")], report.quantize)


def _spreads(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Returns whether two runs differ in most elements. If they do not, a few runs cannot measure the spread."""
    return one.is_floating_point() and one.shape == other.shape and bool(2 * (one != other).sum() > one.numel())


def _within_one(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Returns whether 8-bit integer results differ by at most 1, and at least half of them not at all."""
    if want.dtype not in (torch.uint8, torch.int8) or got.shape != want.shape:
        return False
    return bool(((got.int() - want.int()).abs() <= 1).all()) and error_of(got, want) < 0.5
