"""Estimates the arithmetic of a captured graph's operators, to say how much of it is outside the engines."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from trtcore._base import torch_internals as internals
from trtcore._base.errors import warn
from trtcore._base.operators import aten_name, op_name
from trtcore._spec.report import Fallback

_MOST_OUTSIDE = 0.1
_PRODUCTS = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "addmm": 1, "baddbmm": 1}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Work(NamedTuple):
    """The arithmetic of one operator. It has a `fallback` if it is outside the engines."""

    amount: int
    fallback: Fallback | None
    is_asked_for: bool


def shares(work: Sequence[Work]) -> tuple[float, tuple[float, Fallback] | None]:
    """Returns the share of the work that is in engines, and the share that is outside them unasked with its cause.

    The cause is the first operator with the reason that accounts for the most work.
    """
    total = sum(each.amount for each in work) or 1
    inside = sum(each.amount for each in work if each.fallback is None) / total
    outside = [(each.amount, each.fallback) for each in work if each.fallback and each.amount and not each.is_asked_for]
    by_reason = collections.Counter[str]()
    for amount, fallback in outside:
        by_reason[fallback.reason] += amount
    causes = (
        fallback for reason, _ in by_reason.most_common(1) for _, fallback in outside if fallback.reason == reason
    )
    return inside, next(((by_reason.total() / total, each) for each in causes), None)


def warn_of_work_outside(share: float, cause: Fallback) -> None:
    if share > _MOST_OUTSIDE:
        warn(f"{share:.0%} of the model's work runs outside the engines. The first cause is {cause}")


def multiplies(node: Node) -> bool:
    """Returns whether each of a node's results is a long sum of products."""
    name = aten_name(node)
    return name in _PRODUCTS or name in _RECURRENT or name.startswith("conv") or "scaled_dot_product" in name


def work_of(node: Node, value: Callable[[Any], int]) -> int:
    """Returns a node's multiplications, or else its number of results. `value` gives the value of a size."""

    def count(shape: Any) -> int:
        return math.prod(map(value, shape))

    if isinstance(node.target, internals.HigherOrderOperator):
        module = node.graph.owning_module
        held = [getattr(module, str(each.target)) for each in node.all_input_nodes if each.op == "get_attr"]
        graphs = [each.graph for each in held if isinstance(each, GraphModule)]
        return max((sum(work_of(each, value) for each in graph.nodes) for graph in graphs), default=0)
    result = next(iter(internals.tree_leaves(node.meta.get("val"))), None)
    is_free = node.op != "call_function" or op_name(node.target) == "getitem" or getattr(node.target, "is_view", False)
    if is_free or not isinstance(result, torch.Tensor):
        return 0
    if not multiplies(node):
        return count(result.shape)
    name = aten_name(node)
    operands: Any = torch.fx.node.map_arg(node.args, lambda each: each.meta.get("val"))
    if name in _PRODUCTS:
        return count(result.shape) * value(operands[_PRODUCTS[name]].shape[-1])
    if name in _RECURRENT:
        weights = [each for each in operands if isinstance(each, tuple | list)][-1]
        return count(result.shape[:-1]) * sum(count(each.shape) for each in weights)
    if name.startswith("conv"):
        is_transposed = "transpose" in name or (name == "convolution" and operands[6])
        return count((operands[0] if is_transposed else result).shape) * count(operands[1].shape[1:])
    return count(result.shape) * 2 * value(operands[1].shape[-2])
