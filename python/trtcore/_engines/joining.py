"""Joins networks of fixed shapes into one in which they lie side by side, and share no tensor."""

import dataclasses
from collections.abc import Iterable, Iterator

from trtcore._engines.network import ABSENT, Layer, Network, Port


def side_by_side(networks: Iterable[Network]) -> Network:
    """Returns a network with the inputs and the results of all these, in their order."""
    joined, first = Network([], [], [], {}), 0
    for number, network in enumerate(networks):
        prefix = f"{number}:"
        joined.layers.extend(_moved(layer, first, prefix) for layer in network.layers)
        joined.inputs.extend(_moved_ports(network.inputs, first, prefix))
        joined.outputs.extend(_moved_ports(network.outputs, first, prefix))
        joined.weights.update({prefix + name: data for name, data in network.weights.items()})
        tensors = [port.tensor for port in network.inputs] + [x for layer in network.layers for x in layer.outputs]
        first += 1 + max(tensors, default=0)
    return joined


def _moved(layer: Layer, first: int, prefix: str) -> Layer:
    inputs, outputs = ([x if x == ABSENT else first + x for x in side] for side in (layer.inputs, layer.outputs))
    attributes = {key: prefix + value if key == "weights" else value for key, value in layer.attributes.items()}
    return dataclasses.replace(layer, inputs=inputs, outputs=outputs, attributes=attributes)


def _moved_ports(ports: Iterable[Port], first: int, prefix: str) -> Iterator[Port]:
    return (dataclasses.replace(port, tensor=first + port.tensor, name=prefix + port.name) for port in ports)
