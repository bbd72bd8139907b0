"""Finds the products in an ONNX graph, and the inputs that are unsafe to vary. Its types must have been inferred."""

import re

import onnx_ir as ir

from trtcore._engines.onnx.graphs import operands, subgraphs, within

# Operators that a GPU may compute as matrix multiplications.
_PRODUCT = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN|Pool|Resize|DFT|STFT")
_READS_SHAPE = ("Shape", "Size")
# The operands that are unsafe to vary: other values could cause a huge size, racing writes or an unchecked read.
_DELICATE = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "Range"), slice(None)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "MaxUnpool", "OneHot", "Pad"), slice(1, 2)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Upsample", "Tile", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "QuantizeLinear", "DequantizeLinear", "AffineGrid"), slice(1, None)),
    "GroupQueryAttention": slice(5, 7),
}
# ONNX Runtime may end the process when it divides an integer by 0, and noise cannot break a tie between integers.
_DELICATE_INTEGERS = {"Div": slice(1, 2), "Mod": slice(1, 2), "TopK": slice(None)}
_RANKS = ("ArgMax", "ArgMin", "TopK")


def delicate_values(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that must obey a rule which ONNX Runtime does not check, and those that they follow from."""
    delicate: set[ir.Value] = set()
    for node in reversed(graph):
        # An operator that ranks values gives valid indices whatever the values are.
        passes_on = node.op_type not in (*_READS_SHAPE, *_RANKS) and not delicate.isdisjoint(node.outputs)
        if passes_on or node.op_type == "Loop" or any(map(_delicate_operands, list(within(node))[1:])):
            delicate.update(operands(node))
        delicate.update(_delicate_operands(node))
    return delicate


def from_data(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that may depend on the elements of the inputs. A loop's counter does not."""
    found = set(graph.inputs)
    for node in graph.all_nodes():
        found.update(value for body in subgraphs(node) for value in body.inputs[node.op_type == "Loop" :])
        if subgraphs(node) or (node.op_type not in _READS_SHAPE and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def may_be_whole(node: ir.Node) -> bool:
    """Says whether a node may work on integers, as far as its operands' types are known."""
    return not any(x is not None and x.dtype is not None and x.dtype.is_floating_point() for x in node.inputs)


def is_product(node: ir.Node) -> bool:
    return any(each.domain or _PRODUCT.search(each.op_type) for each in within(node))


def _delicate_operands(node: ir.Node) -> list[ir.Value]:
    chosen = _DELICATE.get(node.op_type, slice(0))
    if node.op_type in _DELICATE_INTEGERS and may_be_whole(node):
        chosen = _DELICATE_INTEGERS[node.op_type]
    return [value for value in node.inputs[chosen] if value is not None]
