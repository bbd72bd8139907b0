"""The table of rules, and the helpers that rules share.

A rule is a function of a node's inputs, by position, and of its attributes, by name. An attribute that a later opset
made an input therefore needs no second form. A rule may also name these keywords:

- `opset`, the version of its domain;
- `outputs`, which says for each output whether anything reads it;
- `node`, the node itself.

A rule returns NotImplemented to have ONNX's definition of the operator written out. If it raises NotImplementedError,
or the node has an attribute that the rule does not name, ONNX Runtime runs the node.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trtcore._engines.onnx.graphs import TORCH_DTYPES, T
from trtcore._frontends.onnx.tracing.sizes import Size, is_equal, is_from_data, is_sure, plain
from trtcore._frontends.onnx.tracing.tracer import current, is_traced

aten = torch.ops.aten
Rule = TypeVar("Rule", bound=Callable[..., Any])
# The rule for each domain and operator.
RULES: dict[tuple[str, str], Callable[..., Any]] = {}
# PyTorch has little or no arithmetic in these types, and TensorRT none. Their values are held in wider ones.
HELD_IN = {
    **dict.fromkeys((T.INT4, T.UINT4, T.INT16, T.UINT16), torch.int32),
    T.UINT32: torch.int64,
}


def rule(*operators: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({(domain, each): function for each in operators})
        return function

    return register


def dtype_of(number: int) -> torch.dtype:
    """Returns the dtype that holds the values of one of ONNX's types."""
    if (dtype := HELD_IN.get(T(number)) or TORCH_DTYPES.get(T(number))) is None:
        raise NotImplementedError(f"PyTorch has no {T(number).name.lower()}")
    return dtype


def sizes(value: Any) -> list[Size]:
    """Returns the integers in a tensor or an attribute, which may be symbolic. Those that depend on data are read."""
    if isinstance(value, Tensor):
        return current().elements.sizes(value)
    return [] if value is None else [value] if isinstance(value, int) else list(value)


def integers(value: Any) -> list[int]:
    """Returns the integers in a tensor or an attribute, which must be the same in every call."""
    found = current().elements.sizes(value, read=False) if isinstance(value, Tensor) else sizes(value)
    if not all(isinstance(plain(each), int) for each in found):
        raise NotImplementedError("its axes, steps or counts change from call to call")
    return [plain(each) for each in found]


def axes_of(value: Any, rank: int) -> list[int]:
    axes = integers(value)
    if any(not -rank <= axis < rank for axis in axes):
        raise RuntimeError(f"the axes {axes} do not fit a tensor of rank {rank}")
    return [axis % rank for axis in axes]


def number(value: Any, like: Tensor | None = None) -> Any:
    """Returns a constant of one element as a Python number, unless it has more axes than `like`."""
    if not isinstance(value, Tensor) or is_traced(value) or value.numel() != 1:
        return value
    return value if like is not None and (value.dim() > like.dim() or not is_traced(like)) else value.item()


def scalar(size: Size, dtype: torch.dtype = torch.int64) -> Tensor:
    return current().elements.listing([size], []).to(dtype)


def is_given(value: Tensor | None) -> bool:
    """Says whether an optional input is there. Some opsets leave one out by passing an empty tensor."""
    return value is not None and not is_equal(value.numel(), 0)


def harmless(value: Tensor, otherwise: int) -> Tensor:
    """Returns an index or a divisor, replaced by one that no check refuses in calls that do not take its branch."""
    active = current().active
    return value if active is None else torch.where(active, value, torch.full_like(value, otherwise))


def widened(x: Tensor) -> Tensor:
    """Returns a tensor in float32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Returns a vector shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape([vector.numel(), *[1] * (rank - axis % rank - 1)])


def padded(x: Tensor, before: Sequence[Size], after: Sequence[Size], value: Any = 0) -> Tensor:
    """Pads a tensor's last axes with a number."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True), x.dim() - len(before)):
        # Padding is a slice that reaches outside its tensor, which an empty one does not allow.
        may_be_empty = not (is_from_data(x.shape[axis]) or is_sure(x.shape[axis] > 0))
        if may_be_empty and not is_equal(first + last, 0) and is_sure(first >= 0) and is_sure(last >= 0):
            ends = [torch.full([*x.shape[:axis], n, *x.shape[axis + 1 :]], value, dtype=x.dtype) for n in (first, last)]
            x = torch.cat([each for each in (ends[0], x, ends[1]) if not is_equal(each.shape[axis], 0)], axis)
            before, after = (
                [0 if at == axis else n for at, n in enumerate(y, x.dim() - len(y))] for y in (before, after)
            )
    pads = [each for pair in zip(reversed(before), reversed(after), strict=True) for each in pair]
    while pads and is_equal(pads[-1], 0) and is_equal(pads[-2], 0):
        del pads[-2:]
    # A negative width may take off what the other end adds.
    if all(isinstance(each, int) for each in pads) and min(pads, default=0) < 0 < max(pads):
        x, pads = aten.constant_pad_nd(x, [max(each, 0) for each in pads], value), [min(each, 0) for each in pads]
    return aten.constant_pad_nd(x, pads, value) if pads else x


def repaired(change: str) -> None:
    """Notes for the report that the node has no one operator to become, and how it was written out."""
    tracer = current()
    tracer.changes.setdefault(tracer.place, change)
