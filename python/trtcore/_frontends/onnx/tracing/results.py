"""Works out the results of the commonest operators, without computing them.

PyTorch's own rules take several times longer for symbolic sizes, and add guards that choose between equal paths.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._frontends.onnx.tracing.sizes import (
    Size,
    broadcast,
    ceiling,
    is_equal,
    larger,
    place,
    require,
    require_equal,
)

aten = torch.ops.aten
Shape = Sequence[Size]
_ALSO_POINTWISE = (aten._to_copy.default, aten.gelu.default, aten.full_like.default, aten.floor_divide.default)


def types_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Shape, torch.dtype]] | None:
    """Returns the shape and dtype of each result, or None for an operator that has no rule here."""
    if func in _SHAPES:
        first = internals.tree_leaves(args)[0]
        shapes, dtype = _SHAPES[func](*args, **kwargs), kwargs.get("dtype") or first.dtype
        return [(shape, dtype) for shape in (shapes if isinstance(shapes, tuple) else [shapes])]
    return [pointwise_type(func, args, kwargs)] if is_pointwise(func) else None


def pointwise_type(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Shape, torch.dtype]:
    shape = broadcast(*(each.shape for each in args if isinstance(each, Tensor)))
    return shape, func(*map(_sample, args), **kwargs).dtype


def name_of(func: Any) -> str:
    return func.overloadpacket.__name__


def is_pointwise(func: Any) -> bool:
    return torch.Tag.pointwise in func.tags or func in _ALSO_POINTWISE


def _sample(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.ones([1] * min(value.dim(), 1), dtype=value.dtype, device="cpu")
    return 1 if isinstance(value, torch.SymInt) else value


def _with(shape: Shape, axis: int, size: Size) -> list[Size]:
    changed = list(shape)
    changed[axis] = size
    return changed


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Shape:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if axes != list(range(axes[0], len(indices))) or any(
        each is not None and each.dtype == torch.bool for each in indices
    ):
        raise NotImplementedError("trtcore has no such indexing")
    picked = broadcast(*(each.shape for each in indices if each is not None))
    return [*x.shape[: axes[0]], *picked, *x.shape[len(indices) :]]


def _slice(x: Tensor, axis: int = 0, start: Size = None, end: Size = None, step: int = 1) -> Shape:
    length = x.shape[axis]
    first, last = 0 if start is None else place(start, length), length if end is None else place(end, length)
    return _with(x.shape, axis, ceiling(larger(last - first, 0), step))


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Shape:
    shape = _with(tensors[0].shape, axis, 0)
    for each in tensors[1:]:
        require(each.dim() == len(shape), "the tensors to join have different ranks")
        shape = [require_equal(a, b, "joining") for a, b in zip(shape, _with(each.shape, axis, 0), strict=True)]
    return _with(shape, axis, sum(each.shape[axis] for each in tensors))


def _reduced(x: Tensor, axes: Sequence[int] = (), keepdim: bool = False, **_: Any) -> Shape:
    gone = {axis % max(x.dim(), 1) for axis in axes or range(x.dim())}
    return [1 if axis in gone else size for axis, size in enumerate(x.shape) if keepdim or axis not in gone]


def _padded(x: Tensor, pads: Sequence[Size], value: Any = 0) -> Shape:
    shape = list(x.shape)
    for at in range(len(pads) // 2):
        shape[-1 - at] += pads[2 * at] + pads[2 * at + 1]
        require(shape[-1 - at] >= 0, "padding takes off more than an axis has")
    return shape


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Shape:
    require_equal(x.shape[-1], weight.shape[1], "multiplying")
    return [*x.shape[:-1], weight.shape[0]]


def _matmul(a: Tensor, b: Tensor) -> Shape:
    require_equal(a.shape[-1], b.shape[max(b.dim() - 2, 0)], "multiplying")
    return [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())]


def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Shape:
    strides, pads, dilations, transposed, extras, groups = settings
    require(x.dim() == weight.dim(), "the input and the kernel have different ranks")
    require_equal(x.shape[1], weight.shape[0] if transposed else weight.shape[1] * groups, "the channels")
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    axes = zip(x.shape[2:], weight.shape[2:], strides, pads, dilations, extras, strict=True)
    for size, kernel, stride, pad, dilation, extra in axes:
        reach = dilation * (kernel - 1) + 1
        if transposed:
            shape.append((size - 1) * stride - 2 * pad + reach + extra)
        else:
            require(size + 2 * pad >= reach, "the kernel is larger than the input")
            shape.append((size + 2 * pad - reach) // stride + 1)
    return shape


def _recurrent(x: Tensor, given: Any, *_: Any) -> tuple[Shape, ...]:
    states = [given] if isinstance(given, Tensor) else given
    batch = require_equal(x.shape[1], states[0].shape[1], "the batch of the state")
    return [x.shape[0], batch, states[0].shape[0] * states[0].shape[2]], *(list(each.shape) for each in states)


_KEEPING = (aten._softmax.default, aten.cumsum.default, aten.flip.default, aten.index_put.default)
_SAMPLERS = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
_RESAMPLING = [getattr(aten, f"upsample_{each}").default for each in _SAMPLERS]
# For each operator, a function of its arguments that gives the shape of its result, or a tuple of shapes.
_SHAPES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default), _reduced),
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent),
    **dict.fromkeys(_KEEPING, lambda x, *_, **__: list(x.shape)),
    **dict.fromkeys(_RESAMPLING, lambda x, sizes, *_: [*x.shape[:2], *sizes]),
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _padded,
    aten.convolution.default: _convolution,
    aten.embedding.default: lambda table, rows: [*rows.shape, table.shape[1]],
    aten.gather.default: lambda x, axis, index: list(index.shape),
    aten.index.Tensor: _indexed,
    aten.index_select.default: lambda x, axis, index: _with(x.shape, axis, index.numel()),
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: lambda q, k, v, *_, **__: [*q.shape[:-1], v.shape[-1]],
    aten.slice.Tensor: _slice,
}


def resolved(x: Tensor, shape: Shape) -> list[Size]:
    """Returns the shape that a reshape gives, with its -1 worked out."""
    shape, total = list(shape), math.prod(x.shape)
    for axis, size in enumerate(shape):
        if is_equal(size, -1):
            # Sizes that both shapes have cancel, even where they are 0.
            own, others = list(x.shape), []
            for each in (*shape[:axis], *shape[axis + 1 :]):
                at = next((at for at, mine in enumerate(own) if is_equal(mine, each)), None)
                others += [each] if at is None else []
                own = own if at is None else own[:at] + own[at + 1 :]
            require(math.prod(others) != 0, "a reshape cannot work out an axis beside an empty one")
            shape[axis] = math.prod(own) // math.prod(others)
    for size in shape:
        require(size >= 0, "a size is negative")
    require_equal(total, math.prod(shape), "reshaping")
    return shape
