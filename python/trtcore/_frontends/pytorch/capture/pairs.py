"""Writes float32 operators that stand for arithmetic on complex numbers, and on angles of float64."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten

# A real value as one tensor or number, or a complex one as its real and imaginary parts.
Parts = list[Any]

# An int64 holds an angle as a fraction of a turn, so that overflow drops exactly the whole turns.
_TURN = 2.0**64
_FRACTION = 2.0**24


class PairWriter:
    """Adds operators to a graph, just after the node `origin`, whose module and source line they get."""

    def __init__(self, origin: Node) -> None:
        self._origin = origin
        self._next = origin.next
        while self._next.op == "placeholder":
            self._next = self._next.next

    def call(self, operator: Any, *args: Any, **kwargs: Any) -> Node:
        with self._origin.graph.inserting_before(self._next):
            node = self._origin.graph.call_function(operator, args, kwargs)
        examples = map_arg((args, kwargs), lambda each: each.meta["val"])
        example = self._origin.meta["val"]
        with (example[0] if isinstance(example, list | tuple) else example).fake_mode:
            node.meta = self._origin.meta | {"val": operator(*examples[0], **examples[1])}
        return node

    def cast(self, tensor: Node, dtype: torch.dtype = torch.float32) -> Node:
        return tensor if tensor.meta["val"].dtype == dtype else self.call(aten._to_copy.default, tensor, dtype=dtype)

    def times(self, a: Node, b: Any) -> Node:
        return self.call(aten.mul.Tensor, a, b)

    def plus(self, a: Node, b: Any) -> Node:
        return self.call(aten.add.Tensor, a, b)

    def minus(self, a: Node, b: Any) -> Node:
        return self.call(aten.sub.Tensor, a, b)

    def unstacked(self, pairs: Node) -> Parts:
        """Returns the parts of the complex numbers that a real tensor holds along its last axis."""
        return [self.call(aten.select.int, self.cast(pairs), -1, index) for index in range(2)]

    def stacked(self, parts: Parts) -> Node:
        return self.call(aten.cat.default, [self.call(aten.unsqueeze.default, each, -1) for each in parts], -1)

    def product(self, a: Parts, b: Parts) -> Parts:
        return [
            self.minus(self.times(a[0], b[0]), self.times(a[1], b[1])),
            self.plus(self.times(a[0], b[1]), self.times(a[1], b[0])),
        ]

    def polar(self, length: Node, angle: Node) -> Parts:
        return [self.times(length, self.call(each, angle)) for each in (aten.cos.default, aten.sin.default)]

    def angle(self, position: Node, rate: Node) -> Node:
        """Returns `position * rate` less its whole turns, in float32 and right to the last bit or two.

        `rate` is a float64 constant, so all that is computed from it alone is folded. A plain product in float32 would
        be wrong by a thousandth of a radian at position 10,000.
        """
        if not position.meta["val"].is_floating_point():
            return self._radians(self._turns(position, rate))
        position = self.cast(position)
        whole = self.call(aten.trunc.default, position)
        fraction = self.times(self.minus(position, whole), _FRACTION)
        steps = self.call(aten.trunc.default, fraction)
        small_rate = self.times(rate, 1 / _FRACTION)
        turns = self.plus(self._turns(whole, rate), self._turns(steps, small_rate))
        # This last term also carries a NaN or an infinity, which the integers lose.
        return self.plus(self._radians(turns), self.times(self.minus(fraction, steps), self.cast(small_rate)))

    def _turns(self, count: Node, rate: Node) -> Node:
        turns = self.call(aten.div.Tensor, rate, math.tau)
        within_half = self.minus(turns, self.call(aten.floor.default, self.plus(turns, 0.5)))
        return self.times(self.cast(count, torch.int64), self.cast(self.times(within_half, _TURN), torch.int64))

    def _radians(self, turns: Node) -> Node:
        return self.times(self.cast(turns), math.tau / _TURN)
