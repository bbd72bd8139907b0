"""Proves that a captured model computes each row of a batch from that row alone, or says why it cannot.

A tensor is *free* if nothing about it depends on the inputs' values or on the batch's size. Every other tensor must
have exactly one axis whose length is a multiple of the batch's size, and each place on that axis must depend on one
row. Since the graph's sizes are symbolic, that axis can be read from each shape, and an operator needs only to say
which axes of its operands it works along. An operator that is not listed here is taken to mix the rows.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.errors import Error
from trtcore._base.operators import aten_name, is_random, named_arguments
from trtcore._base.sizes import Size, is_equal, is_less, substituted
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.capture.guards import conditions
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.capture.requirements import require
from trtcore._frontends.pytorch.capture.solver import Solver, Undecided, opposite, symbols_in
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._spec.report import describe_place
from trtcore._spec.space import NO_BATCH


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RESHAPES = _names("view _unsafe_view squeeze unsqueeze")
_MOVES = _names("alias clone detach expand lift_fresh_copy permute")
# Besides these, PyTorch tags most pointwise operators itself.
_POINTWISE = _MOVES | _names(
    "_to_copy _prelu_kernel complex copy elu empty_like fill floor_divide full_like gelu hardsigmoid hardswish "
    "hardtanh leaky_relu masked_fill polar rsub silu softplus view_as_complex view_as_real where "
    "__lshift__ __rshift__"
)
# These work along the axes in `dim`, `dims` or `dimension`, or along all axes if there are none.
_ALONG = _names(
    "_fft_c2c _fft_c2r _fft_r2c _log_softmax _softmax all amax amin any argmax argmin cat cummax cummin cumprod "
    "cumsum flip gather index_add index_copy index_select linalg_vector_norm logcumsumexp max mean min prod scatter "
    "scatter_add scatter_reduce select select_scatter slice slice_scatter sort split_with_sizes std sum topk unfold "
    "var var_mean"
)
# These pair their operands place by place without broadcasting, so a free one would tell the rows apart.
_PAIRING = _names("gather scatter scatter_add scatter_reduce")
_CREATING = _names("arange empty empty_permuted expand full repeat")
_SPATIAL = re.compile(r"_?(?:(?:adaptive_)?(?:avg|max)_pool|upsample_\w+?)(\d)d\w*")
_PADDING = re.compile(r"_?pad(_circular)?|constant_pad_nd|(reflection|replication)_pad\dd")
_RECURRENT = _names("gru lstm rnn_relu rnn_tanh")
_ASSERTIONS = (require, torch.ops.aten._assert_scalar.default, torch.ops.aten._assert_async.msg)


def why_rows_may_mix(recipe: Recipe) -> str | None:
    """Returns None if joining calls along the first axis gives each the results that it would get alone."""
    if any(capture.changed_buffers for capture in recipe.captures):
        return "it has state"
    if (batch := recipe.space.batch()) is None:
        return NO_BATCH
    if any(capture.mutated for capture in recipe.captures):
        return "it changes an input in place"
    if recipe.is_unfinished or any(_is_for_some_batches(recipe, batch, each) for each in recipe.captures):
        return "the path that it takes may depend on the size of the batch"
    return next(filter(None, (_Proof(capture).failure() for capture in recipe.captures)), None)


def _is_for_some_batches(recipe: Recipe, batch: _C.Symbol, capture: Capture) -> bool:
    """Says whether one row more or less can take a call out of those that the capture serves."""
    space, solver = recipe.space, Solver(recipe.space.symbols)
    region = solver.relevant(conditions(space, capture.bindings, capture.guards))
    steps = {1: is_less(batch.name, batch.high), -1: is_less(batch.low, batch.name)}
    escapes = (
        [*region, _C.canonical_size(has_room), opposite(substituted(each, {batch.name: f"add({batch.name},{step})"}))]
        for each in region
        for step, has_room in steps.items()
        if batch.name in symbols_in(each)
    )
    try:
        return any(solver.nearest(each, space.optimal_points()[0]) is not None for each in escapes)
    except (Undecided, Error):
        return True


@dataclasses.dataclass(frozen=True)
class _Rows:
    """How a tensor depends on the rows: place `p` of its batch axis belongs to row `p // run % batch`."""

    run: Size = 1
    # Whether each element is the number of its row, which may serve only to look up that row.
    counts: bool = False


class _Proof:
    """The walk over one graph. `_known` has the `_Rows` of each node that is not free, or where they were lost."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        firsts = [each.shape[0] for each in capture.bindings]
        self._batch = str(firsts[0])
        # Guards tie these, since the space has one symbol for them.
        self._same = {str(each): self._batch for each in firsts}
        self._known: dict[Node, _Rows | Node] = dict.fromkeys(capture.inputs, _Rows())

    def failure(self) -> str | None:
        firsts = (self._axis(each.meta["val"]) for each in self._capture.inputs)
        if not all(map(str.isidentifier, self._same)) or any(axis != 0 for axis in firsts):
            return "the model ties the first axis to another size"
        checked = []
        for node in self._capture.module.graph.nodes:
            if node.target in _ASSERTIONS:
                checked.append(_elementwise(node.args[0]))
            elif node.op == "call_function" and (found := self._follow(node)) is not None:
                self._known[node] = found
        for lost in (self._known.get(each) for each in (*self._capture.outputs, *checked)):
            if isinstance(lost, Node):
                return f"{describe_place(*place_of(lost))} may mix rows, or depend on their number"
        if not all(
            self._known.get(x) == _Rows() and self._shape(x)[:1] == [self._batch] for x in self._capture.outputs
        ):
            return "a result does not have the batch as its first axis"
        return None

    def _size(self, size: Any) -> Size | None:
        translated = self._capture.translator.size(size)
        return None if translated is None else substituted(translated, self._same)

    def _shape(self, node: Node) -> list[Any]:
        return [self._size(each) for each in node.meta["val"].shape]

    def _per_row(self, size: Any) -> Size:
        return substituted(size, {self._batch: 1})

    def _axis(self, example: Any) -> int | None:
        """Returns the one axis of a tensor whose length depends on the batch, if it is a multiple of that."""
        shape: list[Any] = [self._size(each) for each in example.shape] if torch.is_tensor(example) else [None]
        axes = [] if None in shape else [at for at, size in enumerate(shape) if self._batch in symbols_in(size)]
        is_one = len(axes) == 1 and _product([self._batch, self._per_row(shape[axes[0]])]) == shape[axes[0]]
        return axes[0] if is_one else None

    def _follow(self, node: Node) -> _Rows | Node | None:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt | torch.SymBool | int) and (size := self._size(example)) is not None:
            return node if self._batch in symbols_in(size) else None
        if (
            not is_random(node)
            and node.target is not torch.sym_int
            and self._known.keys().isdisjoint(node.all_input_nodes)
        ):
            return node if _has_subgraphs(node) else None
        rows = {each: self._known[each] for each in node.all_input_nodes if each in self._known}
        tensors = {each: how for each, how in rows.items() if not isinstance(each.meta.get("val"), torch.SymInt)}
        if (lost := next((each for each in tensors.values() if isinstance(each, Node)), None)) is not None:
            return lost
        if is_random(node) or not self._takes_sizes(node, rows.keys() - tensors.keys()):
            return node
        first = next(iter(example), None) if isinstance(example, tuple | list) else example
        if (axis := self._axis(first)) is None:
            return node
        return (self._kept(node, tensors, axis) if tensors else self._made(node, axis)) or node

    def _takes_sizes(self, node: Node, sizes: Container[Node]) -> bool:
        """Says whether the operator uses the sizes that depend on the batch only for the shape of its result."""
        shaping = {"slice": "end", "arange": "end", "repeat": "repeats", "native_group_norm": "N"}
        others = [
            value for name, value in named_arguments(node).items() if name != shaping.get(aten_name(node), "size")
        ]
        return not any(isinstance(each, Node) and each in sizes for each in internals.tree_leaves(others))

    def _made(self, node: Node, axis: int) -> _Rows | None:
        """Returns the rows of a tensor that is made from the batch's size and free tensors."""
        if (name := aten_name(node)) not in _CREATING:
            return None
        arguments, size = named_arguments(node), self._shape(node)[axis]
        if name != "arange":
            return _Rows(self._per_row(size))
        is_plain = (arguments.get("start", 0), arguments.get("step", 1), node.meta["val"].dtype) == (0, 1, torch.int64)
        return _Rows(counts=True) if is_plain and size == self._batch else None

    def _kept(self, node: Node, operands: dict[Node, Any], axis: int) -> _Rows | None:
        """Returns the rows of a result whose `operands` have rows, or None if the operator may mix them."""
        name, arguments = aten_name(node), named_arguments(node)
        (source, rows), *_ = operands.items()
        if node.target is operator.getitem:
            return rows
        if name in _RESHAPES and node.target is not torch.ops.aten.view.dtype:
            return self._reshaped(source, rows, node, axis)
        if name == "slice" and self._shape(source) == self._shape(node):
            return rows
        if name == "index" and self._looks_up_own_rows(arguments):
            return _Rows()
        if any(each.counts for each in operands.values()):
            is_moved = name in _MOVES or (name == "_to_copy" and node.meta["val"].dtype == torch.int64)
            return rows if is_moved else None
        tensors = [each for each in node.all_input_nodes if torch.is_tensor(each.meta.get("val"))]
        if len(set(operands.values())) > 1 or (name in _PAIRING and len(operands) < len(tensors)):
            return None
        for key, value in arguments.items():
            for each in (x for x in internals.tree_leaves(value) if isinstance(x, Node) and x in operands):
                rank, own = each.meta["val"].dim(), self._axis(each.meta["val"])
                if own is None or own in {at % rank for at in _worked_along(node, key, rank)}:
                    return None
        return rows

    def _reshaped(self, source: Node, rows: _Rows, node: Node, axis: int) -> _Rows | None:
        """Returns the rows after a reshape, which keeps the distance in memory from one row to the next."""
        before, after = self._shape(source), self._shape(node)
        distance = _product([rows.run, *before[(self._axis(source.meta["val"]) or 0) + 1 :]])
        behind, whole = _product(after[axis + 1 :]), self._per_row(after[axis])
        quotient = _C.canonical_size(f"div({distance},{behind})") if behind != 0 else 1
        for run in (1, whole, rows.run, quotient):
            if run != 0 and _product([run, behind]) == distance and (run == whole or _divides(run, whole)):
                return _Rows(run, rows.counts)
        return None

    def _looks_up_own_rows(self, arguments: dict[str, Any]) -> bool:
        """Says whether an indexing is like `x[arange(batch), places]`, in which each row reads only from itself."""
        source = arguments["self"]
        if self._known.get(source) != _Rows() or (axis := self._axis(source.meta["val"])) is None:
            return False
        indices = [self._known.get(each) for each in arguments["indices"]]
        is_counted = indices[axis : axis + 1] == [_Rows(counts=True)] and self._shape(source)[axis] == self._batch
        return is_counted and all(each in (None, _Rows()) for at, each in enumerate(indices) if at != axis)


def _worked_along(node: Node, key: str, rank: int) -> Iterable[int]:
    """Returns the axes of the argument `key`, which has this rank, along which the operator does more than map."""
    name, arguments, every = aten_name(node), named_arguments(node), range(rank)
    is_first = key == next(iter(arguments))

    def last(count: int) -> Iterable[int]:
        return every[max(rank - count, 0) :] if is_first else every

    def but(axis: int) -> Iterable[int]:
        return [each for each in every if each != axis]

    if name in _POINTWISE or (name and torch.Tag.pointwise in node.target.tags):  # type: ignore[union-attr]
        return ()
    if name in ("index_add", "index_copy") and key == "index":
        return every
    if (name, key) in (("index_select", "index"), ("embedding", "indices"), ("index", "indices")):
        return ()
    if (name, key) == ("select_scatter", "src") or (name, key) in (("addmm", "self"), ("baddbmm", "self")):
        return ()
    if name in _ALONG:
        axes = next((arguments[each] for each in ("dim", "dims", "dimension") if each in arguments), None)
        return [axes] if isinstance(axes, int) else axes or every
    if name in ("index", "index_put"):
        indexed = [at for at, each in enumerate(arguments["indices"]) if each is not None]
        has_masks = any(not _is_integer(arguments["indices"][at]) for at in indexed)
        return every if has_masks or key == "indices" else indexed if is_first else ()
    if name == "repeat":
        return [at for at, count in zip(reversed(every), reversed(arguments["repeats"]), strict=False) if count != 1]
    if name in ("addmm", "baddbmm", "bmm", "matmul", "mm", "mv"):
        return [-1] if key in ("self", "mat1", "batch1") else [-2]
    if name == "scaled_dot_product_attention":
        return [-3, -2, -1] if arguments["enable_gqa"] else [-2, -1]
    if name in _RECURRENT:
        return but(1) if key == "hx" else but(0 if arguments.get("batch_first") else 1) if is_first else every
    if name in ("convolution", "native_group_norm"):
        return last(rank - 1)
    if name.startswith("grid_sampler"):
        return but(0)
    if name == "_native_batch_norm_legit_no_training":
        return [1] if is_first else every
    if node.target is torch.ops.aten._native_batch_norm_legit.no_stats:  # an instance norm, with rows among channels
        return but(1) if is_first else ()
    if name in ("linear", "native_layer_norm"):
        return last(len(arguments.get("normalized_shape", [0])))
    if spatial := _SPATIAL.fullmatch(name):
        return last(int(spatial[1]))
    if _PADDING.fullmatch(name):
        return [
            -1 - at // 2 for at, width in enumerate(arguments.get("pad", arguments.get("padding", ()))) if width != 0
        ]
    return every


def _elementwise(condition: Any) -> Any:
    """Returns the tensor behind `x.all()` or `~x.any()`, which hold for a batch just if they hold for each row."""
    if aten_name(condition) in ("bitwise_not", "logical_not") and aten_name(condition.args[0]) == "any":
        return condition.args[0].args[0]
    return condition.args[0] if aten_name(condition) == "all" else condition


def _has_subgraphs(node: Node) -> bool:
    return isinstance(node.target, internals.HigherOrderOperator)


def _is_integer(index: Node) -> bool:
    return index.meta["val"].dtype in (torch.int32, torch.int64)


def _product(sizes: Sequence[Any]) -> Size:
    return _C.canonical_size(functools.reduce(lambda a, b: f"mul({a},{b})", sizes, "1"))


def _divides(a: Size, b: Size) -> bool:
    return isinstance(a, int) and _C.canonical_size(is_equal(f"mod({b},{a})", 0)) == 1
