"""Finds what the values of an ONNX graph depend on, which decides how their results can be compared."""

import re
from collections.abc import Callable, Iterable

import onnx_ir as ir
import torch

from trtcore._engines.onnx.graphs import is_random, operands, subgraphs, torch_dtype_of, within

# Operators that a GPU may compute as matrix multiplications.
_PRODUCT = re.compile("MatMul|Gemm|Conv|Attention|Einsum|LSTM|GRU|RNN|Pool|Resize|DFT|STFT")
# These operators round floats to bytes, so a near-tie may go either way.
_ROUNDING = ("DynamicQuantizeLinear", "QLinear", "QuantizeLinear", "Resize")
_READS_SHAPE = ("Shape", "Size")
_VIEWS = ("Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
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
_FEWEST_WEIGHTS = 16


class Dependence:
    """The values of an ONNX graph, grouped by what they depend on. The graph's types must have been inferred.

    - `random`, `rounded` and `untyped` depend on random numbers, on rounding to bytes, and on values of unknown type.
    - `reached_by[dtype]` depend on a value of that float type.
    - `lowerable` depend on a matrix multiplication, or on a lookup in float constants.
    - `factors` are the operands of matrix multiplications.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        self.random = self._following(is_random)
        self.rounded = self._following(lambda node: node.op_type.startswith(_ROUNDING))
        # The types inside functions and subgraphs are not examined, so they count as unknown.
        self.untyped = self._following(
            lambda node: bool(node.domain or subgraphs(node)) or any(x.type is None and x.uses() for x in node.outputs)
        )
        self.reached_by = {
            dtype: self._downstream(value for value in values if torch_dtype_of(value) == dtype)
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        }
        self._varying = self._downstream(graph.inputs)
        self.lowerable = self._following(lambda node: is_product(node) or self._looks_up(node))
        self.factors: set[ir.Value] = set()
        for node in reversed(graph):
            if is_product(node) or (node.op_type in _VIEWS and not self.factors.isdisjoint(node.outputs)):
                self.factors.update(operands(node))

    def dtypes_of(self, value: ir.Value) -> list[torch.dtype]:
        """Returns the float types that a value depends on."""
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
            # An operator that ranks values gives valid indices whatever the values are.
            passes_on = node.op_type not in (*_READS_SHAPE, *_RANKS) and not delicate.isdisjoint(node.outputs)
            if passes_on or node.op_type == "Loop" or any(map(_delicate_operands, list(within(node))[1:])):
                delicate.update(operands(node))
            delicate.update(_delicate_operands(node))
        return delicate

    def delicate_inputs(self) -> set[int]:
        """Returns the positions of the inputs whose values must obey a rule that ONNX Runtime does not check."""
        delicate = self._delicate()
        return {at for at, value in enumerate(self.graph.inputs) if value in delicate}

    def data(self) -> list[ir.Value]:
        """Returns the values that an engine may round: weights, inputs and what is computed from the inputs.

        Scales, counts and other operands that are unsafe to vary are left out.
        """
        weights = [
            x for x in self.graph.initializers.values() if x.const_value and x.const_value.size >= _FEWEST_WEIGHTS
        ]
        computed = [x for node in self.graph if node.op_type not in _VIEWS for x in node.outputs if x in self._varying]
        direct = {value for node in self.graph for value in _delicate_operands(node)}
        return [value for value in dict.fromkeys([*self.graph.inputs, *weights, *computed]) if value not in direct]


def _is_float(value: ir.Value) -> bool:
    return (dtype := torch_dtype_of(value)) is not None and dtype.is_floating_point


def is_product(node: ir.Node) -> bool:
    return any(each.domain or _PRODUCT.search(each.op_type) for each in within(node))


def _delicate_operands(node: ir.Node) -> list[ir.Value]:
    chosen = _DELICATE.get(node.op_type, slice(0))
    if node.op_type in _DELICATE_INTEGERS and not _is_float(node.outputs[0]):
        chosen = _DELICATE_INTEGERS[node.op_type]
    return [value for value in node.inputs[chosen] if value is not None]
