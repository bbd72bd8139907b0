"""Reads the metadata of FX nodes: the module and the source line that they came from, and their marks."""

from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.operators import op_name
from trtcore._frontends.pytorch.capture.model import CAST_KEY, SOURCE_KEY, FlatModel
from trtcore._spec.report import Place

# Keys in the "custom" metadata of a node that another format was translated into: the operator that it stands for, and
# the reason why it cannot be in an engine.
OP_KEY, REFUSAL_KEY = "trtcore_op", "trtcore_refusal"
# The key of the name that such a format gives to a result, by which an engine then knows it.
NAME_KEY = "trtcore_name"


def module_paths(node: Node) -> list[str]:
    """Returns the paths of the modules that the operator ran in, outermost first, without the model itself."""
    paths = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    prefix = FlatModel.PREFIX + "."
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def module_of(node: Node) -> str:
    return next(reversed(module_paths(node)), "")


def mark_of(node: Node, key: str) -> str:
    return node.meta.get("custom", {}).get(key, "")


def source_of(node: Node) -> str:
    return mark_of(node, SOURCE_KEY)


def place_of(node: Node) -> Place:
    op = mark_of(node, OP_KEY) or ".".join(op_name(node.target).split(".")[:2])
    return Place(op, module_of(node), source_of(node))


def cast_of(node: Node) -> Any:
    """Returns the `_C.Cast` that the node stands for, if the model's own code cast its result to float32."""
    # The operator that reads the alias inherits its mark.
    name = node.target is torch.ops.aten.alias.default and node.meta.get("custom", {}).get(CAST_KEY)
    return getattr(_C.Cast, name) if name else None
