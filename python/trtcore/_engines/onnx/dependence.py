"""What the values of an ONNX graph depend on, which decides how they can be compared."""

import re
from collections.abc import Callable, Iterable

import onnx_ir as ir
import torch

from trtcore._engines.onnx.graphs import is_random, operands, subgraphs, torch_dtype_of, within

# Operators that a GPU may compute as matrix products.
_PRODUCT = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN|Pool|Resize|DFT|STFT")
# These round floats to bytes, where a near tie may go either way.
_ROUNDING = ("DynamicQuantizeLinear", "QLinear", "QuantizeLinear", "Resize")
_READS_SHAPE = ("Shape", "Size")
_VIEWS = ("Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
# The operands that other values could make a size without bound, a race of writes, or a read that is not checked.
_DELICATE = {
    **dict.fromkeys(("ConstantOfShape", "Loop", "Range"), slice(None)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND", "MaxUnpool", "OneHot", "Pad"), slice(1, 2)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Upsample", "Tile", "Slice", "Split", "TopK"), slice(1, None)),
    **dict.fromkeys(("RoiAlign", "MaxRoiPool", "QuantizeLinear", "DequantizeLinear", "AffineGrid"), slice(1, None)),
}
# ONNX Runtime may end the process when it divides an integer by 0, and no noise moves a tie of integers.
_DELICATE_INTEGERS = {"Div": slice(1, 2), "Mod": slice(1, 2), "TopK": slice(None)}
_RANKS = ("ArgMax", "ArgMin", "TopK")
_FEWEST_WEIGHTS = 16


class Dependence:
    """Sets of the values of a graph whose types have been inferred."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        self.random = self._following(is_random)
        self.rounded = self._following(lambda node: node.op_type.startswith(_ROUNDING))
        # Types inside functions and bodies are not looked at.
        self.untyped = self._following(
            lambda node: bool(node.domain or subgraphs(node)) or any(x.type is None and x.uses() for x in node.outputs)
        )
        self.reached_by = {
            dtype: self._downstream(value for value in values if torch_dtype_of(value) == dtype)
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        }
        self._varying = self._downstream(graph.inputs)
        self.lowerable = self._following(lambda node: _is_product(node) or self._looks_up(node))
        self.factors: set[ir.Value] = set()
        for node in reversed(graph):
            if _is_product(node) or (node.op_type in _VIEWS and not self.factors.isdisjoint(node.outputs)):
                self.factors.update(operands(node))

    def dtypes_of(self, value: ir.Value) -> list[torch.dtype]:
        """The float types that it depends on."""
        return [dtype for dtype, values in self.reached_by.items() if value in values]

    def _downstream(self, sources: Iterable[ir.Value]) -> set[ir.Value]:
        reached = set(sources)
        for node in self.graph:
            if node.op_type not in _READS_SHAPE and not reached.isdisjoint(operands(node)):
                reached.update(node.outputs)
        return reached

    def _following(self, is_source: Callable[[ir.Node], bool]) -> set[ir.Value]:
        return self._downstream(value for node in self.graph if is_source(node) for value in node.outputs)

    def _looks_up(self, node: ir.Node) -> bool:
        floats = [value for value in operands(node) if _is_float(value)]
        return not self._varying.isdisjoint(node.outputs) and bool(floats) and self._varying.isdisjoint(floats)

    def _delicate(self) -> set[ir.Value]:
        delicate: set[ir.Value] = set()
        for node in reversed(self.graph):
            # A ranking gives sound indices for any values.
            passes_on = node.op_type not in (*_READS_SHAPE, *_RANKS) and not delicate.isdisjoint(node.outputs)
            if passes_on or node.op_type == "Loop" or any(map(_delicate_operands, list(within(node))[1:])):
                delicate.update(operands(node))
            delicate.update(_delicate_operands(node))
        return delicate

    def delicate_inputs(self) -> set[int]:
        """The positions of the inputs whose values must obey a rule that ONNX Runtime does not check."""
        delicate = self._delicate()
        return {at for at, value in enumerate(self.graph.inputs) if value in delicate}

    def data(self) -> list[ir.Value]:
        """The values that an engine may round: the weights and what follows the inputs, but no scales or counts."""
        weights = [
            x for x in self.graph.initializers.values() if x.const_value and x.const_value.size >= _FEWEST_WEIGHTS
        ]
        computed = [x for node in self.graph if node.op_type not in _VIEWS for x in node.outputs if x in self._varying]
        direct = {value for node in self.graph for value in _delicate_operands(node)}
        return [value for value in dict.fromkeys([*self.graph.inputs, *weights, *computed]) if value not in direct]


def _is_float(value: ir.Value) -> bool:
    return (dtype := torch_dtype_of(value)) is not None and dtype.is_floating_point


def _is_product(node: ir.Node) -> bool:
    return any(each.domain or _PRODUCT.search(each.op_type) for each in within(node))


def _delicate_operands(node: ir.Node) -> list[ir.Value]:
    chosen = _DELICATE.get(node.op_type, slice(0))
    if node.op_type in _DELICATE_INTEGERS and not _is_float(node.outputs[0]):
        chosen = _DELICATE_INTEGERS[node.op_type]
    return [value for value in node.inputs[chosen] if value is not None]
