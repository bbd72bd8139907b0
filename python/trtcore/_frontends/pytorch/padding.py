"""Decides which engines the C++ core pads, and describes the outcome for the report."""

from trtcore._base import _C
from trtcore._base.errors import UnsupportedError, restoring
from trtcore._base.sizes import evaluate
from trtcore._engines.network import Network
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._spec.report import Padding


def size_bindings(network: _C.Network) -> list[_C.Binding]:
    return [_C.Binding(f"%size:{name}", "int32", [name]) for name in network.size_inputs]


def with_padding(
    converted: _C.Network, signature: _C.Signature, call: _C.Signature, core_graph: CoreGraph
) -> tuple[Network, _C.Signature, str]:
    """Returns an engine's network and signature, padded if its shapes change, and the reason if it cannot be.

    `call` is the signature of the whole call.
    """
    original = Network.of(converted, signature)
    if not original.outputs or not _changing(signature):
        return original, signature, ""
    if signature.specialized:
        return original, signature, "specialize=True asks for exact shapes"
    if core_graph.variant.capture.mutated:
        return original, signature, "the model changes a buffer or an input in place"
    try:
        with restoring():
            network, padded = _C.pad(converted, signature, call, core_graph.limits)
    except UnsupportedError as reason:
        return original, signature, str(reason)
    padded = padded.replace(size_inputs=size_bindings(network))
    return Network.of(network, padded, original), padded, ""


def padding_entries(signature: _C.Signature, reason: str, engine: int) -> list[Padding]:
    """Returns what the report says of an engine's padding, which is nothing if its shapes are fixed."""
    if signature.padding is None:
        return [Padding(engine, [], reason)] if reason else []
    changing, (cost, _) = _changing(signature), signature.padding
    buckets = sorted(signature.optimal, key=lambda bucket: evaluate(cost, bucket))
    shapes = [{x.name: [evaluate(size, bucket) for size in x.shape] for x in changing} for bucket in buckets]
    return [Padding(engine, shapes, "")]


def _changing(signature: _C.Signature) -> list[_C.Binding]:
    """Returns the engine's inputs whose shapes change."""
    inputs = [each for each in (*signature.inputs, *signature.size_inputs) if each.bound]
    ranges = [_C.shape_range(each.shape, signature.symbols) for each in inputs]
    return [each for each, shapes in zip(inputs, ranges, strict=True) if shapes.smallest != shapes.largest]
