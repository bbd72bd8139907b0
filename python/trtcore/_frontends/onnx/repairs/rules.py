"""Defines `Rule`, which is one kind of repair, and `Site`, the node that a rule works on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from trtcore._engines.onnx.graphs import origin, results
from trtcore._frontends.onnx.repairs.writing import Expr, UnrepairableError, Writer

__all__ = ["Replacement", "Rule", "Site", "UnrepairableError", "rule"]

# What a rule returns: the node's new outputs in order (unused ones may be left out), or None to leave the node alone.
Replacement = Expr | Sequence[Expr | None] | None


@dataclasses.dataclass(frozen=True)
class Rule:
    """One kind of repair: the operators that it applies to, and the function that rewrites them.

    With no `op_types` it applies to any operator. With `once`, it skips the nodes that it wrote itself.
    """

    op_types: tuple[str, ...]
    change: str
    rewrite: Callable[["Site"], Replacement]
    once: bool

    def takes(self, node: ir.Node) -> bool:
        return (node.op_type in self.op_types and not node.domain) if self.op_types else True


def rule(*op_types: str, change: str, once: bool = True) -> Callable[[Callable[["Site"], Replacement]], Rule]:
    """Returns a decorator that makes a function a `Rule`. `change` describes the repair in the report."""
    return lambda rewrite: Rule(op_types, change, rewrite, once)


class Site(Writer):
    """A node that is being repaired, and the writer of the nodes that replace it. `site[i]` is its i-th input."""

    def __init__(self, node: ir.Node, rule: Rule, opsets: dict[str, int]) -> None:
        super().__init__()
        self.node = node
        self.opsets = opsets
        self._rule = rule

    @property
    def refused(self) -> bool:
        """Whether TensorRT has failed to build the node."""
        return bool(self.node.meta.get("refused"))

    @property
    def inputs(self) -> list[Expr | None]:
        return [self.optional(index) for index in range(len(self.node.inputs))]

    def __getitem__(self, index: int) -> Expr:
        if (given := self.optional(index)) is None:
            raise UnrepairableError(f"it lacks its input number {index}")
        return given

    def optional(self, index: int) -> Expr | None:
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        return None if value is None else Expr(self, value)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def needs(self, output: int) -> bool:
        """Returns whether the node's output with this index is used."""
        return any(value.index() == output for value in results(self.node))

    def again(self, *inputs: Any, **attributes: Any) -> Expr:
        """Writes the same operator on other inputs, and returns its first output. An attribute of None is dropped."""
        return self.op(self.node.op_type, *inputs, **{**self.node.attributes, **attributes})

    def discard(self) -> None:
        """Disconnects the nodes that were written, so that they no longer count as users of the graph's values."""
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def replace_by(self, replacement: Expr | Sequence[Expr | None]) -> None:
        given = [replacement] if isinstance(replacement, Expr) else replacement
        old = results(self.node)
        # Each new value takes over an old value's name, so it must not be a value that already exists.
        new = [self.Identity(given[value.index() or 0]).value for value in old]
        for node in self.nodes:
            node.meta["origin"] = origin(self.node)
            node.meta["rules"] = {*self.node.meta.get("rules", ()), self._rule}
        self.name_after(self.node)
        assert self.node.graph is not None
        ir.convenience.replace_nodes_and_values(self.node.graph, self.node, [self.node], self.nodes, old, new)
