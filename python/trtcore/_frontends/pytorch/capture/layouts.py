"""Finds the inputs whose memory layout decides what a model computes.

`contiguous` and `reshape` return a view for one layout and a copy for another. The difference shows once the input
or the result is written to.
"""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, Node

from trtcore._base import torch_internals as internals
from trtcore._base.operators import aten_name, closure, named_arguments
from trtcore._frontends.pytorch.capture.model import MAY_COPY_KEY
from trtcore._frontends.pytorch.capture.storage import addresses_storage

_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
# These operators give results of one layout, whatever the layout of their operands.
_OWN_LAYOUT = {"contiguous", "linear", "matmul", "mm", "bmm", "addmm", "embedding"}


def inputs_read_by_layout(graph: Graph) -> set[Node]:
    """Returns the placeholders that must have the memory layout that they were traced with.

    The graph must be as exported. This also removes the alias nodes that mark calls of `contiguous`.
    """
    order = {node: index for index, node in enumerate(graph.nodes)}
    writes = [(node, target) for node in graph.nodes for target in _written_by(node)]
    deciding = [node for node in graph.nodes if addresses_storage(node)]
    deciding += [node for node in graph.nodes if writes and _may_copy(node) and _shows(node, writes, order)]
    sources = closure([node.all_input_nodes[0] for node in deciding], _layout_sources)
    returned = set(graph.output_node().all_input_nodes)
    for mark in [node for node in graph.nodes if _is_mark(node) and node not in returned]:
        mark.replace_all_uses_with(mark.all_input_nodes[0])
        graph.erase_node(mark)
    return {node for node in sources if node.op == "placeholder"}


def _name(node: Node) -> str:
    return "contiguous" if _is_mark(node) else aten_name(node)


def _is_mark(node: Node) -> bool:
    return node.target is torch.ops.aten.alias.default and MAY_COPY_KEY in node.meta.get("custom", {})


def _may_copy(node: Node) -> bool:
    return _name(node) in _MAY_COPY or (_name(node) == "to" and node.kwargs.get("memory_format") is not None)


def _layout_sources(node: Node) -> Iterable[Node]:
    return () if _name(node) in _OWN_LAYOUT else node.all_input_nodes


def _written_by(node: Node) -> Iterator[Node]:
    if isinstance(node.target, internals.OpOverload):
        given = named_arguments(node)
        written = (given[each.name] for each in node.target._schema.arguments if each.is_write)
        yield from (each for each in written if isinstance(each, Node))


def _viewed(node: Node) -> list[Node]:
    """Returns a list of the node that this one may be a view of, or an empty list."""
    returns = getattr(getattr(node.target, "_schema", None), "returns", ())
    is_view = any(each.alias_info is not None for each in returns) or node.target is operator.getitem
    return node.all_input_nodes[:1] if is_view else []


def _shows(split: Node, writes: list[tuple[Node, Node]], order: dict[Node, int]) -> bool:
    """Returns whether a write on one side of a possible copy is read on the other side."""

    def views(node: Node) -> list[Node]:
        return [user for user in node.users if user is not split and _viewed(user) == [node]]

    after = closure([split], views)
    before = closure(split.all_input_nodes[:1], lambda node: [*_viewed(node), *views(node)])
    for write, target in writes:
        if order[write] > order[split] and (target in after or target in before):
            other = before if target in after else after
            if any(
                node.op == "placeholder" or any(order[user] > order[write] for user in node.users) for node in other
            ):
                return True
    return False
