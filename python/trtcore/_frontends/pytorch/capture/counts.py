"""Finds the smallest and largest elements of the integer tensors that a graph makes from sizes and constants."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.errors import Error
from trtcore._base.operators import aten_name, named_arguments, op_name
from trtcore._base.sizes import Size
from trtcore._frontends.pytorch.capture.expressions import Translator

_RESHAPES = {"view", "_unsafe_view"}
_KEEP_ORDER = _RESHAPES | {"_to_copy", "alias", "clone", "detach", "expand", "lift_fresh_copy"}
_KEEP_ORDER |= {"permute", "squeeze", "t", "transpose", "unsqueeze"}
_LARGEST = 1 << 24
_HOLD_COUNTS = (torch.int32, torch.int64, torch.float32, torch.float64)
_KEEP_ELEMENTS = {"flip", "repeat", "roll"}
_FILLS = {
    "full": None,
    "full_like": None,
    "scalar_tensor": None,
    "ones": 1,
    "ones_like": 1,
    "zeros": 0,
    "zeros_like": 0,
}


@dataclasses.dataclass(frozen=True)
class Span:
    """The exact smallest and largest element of a tensor that has `count` elements.

    With a `step`, the tensor counts upwards by that step along one axis, whose traced size is `length`, and repeats
    along the other axes.
    """

    low: Size
    high: Size
    count: Size = 1
    step: int | None = None
    length: Any = None


class Counts:
    """The spans of the tensors in a functional graph.

    They are exact, since a span that is too wide would refuse sizes that work.
    """

    def __init__(self, graph: torch.fx.Graph, translator: Translator, constants: Mapping[Node, torch.Tensor]) -> None:
        self._translator = translator
        self._spans: dict[Node, Span] = {}
        for node in graph.nodes:
            example = node.meta.get("val")
            if not torch.is_tensor(example) or example.dtype not in _HOLD_COUNTS:
                continue
            # The core refuses a size that overflows, as those of a hash might.
            with contextlib.suppress(Error):
                span = _of_constant(constants[node]) if node in constants else self._of_result(node)
                if span is not None and (count := translator.size(example.numel())) is not None:
                    low, high = map(_C.canonical_size, (span.low, span.high))
                    # The counting axis is known only if no other axis has the same length.
                    is_plain = span.step and self._shape(node).count(translator.size(span.length)) == 1
                    self._spans[node] = Span(low, high, count, *((span.step, span.length) if is_plain else ()))

    def get(self, value: Any) -> Span | None:
        """Returns the span of a tensor or an integer, or None if it is not known."""
        if isinstance(value, Node) and value in self._spans:
            return self._spans[value]
        number = value.meta.get("val") if isinstance(value, Node) else value
        number = int(number) if type(number) is float and number.is_integer() and abs(number) < _LARGEST else number
        size = self._translator.size(number) if type(number) in (int, torch.SymInt) else None
        return None if size is None else Span(size, size)

    def _of_result(self, node: Node) -> Span | None:
        kind = aten_name(node)
        arguments = named_arguments(node) if kind else {}
        if kind == "arange":
            return self._counting(
                self.get(arguments.get("start", 0)), arguments.get("step", 1), node.meta["val"].shape[0]
            )
        if kind in _FILLS:
            return self.get(arguments.get("fill_value", arguments.get("s", _FILLS[kind])))
        if (source := self.get(arguments.get("self"))) is None or op_name(node.target) == "aten.view.dtype":
            return None
        if kind in _KEEP_ORDER:
            before, after = ([x for x in self._shape(each) if x != 1] for each in (arguments["self"], node))
            return source if kind not in _RESHAPES or before == after else Span(source.low, source.high)
        if kind in _KEEP_ELEMENTS:
            return Span(source.low, source.high)
        if kind == "slice":
            return self._slice(node, source, arguments)
        if kind == "cumsum" and source.low == source.high and node.meta["val"].dim():
            return self._counting(source, source.low, node.meta["val"].shape[arguments["dim"]])
        if kind == "clamp":
            for name, function in (("min", "max"), ("max", "min")):
                limit = self.get(arguments[name])
                if arguments[name] is not None and (limit is None or limit.low != limit.high):
                    return None
                if limit is not None:
                    source = Span(f"{function}({source.low},{limit.low})", f"{function}({source.high},{limit.low})")
            return source
        if kind == "neg":
            return _scaled(source, -1)
        other = self.get(arguments.get("other"))
        return None if other is None else self._combined(node, source, other, arguments)

    def _counting(self, first: Span | None, step: Any, length: Any) -> Span | None:
        if first is None or type(step) is not int or (count := self._translator.size(length)) is None:
            return None
        last = f"add({first.low},mul({step},add({count},-1)))"
        return Span(first.low, last, step=step, length=length) if step > 0 else Span(last, first.low)

    def _shape(self, node: Node) -> list[Size | None]:
        return [self._translator.size(each) for each in node.meta["val"].shape]

    def _slice(self, node: Node, source: Span, arguments: Mapping[str, Any]) -> Span | None:
        axis, size = arguments["dim"], self._translator.size
        before, after = arguments["self"].meta["val"].shape[axis], node.meta["val"].shape[axis]
        if size(before) == size(after) or source.low == source.high:
            return source
        start, stride = self.get(arguments["start"] or 0), arguments["step"]
        if source.step is None or start is None or type(stride) is not int or size(before) != size(source.length):
            return None
        skipped = f"max(add({start.low},mul({size(before)},min(max(mul(-1,{start.low}),0),1))),0)"
        first = f"add({source.low},mul({source.step},{skipped}))"
        return self._counting(Span(first, first), source.step * stride, after)

    def _combined(self, node: Node, a: Span, b: Span, arguments: Mapping[str, Any]) -> Span | None:
        kind = aten_name(node)
        if kind == "mul":
            a, b = (b, a) if a.low == a.high else (a, b)
            return _scaled(a, b.low) if b.low == b.high else None
        if kind == "floor_divide" or (kind == "div" and arguments.get("rounding_mode") == "floor"):
            is_fixed = b.low == b.high and isinstance(b.low, int) and b.low > 0
            return Span(f"div({a.low},{b.low})", f"div({a.high},{b.low})") if is_fixed else None
        if kind not in ("add", "sub", "rsub") or arguments.get("alpha", 1) != 1:
            return None
        shifted = a if b.low == b.high else b if a.low == a.high else None
        # The ends of two tensors meet only if each element of one meets each of the other, as in relative positions.
        if shifted is None and self._translator.size(node.meta["val"].numel()) != _C.canonical_size(
            f"mul({a.count},{b.count})"
        ):
            return None
        keeps_step = shifted is not None and kind in ("add", "sub" if shifted is a else "rsub")
        a, b = _scaled(a, -1) if kind == "rsub" else a, _scaled(b, -1) if kind == "sub" else b
        low, high = f"add({a.low},{b.low})", f"add({a.high},{b.high})"
        if shifted is not None and keeps_step:
            return dataclasses.replace(shifted, low=low, high=high)
        return Span(low, high)


def _scaled(span: Span, factor: Size) -> Span:
    a, b = f"mul({span.low},{factor})", f"mul({span.high},{factor})"
    if isinstance(factor, str):
        return Span(f"min({a},{b})", f"max({a},{b})")
    return Span(a, b, step=span.step and span.step * factor, length=span.length) if factor > 0 else Span(b, a)


def _of_constant(tensor: torch.Tensor) -> Span | None:
    if tensor.layout != torch.strided or not tensor.numel() or tensor.is_floating_point():
        return None
    low, high = int(tensor.min()), int(tensor.max())
    if max(-low, high) >= _LARGEST:
        return None
    counts = tensor.numel() in tensor.shape and bool((tensor.flatten().diff() == 1).all())
    return Span(low, high, step=1, length=tensor.numel()) if counts else Span(low, high)
