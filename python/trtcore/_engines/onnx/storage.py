"""Turns ONNX graphs into networks, which keep their weights outside a small proto."""

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from trtcore._engines.network import OnnxNetwork, Port

# Shapes, axes and the like stay in the proto, where shape inference can read them.
_MOST_INLINE_BYTES = 1024


def skeleton(graph: ir.Graph, ir_version: int) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Returns the graph as a proto whose large initializers are external data, and those tensors by location."""
    tensors: dict[str, ir.TensorProtocol] = {}
    moved = []
    for each in (graph, *graph.subgraphs()):
        for value in each.initializers.values():
            tensor = value.const_value
            assert tensor is not None
            if tensor.dtype != ir.DataType.STRING and tensor.nbytes > _MOST_INLINE_BYTES:
                location = str(len(tensors))
                tensors[location] = tensor
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
                )
                moved.append((value, tensor))
    try:
        return ir.to_proto(ir.Model(graph, ir_version=ir_version)), tensors
    finally:
        for value, tensor in moved:
            value.const_value = tensor


def embodied(proto: onnx.ModelProto, tensors: dict[str, ir.TensorProtocol]) -> ir.Model:
    """Rebuilds a model from the proto and the tensors that `skeleton` returned."""
    model = ir.from_proto(proto)
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = tensors[str(value.const_value.location)]
    return model


def typed(model: ir.Model) -> ir.Model:
    """Returns a copy of the model whose values have their types, as far as ONNX can infer them."""
    proto, tensors = skeleton(model.graph, model.ir_version)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto)
    return embodied(proto, tensors)


def network_of(
    graph: ir.Graph,
    ir_version: int,
    inputs: Sequence[Port] = (),
    outputs: Sequence[Port] = (),
) -> OnnxNetwork:
    proto, tensors = skeleton(graph, ir_version)
    weights = {location: _bytes_of(tensor) for location, tensor in tensors.items()}
    return OnnxNetwork(proto.SerializeToString(), list(inputs), list(outputs), weights)


def _bytes_of(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
