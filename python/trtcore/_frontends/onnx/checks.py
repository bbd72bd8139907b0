"""Adds value checks to an ONNX model, for the indices and divisors that ONNX Runtime refuses and TensorRT does not."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from trtcore._base import _C
from trtcore._engines.onnx.graphs import T, origin, subgraphs
from trtcore._frontends.onnx.repairs.writing import Expr, Writer
from trtcore._frontends.onnx.spans import ANY_SIZE, Span, Spans

# The key, in a check node's `meta`, of the error message for when any element of its result is true.
_PROBLEM = "problem"
_INDEXING = {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"}
# The position of an extra loop-carried value: among the node's inputs, and among its body's outputs.
_CARRIED = {"Loop": (2, 1), "Scan": (0, 0)}


def guard_operands(graph: ir.Graph, symbols: Sequence[_C.Symbol]) -> bool:
    """Adds a value check before each operator that may get a bad index or divisor, and returns whether there is any.

    The operator gets a harmless value in place of a bad one. The checks are marked for `add_flag`.
    """
    named = {each.name: (each.low, each.high) for each in symbols}
    unnamed = min([1, *(each.low for each in symbols)]), ANY_SIZE[1]

    def sizes(value: ir.Value) -> list[Span] | None:
        return [(x, x) if isinstance(x, int) else named.get(str(x.value), unnamed) for x in value.shape or ()] or None

    spans = Spans(sizes)
    for node in list(graph.all_nodes()):
        if node.domain or node.op_type not in (*_INDEXING, "Div", "Mod"):
            continue
        data, operand = node.inputs[:2]
        if not (data and operand and operand.dtype and operand.dtype.is_integer()):
            continue
        writer, (low, high) = Writer(), spans.of(operand)
        if node.op_type in _INDEXING:
            if (axes := _indexed_axes(node, operand)) is None:
                continue
            lengths = [known[axis] if (known := sizes(data)) else unnamed for axis in axes]
            least = np.array([each for each, _ in lengths])
            ends = [low, high] if operand.const_value is None else [operand.const_value.numpy()]
            if all(np.all((each >= -least) & (each < least)) for each in ends):
                continue
            is_fixed = all(a == b for a, b in lengths)
            x, problem = Expr(writer, operand).cast(T.INT64), "an index is out of range."
            length = writer.Gather(
                writer.Shape(Expr(writer, data)), axes if "ND" in node.op_type else writer.scalar(axes[0])
            )
            wrong = (x < -length) | (x > length - 1)
            if is_fixed and len(least) == 1:
                problem += f" It must lie in {-least[0]}..{least[0] - 1}."
        elif low > 0 or high < 0 or (operand.const_value is not None and operand.const_value.numpy().all()):
            continue
        else:
            wrong, problem = Expr(writer, operand).cast(T.INT64).equals(0), "an integer is divided by zero."
        if operand.const_value is not None and (node.op_type not in _INDEXING or is_fixed):
            # The check would be folded away, and ONNX Runtime makes it anyway.
            node.meta.setdefault("refusal", problem)
            continue
        writer.nodes[-1].meta[_PROBLEM] = "{} in '{}': {}".format(*origin(node), problem)
        safe = writer.Where(wrong, int(node.op_type not in _INDEXING), Expr(writer, operand))
        safe.value.shape = operand.shape
        for each in writer.nodes:
            each.meta.update(origin=origin(node), refusal=node.meta.get("refusal"))
        node.prepend(writer.nodes)
        node.replace_input_with(1, safe.value)
    return _has_tests(graph)


def _indexed_axes(node: ir.Node, indices: ir.Value) -> list[int] | None:
    if "ND" not in node.op_type:
        return [node.attributes.get_int("axis", 0)]
    first, count = node.attributes.get_int("batch_dims", 0), indices.shape and indices.shape[-1]
    return list(range(first, first + count)) if isinstance(count, int) and count else None


def add_flag(graph: ir.Graph) -> list[str]:
    """Adds the error flag as the last output of a graph that has value checks, and returns each check's message.

    `FLAG` describes the output. Its value n stands for the n-th message, counting from 1.
    """
    problems: list[str] = []
    if _has_tests(graph):
        _add_flag(graph, problems, None)
    return problems


def _has_tests(graph: ir.Graph) -> bool:
    return any(_PROBLEM in node.meta for node in graph.all_nodes())


def _add_flag(graph: ir.Graph, problems: list[str], earlier: ir.Value | None) -> None:
    writer, flags = Writer(), [earlier] if earlier else []
    none = writer.constant(-1, T.INT32)
    for node in list(graph):
        if _PROBLEM in node.meta:
            problems.append(node.meta[_PROBLEM])
            wrong = writer.Reshape(writer.Cast(Expr(writer, node.outputs[0]), to=int(T.INT32)), [-1])
            if (shape := node.outputs[0].shape) is None or not shape.is_static() or 0 in shape:
                wrong = writer.Concat(wrong, writer.constant([0], T.INT32), axis=0)
            some = writer.Greater(writer.ReduceMax(wrong, keepdims=0), writer.constant(0, T.INT32))
            flags.append(writer.Where(some, len(problems), none).value)
        elif any(map(_has_tests, subgraphs(node))):
            flags.append(_passed_out(node, problems))
    flag = functools.reduce(lambda a, b: writer.Where(a > 0, a, b), (Expr(writer, x) for x in flags or [none.value]))
    graph.outputs.append(result := writer.Identity(flag).value)
    result.shape = ir.Shape([])
    graph.extend(writer.nodes)


def _passed_out(node: ir.Node, problems: list[str]) -> ir.Value:
    """Passes the error flag of a node's branches or body out as the node's new first output, and returns that."""
    writer, inputs, (given, returned) = Writer(), list(node.inputs), _CARRIED.get(node.op_type, (None, 0))
    for body in subgraphs(node):
        earlier = None if given is None else writer.parameter(T.INT32, []).value
        if given is not None and earlier is not None:
            inputs.insert(given, writer.constant(-1, T.INT32).value)
            body.inputs.insert(given, earlier)
        _add_flag(body, problems, earlier)
        body.outputs.insert(returned, body.outputs.pop())
    flag, *others = writer.several(
        node.op_type, [None if x is None else Expr(writer, x) for x in inputs], 1 + len(node.outputs), **node.attributes
    )
    flag.value.dtype = T.INT32
    writer.nodes[-1].name = node.name
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], writer.nodes, node.outputs, [x.value for x in others]
    )
    return flag.value
