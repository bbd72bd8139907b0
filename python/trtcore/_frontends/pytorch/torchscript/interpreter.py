"""Runs a TorchScript graph in Python, where torch.export can trace it.

TorchScript's own interpreter holds sizes as plain integers, which would fix every size to its example.
"""

import collections
import contextlib
import dataclasses
import math
import operator
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.torchscript.fused import FUSED


@dataclasses.dataclass(frozen=True)
class _Number:
    """A number that stands for a CPU tensor with no axes, which is how a trace holds sizes and Python numbers."""

    value: Any
    original: torch.Tensor | None = None

    def tensor(self) -> torch.Tensor:
        if self.original is not None:
            return self.original
        return torch.scalar_tensor(self.value, dtype=torch.int64 if _is_whole(self.value) else torch.float64)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt)


def _extreme(choose: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(first: Any, *others: Any) -> Any:
        best, *rest = (first, *others) if others else first
        for each in rest:
            best = choose(best, each)
        return best

    return extreme


def _formatted(text: str, values: Sequence[Any]) -> str:
    """Formats a string, with "..." for tensors and dynamic sizes, which appear only in messages."""
    first, *parts = text.split("{}")
    words = (str(each) if type(each) in (str, int, bool, float) else "..." for each in values)
    return first + "".join(word + part for word, part in zip(words, parts, strict=False))


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *arguments: getattr(owner, name)(*arguments)


def _in_place(name: str) -> Callable[..., Any]:
    def change(owner: Any, *arguments: Any) -> Any:
        getattr(owner, name)(*arguments)
        return owner

    return change


# Operators that are computed here for any arguments.
_GENERAL: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::numel": torch.numel,
    "aten::dim": lambda x: x.dim(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _in_place("__setitem__"),
    "aten::append": _in_place("append"),
    "aten::list": list,
    "aten::format": lambda text, *values: _formatted(text, values),
    "aten::warn": lambda *_: None,
    "aten::Bool": bool,
    # In a trace, its arguments end with flags for cuDNN.
    "aten::_convolution": lambda *arguments: torch.convolution(*arguments[:9]),
    **{f"aten::{name}": _method(name) for name in ("extend", "insert", "pop", "reverse", "clear", "update", "get")},
    **{f"aten::{name}": lambda items, name=name: list(getattr(items, name)()) for name in ("keys", "items")},
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::CreateObject": types.SimpleNamespace,
    "prim::Uninitialized": lambda: None,
    "prim::Print": lambda *_: None,
    "prim::device": lambda x: x.device,
    "prim::data": torch.detach,
    "prim::unchecked_cast": lambda x: x,
    "prim::unchecked_unwrap_optional": lambda x: x,
    "aten::_unwrap_optional": lambda x: x,
}
# Operators that are computed here when no argument is itself a tensor.
_PLAIN: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in "add sub mul floordiv neg pow eq ne lt le gt ge".split()},  # noqa: SIM905
    "aten::add_": operator.iadd,
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__not__": torch.sym_not,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__contains__": operator.contains,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": torch.sym_sqrt,
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::values": lambda items: list(items.values()),
    "aten::__range_length": lambda low, high, step: len(range(low, high, step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
    "prim::NumToTensor": _Number,
}
# Tensor operators that are computed here when their operands are the whole numbers of a trace.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, mode=None: a // b if mode == "floor" or (mode and a >= 0 and b > 0) else None,
}
_READS: dict[str, Callable[[Any], Any]] = {
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::ScalarImplicit": lambda x: x,
}
_TAKE_NUMBERS = ("add", "sub", "mul", "div", "floor_divide")
_GRADIENT_MODES = ("no_grad", "enable_grad", "set_grad_enabled")

# A function that runs an operator as if inside a submodule, given the names on the path to that submodule.
Within = Callable[[Sequence[str], Callable[[], Any]], Any]


def interpret(script: Any, arguments: Sequence[Any], within: Within) -> Any:
    """Runs a ScriptFunction, or the `forward` of a ScriptModule, whose first argument stands for the module."""
    with _unobserved():  # inlining compares constant tensors
        graph = script.inlined_graph
    results = _Interpreter(within).block(graph, arguments)
    return _materialized(results[0] if len(results) == 1 else tuple(results))


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with internals.disable_current_modes(), internals.DisableTorchFunction():
        yield


def _materialized(value: Any) -> Any:
    has_numbers = any(isinstance(leaf, _Number) for leaf in internals.tree_leaves(value))
    return internals.tree_map_only(_Number, _Number.tensor, value) if has_numbers else value


class _Interpreter:
    """Runs the blocks of one TorchScript graph, and holds the values that they have computed."""

    def __init__(self, within: Within) -> None:
        self._within = within
        self._values: dict[int, Any] = {}

    def block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._bind(block.inputs(), arguments)
        for node in block.nodes():
            self._bind(node.outputs(), self._node(node, [self._values[each.unique()] for each in node.inputs()]))
        return [self._values[each.unique()] for each in block.outputs()]

    def _bind(self, names: Any, values: Sequence[Any]) -> None:
        self._values.update(zip((each.unique() for each in names), values, strict=False))

    def _node(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        match node.kind():
            case "prim::Constant":
                return [_constant(node)]
            case "prim::GetAttr":
                return [getattr(inputs[0], node.s("name"))]
            case "prim::SetAttr":
                setattr(inputs[0], node.s("name"), _materialized(inputs[1]))
                return []
            case "prim::If":
                return self.block(list(node.blocks())[0 if inputs[0] else 1], [])
            case "prim::Loop":
                most, going, *carried = inputs
                trip = 0
                while going and trip < most:
                    going, *carried = self.block(next(node.blocks()), [trip, *carried])
                    trip += 1
                return carried
            case "prim::TupleConstruct":
                return [_tuple(node.output().type().str(), inputs)]
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return inputs[0]
            case "prim::ConstantChunk":
                return inputs[0].chunk(node.i("chunks"), node.i("dim"))
            case "prim::isinstance":
                found = internals.infer_script_type(_materialized(inputs[0])).type()
                return [any(found.isSubtypeOf(each) for each in node.tys("types"))]
            case "prim::RaiseException":
                raise RuntimeError(inputs[0])
            case "prim::Enter" | "prim::Exit" if str(node.inputsAt(0).type()).endswith(_GRADIENT_MODES):
                return [None]
        # The hierarchy reads like "features(Sequential).0(Conv2d)".
        path = re.findall(r"([^.(]+)\(\w*\)", node.getModuleHierarchy())
        result = self._within(path, lambda: _operator(node, inputs))
        return [result] if node.outputsSize() == 1 else result or []


def _constant(node: Any) -> Any:
    if node.output().type().kind() == "FunctionType":
        return None
    with _unobserved():
        value = node.output().toIValue()
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim() == 0:
            return _Number(value.item(), value) if value.dtype in (torch.int64, torch.float64) else value
    return value


def _tuple(described: str, items: list[Any]) -> tuple[Any, ...]:
    named = re.fullmatch(r"NamedTuple\((.*)\)", described)
    if named is None:
        return tuple(items)
    fields, nested = named.group(1), 1
    while nested:
        fields, nested = re.subn(r"\([^()]*\)", "", fields)
    return collections.namedtuple("NamedTuple", re.findall(r"(\w+) :", fields))(*items)


def _operator(node: Any, inputs: list[Any]) -> Any:
    kind = node.kind()
    name = kind.removeprefix("aten::").removesuffix("_")
    has_tensor = any(isinstance(each, torch.Tensor) for each in inputs)
    if any(isinstance(each, _Number) for each in inputs):
        values = [each.value if isinstance(each, _Number) else each for each in inputs]
        if kind in _READS:
            return _READS[kind](values[0])
        whole = all(_is_whole(each) or isinstance(each, str | None) for each in values)
        if whole and name in _ON_NUMBERS and (result := _ON_NUMBERS[name](*values)) is not None:
            return _Number(result)
        is_operand = name in _TAKE_NUMBERS and isinstance(inputs[1], _Number)
        if is_operand and _decides_dtype(inputs[0], values[1]):
            inputs = values
        elif kind != "prim::ListConstruct":
            inputs, has_tensor = [each.tensor() if isinstance(each, _Number) else each for each in inputs], True
    if kind in FUSED and (result := FUSED[kind](*inputs)) is not None:
        return result
    if kind in _GENERAL:
        return _GENERAL[kind](*inputs)
    if kind in _PLAIN and not has_tensor:
        return _PLAIN[kind](*inputs)
    if kind in _READS:
        return _READS[kind](inputs[0].item())
    return _call(node, _materialized(inputs))


def _decides_dtype(tensor: Any, number: Any) -> bool:
    """Returns whether the result has the tensor's dtype, whether or not the number is passed as a tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.dim() == 0:
        return False
    return tensor.is_floating_point() or (_is_whole(number) and tensor.dtype != torch.bool)


def _call(node: Any, inputs: list[Any]) -> Any:
    schema: Any = None if node.schema() == "(no schema)" else internals.parse_schema(node.schema())
    # Python's lists are copied on their way into an operator, so a change to one would be lost.
    if schema is None or any(
        each.is_write and not isinstance(each.type, torch.TensorType) for each in schema.arguments
    ):
        raise UnsupportedError(f"the TorchScript model uses {node.kind()}, which cannot be compiled")
    packet = operator.attrgetter(schema.name.replace("::", "."))(torch.ops)
    pairs = list(zip(schema.arguments, inputs, strict=False))
    keywords = {argument.name: value for argument, value in pairs if argument.kwarg_only}
    return getattr(packet, schema.overload_name or "default")(*inputs[: len(inputs) - len(keywords)], **keywords)
