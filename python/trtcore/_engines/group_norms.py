"""Finds the group norms for which an engine lacks a kernel on some GPUs, and writes them in another way.

TensorRT-RTX 1.6.1 builds the kernel of a large group norm whose channels are not last once for each GPU that it lists,
and the engine then fails to load on any other, such as an H100. The layout is TensorRT's choice, so only the built
engine shows which norms those are.
"""

import functools
import operator
import re
from collections.abc import Callable, Sequence

import numpy as np

from trtcore._engines.layers import layer_name
from trtcore._engines.network import Network
from trtcore._engines.sketch import Value
from trtcore._engines.substitutes import Substitute

# An engine describes each of its kernels in a line of text.
_KERNEL = re.compile(rb'kernel_kind=27 [^\n]*? layers="([^"]*)"')


def without_kernel_for_all_gpus(network: Network, engine: np.ndarray, known: Sequence[Substitute]) -> list[Substitute]:
    """Returns substitutes for the norms of a network that have such a kernel in its engine, besides the `known`."""
    norms = {layer_name(x, index): x for index, x in enumerate(network.layers) if x.kind in _WRITERS}
    norms = {name: x for name, x in norms.items() if not any(each.applies(x) for each in known)}
    if not norms:
        return []
    names = {name for found in _KERNEL.findall(engine.data) for name in re.findall(r"\w+", found.decode())}
    return [
        Substitute("", x.kind, _WRITERS[x.kind], functools.partial(operator.is_, x))
        for name, x in norms.items()
        if name in names
    ]


def _standardized(x: Value, axes: list[int], epsilon: float) -> Value:
    def mean(y: Value) -> Value:
        return y.then("reduce", operation="AVG", axes=axes, keep=True)

    centred = (wide := x.to("float32")) - mean(wide)
    return centred.elementwise("DIV", (mean(centred * centred) + epsilon).unary("SQRT"))


def _normalization(x: Value, scale: Value, bias: Value, *, axes: list[int], epsilon: float) -> Value:
    return (_standardized(x, axes, epsilon) * scale.to("float32") + bias.to("float32")).to(x.dtype)


def _group_normalization(x: Value, scale: Value, bias: Value, *, groups: int, epsilon: float) -> Value:
    normal = _standardized(x.reshape(x.sizes(0), groups, -1), [2], epsilon).reshape_as(x)
    return (normal * scale.to("float32") + bias.to("float32")).to(x.dtype)


_WRITERS: dict[str, Callable[..., Value]] = {
    "normalization": _normalization,
    "group_normalization": _group_normalization,
}
