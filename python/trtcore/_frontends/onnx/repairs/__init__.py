"""Rewrites what TensorRT's parser refuses or misreads into forms that it takes."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T, origin, results
from trtcore._frontends.onnx.preparation import OPSET, simplify
from trtcore._frontends.onnx.repairs import (
    arithmetic,
    bits,
    functions,
    indexing,
    layers,
    narrow_integers,
    pooling,
    quantized,
    reductions,
    resize,
    workarounds,
)
from trtcore._frontends.onnx.repairs.doubles import without_doubles
from trtcore._frontends.onnx.repairs.rules import Rule, Site, UnrepairableError
from trtcore._frontends.onnx.spans import Spans
from trtcore._spec.report import Repair

# Each node is rewritten by the first rule that applies, and the new nodes are then repaired in turn.
_FAMILIES = (resize, pooling, indexing, reductions, arithmetic, bits, quantized, layers, functions, narrow_integers)
_RULES = [each for family in (*_FAMILIES, workarounds) for each in vars(family).values() if isinstance(each, Rule)]


def repair(model: ir.Model, spans: Spans) -> list[Repair]:
    """Repairs the model in place, and returns the repairs that were made to the user's own nodes."""
    if model.opset_imports[""] < OPSET:
        return []
    made: dict[tuple[str, str], str] = {}

    def apply(rules: Sequence[Rule], to_doubles: bool) -> bool:
        nodes = [node for node in model.graph.all_nodes() if _takes_double(node) == to_doubles]
        changes = [(origin(node), change) for node in nodes if (change := _repaired(node, rules, model.opset_imports))]
        for place, change in changes:
            made.setdefault(place, change)
        if changes:
            simplify(model)
        return bool(changes)

    # What stays float64 after this is left to ONNX Runtime as it is.
    apply([without_doubles(spans)], True)
    while apply(_RULES, False):
        pass
    return [Repair(*place, change) for place, change in made.items()]


def _takes_double(node: ir.Node) -> bool:
    return any(value is not None and value.dtype == T.DOUBLE for value in node.inputs[:1])


def mark_refused(nodes: Iterable[ir.Node]) -> bool:
    """Marks nodes that TensorRT refused, so that the rules for refused nodes apply, and returns whether any is new."""
    fresh = [node for node in nodes if not node.meta.get("refused")]
    for node in fresh:
        node.meta["refused"] = True
    return bool(fresh)


def _repaired(node: ir.Node, rules: Iterable[Rule], opsets: dict[str, int]) -> str | None:
    """Applies the first rule that rewrites the node, and returns its text for the report."""
    if node.meta.get("refusal") or not results(node):
        return None
    for rule in rules:
        if not rule.takes(node) or (rule.once and rule in node.meta.get("rules", ())):
            continue
        site = Site(node, rule, opsets)
        try:
            replacement = rule.rewrite(site)
        except UnrepairableError as error:
            site.discard()
            node.meta["refusal"] = str(error)
            return None
        if replacement is not None:
            site.replace_by(replacement)
            return rule.change
        site.discard()
    return None
