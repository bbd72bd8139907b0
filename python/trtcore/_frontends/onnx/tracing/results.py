"""Works out the results of the commonest operators, without computing them.

PyTorch's own rules take several times longer for symbolic sizes, and add guards that choose between equal paths.
"""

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
    product,
    require,
    require_equal,
)

aten = torch.ops.aten
Shape = Sequence[Size]
# For each operator, a function of its arguments that gives the shape of its result, or a tuple of shapes.
_SHAPES: dict[Any, Callable[..., Any]] = {}
_ALSO_POINTWISE = (aten._to_copy.default, aten.gelu.default, aten.full_like.default, aten.floor_divide.default)


def types_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Shape, torch.dtype]] | None:
    """Returns the shape and dtype of each result, or None for an operator that has no rule here."""
    if func in _SHAPES:
        first = internals.tree_leaves(args)[0]
        shapes, dtype = _SHAPES[func](*args, **kwargs), kwargs.get("dtype") or first.dtype
        return [(shape, dtype) for shape in (shapes if isinstance(shapes, tuple) else [shapes])]
    if torch.Tag.pointwise not in func.tags and func not in _ALSO_POINTWISE:
        return None
    shape = broadcast(*(each.shape for each in args if isinstance(each, Tensor)))
    return [(shape, func(*map(_sample, args), **kwargs).dtype)]


def _sample(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.ones([1] * min(value.dim(), 1), dtype=value.dtype, device="cpu")
    return 1 if isinstance(value, torch.SymInt) else value


def _shape_of(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _SHAPES.update(dict.fromkeys(operators, function))
        return function

    return register


def _with(shape: Shape, axis: int, size: Size) -> list[Size]:
    changed = list(shape)
    changed[axis] = size
    return changed


_SHAPES[aten.view.default] = lambda x, shape: list(shape)
_SHAPES[aten.permute.default] = lambda x, axes: [x.shape[axis] for axis in axes]
_SHAPES[aten.expand.default] = lambda x, shape: list(shape)
_SHAPES[aten._softmax.default] = _SHAPES[aten.cumsum.default] = lambda x, *_, **__: list(x.shape)
_SHAPES[aten.flip.default] = lambda x, axes: list(x.shape)
_SHAPES[aten.embedding.default] = lambda table, rows: [*rows.shape, table.shape[1]]
_SHAPES[aten.index_select.default] = lambda x, axis, index: _with(x.shape, axis, index.numel())
_SHAPES[aten.gather.default] = lambda x, axis, index: list(index.shape)
_SHAPES[aten.index_put.default] = lambda x, *_: list(x.shape)
_SHAPES[aten.scaled_dot_product_attention.default] = lambda q, k, v, *_, **__: [*q.shape[:-1], v.shape[-1]]


_RESAMPLING = "nearest1d nearest2d nearest3d linear1d bilinear2d trilinear3d bicubic2d"
for _kind in _RESAMPLING.split():
    _SHAPES[getattr(aten, f"upsample_{_kind}").default] = lambda x, sizes, *_: [*x.shape[:2], *sizes]


@_shape_of(aten.index.Tensor)
def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Shape:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    if axes != list(range(axes[0], len(indices))) or any(
        each is not None and each.dtype == torch.bool for each in indices
    ):
        raise NotImplementedError("trtcore has no such indexing")
    picked = broadcast(*(each.shape for each in indices if each is not None))
    return [*x.shape[: axes[0]], *picked, *x.shape[len(indices) :]]


@_shape_of(aten.slice.Tensor)
def _slice(x: Tensor, axis: int = 0, start: Size = None, end: Size = None, step: int = 1) -> Shape:
    length = x.shape[axis]
    first, last = 0 if start is None else place(start, length), length if end is None else place(end, length)
    return _with(x.shape, axis, ceiling(larger(last - first, 0), step))


@_shape_of(aten.cat.default)
def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Shape:
    shape = _with(tensors[0].shape, axis, 0)
    for each in tensors[1:]:
        require(each.dim() == len(shape), "the tensors to join have different ranks")
        shape = [require_equal(a, b, "joining") for a, b in zip(shape, _with(each.shape, axis, 0), strict=True)]
    return _with(shape, axis, sum(each.shape[axis] for each in tensors))


@_shape_of(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
def _reduced(x: Tensor, axes: Sequence[int] = (), keepdim: bool = False, **_: Any) -> Shape:
    gone = {axis % max(x.dim(), 1) for axis in axes or range(x.dim())}
    return [1 if axis in gone else size for axis, size in enumerate(x.shape) if keepdim or axis not in gone]


@_shape_of(aten.constant_pad_nd.default)
def _padded(x: Tensor, pads: Sequence[Size], value: Any = 0) -> Shape:
    shape = list(x.shape)
    for at in range(len(pads) // 2):
        shape[-1 - at] += pads[2 * at] + pads[2 * at + 1]
        require(shape[-1 - at] >= 0, "padding takes off more than an axis has")
    return shape


@_shape_of(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Shape:
    require_equal(x.shape[-1], weight.shape[1], "multiplying")
    return [*x.shape[:-1], weight.shape[0]]


@_shape_of(aten.matmul.default)
def _matmul(a: Tensor, b: Tensor) -> Shape:
    require_equal(a.shape[-1], b.shape[max(b.dim() - 2, 0)], "multiplying")
    return [*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())]


@_shape_of(aten.convolution.default)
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


@_shape_of(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def _recurrent(x: Tensor, given: Any, *_: Any) -> tuple[Shape, ...]:
    states = [given] if isinstance(given, Tensor) else given
    batch = require_equal(x.shape[1], states[0].shape[1], "the batch of the state")
    return [x.shape[0], batch, states[0].shape[0] * states[0].shape[2]], *(list(each.shape) for each in states)


def resolved(x: Tensor, shape: Shape) -> list[Size]:
    """Returns the shape that a reshape gives, with its -1 worked out."""
    shape, total = list(shape), product(x.shape)
    for axis, size in enumerate(shape):
        if is_equal(size, -1):
            # Sizes that both shapes have cancel, even where they are 0.
            own, others = list(x.shape), []
            for each in (*shape[:axis], *shape[axis + 1 :]):
                at = next((at for at, mine in enumerate(own) if is_equal(mine, each)), None)
                others += [each] if at is None else []
                own = own if at is None else own[:at] + own[at + 1 :]
            require(product(others) != 0, "a reshape cannot work out an axis beside an empty one")
            shape[axis] = product(own) // product(others)
    for size in shape:
        require(size >= 0, "a size is negative")
    require_equal(total, product(shape), "reshaping")
    return shape
