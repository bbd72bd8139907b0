"""Rules for operators that read shapes, or that rearrange tensors and sequences."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcore._frontends.onnx.operators.pointwise import shape_from
from trtcore._frontends.onnx.operators.rules import axes_of, integers, number, padded, rule, scalar, sizes
from trtcore._frontends.onnx.tracing.sizes import (
    Size,
    ceiling,
    is_equal,
    is_from_data,
    is_sure,
    larger,
    place,
    plain,
    require,
    require_equal,
    smaller,
)
from trtcore._frontends.onnx.tracing.tracer import current

aten = torch.ops.aten


@rule("Identity", "Optional")
def identity(x: Any = None, *, type: Any = None) -> tuple[Any]:
    return (x,)


@rule("OptionalHasElement")
def has_element(x: Any = None) -> Tensor:
    return torch.tensor(x is not None)


@rule("OptionalGetElement")
def get_element(x: Any = None) -> tuple[Any]:
    require(x is not None, "an optional value that it reads is absent")
    return (x,)


@rule("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    shape = list(x.shape)[start:end]
    return current().elements.listing(shape, [len(shape)])


@rule("Size")
def size_of(x: Tensor) -> Tensor:
    return scalar(math.prod(x.shape))


@rule("Reshape")
def reshape(x: Tensor, shape: Any, *, allowzero: int = 0) -> Tensor:
    given = sizes(shape)
    if sum(is_from_data(size) and not statically_known_true(size >= 0) for size in given) > 1:
        raise NotImplementedError("it takes its whole shape from data")
    return x.reshape([x.shape[at] if is_equal(size, 0) and not allowzero else size for at, size in enumerate(given)])


@rule("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@rule("Squeeze")
def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    if gone := axes_of(axes, x.dim()):
        return x.squeeze(gone)
    if any(is_from_data(size) for size in x.shape):
        raise NotImplementedError("its rank depends on data")
    return x.reshape([size for size in x.shape if size != 1])


@rule("Unsqueeze")
def unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank, own = x.dim() + len(integers(axes)), iter(x.shape)
    added = axes_of(axes, rank)
    return x.reshape([1 if axis in added else next(own) for axis in range(rank)])


@rule("Transpose")
def transpose(x: Tensor, *, perm: Any = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.dim()))))


@rule("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    own = [1] * max(len(given := shape_from(shape)) - x.dim(), 0) + list(x.shape)
    given = [1] * (len(own) - len(given)) + given
    # A size from data that meets an axis of its own may be 1, and so says nothing.
    given = [a if is_from_data(b) and isinstance(a, int) and a != 1 else b for a, b in zip(own, given, strict=True)]
    return x.expand(torch.broadcast_shapes(own, given) if all(type(n) is int for n in own + given) else given)


@rule("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(shape_from(repeats))


@rule("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    (axis,) = axes_of(axis, parts[0].dim())
    return torch.cat([each for each in parts if not is_equal(each.shape[axis], 0)] or parts[:1], axis)


@rule("Slice")
def sliced(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    firsts, lasts = sizes(starts), sizes(ends)
    chosen = range(len(firsts)) if axes is None else axes_of(axes, x.dim())
    for axis, start, end, step in zip(chosen, firsts, lasts, integers(steps) or [1] * len(firsts), strict=True):
        length = x.shape[axis]
        if step > 0:
            x = aten.slice(x, axis, place(start, length), place(end, length), step)
        else:
            start, end = larger(place(start, length, -1), 0), place(end, length, -1)
            x = aten.slice(aten.slice(x, axis, end + 1, start + 1).flip(axis), axis, 0, None, -step)
    return x


def _parts(x: Tensor, lengths: list[Size], axis: int) -> list[Tensor]:
    require_equal(sum(lengths), x.shape[axis], "splitting")
    if all(isinstance(plain(each), int) for each in lengths) and not current().elements.is_listed(x):
        return list(aten.split_with_sizes(x, [plain(each) for each in lengths], axis))
    ends = list(itertools.accumulate(lengths, initial=0))
    return [aten.slice(x, axis, start, end) for start, end in itertools.pairwise(ends)]


@rule("Split")
def split(x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int = 0, outputs: Any) -> tuple[Tensor, ...]:
    if not (lengths := sizes(split)):
        total, count = x.shape[axis], len(outputs)
        longest = total // count if is_sure(total % count == 0) else ceiling(total, count)
        lengths = [smaller(longest, larger(total - at * longest, 0)) for at in range(count)]
    return tuple(_parts(x, lengths, axis))


@rule("Pad")
def pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Tensor:
    widths, chosen = sizes(pads), range(x.dim()) if axes is None else axes_of(axes, x.dim())
    before, after = [0] * x.dim(), [0] * x.dim()
    for at, axis in enumerate(chosen):
        before[axis], after[axis] = widths[at], widths[at + len(chosen)]
    if mode == "constant":
        fill = 0 if value is None or (isinstance(value, Tensor) and not value.numel()) else number(value)
        if not isinstance(fill, Tensor):
            return padded(x, before, after, fill)
        inside = padded(torch.full(x.shape, True), before, after, False)
        return torch.where(inside, padded(x, before, after), fill.reshape(()))
    pairs = list(zip(before, after, x.shape, strict=True))
    is_plain = all(isinstance(each, int) and each >= 0 for each in before + after) and 3 <= x.dim() <= 5
    is_plain = is_plain and not any(before[:2] + after[:2]) and mode != "wrap" and x.is_floating_point()
    if is_plain and (mode == "edge" or all(is_sure(max(a, b) < size) for a, b, size in pairs[2:])):
        widths = [each for a, b, _ in reversed(pairs[2:]) for each in (a, b)]
        return F.pad(x, widths, "replicate" if mode == "edge" else mode)
    for axis, (first, last, size) in enumerate(pairs):
        if not (is_equal(first, 0) and is_equal(last, 0)):
            x = aten.slice(x, axis, larger(-first, 0), size + smaller(last, 0))
            x = x.index_select(axis, _sources(x.shape[axis], larger(first, 0), larger(last, 0), mode))
    return x


def _sources(size: Size, before: Size, after: Size, mode: str) -> Tensor:
    """Returns the element that each place of a padded axis repeats."""
    require(size > 0, "an empty axis has nothing to repeat")
    places = torch.arange(before + size + after) - before
    if mode == "edge":
        return places.clamp(0, size - 1)
    if mode == "wrap":
        return places % size
    return size - 1 - (places % larger(2 * size - 2, 1) - (size - 1)).abs()


@rule("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    block, depth = [blocksize] * 2, [channels // blocksize**2]
    blocks = x.reshape(batch, *(block + depth if mode == "DCR" else depth + block), height, width)
    blocks = blocks.permute((0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return blocks.reshape(batch, *depth, height * blocksize, width * blocksize)


@rule("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = *x.shape[:2], *(size // blocksize for size in x.shape[2:])
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    blocks = blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape(batch, channels * blocksize**2, height, width)


# A sequence is a Python list, so its length must be the same in every call.


@rule("SequenceConstruct", "SequenceEmpty")
def sequence(*items: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(items)


@rule("SequenceAt")
def item_at(items: list[Tensor], position: Tensor) -> Tensor:
    return items[integers(position)[0]]


@rule("SequenceLength")
def length_of(items: list[Tensor]) -> Tensor:
    return scalar(len(items))


@rule("SequenceInsert")
def with_item(items: list[Tensor], item: Tensor, position: Tensor | None = None) -> list[Tensor]:
    (at,) = integers(position) or [len(items)]
    require(abs(at) <= len(items), "its position is out of range")
    return [*items[:at], item, *items[at:]]


@rule("SequenceErase")
def without_item(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    kept = list(items)
    del kept[(integers(position) or [-1])[0]]
    return kept


@rule("ConcatFromSequence")
def joined(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return concat(*(each.unsqueeze(axis) if new_axis else each for each in items), axis=axis)


@rule("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is not None and split.dim():
        return _parts(x, sizes(split), axis)
    (total,), (step,) = integers([x.shape[axis]]), integers(split) or [1]
    parts = _parts(x, [min(step, total - start) for start in range(0, total, step)], axis)
    # ONNX says that any `split` overrides `keepdims`. ONNX Runtime drops the axis for a `split` of 1 too.
    return parts if keepdims or step > 1 else [each.squeeze(axis) for each in parts]
