"""Writes a layer as other layers, for a TensorRT or a GPU that lacks it.

This happens as a network is replayed, and not when it is converted, since a portable file may meet any release. Each
function takes the inputs and attributes of the layer that it stands in for.
"""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Set
from typing import Any

from trtcore._engines.network import Layer, Network
from trtcore._engines.release import FLOAT32_PRODUCT, FULL_FLOAT32, INTEGER_NEGATION, STRIDED_DILATION
from trtcore._engines.sketch import Value, concat

# Adding this multiple of a float32 to it, and taking that off again, leaves the 11 bits that TF32 has.
_SPLITTER = 2.0**13


def _negation(x: Value, *, operation: str) -> Value:
    return x.like(0) - x


def _cumulative(x: Value, axis: int) -> Value:
    order = list(range(x.rank))
    order[0], order[axis] = axis, 0
    rows = x.then("permute", order=order).unsqueeze(x.rank)
    count = x.sizes(axis).to("int32").view()
    # A sum has the shape of a row even if there are none.
    total = x.sketch.add("reduce", [rows], x.dtype, x.rank, operation="SUM", axes=[0], keep=False)
    zeros = total.where(x.sketch.constant(False, "bool", x.rank), 0)
    row, so_far = x.sketch.add_many("loop", [rows, count, zeros], x.dtype, [x.rank] * 2, reverse=False)
    sums, _ = x.sketch.add_many("loop_end", [row, so_far + row], x.dtype, [rows.rank, x.rank])
    return sums.then("permute", order=[*order, x.rank]).reshape_as(x)


def _rotary_embedding(x: Value, cos: Value, sin: Value) -> Value:
    halves = x.to("float32").reshape(x.sizes(0), x.sizes(1), x.sizes(2), 2, cos.sizes(2))
    first, second = halves.pick(3, [0]), halves.pick(3, [1])
    cos, sin = (each.to("float32").reshape(cos.sizes(0), 1, cos.sizes(1), 1, cos.sizes(2)) for each in (cos, sin))
    return concat([first * cos - second * sin, second * cos + first * sin], 3).reshape_as(x).to(x.dtype)


def _group_normalization(x: Value, scale: Value, bias: Value, *, groups: int, epsilon: float) -> Value:
    rows = x.to("float32").reshape(x.sizes(0), groups, -1)
    one, zero = (x.sketch.constant([each] * groups, "float32", 1).view(1, groups, 1) for each in (1, 0))
    normal = rows.then("normalization", one, zero, axes=[2], epsilon=epsilon).reshape_as(x)
    return (normal * scale.to("float32") + bias.to("float32")).to(x.dtype)


def _attention(query: Value, key: Value, value: Value, mask: Value | None, *, causal: bool) -> Value:
    """Attention in the half type, which is the form that classic TensorRT fuses."""
    if (heads := query.shape[1]) != key.shape[1]:
        shared = [head * key.shape[1] // heads for head in range(heads)]
        key, value = key.pick(1, shared), value.pick(1, shared)
    if query.dtype == "float16":
        # It is replayed as matrix multiplications on every release.
        return query.then("attention", key, value, mask, causal=causal)
    scores = query.then("matmul", key, transpose_b=True)
    scores = scores if mask is None else scores + mask
    if causal:
        future = query.places(2).view(1, 1, -1, 1) < key.places(2).view(1, 1, 1, -1)
        scores = scores.like(-math.inf).where(future, scores)
    return scores.then("softmax", axis=3).then("matmul", value, transpose_b=False)


def _attention_apart(query: Value, key: Value, value: Value, mask: Value | None, *, causal: bool) -> Value:
    """Attention on operands that are computed again, so that TensorRT takes no factor of theirs for its scale."""
    query, key = (x.elementwise("MAX", x) for x in (query, key))
    return query.then("attention", key, value, mask, causal=causal)


def _clamped(place: Value, length: Value) -> Value:
    return place.elementwise("MAX", 0).elementwise("MIN", length - 1)


def _taps(at: Value, length: Value, mode: str, outside: str, align_corners: bool) -> list[tuple[Value, Value, Value]]:
    """The elements along one axis that a grid's coordinates read: each one's index, weight, and whether it exists."""
    edge, span = (0, length - 1) if align_corners else (-0.5, length)
    place = (at + 1) * 0.5 * span
    if outside == "REFLECT":
        period = span.elementwise("MAX", 1) * 2
        place = span - (place - place.elementwise("DIV", period).unary("FLOOR") * period - span).unary("ABS")
    place = place + edge if outside == "FILL" else _clamped(place + edge, length)
    if mode == "NEAREST":
        taps = [(place.unary("ROUND"), place.like(1))]
    else:
        below = place.unary("FLOOR")
        taps = [(below, below + 1 - place), (below + 1, place - below)]
    return [
        (_clamped(each, length).to("int32"), weight, (each > -1).elementwise("AND", each < length))
        for each, weight in taps
    ]


def _grid_sample_3d(x: Value, grid: Value, **sampling: Any) -> Value:
    flat, points = x.to("float32").reshape(x.sizes(0), x.sizes(1), -1), grid.to("float32").reshape(x.sizes(0), -1, 3)
    points = points.then("permute", order=[0, 2, 1])
    lengths = [x.sizes(axis).to("int32").view(1, 1, 1) for axis in (2, 3, 4)]
    axes = [_taps(points.pick(1, [2 - at]), length.to("float32"), **sampling) for at, length in enumerate(lengths)]
    each_channel, terms = x.places(1).view(1, -1, 1) * 0, []
    for corner in itertools.product(*axes):
        (layer, row, column), weights, exist = zip(*corner, strict=True)
        index = (layer * lengths[1] + row) * lengths[2] + column + each_channel
        term = functools.reduce(operator.mul, weights, flat.then("gather_elements", index, axis=2))
        terms.append(term.where(exist[0].elementwise("AND", exist[1]).elementwise("AND", exist[2]), 0))
    total = functools.reduce(operator.add, terms)
    return total.reshape(x.sizes(0), x.sizes(1), *map(grid.sizes, (1, 2, 3))).to(x.dtype)


def _convolution_then_stride(x: Value, kernel: Value, bias: Value | None, *, stride: list[int], **rest: Any) -> Value:
    dense, steps = x.then("convolution", kernel, bias, stride=[1] * len(stride), **rest), [1, 1, *stride]
    step = x.sketch.constant(steps, "int64", 1)
    size = (dense.sizes() + step - 1).elementwise("FLOOR_DIV", step)
    bounds = {"start": [0] * x.rank, "size": [1] * x.rank, "stride": steps}
    return dense.then("slice", None, size, None, None, mode="STRICT_BOUNDS", **bounds)


def _product_by_terms(a: Value, b: Value, *, transpose_b: bool) -> Value:
    last = a.rank - 1
    columns = b if transpose_b else b.then("permute", order=[*range(last - 1), last, last - 1])
    terms = a.unsqueeze(last) * columns.unsqueeze(last - 1)
    return a.sketch.add("reduce", [terms], a.dtype, a.rank, operation="SUM", axes=[a.rank], keep=False)


def _split(x: Value) -> tuple[Value, Value, Value]:
    """A float32's leading bits, those again but 0 for a value that is not finite, and its other bits."""
    scaled = x * _SPLITTER
    high = scaled + x - scaled
    is_finite = high.unary("ABS") < math.inf
    return high.where(is_finite, x), high.where(is_finite, 0), (x - high).where(is_finite, 0)


def _tripled(a: Value, a_axis: int, b: Value, b_axis: int) -> tuple[Value, Value]:
    """Operands three times as long, whose product in TF32 is that of `a` and `b` in float32.

    An infinity is in one of the three parts only, since it would give NaN with another value's low bits.
    """
    (a_high, a_finite, a_low), (b_high, b_finite, b_low) = _split(a), _split(b)
    return concat([a_low, a_finite, a_high], a_axis), concat([b_finite + b_low, b_low, b_high], b_axis)


def _split_product(a: Value, b: Value, *, transpose_b: bool) -> Value:
    a, b = _tripled(a, a.rank - 1, b, b.rank - (1 if transpose_b else 2))
    return a.then("matmul", b, transpose_b=transpose_b)


def _split_convolution(kind: str, x: Value, kernel: Value, bias: Value | None, **attributes: Any) -> Value:
    channels, groups, is_forward = x.shape[1], attributes["groups"], kind == "convolution"
    x, kernel = _tripled(x, 1, kernel, 1 if is_forward else 0)
    if groups > 1:
        width = channels // groups
        places = itertools.product(range(groups), range(3), range(width))
        by_group = [part * channels + group * width + channel for group, part, channel in places]
        x, kernel = x.pick(1, by_group), kernel if is_forward else kernel.pick(0, by_group)
    return x.then(kind, kernel, bias, **attributes)


@dataclasses.dataclass(frozen=True)
class Substitute:
    """A way to write one kind of layer where TensorRT lacks something, for those layers that `applies` accepts."""

    lack: str
    kind: str
    write: Callable[..., Value]
    applies: Callable[[Layer], bool] = lambda layer: True


def _is_integer_negation(layer: Layer) -> bool:
    return layer.attributes["operation"] == "NEG" and layer.dtype.startswith("int")


def _is_strided_and_dilated(layer: Layer) -> bool:
    return max(layer.attributes["stride"]) > 1 and max(layer.attributes["dilation"]) > 1


ATTENTION_APART = Substitute("attention", "attention", _attention_apart)
# What one of these writes is offered to those after it.
_SUBSTITUTES = (
    Substitute("attention", "attention", _attention),
    Substitute("cumulative", "cumulative", _cumulative),
    Substitute("grid_sample_3d", "grid_sample_3d", _grid_sample_3d),
    Substitute("group_normalization", "group_normalization", _group_normalization),
    Substitute("rotary_embedding", "rotary_embedding", _rotary_embedding),
    Substitute(INTEGER_NEGATION, "unary", _negation, _is_integer_negation),
    Substitute(STRIDED_DILATION, "convolution", _convolution_then_stride, _is_strided_and_dilated),
    Substitute(FLOAT32_PRODUCT, "matmul", _product_by_terms),
    Substitute(FULL_FLOAT32, "matmul", _split_product),
    *(
        Substitute(FULL_FLOAT32, kind, functools.partial(_split_convolution, kind))
        for kind in ("convolution", "deconvolution")
    ),
)


def substitutes_for(network: Network, lacks: Set[str]) -> list[Substitute]:
    """The substitutes that a network needs where TensorRT lacks these things."""
    found = [each for each in _SUBSTITUTES if each.lack in lacks]
    # TensorRT-RTX 1.6.1 crashes as it builds two attention layers that share their queries. Float16 uses none.
    queries = [x.inputs[0] for x in network.layers if x.kind == "attention" and x.dtype == "bfloat16"]
    if len(queries) > 1:
        likenesses = network.likenesses()
        uses = collections.Counter(likenesses.get(each, each) for each in queries)
        shared = {each for each in queries if uses[likenesses.get(each, each)] > 1}
        found.insert(0, Substitute("attention", "attention", _attention, lambda layer: layer.inputs[0] in shared))
    return found
