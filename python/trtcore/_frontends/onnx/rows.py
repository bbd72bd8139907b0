"""Proves that an ONNX model computes each row of a batch from that row alone, or says why it cannot.

A value is *free* if nothing about it depends on the inputs' values or on the batch's size. Any other must be a list of
sizes, or have an axis on which the rows follow each other. ONNX infers few of the sizes that a graph computes, so each
rule says itself where that axis goes. A node that has no rule is taken to mix the rows.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T, is_random, operands, origin, results
from trtcore._frontends.onnx.preparation import OPSET
from trtcore._spec.space import NO_BATCH, ShapeSpace


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_POINTWISE = _names(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu "
    "Clip Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity "
    "IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round "
    "Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"
)
# These treat each place on the first axis of their first input alone.
_ON_SAMPLES = _names(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool "
    "GroupNormalization InstanceNormalization LRN LpPool MaxPool SpaceToDepth"
)
# These work along one axis, which is this one by default.
_ALONG = {"Concat": 0, "Split": 0} | dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1)
_LARGEST_LIST = 8


class _Size(enum.Enum):
    """An entry in a list of sizes that is not a known number."""

    FREE = enum.auto()
    BATCH = enum.auto()
    # The size of the batch times a free size.
    MULTIPLE = enum.auto()


_Sizes = list[int | _Size]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An axis that has an equal run of places for each row in turn. With `is_exact`, it has one place for each."""

    axis: int = 0
    is_exact: bool = True

    def at(self, axis: int) -> "_Rows":
        return _Rows(axis, self.is_exact)


def why_rows_may_mix(graph: ir.Graph, space: ShapeSpace) -> str | None:
    """Returns None if joining calls along the first axis gives each the results that it would get alone."""
    if space.batch() is None:
        return NO_BATCH
    if graph.opset_imports[""] < OPSET:
        return f"it could not be upgraded to opset {OPSET}"
    proof = _Proof(graph)
    for node in filter(results, graph):
        if is_random(node) or any(each in proof.known for each in operands(node)):
            if node.domain or is_random(node) or not proof.follows(node):
                return "{} in '{}' may mix rows, or depend on their number".format(*origin(node))
        elif not node.domain and node.inputs and node.outputs[0].dtype in (T.INT64, T.BOOL):
            proof.follows_sizes(node)
    if any(proof.known.get(each) != _Rows() for each in graph.outputs):
        return "a result does not have the batch as its first axis"
    return None


class _Proof:
    """The walk over one graph. `known` describes the values that are not free."""

    def __init__(self, graph: ir.Graph) -> None:
        self.known: dict[ir.Value | None, _Rows | _Sizes] = dict.fromkeys(graph.inputs, _Rows())
        self._free_sizes: dict[ir.Value | None, _Sizes] = {}

    def follows(self, node: ir.Node) -> bool:
        """Describes the results of a node that reads values which are not free, and returns whether it could."""
        rows = {at: how for at, each in enumerate(node.inputs) if isinstance(how := self.known.get(each), _Rows)}
        if any(each.shape is None for each in (*operands(node), *results(node))):
            return False
        if node.op_type in ("ConstantOfShape", "Expand"):
            found: Any = self._expanded(node, rows.get(0))
        elif node.op_type == "Shape" or not rows:
            return self.follows_sizes(node)
        elif node.op_type in ("Reshape", "Resize") and rows.keys() == {0}:
            found = (self._reshaped if node.op_type == "Reshape" else self._resized)(node, rows[0])
        else:
            found = None if any(isinstance(self.known.get(each), list) for each in node.inputs) else _kept(node, rows)
        self.known.update(dict.fromkeys(results(node), found))
        return found is not None

    def follows_sizes(self, node: ir.Node) -> bool:
        """Describes the result of a node that computes a list of sizes, and returns whether it could."""
        if (sizes := self._computed_sizes(node)) is not None:
            is_free = {_Size.BATCH, _Size.MULTIPLE}.isdisjoint(sizes)
            (self._free_sizes if is_free else self.known)[node.outputs[0]] = sizes
        return sizes is not None

    def _sizes(self, value: ir.Value | None) -> _Sizes | None:
        """Returns the entries of a number or a short list of numbers."""
        if (found := self.known.get(value, self._free_sizes.get(value))) is not None:
            return found if isinstance(found, list) else None
        shape = _dims(value)
        if value is None or value.shape is None or len(shape) > 1 or None in shape or math.prod(shape) > _LARGEST_LIST:
            return None
        return _numbers(value) or [_Size.FREE] * math.prod(shape)

    def _computed_sizes(self, node: ir.Node) -> _Sizes | None:
        kind, first, attributes = node.op_type, node.inputs[0], node.attributes
        if first is None or first.shape is None or node.outputs[0].shape is None:
            return None
        if kind == "Shape":
            sizes: _Sizes = [_Size.FREE if size is None else size for size in _dims(first)]
            if isinstance(rows := self.known.get(first), _Rows):
                sizes[rows.axis] = _Size.BATCH if rows.is_exact else _Size.MULTIPLE
            return sizes[attributes.get_int("start") : attributes.get_int("end")]
        lists: Any = [self._sizes(each) for each in node.inputs if each is not None]
        if None in lists or len(_dims(node.outputs[0])) > 1:
            return None
        is_natural = all(not isinstance(each, int) or each >= 0 for each in lists[0])
        if kind in ("Identity", "Reshape", "Squeeze", "Unsqueeze") or (kind == "Abs" and is_natural):
            return None if any(each in self.known for each in node.inputs[1:]) else lists[0]
        if kind == "Cast":
            return lists[0] if attributes.get_int("to") == first.dtype == T.INT64 else None
        if kind == "ConstantOfShape" and "value" in attributes and lists[0] in ([x] for x in range(_LARGEST_LIST)):
            return [int(attributes["value"].as_tensor().numpy().item())] * lists[0][0]
        if kind == "Concat":
            return [size for each in lists for size in each]
        is_known = all(isinstance(size, int) for each in lists[1:] for size in each)
        if kind == "Gather" and is_known and all(-len(lists[0]) <= at < len(lists[0]) for at in lists[1]):
            return [lists[0][at] for at in lists[1]]
        if kind == "Slice" and is_known and lists[4:] in ([], [[1]]) and len(lists) == len(node.inputs):
            return lists[0][lists[1][0] : lists[2][0]]
        count = max(map(len, lists))
        columns = zip(*(each * count if len(each) == 1 else each for each in lists), strict=False)
        entries: Any = [_entry(kind, *each) for each in columns]
        return None if None in entries else entries

    def _expanded(self, node: ir.Node, rows: _Rows | None) -> _Rows | None:
        """Returns the rows of a tensor that is broadcast to a list of sizes, or filled to them."""
        source, rank = _dims(node.inputs[0]) if node.op_type == "Expand" else [], len(_dims(node.outputs[0]))
        if (sizes := self._sizes(node.inputs[-1])) is None:
            return None
        placed = dict(enumerate(sizes, rank - len(sizes)))
        axes = [at for at, size in placed.items() if size in (_Size.BATCH, _Size.MULTIPLE)]
        if rows is not None:
            axis = rows.axis + rank - len(source)
            return rows.at(axis) if axes == [axis] or (not axes and placed.get(axis, 1) == 1) else None
        is_free = node.op_type != "Expand" or node.inputs[0] not in self.known
        if is_free and len(axes) == 1 and _broadcasts(source, axes[0] - rank):
            return _Rows(axes[0], placed[axes[0]] is _Size.BATCH)
        return None

    def _reshaped(self, node: ir.Node, rows: _Rows) -> _Rows | None:
        if rows.axis != 0 or not (sizes := self._sizes(node.inputs[1])):
            return None
        first, *rest = sizes
        if not {_Size.BATCH, _Size.MULTIPLE}.isdisjoint(rest):
            return None
        if first in (_Size.BATCH, _Size.MULTIPLE):
            return _Rows(0, first is _Size.BATCH)
        if first == 0 and not node.attributes.get_int("allowzero"):
            return rows
        if first != -1 or not all(isinstance(each, int) and each > 0 for each in rest):
            return None
        # The new rows must not straddle the old, whatever the sizes that are not known.
        before, width = _dims(node.inputs[0])[1:], math.prod(rest)  # type: ignore[arg-type]
        known = math.prod(each for each in before if each is not None)
        return None if known % width else _Rows(0, rows.is_exact and None not in before and known == width)

    def _resized(self, node: ir.Node, rows: _Rows) -> _Rows | None:
        _, region, scales, sizes = (*node.inputs, None, None, None)[:4]
        policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
        crops = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        if rows != _Rows() or "axes" in node.attributes or policy != "stretch" or crops or region in self.known:
            return None
        if sizes is None:
            return rows if (_numbers(scales) or [0])[0] == 1 else None
        first, *rest = self._sizes(sizes) or [0]
        return rows if first is _Size.BATCH and {_Size.BATCH, _Size.MULTIPLE}.isdisjoint(rest) else None


def _entry(kind: str, *entries: Any) -> int | _Size | None:
    """Applies a pointwise operator to one entry of each list, as exporters do to prepare a shape."""
    batched = [each for each in entries if each in (_Size.BATCH, _Size.MULTIPLE)]
    numbers = [each for each in entries if isinstance(each, int)]
    if kind == "Where" and isinstance(entries[0], int):
        return entries[1 if entries[0] else 2]
    if kind == "Equal" and len(numbers) == 2:
        return int(numbers[0] == numbers[1])
    if kind == "Equal" and _Size.BATCH in entries and min(numbers, default=0) < 0:
        return 0
    if kind == "Mul" and len(numbers) == 2:
        return math.prod(numbers)
    if kind == "Mul" and len(batched) == 1:
        return batched[0] if numbers == [1] else _Size.MULTIPLE
    return _Size.FREE if kind in _POINTWISE and not batched else None


def _kept(node: ir.Node, rows: dict[int, _Rows]) -> _Rows | None:
    """Returns the rows of a node's results, given those of its inputs by position, or None if it may mix them."""
    kind, attributes, rank = node.op_type, node.attributes, len(_dims(results(node)[0]))
    if kind in _POINTWISE or kind == "MatMul":
        return _broadcast(node, rows, rank)
    if kind == "Concat":
        rows = {0: rows[0]} if len(rows) == len(node.inputs) and len(set(rows.values())) == 1 else {}
    own_rank = len(_dims(node.inputs[0]))
    if kind == "Gather" and rows.keys() == {1}:
        return rows[1].at(attributes.get_int("axis", 0) % own_rank + rows[1].axis)
    if rows.keys() != {0}:
        return None
    first, axis = rows[0], rows[0].axis

    def outside(axes: Sequence[int] | None, removed: bool = False) -> _Rows | None:
        worked = [each % own_rank for each in axes or range(own_rank)]
        return None if axis in worked else first.at(axis - removed * sum(each < axis for each in worked))

    second = _numbers(node.inputs[1]) if len(node.inputs) > 1 else None
    if kind in _ON_SAMPLES:
        # MaxPool's indices count through the whole batch, and in training BatchNormalization averages over it.
        is_plain = results(node) == [node.outputs[0]] and not attributes.get_int("training_mode")
        return first if axis == 0 and is_plain else None
    if kind in ("QuantizeLinear", "DequantizeLinear"):
        return first if all(size == 1 for size in _dims(node.inputs[1])) else None
    if kind in _ALONG:
        return outside([attributes.get_int("axis", _ALONG[kind])])
    if kind in ("ArgMax", "ArgMin") or kind.startswith("Reduce"):
        axes = second if kind.startswith("Reduce") else [attributes.get_int("axis", 0)]
        return outside(axes, removed=not attributes.get_int("keepdims", 1))
    if kind in ("CumSum", "Squeeze"):
        return outside(second, removed=kind == "Squeeze")
    if kind == "Unsqueeze" and second:
        return first.at([each for each in range(rank) if each not in {at % rank for at in second}][axis])
    if kind in ("LayerNormalization", "RMSNormalization"):
        scales = [_dims(each) for each in node.inputs[1:] if each is not None]
        is_shared = all(_broadcasts(each, axis - rank) for each in scales)
        return outside(range(attributes.get_int("axis", -1) % own_rank, own_rank)) if is_shared else None
    if kind == "Slice":
        has_axes = len(node.inputs) > 3 and node.inputs[3] is not None
        return outside(_numbers(node.inputs[3]) if has_axes else None)
    if kind == "Pad" and second and len(second) == 2 * own_rank and all(each is None for each in node.inputs[3:]):
        return first if second[axis] == second[axis + own_rank] == 0 else None
    if kind == "Gather":
        along = attributes.get_int("axis", 0) % own_rank
        return None if along == axis else first.at(axis + (rank - own_rank) * (axis > along))
    if kind == "Transpose":
        return first.at(list(attributes.get_ints("perm") or reversed(range(rank))).index(axis))
    if kind == "Flatten" and axis == 0 and (cut := attributes.get_int("axis", 1)) not in (0, -own_rank):
        return _Rows(0, first.is_exact and cut in (1, 1 - own_rank))
    if kind == "Gemm" and axis == 0 and not attributes.get_int("transA"):
        return first if all(_broadcasts(_dims(each), -2) for each in node.inputs[2:] if each is not None) else None
    return None


def _broadcast(node: ir.Node, rows: dict[int, _Rows], rank: int) -> _Rows | None:
    """Returns the rows of a pointwise operator's result, or of a matrix product's."""
    shapes = {at: _dims(each) for at, each in enumerate(node.inputs) if each is not None}
    from_end = {how.axis - len(shapes[at]) for at, how in rows.items()}
    if len(from_end) > 1:
        return None
    (axis,), exact = from_end, {each.is_exact for each in rows.values()}
    if node.op_type == "MatMul":
        if min(map(len, shapes.values())) < 2 or axis == -1 or (axis == -2 and rows.keys() != {0}):
            return None
        shapes = {} if axis == -2 else shapes
    is_shared = all(_broadcasts(shape, axis) for at, shape in shapes.items() if at not in rows)
    return _Rows(rank + axis, *exact) if is_shared and len(exact) == 1 else None


def _broadcasts(shape: Sequence[int | None], from_end: int) -> bool:
    """Says whether a free tensor is sure to be the same all along an axis, which is counted from the end."""
    return len(shape) < -from_end or shape[from_end] == 1


def _dims(value: ir.Value | None) -> list[Any]:
    """Returns a value's shape, with None for each size that is not known."""
    shape = value.shape if value is not None and value.shape is not None else ()
    return [size if isinstance(size, int) else None for size in shape]


def _numbers(value: ir.Value | None) -> list[Any] | None:
    is_short = value is not None and value.const_value is not None and value.const_value.size <= 2 * _LARGEST_LIST
    return value.const_value.numpy().ravel().tolist() if is_short else None  # type: ignore[union-attr]
