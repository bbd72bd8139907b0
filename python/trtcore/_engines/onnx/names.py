"""Names for the nodes and values that trtcore adds to a graph."""

import itertools

import onnx_ir as ir

_FRESH = "trtcore/"
_numbers = itertools.count()


def fresh_name() -> str:
    return f"{_FRESH}{next(_numbers)}"


def renumber_fresh_names(graph: ir.Graph) -> None:
    """Numbers the added nodes and values from 0, in the graph's order.

    Names are part of the cache's key, so they must not depend on what the process compiled before.
    """
    named: list[ir.Node | ir.Value] = []
    for node in graph.all_nodes():
        named += [node, *(each for each in node.inputs if each is not None), *node.outputs]
    named += [value for body in graph.subgraphs() for value in body.inputs]
    fresh = [each for each in dict.fromkeys(named) if (each.name or "").startswith(_FRESH)]
    for number, each in enumerate(fresh):
        each.name = f"trtcore.added/{number}"
