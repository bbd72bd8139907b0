"""Writes every operator that only rearranges axes as one `view` or one `permute`, or as nothing.

The core's passes and the recognisers of layers then have few forms to look for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.tracing.results import resolved
from trtcore._frontends.onnx.tracing.sizes import Size, broadcast, is_equal, is_same, is_sure, require

aten = torch.ops.aten


def _reshape(tracer: Any, x: Tensor, shape: Sequence[Size]) -> Tensor:
    return x if is_same(x.shape, shape) else _viewed(tracer, x, resolved(x, shape))


def _viewed(tracer: Any, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if earlier := tracer.made_by(x, aten.view.default):
        x = earlier.args[0]
    return x if is_same(x.shape, shape) else _recorded(tracer, aten.view.default, x, list(shape), shape)


def _recorded(tracer: Any, func: Any, x: Tensor, argument: list[Size], shape: Sequence[Size]) -> Tensor:
    listed = tracer.elements.computed(func, (x, argument), {})
    return tracer.record(func, (x, argument), {}, tracer.blank(shape, x.dtype)) if listed is None else listed


def _permute(tracer: Any, x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [axis % x.dim() for axis in axes]
    require(sorted(order) == list(range(x.dim())), f"{list(axes)} is no order of {x.dim()} axes")
    if earlier := tracer.made_by(x, aten.permute.default):
        x, order = earlier.args[0], [earlier.args[1][axis] for axis in order]
    if order == sorted(order):
        return x
    return _recorded(tracer, aten.permute.default, x, order, [x.shape[axis] for axis in order])


def _unsqueeze(tracer: Any, x: Tensor, axis: int) -> Tensor:
    at = axis % (x.dim() + 1)
    return _viewed(tracer, x, [*x.shape[:at], 1, *x.shape[at:]])


def _squeeze(tracer: Any, x: Tensor, axes: Any) -> Tensor:
    gone = {axis % x.dim() for axis in ([axes] if isinstance(axes, int) else axes)}
    for axis in gone:
        require(x.shape[axis] == 1, f"axis {axis} does not have the size 1")
    return _viewed(tracer, x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def _expand(tracer: Any, x: Tensor, shape: Sequence[Size], implicit: bool = False) -> Tensor:
    whole = broadcast(x.shape, [1 if is_equal(size, -1) else size for size in shape])
    return x if is_same(x.shape, whole) else _recorded(tracer, aten.expand.default, x, whole, whole)


def _slice(tracer: Any, x: Tensor, axis: int = 0, start: Size = None, end: Size = None, step: int = 1) -> Any:
    is_whole = step == 1 and (start is None or is_equal(start, 0)) and (end is None or is_sure(end >= x.shape[axis]))
    return x if is_whole else NotImplemented


def _cast(tracer: Any, x: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x if x.dtype == dtype else aten._to_copy(x, dtype=dtype)


# Each takes the tracer and the operator's arguments, and may return NotImplemented.
VIEWS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.view.default, aten.reshape.default, aten._unsafe_view.default), _reshape),
    **dict.fromkeys((aten.alias.default, aten.clone.default, aten.contiguous.default), lambda _, x, **__: x),
    **dict.fromkeys((aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    aten.permute.default: _permute,
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.to.dtype: _cast,
    aten.cat.default: lambda _, tensors, *__: tensors[0] if len(tensors) == 1 else NotImplemented,
}
