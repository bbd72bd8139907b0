"""Keeps the length of a sequence dynamic in LSTM, GRU and RNN.

To find the shapes of their results PyTorch unrolls them, which fixes the length. While a model is traced, an
operator that only states those shapes stands in for each.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing

_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _results(x: torch.Tensor, hx: Any, params: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = settings
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    batch, length = x.shape[:2] if batch_first else x.shape[1::-1]
    internals.check(states[0].shape[1] == batch, lambda: "the hidden state and the input have different batch sizes")
    output = x.new_empty(length, batch, states[0].shape[2] * (2 if bidirectional else 1))
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


@functools.cache
def _stand_ins() -> dict[Any, Any]:
    """Defines the stand-in operators, and returns the one for each ATen operator."""
    table = {}
    for name in _NAMES:
        operator = getattr(torch.ops.aten, name).input
        torch.library.define(f"trtcore_tracing::{name}", "(" + str(operator._schema).partition("(")[2])
        torch.library.register_fake(f"trtcore_tracing::{name}", _results)
        table[operator] = getattr(torch.ops.trtcore_tracing, name).default
    return table


class _StandIn(TorchFunctionMode):
    """A mode that calls the stand-in in place of each recurrent operator."""

    def __init__(self) -> None:
        super().__init__()
        self._table = _stand_ins() | {getattr(torch, name): getattr(torch.ops.trtcore_tracing, name) for name in _NAMES}

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._table and len(args) + len(kwargs) == 9:
            x = args[0] if args else kwargs.get("input")
            # A packed sequence has 2 axes, and autocast chooses dtypes deep inside the real operator.
            if x is not None and x.dim() == 3 and not torch.is_autocast_enabled(x.device.type):
                func = self._table[func]
        return func(*args, **kwargs)


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    original = torch.nn.RNNBase.flatten_parameters

    def flatten_parameters(self: Any) -> None:
        # Packing weights for cuDNN reads their addresses, which traced tensors do not have.
        if not _tracing.in_this_thread():
            original(self)

    with _StandIn(), mock.patch.object(torch.nn.RNNBase, "flatten_parameters", flatten_parameters):
        yield


def restore_operators(module: torch.fx.GraphModule) -> None:
    """Puts the real recurrent operators back in place of their stand-ins."""
    originals = {stand_in: operator for operator, stand_in in _stand_ins().items()}
    for each in module.modules():
        if not isinstance(each, torch.fx.GraphModule):
            continue
        nodes = [node for node in each.graph.nodes if node.target in originals]
        for node in nodes:
            node.target = originals[node.target]
        if nodes:
            each.recompile()
