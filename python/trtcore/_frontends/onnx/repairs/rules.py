"""What a repair is, and the place in the graph that it works on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from trtcore._engines.onnx.graphs import origin, results
from trtcore._frontends.onnx.repairs.writing import Expr, UnrepairableError, Writer

__all__ = ["Replacement", "Rule", "Site", "UnrepairableError", "rule"]

# The node's outputs in order, of which unused ones may be left out; or None to leave the node alone.
Replacement = Expr | Sequence[Expr | None] | None


@dataclasses.dataclass(frozen=True)
class Rule:
    """No `op_types` means any. With `once`, it leaves alone the nodes that it wrote itself."""

    op_types: tuple[str, ...]
    change: str
    rewrite: Callable[["Site"], Replacement]
    once: bool

    def takes(self, node: ir.Node) -> bool:
        return (node.op_type in self.op_types and not node.domain) if self.op_types else True


def rule(*op_types: str, change: str, once: bool = True) -> Callable[[Callable[["Site"], Replacement]], Rule]:
    """`change` is what the report says."""
    return lambda rewrite: Rule(op_types, change, rewrite, once)


class Site(Writer):
    """A node, and a writer of those that replace it."""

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
        return any(value.index() == output for value in results(self.node))

    def again(self, *inputs: Any, **attributes: Any) -> Expr:
        """The first output of the same operator on other inputs. An attribute of None is dropped."""
        return self.op(self.node.op_type, *inputs, **{**self.node.attributes, **attributes})

    def discard(self) -> None:
        for node in self.nodes:
            for index in range(len(node.inputs)):
                node.replace_input_with(index, None)

    def replace_by(self, replacement: Expr | Sequence[Expr | None]) -> None:
        given = [replacement] if isinstance(replacement, Expr) else replacement
        old = results(self.node)
        # Each new value takes over a name, so it must be one of its own.
        new = [self.Identity(given[value.index() or 0]).value for value in old]
        for node in self.nodes:
            node.meta["origin"] = origin(self.node)
            node.meta["rules"] = {*self.node.meta.get("rules", ()), self._rule}
        self.name_after(self.node)
        assert self.node.graph is not None
        ir.convenience.replace_nodes_and_values(self.node.graph, self.node, [self.node], self.nodes, old, new)
