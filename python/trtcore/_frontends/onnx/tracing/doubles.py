"""Computes in int64 or float32 what a model takes through float64, where that gives exactly the same result.

TensorRT has no float64, so anything else in it runs in PyTorch.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._frontends.onnx.tracing.sizes import bounds
from trtcore._frontends.onnx.tracing.tracer import Origin, current, is_traced

aten = torch.ops.aten
# Each result of these is one of their operands' elements.
_CHOOSING = {"cat", "clamp", "expand", "index", "maximum", "minimum", "permute", "select", "slice", "view", "where"}
_ROUNDING = {"ceil", "floor", "round"}
_COMPARING = {"argmax", "argmin", "eq", "ge", "gt", "le", "lt"}
# For one of these on float32 operands, rounding to float64 and then to float32 is the same as rounding once.
_ARITHMETIC = {"add", "div", "mul", "sqrt", "sub"}
_EXACT_IN_DOUBLE, _EXACT_IN_SINGLE, _LONGEST_LOOKUP = 1 << 53, 1 << 24, 1 << 16


class _Whole(NamedTuple):
    """A float64 value as int64, with bounds on its elements."""

    value: Any
    low: Any
    high: Any

    def is_within(self, limit: int) -> bool:
        return max(-self.low, self.high) <= limit


def _is_double(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float64


def without_doubles(x: Tensor, origin: Origin) -> Tensor | None:
    """Returns a result that is computed from float64 and has another type, computed without it. Or returns None."""
    if _is_double(x) or not origin.args or not _is_double(source := origin.args[0]) or not current().varies(x):
        return None
    twins = _Twins()
    if origin.name in _COMPARING:
        again = twins.again(origin, lambda each: (found := twins.whole(each)) and found.value)
        return twins.again(origin, twins.single) if again is None else again
    if origin.func is not aten._to_copy.default:
        return None
    inner, elements = current().origin(source), current().elements
    if not x.is_floating_point() and isinstance(x.numel(), int) and x.numel() <= 8:
        sizes = elements.sizes(x, read=False)
        if all(each is not None for each in sizes):
            return elements.listing(sizes, x.shape, x.dtype)
    found = whole.value if (whole := twins.whole(source)) else twins.single(source)
    if found is None and inner and x.dtype == torch.float32 and inner.name in _ARITHMETIC:
        found = twins.again(inner, twins.single)
    if found is None and inner and not x.is_floating_point() and (ratio := twins.ratio(inner)):
        found = torch.div(ratio[0].value, ratio[1].value, rounding_mode="trunc")
    return twins.looked_up(source, x.dtype) if found is None else found.to(x.dtype)


class _Twins:
    """The same numbers as float64 values have, in other types. Each method returns None where it cannot be exact."""

    def __init__(self) -> None:
        self._tracer = current()
        self.whole, self.single = functools.cache(self._whole), functools.cache(self._single)

    def again(self, origin: Origin, twin: Any) -> Tensor | None:
        """Calls an operator again, on the twins of its float64 tensors and of its fractions."""
        leaves, tree = internals.tree_flatten(origin.args)
        twins = [twin(each) if _is_double(each) or isinstance(each, float) else each for each in leaves]
        if any(new is None and old is not None for new, old in zip(twins, leaves, strict=True)):
            return None
        kwargs = {name: value for name, value in origin.kwargs.items() if name != "dtype"}
        with self._tracer.at(origin.place):
            return origin.func(*internals.tree_unflatten(twins, tree), **kwargs)

    def _exactly(self, x: Any, dtype: torch.dtype) -> Any:
        values = self._tracer.constant(x) if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64)
        if (
            values is None
            or values.numel() > _LONGEST_LOOKUP // 256
            or not torch.equal(values.to(dtype).double(), values)
        ):
            return None
        return values.to(dtype) if isinstance(x, Tensor) else values.to(dtype).item()

    def _integers(self, x: Tensor) -> _Whole:
        if self._tracer.elements.is_listed(x):
            ends = [end for size in self._tracer.elements.sizes(x) for end in bounds(size)]
            return _Whole(x.long(), min(ends), max(ends))
        return _Whole(
            x.long(), *((0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max))
        )

    def _whole(self, x: Any) -> _Whole | None:
        if not is_traced(x) or not self._tracer.varies(x):
            exact = self._exactly(x, torch.int64)
            numbers = exact.flatten().tolist() or [0] if isinstance(exact, Tensor) else [exact]
            found = None if exact is None else _Whole(exact, min(numbers), max(numbers))
        else:
            found = self._computed(x, origin) if (origin := self._tracer.made_by(x)) else None
        return found if found and found.is_within(_EXACT_IN_DOUBLE) else None

    def _computed(self, x: Tensor, origin: Origin) -> _Whole | None:
        name, first = origin.name, origin.args[0]
        if name == "_to_copy":
            return None if first.is_floating_point() else self._integers(first)
        if name == "full":
            fill = self.whole(float(origin.args[1]))
            return fill and fill._replace(value=torch.full(x.shape, fill.value))
        inner = self._tracer.made_by(first) if isinstance(first, Tensor) else None
        if name in ("ceil", "floor") and inner and (ratio := self.ratio(inner)):
            top, bottom = ratio
            rounded = top.value // bottom.value if name == "floor" else -(-top.value // bottom.value)
            return _Whole(rounded, min(top.low, 0), max(top.high, 0))
        if name in _ROUNDING:
            return self.whole(first)
        ends = [self.whole(float(each)) for each in origin.args[1:] if isinstance(each, int | float)]
        if name == "clamp" and len(ends) == 2 and ends[0] and ends[1] and inner and inner.name == "_to_copy":
            # Old exporters clamp int64 through float64. What float64 would round is beyond the limits either way.
            low, high = ends[0].low, ends[1].high
            return (
                None
                if inner.args[0].is_floating_point()
                else _Whole(inner.args[0].long().clamp(low, high), min(low, high), high)
            )
        parts = [self.whole(x) for x in internals.tree_leaves(origin.args) if _is_double(x) or isinstance(x, float)]
        spans = [(each.low, each.high) for each in parts if each]
        if len(spans) < len(parts):
            return None
        if name in ("add", "sub", "mul") and len(spans) == 2:
            reach = [getattr(a, f"__{name}__")(b) for a, b in itertools.product(*spans)]
        elif name in ("sum", "cumsum"):
            reach = [0, *(end * bounds(math.prod(first.shape))[1] for end in spans[0] if end)]
        elif name in _CHOOSING | {"abs", "neg"}:
            reach = [end * sign for span in spans for end in span for sign in ((1,) if name in _CHOOSING else (1, -1))]
        else:
            return None
        return _Whole(self.again(origin, lambda each: self.whole(each).value), min(reach), max(reach))  # type: ignore[union-attr]

    def _single(self, x: Any) -> Any:
        if not is_traced(x) or not self._tracer.varies(x):
            return self._exactly(x, torch.float32)
        origin = self._tracer.made_by(x)
        if origin and origin.name == "_to_copy" and origin.args[0].is_floating_point():
            return origin.args[0].float()
        is_exact = origin and origin.name in _CHOOSING | _ROUNDING | {"abs", "neg", "sign"}
        if origin and is_exact and (found := self.again(origin, self.single)) is not None:
            return found
        return whole.value.float() if (whole := self.whole(x)) and whole.is_within(_EXACT_IN_SINGLE) else None

    def ratio(self, origin: Origin) -> tuple[_Whole, _Whole] | None:
        """Returns the operands of a division of whole numbers, whose quotient float64 never rounds to a whole one."""
        top, bottom = map(self.whole, origin.args) if origin.func is aten.div.Tensor else (None, None)
        return (top, bottom) if top and bottom and top.is_within(1 << 32) and bottom.low > 0 else None

    def looked_up(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Returns a pointwise formula of one tensor of few possible integers, such as bytes, from a table."""
        sources: dict[int, _Whole] = {}

        def table(value: Any) -> Any:
            origin = self._tracer.made_by(value) if isinstance(value, Tensor) and self._tracer.varies(value) else None
            if origin is None:
                known = self._tracer.constant(value) if isinstance(value, Tensor) and value.numel() == 1 else None
                return value if isinstance(value, float) else None if known is None else known.reshape(())
            if torch.Tag.pointwise in origin.func.tags and all(
                _is_double(each) or not is_traced(each) for each in origin.args
            ):
                return self.again(origin, table)
            if (whole := self.whole(value)) is None or whole.high - whole.low >= _LONGEST_LOOKUP:
                return None
            sources[id(value)] = whole
            with internals.disable_current_modes():
                return torch.arange(whole.low, whole.high + 1).double()

        if (values := table(x)) is None or len(sources) != 1:
            return None
        ((source, low, high),) = sources.values()
        return aten.index(values.to(dtype), [(source - low).clamp(0, high - low).reshape(-1)]).reshape(x.shape)
