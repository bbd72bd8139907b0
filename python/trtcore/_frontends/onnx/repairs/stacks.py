"""Writes matrix multiplications as batches ("stacks") of one matrix. csrc/network/workarounds.h says why."""

import string
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.writing import Expr, Writer

# The operators that TensorRT may fuse into a matrix multiplication, unless a reshape lies between them.
_POINTWISE = {"Add", "Cast", "Clip", "Div", "Erf", "Gelu", "LeakyRelu", "Mul", "Pow", "Relu", "Sigmoid", "Sub", "Tanh"}


class _Stack(NamedTuple):
    """A result with an extra leading axis of size 1, and the vector of sizes that it must be reshaped to."""

    elements: ir.Value
    sizes: ir.Value


def stack_products(graph: ir.Graph) -> None:
    """Rewrites a graph's matrix multiplications, and the pointwise operators after them, to work on stacks.

    The graph's values must have their shapes. Unused nodes are left behind.
    """
    stacks: dict[ir.Value, _Stack] = {}
    for node in list(graph.all_nodes()):
        if node.domain:
            continue
        writer = Writer()
        if node.op_type in _POINTWISE:
            stack = _pointwise(writer, node, stacks)
        elif node.op_type in _PRODUCTS and all(each.dtype is not None for each in node.inputs if each):
            stack = _PRODUCTS[node.op_type](writer, node, *(Expr(writer, each) for each in node.inputs if each))
        else:
            continue
        if stack is None:
            continue
        # These may be of a type that the writer does not know.
        (result,) = writer.several("Reshape", [Expr(writer, each) for each in stack], 1, allowzero=1)
        writer.name_after(node)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(node.graph, node, [node], writer.nodes, node.outputs, [result.value])
        stacks[result.value] = stack


def _unstacked(writer: Writer, product: Expr) -> _Stack:
    return _Stack(product.value, writer.Shape(product, start=1).value)


def _matmul(writer: Writer, node: ir.Node, a: Expr, b: Expr) -> _Stack | None:
    # TensorRT folds the leading axes of `a` into its rows if `b` has none.
    if b.value.shape is None or any(size != 1 for size in b.known_shape[:-2]):
        return None
    leading = writer.Shape(a, end=-1)
    if b.rank > 2:
        if a.value.shape is None or a.rank < 2:
            return None
        leading = writer.Concat([1] * (b.rank - a.rank), leading, axis=0) if b.rank > a.rank else leading
        b = writer.Squeeze(b, list(range(b.rank - 2)))
    product = writer.MatMul(writer.Unsqueeze(writer.Flatten(a, axis=-1), [0]), b)
    return _Stack(product.value, writer.Concat(leading, writer.Shape(product, start=2), axis=0).value)


def _gemm(writer: Writer, node: ir.Node, a: Expr, b: Expr, addend: Expr | None = None) -> _Stack:
    given = node.attributes
    a, b = (
        writer.Transpose(x, perm=[1, 0]) if given.get_int(flag) else x for x, flag in ((a, "transA"), (b, "transB"))
    )
    alpha, beta = given.get_float("alpha", 1), given.get_float("beta", 1)
    if alpha == 1:
        product = writer.MatMul(writer.Unsqueeze(a, [0]), b)
    else:  # in float16 it might overflow before it is scaled
        wide = T.FLOAT if a.dtype == T.FLOAT16 else a.dtype
        product = (writer.MatMul(writer.Unsqueeze(a, [0]).cast(wide), b.cast(wide)) * alpha).cast(a.dtype)
    if addend is not None and beta != 0:
        product = product + (addend if beta == 1 else addend * beta)
    return _unstacked(writer, product)


def _einsum(writer: Writer, node: ir.Node, *operands: Expr) -> _Stack | None:
    terms, arrow, result = (node.attributes.get_string("equation") or "").replace(" ", "").partition("->")
    spare = next((each for each in string.ascii_lowercase if each not in terms), None)
    if len(operands) < 2 or spare is None:
        return None
    if not arrow:
        lone = (each for each in sorted(terms) if each.isalpha() and terms.count(each) == 1)
        result = "..." * ("..." in terms) + "".join(lone)
    equation = f"{spare}{terms.replace(',', f',{spare}')}->{spare}{result}"
    return _unstacked(writer, writer.Einsum(*(writer.Unsqueeze(each, [0]) for each in operands), equation=equation))


def _pointwise(writer: Writer, node: ir.Node, stacks: Mapping[ir.Value, _Stack]) -> _Stack | None:
    """Applies a pointwise node to a stack, if its other operands are scalars or have one element for each column."""
    source = next((each for each in node.inputs if each in stacks), None)
    if source is None or not source.shape:
        return None
    sizes, inputs = stacks[source].sizes, list[Expr | None]()
    for each in node.inputs:
        if each is None:
            inputs.append(None)
        elif each in stacks and stacks[each].sizes is sizes:
            inputs.append(Expr(writer, stacks[each].elements))
        elif each.shape is not None and each.shape in ([], [1], [source.shape[-1]]):
            inputs.append(Expr(writer, each))
        else:
            return None
    (result,) = writer.several(node.op_type, inputs, 1, **node.attributes)
    return _Stack(result.value, sizes)


_PRODUCTS: dict[str, Callable[..., _Stack | None]] = {"MatMul": _matmul, "Gemm": _gemm, "Einsum": _einsum}
