"""Runs a network on the CPU layer by layer, for the reference executor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base.dtypes import torch_dtype
from trtcore._engines.network import ABSENT, Layer, Network
from trtcore._runtime.drivers import reference_layers as layers

_HALF_TYPES = (torch.float16, torch.bfloat16)

# A hook around each layer. It gets the layer, its inputs and the function that computes it, and returns the results to
# continue with.
Watcher = Callable[[Layer, list[Any], Callable[[list[Any]], list[torch.Tensor]]], list[torch.Tensor]]


def run_network(
    network: Network, inputs: Sequence[torch.Tensor], watch: Watcher = lambda layer, inputs, compute: compute(inputs)
) -> list[torch.Tensor]:
    values: dict[int, Any] = {port.tensor: tensor for port, tensor in zip(network.inputs, inputs, strict=True)}
    values[ABSENT] = None
    last_reader = {tensor: layer for layer in network.layers for tensor in layer.inputs}
    kept = {ABSENT, *(port.tensor for port in network.outputs)}
    remaining = iter(network.layers)
    for layer in remaining:
        group = [layer]
        while layer.kind == "loop" and group[-1].kind != "loop_end":
            group.append(next(remaining))
        if layer.kind == "loop":
            _run_loop(network, group, values, watch)
        else:
            _advance(network, layer, values, watch)
        for tensor in {tensor for each in group for tensor in each.inputs if last_reader[tensor] is each} - kept:
            del values[tensor]
    return [values[port.tensor] for port in network.outputs]


def _advance(network: Network, layer: Layer, values: dict[int, Any], watch: Watcher) -> None:
    results = watch(layer, [values[tensor] for tensor in layer.inputs], functools.partial(_run_layer, network, layer))
    values.update(zip(layer.outputs, results, strict=True))


def _run_loop(network: Network, group: Sequence[Layer], values: dict[int, Any], watch: Watcher) -> None:
    start, *body, end = group
    sequence, count, *states = (values[tensor] for tensor in start.inputs)
    order = -1 if start.attributes["reverse"] else 1
    history = []
    for element in sequence.unbind()[::order][: int(count)]:
        values.update(zip(start.outputs, (element, *states), strict=True))
        for layer in body:
            _advance(network, layer, values, watch)
        states = [values[tensor] for tensor in end.inputs[1:]]
        history.append(states[0])
    values.update(zip(end.outputs, (torch.stack(history[::order]), *states), strict=True))


def _run_layer(network: Network, layer: Layer, inputs: list[Any]) -> list[torch.Tensor]:
    dtype = torch_dtype(layer.dtype)
    if layer.kind == "constant":
        data, shape = network.weights[layer.attributes["weights"]], layer.attributes["shape"]
        return [torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.zeros(shape, dtype=dtype)]
    # A layer of a half type computes in float32 and rounds once.
    widened = [x.float() if x is not None and x.dtype in _HALF_TYPES else x for x in inputs]
    held = (
        {"weights": torch.from_numpy(network.weights[layer.attributes["weights"]])}
        if "weights" in layer.attributes
        else {}
    )
    result = getattr(layers, layer.kind)(*widened, **layer.attributes | held)
    first, *others = result if isinstance(result, tuple) else (result,)
    return [first.to(dtype), *others]
