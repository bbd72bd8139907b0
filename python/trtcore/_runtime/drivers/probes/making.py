"""Makes the trials of a probe by running a network on the reference executor. It never sees the user's examples."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base.accuracy import TF32_ROUNDING, Bounds, disturbed
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import UnsupportedError
from trtcore._base.onnx_extra import require_onnx
from trtcore._base.progress import log
from trtcore._engines.network import Layer, Network, OnnxNetwork
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.drivers.probes.calls import FILLINGS, Call, Slot
from trtcore._spec.signature import FLAG

# The most multiplications that one call may cost the CPU.
MOST_WORK = 1 << 40
# The first bucket gets that much, and each of the others only this share of it.
_FURTHER_BUCKET_DIVISOR = 64
# The reference executor holds all the scores of an attention at once.
_MOST_SCORES = 1 << 28
# A probe keeps one noisy run where verification makes many, so its noise is this many times as strong.
_LOUDNESS = 2
# TensorRT may accumulate a float16 matrix multiplication in float16, and a partial sum may exceed the total.
_LARGEST_HALF_SUM = 2048
_PRODUCTS = ("matmul", "convolution", "deconvolution", "attention")
_MOVEMENTS = ("concat", "constant", "gather", "identity", "permute", "reshape", "select", "slice")

# Returns a network's results for these inputs, with noise if the flag is set.
_Reference = Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor]]


class _TooMuchWork(Exception):
    """Raised when a call would take the CPU too long, or need too much memory."""


def make_trial(network: Network | OnnxNetwork, number: int, most_work: int = MOST_WORK) -> list[Call]:
    """Returns the trial with this number: a call for each of the optimal shapes that can be checked.

    Every trial but the first also holds the results of a run with noise.
    """
    try:
        reference, bounds = (
            _onnx_reference(network) if isinstance(network, OnnxNetwork) else _reference(network, most_work)
        )
    except UnsupportedError as reason:
        log.info("An engine gets no probe: %s", reason)
        return []
    calls, optima = [], range(len(network.inputs[0].optimal) if network.inputs else 1)
    others, smallest = reference, None
    if isinstance(network, Network) and network.true_sizes:
        others, _ = _reference(network, most_work // _FURTHER_BUCKET_DIVISOR)
        if network.only_buckets:
            smallest = min(optima, key=lambda at: math.prod(each.optimal[at] for each in network.true_sizes))
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        for optimum in optima:
            calls += _call(network, others if optimum else reference, bounds, optimum, number)
        is_range = any(each.smallest != each.largest for each in network.inputs)
        if not calls and most_work == MOST_WORK and is_range and smallest != 0:
            calls += _call(network, reference, bounds, smallest, number)
    return calls


def _call(
    network: Network | OnnxNetwork, reference: _Reference, bounds: Bounds, optimum: int | None, seed: int
) -> list[Call]:
    """Returns a list of at most one call for these shapes.

    It uses the first filling whose results are mostly not NaN, or else the first that the network accepts.
    """
    names, found = [each.name for each in network.outputs], list[Call]()
    inputs = [Slot(x.name, x.dtype, x.smallest if optimum is None else x.optimal[optimum]) for x in network.inputs]
    if isinstance(network, Network) and network.true_sizes:
        sizes = [each.smallest if optimum is None else each.optimal[optimum] for each in network.true_sizes]
        inputs[-1] = dataclasses.replace(inputs[-1], values=sizes)
    for filling in FILLINGS:
        call = Call(optimum, seed, filling, inputs)
        try:
            results = reference(tensors := call.tensors(), False)
            if names[-1] == FLAG.name and results[-1] > 0:
                continue
            noisy = reference(tensors, True) if seed else None
        except _TooMuchWork:
            log.info("The shapes %s are too large to probe an engine with", [each.shape for each in inputs])
            break
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as refusal:
            log.debug("An engine cannot be probed with %s values: %s", filling, refusal)
            continue
        found.append(call.expecting(names, results, noisy, bounds))
        if all(2 * each.float().isnan().sum() <= each.numel() for each in results if each.is_floating_point()):
            return found[-1:]
    return found[:1]


def _reference(network: Network, most_work: int) -> tuple[_Reference, Bounds]:
    rounds = any(layer.kind in ("round_to_float8", "round_to_int8") for layer in network.layers)
    bounds = Bounds.of((torch_dtype(layer.dtype) for layer in network.layers), "fp8" if rounds else None)
    varying = {port.tensor for port in network.inputs}
    for layer in network.layers:
        if layer.kind != "shape" and not varying.isdisjoint(layer.inputs):
            varying.update(layer.outputs)

    def run(tensors: Sequence[torch.Tensor], is_noisy: bool) -> Sequence[torch.Tensor]:
        work, generator = 0.0, torch.Generator().manual_seed(0)

        def watch(layer: Layer, inputs: list[Any], compute: Callable[[list[Any]], list[torch.Tensor]]) -> Any:
            nonlocal work
            if (work := work + _work_of(layer, inputs)) > most_work:
                raise _TooMuchWork
            is_product, moves = layer.kind in _PRODUCTS, is_noisy and layer.outputs[0] in varying
            if moves:
                inputs = _in_another_order(layer, inputs)
            if moves and is_product:
                at = int(layer.inputs[0] not in varying)
                inputs[at] = disturbed(inputs[at], _LOUDNESS * TF32_ROUNDING, generator)
            first, *others = compute(inputs)
            if is_product and first.dtype == torch.float16 and first.numel() and first.abs().max() > _LARGEST_HALF_SUM:
                raise OverflowError(f"{layer.origin} comes near the end of float16")
            if moves and first.is_floating_point() and layer.kind not in _MOVEMENTS and not _counts(first):
                first = disturbed(first, _LOUDNESS * Bounds.of([first.dtype]).rounding, generator)
            return [first, *others]

        return run_network(network, tensors, watch)

    return run, bounds


def _work_of(layer: Layer, inputs: list[Any]) -> float:
    if layer.kind not in _PRODUCTS:
        return 0
    first, second = inputs[:2]
    if layer.kind == "attention":
        scores = math.prod(first.shape[:-1]) * second.shape[-2]
        return math.inf if scores > _MOST_SCORES else 2 * scores * first.shape[-1]
    if layer.kind == "matmul":
        return first.numel() * second.shape[-2 if layer.attributes["transpose_b"] else -1]
    return first.numel() * second.numel() / (first.shape[1] * math.prod(layer.attributes["stride"]))


def _in_another_order(layer: Layer, inputs: list[Any]) -> list[Any]:
    """Returns a layer's inputs, with the writes of a scatter reversed.

    Of two writes to one element either may win on a GPU, so the noisy run lets the other one win.
    """
    if layer.kind == "scatter_elements":
        return [inputs[0], *(each.flip(layer.attributes["axis"]) for each in inputs[1:])]
    if layer.kind == "scatter_nd":
        return [inputs[0], *(each.flip(tuple(range(inputs[1].dim() - 1))) for each in inputs[1:])]
    return list(inputs)


def _counts(tensor: torch.Tensor) -> bool:
    """Says whether a float tensor seems to hold whole numbers, such as positions, which are computed exactly."""
    some = tensor.reshape(-1)[:: tensor.numel() // 1021 + 1].float()
    return torch.equal(some, some.round())


def _onnx_reference(network: OnnxNetwork) -> tuple[_Reference, Bounds]:
    require_onnx()
    from trtcore._runtime.drivers.probes.onnx_trials import reference_for

    return reference_for(network, _LOUDNESS)
