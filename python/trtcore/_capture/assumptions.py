"""Conditions on sizes that a graph needs, and for which tracing records no guard."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from trtcore._capture.expressions import Translator
from trtcore._capture.nodes import named_arguments, op_name
from trtcore._sizes import Size, is_equal, is_less, negation

_KEEP_ELEMENTS = {"view", "reshape", "unsqueeze", "expand", "clone", "alias", "_to_copy"}


def unrecorded_guards(graph: torch.fx.Graph, translator: Translator) -> Iterator[Size]:
    """Each must not be 0. A plain 0 means that the traced sizes themselves do not work."""
    for node in graph.nodes:
        if _kind(node) in ("squeeze", "squeeze_"):
            yield from _squeeze_guards(node, translator)
        elif _kind(node) == "index":
            yield from _index_guards(node, translator)


def _kind(node: Any) -> str:
    namespace, _, name = op_name(getattr(node, "target", "")).partition(".")
    return name.partition(".")[0] if namespace == "aten" else ""


def _squeeze_guards(node: Node, translator: Translator) -> Iterator[Size]:
    """Tracing takes a dynamic axis not to be 1."""
    arguments = named_arguments(node)
    shape = arguments["self"].meta["val"].shape
    axes = arguments.get("dim", range(len(shape)))
    for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
        if isinstance(size := translator.size(shape[axis]), str):
            yield negation(is_equal(size, 1))


def _index_guards(node: Node, translator: Translator) -> Iterator[Size]:
    """An engine reads zeros where PyTorch raises, so an axis that is indexed by a count must be long enough.

    This is how an attention mask meets the batch of its ids. Two axes with one range are taken to be one axis.
    """
    arguments, ranges = named_arguments(node), translator.ranges
    for length, index in zip(arguments["self"].meta["val"].shape, arguments["indices"], strict=False):
        if index is not None and index.meta["val"].dtype == torch.bool:
            return
        count = _counted(index)
        sizes = [None if count is None else translator.size(each) for each in (count, length)]
        if None in sizes or sizes[0] == sizes[1]:
            continue
        if _hint(count) > _hint(length):
            yield 0
        needed, available = map(str, sizes)
        alike = needed in ranges and ranges[needed] == ranges.get(available) and _hint(count) == _hint(length)
        yield is_equal(needed, available) if alike else negation(is_less(available, needed))


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _keeps_elements(node: Any) -> bool:
    if _kind(node) == "slice":
        return str(node.meta["val"].shape) == str(node.args[0].meta["val"].shape)  # comparing sizes would add guards
    return _kind(node) in _KEEP_ELEMENTS or (_kind(node) == "add" and node.args[1] == 0)


def _counted(index: Any) -> Any:
    """n, if the index holds 0, 1, ..., n - 1 in some shape."""
    while _keeps_elements(index):
        index = index.args[0]
    if _kind(index) != "arange":
        return None
    arguments = named_arguments(index)
    return index.meta["val"].shape[0] if (arguments.get("start", 0), arguments.get("step", 1)) == (0, 1) else None
