"""Lets a trace go on past Python that branches on a count from data, as `if boxes.numel() == 0` does.

The trace takes the branch of an ordinary count, and the graph asserts that. So it is for callers that can answer in
another way when the assertion fails.
"""

import contextlib
import threading
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.errors import is_library_file
from trtcore._frontends.pytorch.capture.model import FlatModel

_ORDINARY_COUNT = 24


@contextlib.contextmanager
def presuming(model: torch.nn.Module) -> Iterator[None]:
    """Presumes ordinary counts in this thread's traces of a model."""
    thread, decide = threading.get_ident(), SymNode.guard_bool

    def presume(condition: SymNode, *place: Any) -> bool:
        try:
            return decide(condition, *place)
        except GuardOnDataDependentSymNode:
            # What is presumed once the model has returned might not be asserted.
            codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
            is_in_model = threading.get_ident() == thread and FlatModel.observe.__code__ in codes
            if not is_in_model or (outcome := _ordinary_outcome(condition)) is None:
                raise
        internals.check(torch.SymBool(condition if outcome else condition.sym_not()))
        return outcome

    with _tracing.lock, mock.patch.object(SymNode, "guard_bool", presume), contextlib.ExitStack() as patches:
        for forward in {type(each).forward for each in model.modules()}:
            scope = getattr(forward, "__globals__", {"len": len})
            if "len" not in scope and not is_library_file(forward.__code__.co_filename):
                scope["len"] = _length
                patches.callback(scope.pop, "len", None)
        yield


def _length(value: Any) -> Any:
    """Stands in for `len`, which Python lets give only a fixed number."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _ordinary_outcome(condition: Any) -> bool | None:
    """Returns the condition's value for ordinary counts, or None if it is about anything else."""
    expression, ranges, counts = condition.expr, condition.shape_env.var_to_range, {}
    if set(free_unbacked_symbols(expression)) != expression.free_symbols:
        return None
    # No two counts are presumed equal.
    for count, symbol in enumerate(sorted(expression.free_symbols, key=str), _ORDINARY_COUNT):
        low, high = ranges[symbol].lower, ranges[symbol].upper
        if not symbol.is_integer or low < 0 or high <= 1:
            return None
        counts[symbol] = max(low, min(count, high - 1))
    return bool(expression.subs(counts))
