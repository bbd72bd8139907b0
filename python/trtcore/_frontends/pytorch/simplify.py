"""Prepares a captured graph for the core: removes dead code, folds constants, and copies borrowed results."""

import operator
from collections.abc import Container, Set
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from trtcore._base import torch_internals as internals
from trtcore._base.operators import is_random, named_arguments, op_name
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.capture.quantized import widen_narrow_operands
from trtcore._frontends.pytorch.capture.requirements import rewrite_assertions
from trtcore._frontends.pytorch.capture.storage import address_row_major

aten = torch.ops.aten

# Folding may make a constant this large, or as large as what it was made from.
_SMALL_CONSTANT = 1 << 18
_SIZE_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
# A graph is converted again for other weights or another precision. These keys mark what has been done to it.
_TIDY, _OWNED = "trtcore_tidy", "trtcore_owned"


def simplify(capture: Capture, state: Set[str], in_torch: Container[Node]) -> dict[Node, Any]:
    """Simplifies the graph in place, and returns the value of each node that is the same in every call.

    `state` names the buffers that some capture of this model changes, which are therefore not constant.
    """
    graph = capture.module.graph
    if not capture.module.meta.get(_TIDY):
        _tidy(capture)
        widen_narrow_operands(graph, capture.inputs, in_torch)
    constants: dict[Node, Any] = {node: value for node, (name, value) in capture.held.items() if name not in state}
    for node in graph.nodes:
        if node not in in_torch and _is_foldable(node, constants) and _stays_small(node, constants):
            constants[node] = _computed(node, constants)
            # A quantiser has several steps, each as large as its weight.
            constants |= {each: None for each in node.all_input_nodes if all(x in constants for x in each.users)}
    _fold_plain_masks(graph, constants, in_torch)
    _copy_borrowed_results(graph, constants)
    return {node: value for node, value in constants.items() if any(user not in constants for user in node.users)}


def _tidy(capture: Capture) -> None:
    graph = capture.module.graph
    for node in list(graph.nodes):
        # The metadata was checked while tracing.
        is_settled = node.target is aten._assert_tensor_metadata.default
        if is_settled or (node.target in _SIZE_ASSERTIONS and _is_guarded(capture, node.args[0])):
            graph.erase_node(node)
    _drop_false_bounds(graph)
    rewrite_assertions(graph)
    graph.eliminate_dead_code()
    address_row_major(graph)
    capture.module.meta[_TIDY] = True


def _is_guarded(capture: Capture, condition: Any) -> bool:
    """Returns whether an assertion is only about input sizes, so that the signature's guards already check it."""
    return not isinstance(condition, Node) or capture.translator.size(condition.meta["val"]) is not None


def _drop_false_bounds(graph: torch.fx.Graph) -> None:
    """Removes export's wrong assertion that masked_select gives no more elements than its unbroadcast input has."""
    for node in graph.find_nodes(op="call_function", target=aten.masked_select.default):
        available = node.all_input_nodes[0].meta["val"].numel()
        if not isinstance(available, int):
            continue
        bounds = [each for size in node.users for each in size.users if each.target is operator.le]
        for check in [each for bound in bounds if bound.args[1:] == (available,) for each in bound.users]:
            if check.target is aten._assert_scalar.default:
                graph.erase_node(check)


def _is_foldable(node: Node, constants: dict[Node, Any]) -> bool:
    if node.op != "call_function" or _OWNED in node.meta or not all(each in constants for each in node.all_input_nodes):
        return False
    name = op_name(node.target)
    if name == "getitem":
        return True
    if not name.startswith(("aten.", "prims.")) or name.startswith("aten.empty") or is_random(node):
        return False
    results = internals.tree_leaves(node.meta.get("val"))
    return all(isinstance(each, torch.Tensor) and isinstance(each.numel(), int) for each in results)


def _stays_small(node: Node, constants: dict[Node, Any]) -> bool:
    if node.target is operator.getitem:
        return True
    sources = internals.tree_leaves([constants[each] for each in node.all_input_nodes])
    made = sum(each.numel() for each in internals.tree_leaves(node.meta["val"]))
    return made <= max(_SMALL_CONSTANT, sum(each.numel() for each in sources))


def _computed(node: Node, constants: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), constants.__getitem__)
    target: Any = node.target
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        return target(*args, **kwargs)


def _fold_plain_masks(graph: torch.fx.Graph, constants: dict[Node, Any], in_torch: Container[Node]) -> None:
    """Folds each large mask of attention that hides nothing or only the future, so that the core can drop it."""
    attentions = graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default)
    masks = {named_arguments(each)["attn_mask"] for each in attentions if each not in in_torch}
    for mask in masks - {None} - constants.keys():
        if mask.meta["val"].dtype != torch.bool or (value := _computed_mask(mask, constants, in_torch)) is None:
            continue
        if value.all() or (value.dim() > 1 and torch.equal(value, torch.ones_like(value).tril())):
            constants[mask] = value


def _computed_mask(mask: Node, constants: dict[Node, Any], in_torch: Container[Node]) -> torch.Tensor | None:
    """Returns the value of a mask, if it is the same in every call."""
    steps, waiting = set[Node](), [mask]
    while waiting:
        if (node := waiting.pop()) not in constants and node not in steps:
            steps.add(node)
            waiting += node.all_input_nodes
            if node.op == "placeholder":
                return None
    known = dict(constants)
    for node in sorted(steps):
        if node in in_torch or not _is_foldable(node, known):
            return None
        known[node] = _computed(node, known)
    return known[mask]


def _copy_borrowed_results(graph: torch.fx.Graph, constants: dict[Node, Any]) -> None:
    """Clones each result that is an input or a constant, so that the caller owns all results."""
    output = graph.output_node()

    def owned(result: Any) -> Any:
        if not isinstance(result, Node) or not (result.op == "placeholder" or result in constants):
            return result
        with graph.inserting_before(output):
            copy = graph.call_function(aten.clone.default, (result,))
        copy.meta = result.meta | {_OWNED: True}
        return copy

    output.args = (map_aggregate(output.args[0], owned),)
