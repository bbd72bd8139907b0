"""Finds the sizes of a captured graph that depend on data, and chooses the range that engines take of each."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtcore._base import _C
from trtcore._base.operators import aten_name, closure, op_name
from trtcore._base.sizes import Size, evaluate, is_less
from trtcore._frontends.pytorch.capture.assumptions import sizes_along
from trtcore._frontends.pytorch.capture.coverage import Variant
from trtcore._frontends.pytorch.capture.export import Capture, Observed
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.state.watch import trial_run

aten = torch.ops.aten

_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)
_ANY_SIZE = 1 << 61
# What a size is taken to be if the examples gave it no elements.
_UNSEEN = 32
_LEAST_CEILING = 64
# A size that can never pass this many times its ceiling gets its whole range at once.
_WORTH_COVERING = 4
# How many values are tried at the ends of a range and at its optimum, for one that meets the model's assertions.
_TRIED = 2048


class Origin(NamedTuple):
    """Where a size is read: an axis of a node's result, or with no axis the number that the node gives.

    `result` is None unless the node has several.
    """

    node: Node
    result: int | None
    axis: int | None

    def read(self, value: Any) -> Any:
        value = value if self.result is None else value[self.result]
        return value if self.axis is None else value.shape[self.axis]


class DataSizes:
    """The sizes of one variant that depend on data, as symbols beside those of its inputs.

    Any size that the others do not express is a symbol of its own. What `translator` gives is right for every value of
    them, and not only within the engines' ranges.
    """

    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._graph = variant.capture.module.graph
        self.translator = variant.capture.translator
        self.origins: dict[str, Origin] = {}
        self._may_be_empty: dict[Size, bool] = {}
        found = [(at, size) for node in self._graph.nodes for at, size in _open_sizes(node)]
        of_tensors = {size.node.expr for origin, size in found if origin.axis is not None}
        for origin, size in found:
            expression = size.node.expr
            if self.translator.size(size) is None and any(each.has(expression) for each in of_tensors):
                name = "_".join(str(each) for each in (origin.node.name, "size", *origin[1:]) if each is not None)
                is_count = origin.axis is not None or size.node.shape_env.bound_sympy(expression).lower >= 0
                self.translator = self.translator.extended(expression, name, (0 if is_count else -_ANY_SIZE, _ANY_SIZE))
                self.origins[name] = origin

    def within(self, size: Size) -> set[str]:
        """Returns the symbols from data that a size depends on."""
        return _C.size_symbols(size) & self.origins.keys() if self.origins else set()

    @functools.cached_property
    def asserted(self) -> set[Node]:
        """The numbers that assertions read. They are computed as the model does, since the symbols assume them true."""
        assertions = [node for node in self._graph.nodes if node.target in _ASSERTIONS]
        return closure(assertions, lambda node: filter(gives_number, node.all_input_nodes))

    @functools.cached_property
    def guards(self) -> list[Size]:
        """The conditions that the model asserts of these sizes."""
        assertions = self._graph.find_nodes(op="call_function", target=aten._assert_scalar.default)
        sizes = (self.translator.size(each.meta["val"]) for node in assertions for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(sizes) if each is not None and self.within(each)]

    @functools.cached_property
    def symbols(self) -> list[_C.Symbol]:
        """Each size with the range and the optima that engines are built for. No range has 0."""
        call, symbols = self._variant.signature, list[_C.Symbol]()
        optima, ranges = call.optimal, {each.name: (each.low, each.high) for each in call.symbols}
        usual = self._usual() if self.origins else []
        for name in self.origins:
            seen = self._variant.capture.observed.get(name, Observed(0, 0))
            top, most = ceiling(seen.largest), self._most(name, ranges)
            top = most if most is not None and most <= _WORTH_COVERING * top else top
            typical = min(seen.typical or _UNSEEN, top := max(top, 1))
            # The next call's size is as likely to be a little larger as a little smaller.
            wanted = typical + typical // 4 + 1
            # The top is a bucket anyway, and one just below it would save nothing.
            wanted = top if 5 * wanted > 4 * top else wanted
            tried = np.unique(np.clip(np.add.outer([1, wanted, top], np.arange(-_TRIED, _TRIED)), 1, top))
            own = (each for each in usual if _C.size_symbols(each) == {name} and evaluate(each, {name: typical}))
            conditions = [*self.guards, *own]
            allowed = _meeting(conditions, name, tried, {})
            for optimum in optima:
                possible = _meeting(self.guards, name, allowed, optimum)
                optimum[name] = int(possible[min(int(possible.searchsorted(wanted)), len(possible) - 1)])
            ranges[name] = int(allowed[0]), int(allowed[-1])
            symbols.append(_C.Symbol(name, *ranges[name], [each[name] for each in optima]))
        return symbols

    def _usual(self) -> list[Size]:
        """Returns the conditions under which every tensor has elements, and has as many axes as in the trace."""
        sizes = (self.translator.size(size) for node in self._graph.nodes for _, size in _open_sizes(node, False))
        conditions = [is_less(0, size) for size in dict.fromkeys(sizes) if size is not None]
        for node in (each for each in self._graph.nodes if aten_name(each) == "squeeze"):
            conditions += [is_less(1, size) for size in sizes_along(node, self.translator)]
        return conditions

    def may_be_empty(self, size: Size) -> bool:
        """Returns whether a size that depends on data may be 0 within the ranges, which engines do not take."""
        if size not in self._may_be_empty:
            symbols = [*self._variant.signature.symbols, *self.symbols]
            self._may_be_empty[size] = bool(self.within(size)) and _C.shape_range([size], symbols).smallest == [0]
        return self._may_be_empty[size]

    def is_covered(self, name: str) -> bool:
        """Returns whether 0 is the only value that a size can have outside its range."""
        symbol, most = next(each for each in self.symbols if each.name == name), self._most(name, {})
        return symbol.low == 1 and most is not None and most <= symbol.high

    def _most(self, name: str, ranges: dict[str, tuple[int, int]]) -> int | None:
        """Returns the number of candidates that a size counts some of, if it is such a count."""
        node = self.origins[name].node
        operands: list[Any] = [each.meta.get("val") for each in node.all_input_nodes]
        picks = node.target is aten.index.Tensor and [each.dtype for each in operands[1:]] == [torch.bool]
        if not (picks or node.target is aten.nonzero.default or op_name(node.target) == "torchvision.nms"):
            return None
        count = self.translator.size(operands[-1].numel())
        return None if count is None else _C.size_bounds(count, {**self.translator.ranges, **ranges})[1]


def ceiling(largest: int) -> int:
    """Returns the end of a range with room for a size. It at least doubles, so a range seldom has to grow."""
    return max(1 << (2 * max(largest, 1) - 1).bit_length(), _LEAST_CEILING)


def gives_number(node: Node) -> bool:
    """Returns whether a node gives a Python number or nothing, and no tensor."""
    return not isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _open_sizes(node: Node, numbers: bool = True) -> Iterator[tuple[Origin, Any]]:
    """Yields the sizes of a node's results that depend on data, and with `numbers` such a result itself."""
    example = node.meta.get("val") if node.op == "call_function" and node.users else None
    results: Any = enumerate(example) if isinstance(example, tuple | list) else [(None, example)]
    for at, result in results:
        sizes: Any = enumerate(result.shape) if isinstance(result, torch.Tensor) else [(None, result)] * numbers
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.hint is None and free_unbacked_symbols(size.node.expr):
                yield Origin(node, at, axis), size


def _meeting(conditions: Iterable[Size], name: str, values: np.ndarray, known: dict[str, int]) -> np.ndarray:
    """Returns the values of one symbol that meet the conditions on it and on `known`, or all of them if none does."""
    for each in conditions:
        if name in (names := _C.size_symbols(each)) and names <= {name, *known}:
            with np.errstate(divide="ignore"):
                met = values[evaluate(each, known | {name: values}) != 0]
            values = met if len(met) else values
    return values


class _AllSeen(Exception):
    """Raised to stop a run once the last size has been read."""


def observe(calls: Iterable[tuple[GraphRunner, Sequence[torch.Tensor]]]) -> None:
    """Runs the calls, and notes the sizes that they reach in each graph's capture. The first is the typical one."""
    for graph, tensors in calls:
        _observe_call(graph, tensors)


def _observe_call(graph: GraphRunner, tensors: Sequence[torch.Tensor]) -> None:
    waiting = dict(DataSizes(graph.variant).origins)

    def watch(node: Node, result: Any) -> Any:
        for name in [name for name, origin in waiting.items() if origin.node is node]:
            note_size(graph.capture, name, waiting.pop(name).read(result))
        if not waiting:
            raise _AllSeen
        return result

    # Verification reports an example that the model refuses.
    with trial_run(), contextlib.suppress(_AllSeen, IndexError, RuntimeError, ValueError):
        graph.run(tensors, watch)


def note_size(capture: Capture, name: str, size: int) -> None:
    """Notes a value of a size. Copies of the capture keep what they had."""
    before = capture.observed.get(name, Observed(0, 0))
    capture.observed = {**capture.observed, name: Observed(before.typical or max(size, 0), max(before.largest, size))}
