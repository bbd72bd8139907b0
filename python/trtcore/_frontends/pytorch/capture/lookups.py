"""Tries out the lookups of a capture that may fail at some sizes, but whose indices no guard can bound."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from trtcore._base.errors import first_line
from trtcore._base.modes import Rehearsing
from trtcore._base.operators import aten_name, closure
from trtcore._base.randomness import private_random_numbers
from trtcore._frontends.pytorch.capture.assumptions import lookups
from trtcore._frontends.pytorch.capture.counts import Counts
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._spec.space import Point, ShapeSpace

_COUNTING = {"arange", "cumsum", "sum"}


class LookupTrial:
    """The part of a graph that leads to lookups whose indices no guard can bound.

    An example is positions that skip padding. Most graphs have no such lookups.
    """

    def __init__(self, space: ShapeSpace, capture: Capture) -> None:
        self._space = space
        self._capture = capture
        graph = capture.module.graph
        self._counts = Counts(graph, capture.translator, {})
        self._needed = _sources(filter(self._is_doubtful, graph.nodes), lambda node: True)

    def failure(self, point: Point) -> str | None:
        """Runs that part on the examples of these sizes, and returns the error message if it fails."""
        if not self._needed:
            return None
        capture, device = self._capture, self._capture.inputs[0].meta["val"].device
        values: dict[Node, Any] = {node: value for node, (_, value) in capture.held.items()}
        values.update(zip(capture.inputs, self._space.examples(point, device), strict=True))
        with (
            torch.no_grad(),
            private_random_numbers(0),
            contextlib.nullcontext() if device.type == "cpu" else Rehearsing(),
        ):
            try:
                for node in capture.module.graph.nodes:
                    if node in self._needed and node.op == "get_attr":
                        values[node] = capture.module.get_submodule(node.target)
                    elif node in self._needed and node.op == "call_function":
                        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                        values[node] = node.target(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (IndexError, RuntimeError) as error:
                return first_line(error)
        return None

    def _is_doubtful(self, node: Node) -> bool:
        operands = [(node.args[0], 0, False)] if aten_name(node) == "_assert_async" else lookups(node)
        for index, length, _ in operands:
            if isinstance(index, Node) and self._counts.get(index) is None:
                whole = [each for each in _sources([index], _is_whole) if _is_whole(each)]
                is_given = isinstance(length, torch.SymInt) and any(each.op == "placeholder" for each in whole)
                if is_given or any(aten_name(each) in _COUNTING for each in whole):
                    return True
        return False


def _is_whole(node: Node) -> bool:
    example = node.meta.get("val")
    return isinstance(example, torch.Tensor) and not example.is_floating_point()


def _sources(nodes: Iterable[Node], follows: Callable[[Node], bool]) -> set[Node]:
    """Returns the nodes and all that they are computed from, going back only through nodes that `follows` accepts."""
    return closure(nodes, lambda node: node.all_input_nodes if follows(node) else ())
