"""Turns ONNX models into networks, which keep their weights outside a small proto."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtcore._engines.network import OnnxNetwork, Port

# Shapes, axes and the like stay in the proto, where shape inference can read them.
_MOST_INLINE_BYTES = 1024


def network_of(model: ir.Model, inputs: Sequence[Port] = (), outputs: Sequence[Port] = ()) -> OnnxNetwork:
    """Returns the model with its large initializers as external data. The model is not changed."""
    copy, weights = model.clone(), dict[str, np.ndarray]()
    for value in (value for graph in copy.graphs() for value in graph.initializers.values()):
        tensor = value.const_value
        assert tensor is not None
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes > _MOST_INLINE_BYTES:
            weights[location := str(len(weights))] = _bytes_of(tensor)
            value.const_value = ir.ExternalTensor(
                location, 0, tensor.nbytes, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=str(value.name)
            )
    return OnnxNetwork(ir.to_proto(copy).SerializeToString(), list(inputs), list(outputs), weights)


def _bytes_of(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)
