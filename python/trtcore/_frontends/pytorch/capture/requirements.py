"""Adds value checks to a graph, for the model's own assertions and for the values that fallbacks refuse.

An engine runs the checks. An operator that goes into an engine gets its checks from its converter instead.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from trtcore._base.operators import named_arguments, op_name
from trtcore._frontends.pytorch.capture.nodes import OP_KEY, mark_of, module_of, source_of
from trtcore._spec.report import describe_place

aten = torch.ops.aten

# In PyTorch `require` does nothing, so that running a graph on trial values cannot cause a CUDA assertion.
_library = torch.library.Library("trtcore", "FRAGMENT")
_library.define("require(Tensor condition, str message) -> ()")
_library.impl("require", lambda condition, message: None, "CompositeExplicitAutograd")
require = torch.ops.trtcore.require.default
torch.fx.node.has_side_effect(require)
# Export would drop an assertion that has no message.
torch.fx.node.has_side_effect(aten._assert_async.default)

# Keys in a node's `meta`: for a node that stays beside the fallback that it protects, and for that fallback.
PROTECTS, _PROTECTED = "trtcore_protects", "trtcore_protected"
# Starts the message of an assertion that a decomposition makes for an operator, whose name follows.
_ON_BEHALF = "for "
_ON_BEHALF_OF_ATEN = _ON_BEHALF + "aten."
OUT_OF_RANGE = "an index is out of range."
# A function that tells whether a node's elements are known to lie between two sizes.
IsWithin = Callable[[Node, Any, Any], bool]


def assert_for(target: Any, condition: torch.Tensor, problem: str) -> None:
    """States, inside a decomposition, what PyTorch requires of the operator's values."""
    aten._assert_async.msg(condition.all(), f"{_ON_BEHALF}{op_name(target)}: {problem}")


def _place(node: Node, op: str | None = None) -> str:
    return describe_place(mark_of(node, OP_KEY) or op or op_name(node.target), module_of(node), source_of(node))


def rewrite_assertions(graph: torch.fx.Graph) -> None:
    """Rewrites each assertion in the graph so that it raises InputError and names its source line."""
    for node in list(graph.nodes):
        if node.target is aten._assert_scalar.default:
            # The tag lets the error keep its class, whichever code runs the graph.
            node.update_arg(1, f"[trtcore.InputError] {_place(node)}: {node.args[1]}")
        elif node.target in (aten._assert_async.default, aten._assert_async.msg):
            condition, said = node.all_input_nodes[0], "".join(map(str, node.args[1:]))
            if said.startswith(_ON_BEHALF_OF_ATEN):
                op, _, problem = said.removeprefix(_ON_BEHALF).partition(": ")
                message = f"{_place(node, op)}: {problem}"
            else:
                message = f"{_place(node)}: the model's assertion failed" + (f": {said}" if said else ".")
            if condition.meta["val"].dtype != torch.bool:
                condition = _add_before(node, aten.ne.Scalar, condition, 0)
            node.target, node.args, node.meta["val"] = require, (condition, message), None


def _add_before(node: Node, target: Any, *args: Any) -> Node:
    with node.graph.inserting_before(node):
        added = node.graph.call_function(target, args)
    added.meta = {key: node.meta[key] for key in ("custom", "nn_module_stack") if key in node.meta}
    added.meta["val"] = None if target is require else target(*map_arg(args, lambda each: each.meta["val"]))
    return added


def protect_fallbacks(nodes: Iterable[Node], is_within: IsWithin) -> bool:
    """Adds value checks before fallback operators, and returns whether the graph changed.

    Each operator gets harmless values in place of those that it refuses, and an engine reports the fault. On a GPU
    the operator would otherwise assert, after which no CUDA call works.
    """
    changed = False
    for node in nodes:
        rule = _RULES.get(getattr(node.target, "overloadpacket", None))
        if rule is not None and not node.meta.keys() & {PROTECTS, _PROTECTED}:
            before = len(node.graph.nodes)
            rule(_Fallback(node, is_within))
            if len(node.graph.nodes) > before:
                changed = node.meta[_PROTECTED] = True
    return changed


class _Fallback:
    """An operator that runs in PyTorch, with methods that add nodes before it."""

    def __init__(self, node: Node, is_within: IsWithin) -> None:
        self._node = node
        self._is_within = is_within
        self.arguments = named_arguments(node)

    def add(self, target: Any, *args: Any) -> Any:
        if not any(isinstance(each, Node) for each in args):
            return target(*args)
        added = _add_before(self._node, target, *args)
        added.meta[PROTECTS] = True
        return added

    def size(self, tensor: Node, axis: int | None) -> Any:
        """Returns the size of a tensor's axis, or its number of elements if `axis` is None."""
        example = tensor.meta["val"]
        if isinstance(size := example.numel() if axis is None or not example.dim() else example.shape[axis], int):
            return size
        return self.add(aten.sym_numel.default, tensor) if axis is None else self.add(aten.sym_size.int, tensor, axis)

    def require(self, condition: Node, problem: str) -> Node:
        """Adds a check that `condition` is true everywhere, and returns the node that tells whether it is."""
        holds = self.add(aten.all.default, condition)
        _add_before(self._node, require, holds, f"{_place(self._node)}: {problem}")
        return holds

    def replace(self, name: str, value: Any) -> None:
        self.arguments[name] = value
        if (position := list(self.arguments).index(name)) < len(self._node.args):
            self._node.update_arg(position, value)
        else:
            self._node.update_kwarg(name, value)

    def held_index(self, index: Node, tensor: Node, axis: int | None, *, from_end: bool = False) -> Node:
        """Returns the index clamped to its axis, and adds a check that clamping changed nothing."""
        example = tensor.meta["val"]
        length = example.numel() if axis is None or not example.dim() else example.shape[axis]
        if self._is_within(index, -length if from_end else 0, length - 1) or _counts_along(index, length):
            return index
        size = self.size(tensor, axis)
        low = self.add(operator.neg, size) if from_end else 0
        held = self.add(aten.clamp.default, index, low, self.add(operator.sub, size, 1))
        self.require(self.add(aten.eq.Tensor, held, index), OUT_OF_RANGE)
        return held


def _counts_along(index: Any, length: Any) -> bool:
    """Returns whether the integers are positions along an axis of this length, as from `nonzero`, `sort` or `nms`.

    The core cannot tell this where sizes depend on data.
    """
    while getattr(index.target, "is_view", False) and index.target is not aten.view.dtype:
        if (
            index.target is aten.select.int
            and index.args[0].target is aten.nonzero.default
            and index.args[1] in (1, -1)
        ):
            return str(index.args[0].args[0].meta["val"].shape[index.args[2]]) == str(length)
        index = index.args[0]
    if index.target is aten.index.Tensor:
        return _counts_along(index.args[0], length)
    if index.target is aten.nonzero.default:
        return [str(size) for size in index.args[0].meta["val"].shape] == [str(length)]
    if op_name(index.target) == "torchvision.nms":
        return str(index.args[1].meta["val"].shape[0]) == str(length)
    if index.target is not operator.getitem or index.args[1] != 1:
        return False
    if getattr(index.args[0].target, "overloadpacket", None) not in (aten.sort, aten.topk):
        return False
    ranked = named_arguments(index.args[0])
    return (example := ranked["self"].meta["val"]).dim() > 0 and str(example.shape[ranked["dim"]]) == str(length)


def _indexed(name: str, tensor: str, axis: int | str | None, *, from_end: bool = False) -> Callable[[_Fallback], None]:
    """Returns the rule for an argument `name` that indexes an axis of the argument `tensor`.

    `axis` is a number, the name of an argument, or None for the flattened tensor.
    """

    def rule(op: _Fallback) -> None:
        if op.arguments.get(name) is not None:
            along = op.arguments[axis] if isinstance(axis, str) else axis
            op.replace(name, op.held_index(op.arguments[name], op.arguments[tensor], along, from_end=from_end))

    return rule


def _subscripted(op: _Fallback) -> None:
    held, axis = [], 0
    for index in op.arguments["indices"]:
        is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
        is_plain = index is not None and not is_mask
        held.append(op.held_index(index, op.arguments["self"], axis, from_end=True) if is_plain else index)
        axis += index.meta["val"].dim() if is_mask else 1
    op.replace("indices", held)


def _bags(op: _Fallback) -> None:
    _indexed("indices", "weight", 0)(op)
    offsets = op.arguments["offsets"]
    within = op.add(aten.clamp.default, offsets, 0, op.size(op.arguments["indices"], 0))
    first = op.add(aten.slice.Tensor, within, 0, 0, 1)
    held = op.add(aten.slice_scatter.default, within, op.add(aten.mul.Scalar, first, 0), 0, 0, 1)
    ordered = op.add(operator.getitem, op.add(aten.sort.default, held), 0)
    problem = "the offsets must start at 0, never fall, and not pass the number of indices."
    op.require(op.add(aten.eq.Tensor, ordered, offsets), problem)
    op.replace("offsets", ordered)


def _classes(op: _Fallback) -> None:
    target, scores = op.arguments["target"], op.arguments["self"]
    counted = op.add(aten.ne.Scalar, target, op.arguments["ignore_index"])
    held = op.held_index(op.add(aten.mul.Tensor, target, counted), scores, min(1, scores.meta["val"].dim() - 1))
    op.replace("target", op.add(aten.where.self, counted, held, target))


def _divided(op: _Fallback) -> None:
    divisor = op.arguments["other"]
    if not isinstance(divisor, Node) or op.arguments.get("rounding_mode", "floor") is None:
        return
    examples = map_arg((op.arguments["self"], divisor), lambda each: each.meta["val"])
    dtype = torch.result_type(*examples) if isinstance(examples[1], torch.Tensor) else torch.float32
    if not dtype.is_floating_point and not dtype.is_complex:
        op.require(op.add(aten.ne.Scalar, divisor, 0), "an integer is divided by zero.")
        op.replace("other", op.add(aten.masked_fill.Scalar, divisor, op.add(aten.eq.Scalar, divisor, 0), 1))


def _rounded_quotient(op: _Fallback) -> None:
    if "rounding_mode" in op.arguments:
        _divided(op)


def _mask_with_source(op: _Fallback) -> None:
    mask, x = op.arguments["mask"], op.arguments["self"]
    picked = op.add(aten.sum.default, op.add(aten.logical_and.default, mask, op.add(aten.ones_like.default, x)))
    enough = op.add(aten.le.Scalar, picked, op.size(op.arguments["source"], None))
    holds = op.require(enough, "the mask picks more elements than the source has.")
    op.replace("mask", op.add(aten.logical_and.default, mask, holds))


def _repeats(op: _Fallback) -> None:
    repeats, total = op.arguments["repeats"], op.arguments["output_size"]
    if not isinstance(repeats, Node) or not isinstance(repeats.meta["val"], torch.Tensor):
        return
    repeats = op.add(aten.view.default, repeats, [-1]) if not repeats.meta["val"].dim() else repeats
    held = op.add(aten.clamp.default, repeats, 0)
    op.require(op.add(aten.eq.Tensor, held, repeats), "a count of repeats is negative.")
    # One count may stand for all the elements.
    if total is not None and ("self" not in op.arguments or str(repeats.meta["val"].numel()) != "1"):
        missing = op.add(aten.rsub.Scalar, op.add(aten.sum.default, held), total)
        holds = op.require(op.add(aten.eq.Scalar, missing, 0), "the counts of repeats do not add up to output_size.")
        held = op.add(aten.mul.Tensor, held, holds)
        # If the counts are wrong, the first element gets all the repeats.
        room = op.add(aten.mul.Scalar, op.add(aten.logical_not.default, holds), total)
        first = op.add(aten.add.Tensor, op.add(aten.slice.Tensor, held, 0, 0, 1), room)
        held = op.add(aten.slice_scatter.default, held, first, 0, 0, 1)
    op.replace("repeats", held)


def _weights_of_choices(op: _Fallback) -> None:
    weights = op.arguments["self"]
    total = op.add(aten.sum.dim_IntList, weights, [-1], True)
    usable = op.add(
        aten.logical_and.default, op.add(aten.ge.Scalar, weights, 0), op.add(aten.lt.Scalar, weights, torch.inf)
    )
    usable = op.add(aten.logical_and.default, usable, op.add(aten.gt.Scalar, total, 0))
    holds = op.require(usable, "the probabilities must be finite, not negative, and not all 0.")
    op.replace("self", op.add(aten.masked_fill.Scalar, weights, op.add(aten.logical_not.default, holds), 1))


_ALONG_DIM = "gather index_add index_copy index_reduce index_select scatter scatter_add scatter_reduce"
_RULES: dict[Any, Callable[[_Fallback], None]] = {
    **{getattr(aten, name): _indexed("index", "self", "dim") for name in _ALONG_DIM.split()},
    aten.index_fill: _indexed("index", "self", "dim", from_end=True),
    **dict.fromkeys((aten.take, aten.put), _indexed("index", "self", None, from_end=True)),
    **dict.fromkeys((aten.index, aten.index_put), _subscripted),
    aten.embedding: _indexed("indices", "weight", 0),
    aten.embedding_renorm: _indexed("indices", "self", 0, from_end=True),
    **dict.fromkeys((aten._embedding_bag, aten._embedding_bag_forward_only), _bags),
    aten.searchsorted: _indexed("sorter", "sorted_sequence", -1),
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), _classes),
    **dict.fromkeys((aten.floor_divide, aten.remainder, aten.fmod), _divided),
    aten.div: _rounded_quotient,
    aten.masked_scatter: _mask_with_source,
    aten.repeat_interleave: _repeats,
    aten.multinomial: _weights_of_choices,
}
