"""Finds the conditions on sizes that a graph needs, but for which tracing records no guard."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from trtcore._base.operators import aten_name, named_arguments
from trtcore._base.sizes import Size, is_at_most, is_equal, is_less, negation
from trtcore._frontends.pytorch.capture.counts import Counts, Span
from trtcore._frontends.pytorch.capture.expressions import Translator

_ALONG_AN_AXIS = {"gather", "index_add", "index_copy", "index_reduce", "index_select"}
_ALONG_AN_AXIS |= {"scatter", "scatter_add", "scatter_reduce", "index_fill"}
# These operators have no result for an empty tensor.
_CHOOSING = {"amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "mode"}


def missed_guards(
    traced: torch.fx.Graph, functional: torch.fx.Graph, translator: Translator, constants: Mapping[Node, torch.Tensor]
) -> Iterator[tuple[Size, str]]:
    """Yields each missing guard, with a description of what the model does wrong where the guard is 0."""
    for node in (*traced.nodes, *functional.nodes):
        if (kind := aten_name(node)) in ("squeeze", "squeeze_"):
            open_sizes = (size for size in sizes_along(node, translator) if isinstance(size, str))
            yield from ((negation(is_equal(size, 1)), "squeezes an open axis") for size in open_sizes)
        elif kind in _CHOOSING and "other" not in named_arguments(node):
            yield from (
                (is_less(0, size), f"takes the {kind} of no elements") for size in sizes_along(node, translator)
            )
    counts = Counts(functional, translator, constants)
    for node in functional.nodes:
        for index, length, wraps in lookups(node):
            if (span := counts.get(index)) is not None and (size := translator.size(length)) is not None:
                yield _within(span, size, wraps, translator, length), "indexes past the end of a tensor"


def sizes_along(node: Node, translator: Translator) -> Iterator[Size]:
    """Yields the sizes of the axes that the operator works along."""
    arguments = named_arguments(node)
    if not torch.is_tensor(tensor := getattr(arguments.get("self"), "meta", {}).get("val")) or not tensor.dim():
        return
    axes = arguments.get("dim")
    for axis in [axes] if isinstance(axes, int) else axes or range(tensor.dim()):
        if isinstance(axis, int) and (size := translator.size(tensor.shape[axis])) is not None:
            yield size


def lookups(node: Node) -> Iterator[tuple[Any, Any, bool]]:
    """Yields each index of the operator, the length of what it indexes, and whether it may count from the end."""
    arguments = named_arguments(node) if (kind := aten_name(node)) else {}
    if kind in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield arguments["indices"], arguments["weight"].meta["val"].shape[0], False
    elif kind == "select":
        yield arguments["index"], arguments["self"].meta["val"].shape[arguments["dim"]], True
    elif kind == "take":
        yield arguments["index"], arguments["self"].meta["val"].numel(), True
    elif kind in _ALONG_AN_AXIS and (shape := arguments["self"].meta["val"].shape):
        yield arguments["index"], shape[arguments["dim"]], kind == "index_fill"
    elif kind in ("index", "index_put"):
        lengths = iter(arguments["self"].meta["val"].shape)
        for index in arguments["indices"]:
            if index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8):
                for _ in range(index.meta["val"].dim()):
                    next(lengths)
            else:
                yield index, next(lengths), True


def _within(span: Span, length: Size, wraps: bool, translator: Translator, traced: Any) -> Size:
    """Returns the guard that the indices in `span` lie within an axis of this length."""
    # An attention mask is indexed like this by the batch of its ids. Two axes with one range are taken to be equal.
    if span.length is not None and wraps and span.low == 0 and span.step == 1:
        count, ranges = translator.size(span.length), translator.ranges
        if (
            count in ranges
            and ranges[str(count)] == ranges.get(str(length))
            and span.length.node.hint == traced.node.hint
        ):
            return is_equal(str(count), length)
    fits = f"min({is_at_most(f'mul(-1,{length})' if wraps else 0, span.low)},{is_less(span.high, length)})"
    return f"max({fits},{is_less(span.count, 1)})"
