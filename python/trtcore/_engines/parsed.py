"""Checks a model that TensorRT's own ONNX parser reads, for which trtcore cannot write substitutes."""

from collections.abc import Set
from typing import Any

from trtcore._engines.release import CONVOLUTION_3D, FLOAT32_PRODUCT, FULL_FLOAT32

_PRODUCTS, _CONVOLUTIONS = ("MATRIX_MULTIPLY", "EINSUM"), ("CONVOLUTION", "DECONVOLUTION")
NO_CONVOLUTION_3D = (
    "TensorRT-RTX has no 3-D convolution on Turing GPUs. Classic TensorRT has (TRTCORE_TENSORRT=tensorrt)"
)
_NO_FLOAT32_PRODUCT = (
    "TensorRT-RTX has no float32 matrix multiplication on Turing GPUs. Use float16, or classic TensorRT "
    "(TRTCORE_TENSORRT=tensorrt)"
)
_NO_FULL_FLOAT32 = (
    "tf32=False does not reach a model that TensorRT-RTX's own parser reads. Set NVIDIA_TF32_OVERRIDE=0 before "
    "starting Python"
)


def objection_to(definition: Any, lacks: Set[str]) -> str | None:
    """The reason why a parsed network would not compute what it should, given what TensorRT lacks, or None."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    casts = [(each.get_input(0), each.get_output(0)) for each in layers if each.type.name == "CAST"]
    # With these on every side, a float32 product is a float16 one that sums in float32.
    beside_half = {x.name for pair in casts for x, other in (pair, pair[::-1]) if other.dtype.name == "HALF"}
    for layer in layers:
        kind = layer.type.name
        if kind not in _PRODUCTS + _CONVOLUTIONS:
            continue
        x = layer.get_input(0)
        is_cast = kind == "MATRIX_MULTIPLY" and beside_half >= {
            each.name for each in (x, layer.get_input(1), layer.get_output(0))
        }
        is_float32 = x.dtype.name == "FLOAT" and not is_cast
        if CONVOLUTION_3D in lacks and kind == "CONVOLUTION" and x.shape.__len__() == 5:
            return NO_CONVOLUTION_3D
        if FLOAT32_PRODUCT in lacks and is_float32 and kind in _PRODUCTS:
            return _NO_FLOAT32_PRODUCT
        if FULL_FLOAT32 in lacks and is_float32:
            return _NO_FULL_FLOAT32
    return None


def later_attribute(model: bytes, opset: int) -> str | None:
    """Names an attribute in a ModelProto that its operator gained after an opset. A parser would ignore it."""
    import onnx

    graphs = [onnx.ModelProto.FromString(model).graph]
    for node in (node for graph in graphs for node in graph.node):
        graphs += [each.g for each in node.attribute if each.HasField("g")]
        if not node.domain and onnx.defs.has(node.op_type, opset):
            known = onnx.defs.get_schema(node.op_type, opset).attributes
            latest = onnx.defs.get_schema(node.op_type).attributes
            for name in {each.name for each in node.attribute} & (latest.keys() - known.keys()):
                return f"'{name}' of {node.op_type}"
    return None
