"""Finds the nodes that `run_in_torch` or `keep_fp32` names: by operator, by name or by a glob of names."""

import difflib
import fnmatch
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from trtcore._base.errors import InputError
from trtcore._engines.onnx.graphs import origin


def is_named(node: ir.Node, entries: Sequence[Any]) -> bool:
    return any(entry in origin(node) or fnmatch.fnmatchcase(origin(node)[1], str(entry)) for entry in entries)


def require_known(graph: ir.Graph, option: str, entries: Sequence[Any]) -> None:
    """Raises InputError if an entry of the option names no node."""
    nodes = list(graph.all_nodes())
    for entry in entries:
        if not any(is_named(node, [entry]) for node in nodes):
            nearest = difflib.get_close_matches(str(entry), {each for node in nodes for each in origin(node)}, n=1)
            raise InputError(
                f"{option}: {entry!r} is neither an operator nor the name of a node that the model computes."
                + "".join(f" Did you mean '{each}'?" for each in nearest)
            )
