"""Helpers that examine ONNX graphs, and convert their dtypes and arrays to and from PyTorch's."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from trtcore._base.dtypes import dtype_name, raw_bytes

T = ir.DataType

_INTEGERS = (T.BOOL, T.UINT8, T.INT8, T.UINT16, T.INT16, T.UINT32, T.INT32, T.UINT64, T.INT64)
_FLOATS = (T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE, T.FLOAT8E4M3FN, T.FLOAT8E5M2)
TORCH_DTYPES = {each: to_torch_dtype(each) for each in (*_INTEGERS, *_FLOATS)}
ONNX_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
RANDOM_OPS = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def torch_dtype_of(value: ir.Value) -> torch.dtype | None:
    """Returns a value's PyTorch dtype, or None for a sequence, an optional, strings or packed numbers."""
    return TORCH_DTYPES.get(value.type.dtype) if isinstance(value.type, ir.TensorType) else None


def type_name(value: ir.Value) -> str:
    if (dtype := torch_dtype_of(value)) is not None:
        return dtype_name(dtype)
    if isinstance(value.type, ir.TensorType):
        return value.type.dtype.name.lower()
    return "an unknown type" if value.type is None else type(value.type).__name__.removesuffix("Type").lower()


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return raw_bytes(tensor).view(ONNX_DTYPES[tensor.dtype].numpy()).reshape(tensor.shape)


def to_torch(array: np.ndarray) -> torch.Tensor:
    dtype = TORCH_DTYPES[T.from_numpy(array.dtype)]
    if array.size == 0:
        return torch.zeros(array.shape, dtype=dtype, device="cpu")
    return (
        torch.from_numpy(np.require(array.reshape(-1), requirements=["C", "W"]).view(np.uint8))
        .view(dtype)
        .view(array.shape)
    )


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def within(node: ir.Node) -> Iterator[ir.Node]:
    """Yields the node, and every node in its branches and loop bodies."""
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def operands(node: ir.Node) -> list[ir.Value]:
    """Returns the values of the node's own graph that the node or its subgraphs read."""
    read = (value for each in within(node) for value in each.inputs if value is not None)
    return list(dict.fromkeys(value for value in read if value.graph is node.graph))


def results(node: ir.Node) -> list[ir.Value]:
    """Returns the node's outputs that another node reads or that the graph returns."""
    return [value for value in node.outputs if value.uses() or value.is_graph_output()]


def is_random(node: ir.Node) -> bool:
    def draws(each: ir.Node) -> bool:
        if each.op_type != "Dropout" or len(each.inputs) < 3 or (training := each.inputs[2]) is None:
            return each.op_type in RANDOM_OPS
        return training.const_value is None or bool(training.const_value.numpy())

    return any(map(draws, within(node)))
