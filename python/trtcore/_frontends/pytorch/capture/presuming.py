"""Lets a trace go on past Python that branches on a count from data, as `if boxes.numel() == 0` does.

The trace takes the branch of an ordinary count, and the graph asserts that. So it is for callers that can answer in
another way when the assertion fails.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.errors import is_library_file

_ORDINARY_COUNT = 24


@contextlib.contextmanager
def presuming(model: torch.nn.Module) -> Iterator[None]:
    """Presumes ordinary counts in this thread's traces of a model."""
    thread, decide = threading.get_ident(), torch.SymBool.__bool__

    def presume(condition: torch.SymBool) -> bool:
        try:
            return decide(condition)
        except GuardOnDataDependentSymNode:
            is_models = threading.get_ident() == thread and not is_library_file(sys._getframe(1).f_code.co_filename)
            if not is_models or (outcome := _ordinary_outcome(condition)) is None:
                raise
        internals.check(condition if outcome else torch.sym_not(condition))
        return outcome

    with _tracing.lock, mock.patch.object(torch.SymBool, "__bool__", presume), contextlib.ExitStack() as patches:
        for forward in {type(each).forward for each in model.modules()}:
            scope = getattr(forward, "__globals__", {"len": len})
            if "len" not in scope and not is_library_file(forward.__code__.co_filename):
                scope["len"] = _length
                patches.callback(scope.pop, "len", None)
        yield


def _length(value: Any) -> Any:
    """Stands in for `len`, which Python lets give only a fixed number."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _ordinary_outcome(condition: torch.SymBool) -> bool | None:
    """Returns the condition's value for ordinary counts, or None if it is about anything else."""
    expression, ranges, counts = condition.node.expr, condition.node.shape_env.var_to_range, {}
    if set(free_unbacked_symbols(expression)) != expression.free_symbols:
        return None
    # No two counts are presumed equal.
    for count, symbol in enumerate(sorted(expression.free_symbols, key=str), _ORDINARY_COUNT):
        low, high = ranges[symbol].lower, ranges[symbol].upper
        if not symbol.is_integer or low < 0 or high <= 1:
            return None
        counts[symbol] = max(low, min(count, high - 1))
    return bool(expression.subs(counts))
