"""Finds what the values of a captured graph depend on, which decides how they can be compared."""

import collections
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._base.operators import is_random, named_arguments, op_name
from trtcore._frontends.pytorch.capture.export import Capture

aten = torch.ops.aten

# Operators that a GPU may compute as matrix multiplications.
_PRODUCT = re.compile(
    r"mm\b|mv\b|matmul|linear|conv|attention|lstm|gru|rnn|dot\b|dist|pool|upsample|fft|linalg_(?!vec)|run_onnx"
)
# PyTorch does not specify which of two writes to the same element wins.
_OVERWRITES = re.compile(r"aten\.(scatter|index_put|index_copy|put|_unsafe_index_put|max_unpool.d)\b")
_RANKS = (aten.topk.default, aten.sort.default, aten.sort.stable, aten.argmax.default, aten.argmin.default)


def dtypes_of(nodes: Iterable[Node]) -> set[torch.dtype]:
    values = internals.tree_leaves([node.meta.get("val") for node in nodes])
    return {value.dtype for value in values if isinstance(value, torch.Tensor)}


def dtypes_in(capture: Capture) -> set[torch.dtype]:
    return dtypes_of(capture.module.graph.nodes)


def downstream(capture: Capture, is_source: Callable[[Node], Any]) -> set[Node]:
    """Returns the nodes that `is_source` accepts, and all that depend on them, also through state in a later call."""
    new_values = zip(capture.mutated, capture.outputs, strict=False)
    carried = {new: node for node, new in new_values if node in capture.held}
    reached: set[Node] = set()
    waiting = list(filter(is_source, capture.module.graph.nodes))
    while waiting:
        if (node := waiting.pop()) not in reached and node.target is not aten.sym_size.int:
            reached.add(node)
            waiting += [*node.users, *([carried[node]] if node in carried else [])]
    return reached


def reached_by_floats(capture: Capture) -> dict[torch.dtype, set[Node]]:
    """Returns, for each float type, the nodes that have that type or depend on a node that has it."""
    holders = collections.defaultdict[torch.dtype, set[Node]](set)
    for node in capture.module.graph.nodes:
        for dtype in dtypes_of([node]):
            holders[dtype].add(node)
    floats = (dtype for dtype in holders if dtype.is_floating_point or dtype.is_complex)
    return {dtype: downstream(capture, holders[dtype].__contains__) for dtype in floats}


def is_product(node: Node) -> bool:
    """Returns whether a GPU may compute the node with matrix multiplications."""
    return isinstance(node.target, internals.HigherOrderOperator) or is_product_operator(node.target)


def is_product_operator(operator: Any) -> bool:
    return isinstance(operator, internals.OpOverload) and bool(_PRODUCT.search(op_name(operator)))


def lowerable(capture: Capture) -> set[Node]:
    """Returns the nodes that `precision` and `quantize` may affect.

    Those are matrix multiplications, lookups in weights, and all that follows them.
    """
    varying = downstream(capture, set(capture.inputs).__contains__)

    def looks_up(node: Node) -> bool:
        floats = [each for each in node.all_input_nodes if any(x.is_floating_point for x in dtypes_of([each]))]
        return node in varying and bool(floats) and varying.isdisjoint(floats)

    return downstream(capture, lambda node: is_product(node) or looks_up(node))


def is_view(node: Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def factors(capture: Capture) -> set[Node]:
    """Returns the nodes that a matrix multiplication reads, directly or through views."""
    found: set[Node] = set()
    for node in reversed(capture.module.graph.nodes):
        if any(is_product(user) or (user in found and is_view(user)) for user in node.users):
            found.add(node)
    return found


def ranks_integers(node: Node) -> bool:
    """Returns whether the node is a top-k or an unstable sort of integers, whose ties may come in any order."""
    is_unstable = node.target is aten.sort.stable and not node.kwargs.get("stable")
    ranks = is_unstable or node.target in (aten.topk.default, aten.sort.default)
    return ranks and not node.meta["val"][0].is_floating_point()


def _is_tie_order(node: Node) -> bool:
    return node.args[1:] == (1,) and isinstance(node.args[0], Node) and ranks_integers(node.args[0])


def unspecified_nodes(capture: Capture) -> set[Node]:
    """Returns the nodes whose values depend on random numbers, or on the order of ties."""
    return downstream(capture, lambda node: is_random(node) or _is_tie_order(node))


def delicate_inputs(capture: Capture) -> set[int]:
    """Returns the positions of the inputs whose values must obey a rule that PyTorch does not check."""
    delicate: set[Node] = set()
    for node in reversed(capture.module.graph.nodes):
        # A sort, top-k, argmax or argmin gives valid indices for any values.
        if node in delicate and node.target not in (*_RANKS, aten.sym_size.int):
            delicate.update(node.all_input_nodes)
        delicate.update(each for each in internals.tree_leaves(_delicate_operands(node)) if isinstance(each, Node))
    return {at for at, node in enumerate(capture.inputs) if node in delicate}


def _delicate_operands(node: Node) -> Any:
    if not isinstance(node.target, internals.OpOverload):
        return []
    arguments = named_arguments(node)
    if node.target.namespace not in ("aten", "prims", "trtcore"):
        # A custom kernel may use its other operands as unchecked addresses, as torchvision's do with boxes.
        is_data = any(each.is_floating_point for each in dtypes_of(node.all_input_nodes[:1]))
        return node.all_input_nodes[is_data:]
    if _OVERWRITES.match(op_name(node.target)) and not arguments.get("accumulate"):
        return [arguments.get("index"), arguments.get("indices")]
    return [arguments.get(name) for name in ("sorted_sequence", "boundaries", "sorter", "offsets")]
