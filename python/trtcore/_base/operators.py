"""Helpers that describe the operator that a node of an FX graph calls."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals

# The key in a node's `meta` that marks a call which draws random numbers, though other calls of its operator do not.
DRAWS_KEY = "trtcore_draws"


def op_name(target: Any) -> str:
    """Returns an operator's name, such as "aten.add.Tensor", or "aten.relu" for a default overload."""
    if isinstance(target, internals.OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


def named_arguments(node: Node) -> dict[str, Any]:
    """Returns a node's arguments under their names in the operator's schema, defaults included."""
    if not isinstance(node.target, internals.OpOverload):
        return {f"argument{index}": value for index, value in enumerate(node.args)} | dict(node.kwargs)
    return {
        each.name: node.args[index] if index < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for index, each in enumerate(node.target._schema.arguments)
    }


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return DRAWS_KEY in node.meta
    arguments = named_arguments(node)
    return all(arguments.get(name, True) not in (0, False) for name in ("train", "training", "dropout_p", "dropout"))


def aten_name(node: Any) -> str:
    """Returns the name of a node's ATen operator without its overload, or "" for any other node."""
    namespace, _, name = op_name(getattr(node, "target", "")).partition(".")
    return name.partition(".")[0] if namespace == "aten" else ""


def closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Returns the nodes, and all that `step` leads to from them."""
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(step(node))
    return found
