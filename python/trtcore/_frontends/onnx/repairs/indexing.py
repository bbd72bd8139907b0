"""Repairs gathers and scatters."""

import onnx_ir as ir

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, UnrepairableError, rule
from trtcore._frontends.onnx.repairs.writing import Expr, Size, Writer, highest, lowest, volume

# Up to this many pairs of a position and an update, comparing them all is cheaper than a loop.
_MOST_PAIRS = 1 << 22
# For each reduction: the operator that combines two values, and the one that reduces an axis.
_OPERATORS = {
    "add": ("Add", "ReduceSum"),
    "mean": ("Add", "ReduceSum"),
    "mul": ("Mul", "ReduceProd"),
    "max": ("Max", "ReduceMax"),
    "min": ("Min", "ReduceMin"),
}
_FROM_THE_END = "negative indices are counted from the end"


@rule("TensorScatter", change="written as a selection, since TensorRT's own layer works only in place")
def cache_update(site: Site) -> Replacement:
    cache, update, starts = site[0], site[1], site.optional(2)
    axis = site.attribute("axis", -2) % cache.rank
    places = site.iota(cache.size(axis), axis, cache.rank)
    if starts is not None:
        places = places - site.Reshape(starts, [-1] + [1] * (cache.rank - 1))
    if site.attribute("mode") == "circular":
        places = places.remainder(site.scalar(cache.size(axis)))
    length = site.scalar(update.size(axis))
    sources = site.Expand(site.Max(site.Min(places, length - 1), 0), cache.shape)
    return site.Where(site.And(places > -1, places < length), site.GatherElements(update, sources, axis=axis), cache)


@rule("ScatterElements", "ScatterND", change="the updates of each place are combined first")
def scatter_with_reduction(site: Site) -> Replacement:
    if (reduction := site.attribute("reduction", "none")) == "none":
        return None
    if reduction not in _OPERATORS or site[0].dtype == T.BOOL:
        raise UnrepairableError(f"there is no form of the reduction '{reduction}' on this type for TensorRT")
    data = site[0].cast(T.FLOAT if site[0].is_float else T.INT64 if reduction == "mean" else site[0].dtype)
    places, indexed = _flat_places(site)
    length, width, count = volume(data.shape[:indexed]), volume(data.shape[indexed:]), _update_count(site)
    places, rows = site.Reshape(places, [count], allowzero=1), site.Reshape(data, [length, width], allowzero=1)
    updates = site.Reshape(site[2].cast(data.dtype), [count, width], allowzero=1)
    pairs = volume([length, width, count])
    combine = _by_pairs if isinstance(pairs, int) and pairs <= _MOST_PAIRS else _by_rounds
    result = combine(site, reduction, rows, places, updates, (length, count))
    if reduction == "mean":
        ones = [site.full([each, 1], 1, data.dtype) for each in (length, count)]
        terms = combine(site, reduction, ones[0], places, ones[1], (length, count))
        result = result / terms if data.is_float else result.floor_div(terms)
    return site.Reshape(result, data.shape, allowzero=1).cast(site[0].dtype)


@rule("ScatterElements", "ScatterND", change=f"{_FROM_THE_END}, and all are held within the tensor")
def scatter_from_the_end(site: Site) -> Replacement:
    return site.again(site[0], _held_within(site), site[2]) if _may_be_negative(site[1]) else None


@rule("Gather", "GatherElements", "GatherND", change=_FROM_THE_END)
def gather_from_the_end(site: Site) -> Replacement:
    """Makes a gather's negative indices count from the start.

    TensorRT documents negative indices only for a plain gather along an axis of fixed size.
    """
    if site.node.meta.get("rules") or site[0].value.shape is None or not _may_be_negative(site[1]):
        return None
    if site.node.op_type == "Gather" and site[0].known_shape[site.attribute("axis", 0)] is not None:
        return None
    places, lengths = _counted_forwards(site)
    return site.again(site[0], site.Where(places < 0, lengths, places))


def _may_be_negative(indices: Expr) -> bool:
    return indices.array is None or bool((indices.array < 0).any())


def _tuple_length(site: Site) -> int:
    if (length := site[1].known_shape[-1]) is None:
        raise UnrepairableError("the last size of its indices is not fixed")
    return length


def _counted_forwards(site: Site) -> tuple[Expr, Expr]:
    """Returns the indices with the negative ones counted from the start, and the lengths of their axes."""
    data, indices = site[0], site[1].cast(T.INT64)
    if site.node.op_type.endswith("ND"):
        lengths = site.vector(data.shape[site.attribute("batch_dims", 0) :][: _tuple_length(site)])
    else:
        lengths = site.scalar(data.size(site.attribute("axis", 0)))
    return site.Where(indices < 0, indices + lengths, indices), lengths


def _held_within(site: Site) -> Expr:
    """Returns the indices clamped to their axes, since TensorRT does not promise to check where a scatter writes."""
    places, lengths = _counted_forwards(site)
    return site.Max(site.Min(places, lengths - 1), 0)


def _update_count(site: Site) -> Size:
    return volume(site[1].shape[:-1] if site.node.op_type == "ScatterND" else site[1].shape)


def _flat_places(site: Site) -> tuple[Expr, int]:
    """Returns each update's flat position among the leading axes of the data, and the number of those axes."""
    shape, indices = site[0].shape, _held_within(site)
    if site.node.op_type == "ScatterND":
        indexed = _tuple_length(site)
        strides = [volume(shape[axis + 1 : indexed]) for axis in range(indexed)]
        return site.ReduceSum(indices * strides, [-1], keepdims=0), indexed
    rank, places = len(shape), site.scalar(0)
    for axis, size in enumerate(site[1].shape):
        along = indices if axis == site.attribute("axis", 0) % rank else site.iota(size, axis, rank)
        places = places * shape[axis] + along
    return places, rank


def _by_pairs(site: Site, reduction: str, rows: Expr, places: Expr, updates: Expr, sizes: tuple[Size, Size]) -> Expr:
    """Combines a scatter's updates by comparing every row with every update's position."""
    if sizes[1] == 0:
        return rows
    pairwise, along_axis = _OPERATORS[reduction]
    neutral = {"mul": 1, "max": lowest(rows.dtype), "min": highest(rows.dtype)}.get(reduction, 0)
    hits = site.Unsqueeze(places, [1]).equals(site.iota(sizes[0], 0, 3))
    return site.op(pairwise, rows, site.op(along_axis, site.Where(hits, updates, neutral), [1], keepdims=0))


def _by_rounds(site: Site, reduction: str, rows: Expr, places: Expr, updates: Expr, sizes: tuple[Size, Size]) -> Expr:
    """Combines a scatter's updates in a loop.

    Each round applies one of the updates that wait for each position. All others write to a spare last row.
    """
    spare, numbers = site.scalar(sizes[0]), site.iota(sizes[1]).cast(T.INT32)
    nobody = site.full([spare + 1], -1, T.INT32)

    body = Writer()
    state = [(T.INT64, []), (T.BOOL, []), (rows.dtype, [None, None]), (T.INT64, [None])]
    parameters = [body.parameter(dtype, shape) for dtype, shape in state]
    totals, waiting = parameters[2:]
    wins = body.Gather(body.ScatterElements(nobody, waiting, numbers), waiting).equals(numbers)
    targets, left = body.Where(wins, waiting, spare), body.Where(wins, spare, waiting)
    combined = body.op(_OPERATORS[reduction][0], body.Gather(totals, targets), updates)
    goes_on = body.ReduceSum((left < spare).cast(T.INT32), keepdims=0) > 0
    outputs = [goes_on, body.Identity(body.ScatterND(totals, body.Unsqueeze(targets, [1]), combined)), left]
    graph = ir.Graph([x.value for x in parameters], [x.value for x in outputs], nodes=body.nodes, name="rounds")
    for node in body.nodes:
        node.meta["rules"] = {scatter_from_the_end}

    start = [site.constant(T.INT32.max), site.constant(True, T.BOOL), site.Pad(rows, [0, 0, 1, 0]), places]
    result, _ = site.several("Loop", start, 2, body=graph)
    result.value.dtype = rows.dtype
    return site.Slice(result, [0], [spare], [0])
