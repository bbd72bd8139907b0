"""What the rest of capture asks about FX nodes."""

from typing import Any

import torch
from torch.fx import Node

from trtcore import _C
from trtcore._capture.model import CAST_KEY, SOURCE_KEY, FlatModel
from trtcore._report import Place


def op_name(target: Any) -> str:
    """Such as "aten.add.Tensor", or "aten.relu" for a default overload."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


def named_arguments(node: Node) -> dict[str, Any]:
    """Every argument of the operator's schema, defaults included."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return {f"argument{index}": value for index, value in enumerate(node.args)} | dict(node.kwargs)
    return {
        each.name: node.args[index] if index < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for index, each in enumerate(node.target._schema.arguments)
    }


def is_random(node: Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = named_arguments(node)
    return all(arguments.get(name, True) not in (0, False) for name in ("train", "training", "dropout_p", "dropout"))


def module_paths(node: Node) -> list[str]:
    """The modules that the operator ran in, outermost first, without the model itself."""
    paths = (path for path, _ in (node.meta.get("nn_module_stack") or {}).values())
    prefix = FlatModel.PREFIX + "."
    return [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]


def module_of(node: Node) -> str:
    return next(reversed(module_paths(node)), "")


def source_of(node: Node) -> str:
    return node.meta.get("custom", {}).get(SOURCE_KEY, "")


def place_of(node: Node) -> Place:
    return Place(".".join(op_name(node.target).split(".")[:2]), module_of(node), source_of(node))


def cast_of(node: Node) -> Any:
    """The `_C.Cast` that the node stands for, if the model's source made its result float32."""
    # The operator that reads the alias inherits its mark.
    name = node.target is torch.ops.aten.alias.default and node.meta.get("custom", {}).get(CAST_KEY)
    return getattr(_C.Cast, name) if name else None
