"""Computes the expected results for the probe of an engine whose network is ONNX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir
import torch

from trtcore._base.accuracy import TF32_ROUNDING, Bounds
from trtcore._base.errors import UnsupportedError
from trtcore._engines.network import OnnxNetwork
from trtcore._engines.onnx.dependence import delicate_values, from_data, is_product
from trtcore._engines.onnx.graphs import T, is_random, operands, torch_dtype_of
from trtcore._runtime.drivers.onnx_runtime import Session

_TINY = {T.FLOAT: 1e-36, T.FLOAT16: 1e-6, T.BFLOAT16: 1e-36}


def reference_for(
    network: OnnxNetwork, loudness: float
) -> tuple[Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor]], Bounds]:
    """Returns a function that runs the network on the CPU, and the bounds for comparing with its results.

    The function takes the inputs and whether to add noise. `loudness` scales that noise.
    """
    proto = onnx.load_from_string(network.model)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto)
    graph = (model := ir.from_proto(proto)).graph
    delicate = delicate_values(graph)
    if any(map(is_random, graph)) or not delicate.isdisjoint(graph.inputs):
        raise UnsupportedError("made-up inputs do not decide its results")
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    quantizes = any("Quantize" in node.op_type for node in graph)
    bounds = Bounds.of(map(torch_dtype_of, values), "fp8" if quantizes else None)

    @functools.cache
    def session(is_noisy: bool) -> Session:
        if not is_noisy:
            return Session(network, like_engine=True)
        factors = {value for node in graph if is_product(node) for value in operands(node)}
        rounded = (from_data(graph) | factors) - delicate
        for seed, value in enumerate(values, 1):
            if value in rounded and isinstance(value.type, ir.TensorType) and value.dtype in _TINY:
                rounding = max(Bounds.of([torch_dtype_of(value)]).rounding, TF32_ROUNDING * (value in factors))
                _add_noise(graph, value, loudness * rounding, seed)
        return Session(dataclasses.replace(network, model=ir.to_proto(model).SerializeToString()), like_engine=True)

    return lambda tensors, is_noisy: session(is_noisy).run(tensors), bounds


def _add_noise(graph: ir.Graph, value: ir.Value, rounding: float, seed: int) -> None:
    """Has each run multiply a value by random factors within a few roundings of 1."""
    uses, producer, dtype = list(value.uses()), value.producer(), T(value.dtype or 0)
    wide = ir.node("Cast", [value], {"to": int(T.FLOAT)})
    spread = {"mean": 1.0, "scale": 2 * rounding, "seed": float(seed), "dtype": int(T.FLOAT)}
    factor = ir.node("RandomNormalLike", wide.outputs, spread)
    moved = ir.node("Mul", [*wide.outputs, *factor.outputs])
    nodes = [wide, factor, moved]
    if any(user.op_type == "TopK" for user, _ in uses):  # zeros move too, so that ties among them break either way
        nodes.append(ir.node("RandomNormalLike", wide.outputs, spread | {"mean": 0.0, "scale": _TINY[dtype]}))
        nodes.append(ir.node("Add", [*moved.outputs, *nodes[-1].outputs]))
    nodes.append(narrow := ir.node("Cast", nodes[-1].outputs, {"to": int(dtype)}))
    for step, node in enumerate(nodes):
        node.name = node.outputs[0].name = f"trtcore_noise_{seed}_{step}"
    narrow.outputs[0].type = value.type
    if producer is None:
        graph.insert_before(graph[0], nodes)
    else:
        graph.insert_after(producer, nodes)
    for user, index in uses:
        user.replace_input_with(index, narrow.outputs[0])
