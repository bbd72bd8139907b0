"""How operators without a converter are rewritten into those with one."""

import functools
from collections.abc import Callable, Set
from typing import Any

import torch

from trtcore import _C
from trtcore._capture.nodes import op_name

Table = dict[Any, Callable[..., Any]]


@functools.cache
def _standard() -> Table:
    converted = _C.converted_ops()
    table = torch.export.default_decompositions().materialize()
    return {operator: rule for operator, rule in table.items() if op_name(operator) not in converted}


def decomposition_table(kept_whole: Set[Any]) -> Table:
    """PyTorch's rules for Core ATen, but for operators that have a converter or are to stay whole."""
    return {operator: rule for operator, rule in _standard().items() if operator not in kept_whole}
