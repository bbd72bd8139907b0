"""Follows the sizes that an ONNX model keeps in tensors.

ONNX computes a shape with the operators that it has for data. An engine needs it as an expression of the inputs'
sizes, so each element of such a tensor is followed back to where it came from.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._base.float_sizes import Inexpressible, fitted
from trtcore._base.sizes import evaluate
from trtcore._frontends.onnx.tracing.results import is_pointwise, name_of, pointwise_type
from trtcore._frontends.onnx.tracing.sizes import Size, below, bounds, is_sure, larger, plain, require, smaller

aten = torch.ops.aten
_MOST_ELEMENTS = 64
# The operators that put a listed tensor into the graph.
WRITING = (aten.full.default, aten.cat.default, aten.view.default, aten._to_copy.default)
# A formula in floats is evaluated for each value of its size. One that depends on data may be up to this large.
_LONGEST_TABLE = 1 << 20
_WHOLE = (torch.int64, torch.int32, torch.bool)
_ROUNDINGS = ("ceil", "floor", "round", "trunc")
# Up to this, float32 has every whole number.
_EXACT = 1 << 24
_MOVES = {"cat", "expand", "flip", "index", "index_select", "permute", "repeat", "select", "slice", "view"}
_LINEAR: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "neg": operator.neg,
}
_FORMULAS: dict[str, Callable[..., Size]] = _LINEAR | {
    "abs": lambda a: larger(a, -a),
    "minimum": smaller,
    "maximum": larger,
    "relu": lambda a: larger(a, 0),
    "clamp": lambda a, low=None, high=None: _clamped(a, low, high),
    "lt": below,
    "gt": lambda a, b: below(b, a),
    "le": lambda a, b: 1 - below(b, a),
    "ge": lambda a, b: 1 - below(a, b),
    "eq": lambda a, b: 1 - below(a, b) - below(b, a),
    "ne": lambda a, b: below(a, b) + below(b, a),
    "logical_not": lambda a: 1 - a,
    "logical_and": smaller,
    "logical_or": larger,
    "where": lambda condition, a, b: b + condition * (a - b),
}
_TOTALS: dict[str, Callable[..., Size]] = {"sum": operator.add, "prod": operator.mul, "amax": larger, "amin": smaller}


@dataclasses.dataclass(frozen=True)
class _Table:
    """A number that is computed from one size in floating point. It is `values[i]` where the size is `points[i]`."""

    size: Size
    points: np.ndarray
    values: Tensor


class Elements:
    """The elements of one trace's small tensors, as far as they follow from sizes and constants.

    A *listed* tensor has such elements from the start, and enters the graph only if an operator needs it as data.
    """

    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._listed: dict[int, tuple[Tensor, list[Size]]] = {}
        self._found: dict[tuple[int, int], Any] = {}
        self._read: list[tuple[Tensor, torch.SymInt, Any, Any]] = []

    def is_listed(self, tensor: Tensor) -> bool:
        return id(tensor) in self._listed

    def listing(self, sizes: Sequence[Size], shape: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
        """Returns a tensor whose elements are these sizes."""
        sizes = [plain(each) for each in sizes]
        if all(isinstance(each, int) for each in sizes):
            with internals.disable_current_modes():
                return torch.tensor(sizes, dtype=dtype, device="cpu").reshape(shape)
        tensor = self._tracer.blank(shape, dtype)
        self._listed[id(tensor)] = tensor, sizes
        return tensor

    def written(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the graph that has the elements of a listed one."""

        def add(func: Any, shape: Sequence[int], *args: Any, dtype: torch.dtype = torch.int64, **kwargs: Any) -> Any:
            named = {"dtype": dtype} if func in (aten.full.default, aten._to_copy.default) else {}
            return self._tracer.record(func, args, named | kwargs, self._tracer.blank(shape, dtype))

        sizes = self._listed[id(tensor)][1]
        own = list(tensor.shape) if len(sizes) == 1 else [1]
        whole, *others = parts = [add(aten.full.default, own, own, each, device=tensor.device) for each in sizes]
        if others:
            whole = add(aten.view.default, tensor.shape, add(aten.cat.default, [len(parts)], parts), [*tensor.shape])
        return (
            whole if tensor.dtype == whole.dtype else add(aten._to_copy.default, whole.shape, whole, dtype=tensor.dtype)
        )

    def computed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the listed result of an operator on listed and constant integers, or None."""
        tensors = [each for each in internals.tree_leaves(args) if isinstance(each, Tensor)]
        if not any(map(self.is_listed, tensors)) or not all(map(self._is_at_hand, tensors)):
            return None
        with internals.disable_current_modes():
            if (steps := self._steps(func, args, kwargs, lambda x, at: self._element(x, at, False))) is None:
                return None
            like, element = steps
            found = [element(at) for at in range(like.numel())] if like.dtype in _WHOLE else [None]
        return None if any(each is None for each in found) else self.listing(found, like.shape, like.dtype)

    def _is_at_hand(self, tensor: Tensor) -> bool:
        return self.is_listed(tensor) or not isinstance(tensor, internals.FakeTensor)

    def sizes(self, tensor: Tensor, read: bool = True) -> list[Size]:
        """Returns the elements of an integer tensor. Those that depend on data are read from it, or else are None."""
        if not isinstance(count := plain(tensor.numel()), int):
            raise NotImplementedError("the number of its sizes or axes changes from call to call")
        return [self._element(tensor, at, read) for at in range(count)]

    def _element(self, tensor: Tensor, at: int, read: bool) -> Any:
        if self.is_listed(tensor):
            return self._listed[id(tensor)][1][at]
        if (constant := self._tracer.constant(tensor) if _is_small(tensor) else None) is not None:
            with internals.disable_current_modes():
                number = constant.reshape(-1)[at].item()
            return int(number) if isinstance(number, bool) else number
        if (key := (id(tensor), at)) not in self._found or (read and self._found[key] is None):
            self._found[key] = self._derived(tensor, at, False)
            if read and self._found[key] is None and not tensor.is_floating_point():
                derived = self._derived(tensor, at, True)
                self._found[key] = self._read_from(tensor, at) if derived is None else derived
        return self._found[key]

    def _derived(self, tensor: Tensor, at: int, read: bool) -> Any:
        """Returns an element as a function of those that it was computed from."""
        if (origin := self._tracer.origin(tensor)) is None or not _is_small(tensor):
            return None
        # A size that is read after a clamp or a division is a plain symbol, which engines can be built for.
        is_cast = name_of(origin.func) == "_to_copy" and origin.args[0].dtype != torch.bool
        if read and not (is_cast or name_of(origin.func) in _MOVES | _LINEAR.keys()):
            return None
        with internals.disable_current_modes():
            steps = self._steps(origin.func, origin.args, origin.kwargs, lambda x, at: self._element(x, at, read))
            return steps and steps[1](at)

    def _read_from(self, tensor: Tensor, at: int) -> torch.SymInt:
        with internals.disable_current_modes(), self._tracer:
            one = aten.select(tensor.reshape(-1), 0, at) if tensor.numel() > 1 else tensor
            size = aten._local_scalar_dense(one := one.long())
        self._read.append((one, size, size.node.expr, self._tracer.place))
        return size

    def check_read_sizes(self) -> None:
        """Adds a value check for each size that was read, and that the trace has since found to equal another."""
        for tensor, size, symbol, place in self._read:
            if size.node.expr != symbol:
                with self._tracer.at(place):
                    self._tracer.require(tensor == plain(size), "its value does not fit the size that it is used as.")

    def _steps(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], get: Callable[[Tensor, int], Any]
    ) -> tuple[Tensor, Callable[[int], Any]] | None:
        """Returns a tensor like an operator's result, and a function that gives an element of that result, or None."""
        name, leaves = name_of(func), internals.tree_leaves(args)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if not tensors or not all(map(_is_small, tensors)) or func is aten.view.dtype:
            return None
        if is_pointwise(func):
            places = torch.broadcast_tensors(*(torch.arange(each.numel()).view(each.shape) for each in tensors))
            shape, dtype = pointwise_type(func, args, kwargs)

            def pointwise(at: int) -> Any:
                own = iter(places)
                numbers = [get(x, int(next(own).reshape(-1)[at])) if isinstance(x, Tensor) else x for x in args]
                if any(x is None and given is not None for x, given in zip(numbers, args, strict=True)):
                    return None
                return _applied(func, args, numbers, kwargs, dtype)

            return torch.empty(shape, dtype=dtype), pointwise
        if any(isinstance(plain(each), torch.SymInt) for each in leaves):
            return None
        args = internals.tree_map_only(torch.SymInt, plain, args)
        first = tensors[0]
        if name in _TOTALS and first.dtype == torch.int64 and first.dim() == 1 and first.numel():

            def total(_: int) -> Any:
                numbers = [get(first, at) for at in range(first.numel())]
                return None if any(each is None for each in numbers) else functools.reduce(_TOTALS[name], numbers)

            return func(torch.ones(first.shape, dtype=first.dtype), *args[1:], **kwargs), total
        data = tensors if name == "cat" else tensors[:1]
        if name not in _MOVES or any(isinstance(each, internals.FakeTensor) for each in tensors[len(data) :]):
            return None
        if name in ("expand", "repeat") and math.prod(args[1]) > _MOST_ELEMENTS:
            return None
        # The operator moves the numbers of the elements as it would move the elements.
        numbered = [torch.arange(x.numel()).view(x.shape) + at * _MOST_ELEMENTS for at, x in enumerate(data)]
        moved = func(numbered if name == "cat" else numbered[0], *args[1:], **kwargs)

        def move(at: int) -> Any:
            source, position = divmod(int(moved.reshape(-1)[at]), _MOST_ELEMENTS)
            return get(data[source], position)

        return moved.to(first.dtype), move


def _is_small(tensor: Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape) and tensor.numel() <= _MOST_ELEMENTS


def _clamped(size: Size, low: Size, high: Size) -> Size:
    size = size if low is None else larger(size, low)
    return size if high is None else smaller(size, high)


def _applied(func: Any, args: Sequence[Any], numbers: list[Any], kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    """Returns a pointwise operator's result for one element of each operand, or None if it has no expression."""
    name, numbers = name_of(func), [plain(each) for each in numbers]
    is_whole = all(isinstance(each, int | torch.SymInt | None) for each in numbers)
    if name == "_to_copy" and is_whole and dtype in (*_WHOLE, torch.float32, torch.float64):
        return _FORMULAS["ne"](numbers[0], 0) if dtype == torch.bool else numbers[0]
    if not any(isinstance(each, torch.SymInt | _Table) for each in numbers):
        return _tabulated(func, args, numbers, kwargs)
    # Sizes are far from the limits of these types.
    if is_whole and dtype in _WHOLE and not kwargs and name in _FORMULAS:
        return _FORMULAS[name](*numbers)
    if is_whole and dtype in _WHOLE and name in ("div", "floor_divide", "fmod", "remainder"):
        a, b = numbers
        floors = name in ("floor_divide", "remainder") or kwargs.get("rounding_mode") == "floor"
        if not is_sure(b > 0):
            return None
        quotient = a // b if floors else (a + (b - 1) * below(a, 0)) // b
        return a - quotient * b if name in ("fmod", "remainder") else quotient
    if dtype in (torch.float32, torch.float64) and not kwargs and name in (*_LINEAR, "minimum", "maximum", "clamp"):
        whole = [int(each) if isinstance(each, float) and each.is_integer() else each for each in numbers]
        if all(each is None or _is_exact(each) for each in whole) and _is_exact(result := _FORMULAS[name](*whole)):
            return result
    return _tabulated(func, args, numbers, kwargs)


def _is_exact(number: Any) -> bool:
    return isinstance(number, int | torch.SymInt) and max(map(abs, bounds(number))) <= _EXACT


def _tabulated(func: Any, args: Sequence[Any], numbers: list[Any], kwargs: dict[str, Any]) -> Any:
    """Applies an operator to every value that its operands can have, if they all follow from one size."""
    tables = [_table_of(each) if isinstance(each, torch.SymInt) else each for each in numbers]
    sources = {str(each.size): each for each in tables if isinstance(each, _Table)}
    if len(sources) > 1 or any(x is None and number is not None for x, number in zip(tables, numbers, strict=True)):
        return None

    def operand(given: Any, table: Any) -> Any:
        if isinstance(table, _Table):
            return table.values.to(given.dtype if isinstance(given, Tensor) else torch.int64)
        return torch.tensor([table], dtype=given.dtype) if isinstance(given, Tensor) else table

    try:
        values = func(*map(operand, args, tables), **kwargs)
    except RuntimeError:  # some size in the range would be a divisor of 0
        return None
    if not sources:
        return values.item() if values.is_floating_point() else int(values.item())
    (source,) = sources.values()
    table = dataclasses.replace(source, values=values) if values.is_floating_point() else None
    if table and not (name_of(func) in _ROUNDINGS and values.abs().max() <= _EXACT):
        return table
    whole = values.long().numpy()
    try:
        formula = fitted("n", source.points, whole, whole)
    except Inexpressible:
        return table
    require(source.size <= int(source.points[-1]), "a size is too large to compute with in floating point")
    return evaluate(formula, {"n": source.size})


def _table_of(size: torch.SymInt) -> _Table | None:
    step = int(size.node.expr.as_coeff_Mul()[0])
    steps: Any = size // step
    low, high = bounds(steps)
    high = _LONGEST_TABLE // min(abs(step), 16) if math.isinf(high) else high
    if high - low > _LONGEST_TABLE:
        return None
    points = np.arange(low, high + 1)
    return _Table(steps, points, torch.from_numpy(points * step))
