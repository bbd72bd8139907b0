"""Keeps the numbers that a model's Python code computes from sizes symbolic, and rounded as Python rounds them."""

import contextlib
import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch

from trtcore._base import tracing as _tracing
from trtcore._base.errors import Error, is_library_file

_Capturing = TypeVar("_Capturing", bound=Callable[..., Any])
_Namespaces = dict[int, dict[str, Any]]
# The methods that turn a symbolic number into a constant, each with the functions that call it.
_CONVERSIONS = [
    (torch.SymInt, "__int__", {"int"}),
    (torch.SymInt, "__index__", {"float", "sqrt"}),
    (torch.SymFloat, "__int__", {"int"}),
    (torch.SymFloat, "__float__", {"float", "sqrt"}),
]


class _StandIn(type):
    """The metaclass of the stand-ins for `int` and `float`, which leave a symbolic number symbolic."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [torch.SymInt() | torch.SymFloat() as number] if cls.__base__ is float:
                return torch.sym_float(number)
            case [torch.SymInt() as size]:
                return size
            case [torch.SymFloat() as real]:
                # Without a known sign, a slice would treat this bound as depending on data.
                whole = torch.sym_int(real)
                return torch.sym_max(whole, 1) if real.node.hint is not None and whole >= 1 else whole
        return cls.__bases__[0](*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls.__base__ or other is cls

    def __hash__(cls) -> int:
        return hash(cls.__base__)


# When NumPy is given a class as a dtype, it reads the class's `dtype` attribute.
_STAND_INS = {each.__name__: _StandIn(each.__name__, (each,), {"dtype": np.dtype(each)}) for each in (int, float)}


def with_symbolic_numbers(capture: _Capturing) -> _Capturing:
    """Decorates `capture` to try again if the model bakes in a size by calling `int`, `float` or `math.sqrt` on it.

    Python lets no class change what those return, so the second trace finds stand-ins for them among the globals of
    the files that called them. The second capture is taken only if it has the first one's operators, and no more
    numbers that an engine cannot compute.
    """
    # The models for which a second trace has gained nothing.
    futile: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(capture)
    def retrying(call: Any, *args: Any) -> Any:
        callers: _Namespaces = {}
        with _tracing.lock, _unfolded_floats(), _noting_callers(callers):
            first = capture(call, *args)
            if not callers or call.flat in futile:
                return first
            shadowed = 0
            with contextlib.suppress(Error):
                while len(callers) > shadowed:  # a number that stays symbolic may reach further files
                    shadowed = len(callers)
                    with _standing_in(callers):
                        another = capture(call, *args)
                if _generalizes(another, first):
                    return another
            futile.add(call.flat)
            # The FlatModel keeps notes of its latest trace, so the capture that is returned must be the latest.
            return capture(call, *args)

    return retrying  # type: ignore[return-value]


def _generalizes(another: Any, first: Any) -> bool:
    def tensors(capture: Any) -> list[torch.fx.Node]:
        nodes = capture.module.graph.nodes
        return [node for node in nodes if node.op == "call_function" and torch.is_tensor(node.meta.get("val"))]

    def work(capture: Any) -> list[Any]:
        return [node.target for node in tensors(capture) if not getattr(node.target, "is_view", False)]

    def open_numbers(capture: Any) -> int:
        sizes = [size for node in tensors(capture) for size in node.meta["val"].shape]
        operands = [each.meta.get("val") for node in tensors(capture) for each in node.all_input_nodes]
        return list(map(capture.translator.size, sizes)).count(None) + list(map(type, operands)).count(torch.SymFloat)

    differs = (another.guards, another.bindings) != (first.guards, first.bindings)
    return differs and work(another) == work(first) and open_numbers(another) <= open_numbers(first)


@contextlib.contextmanager
def _noting_callers(callers: _Namespaces) -> Iterator[None]:
    def noting(original: Callable[[Any], Any], names: set[str]) -> Callable[[Any], Any]:
        def convert(number: Any) -> Any:
            frame = sys._getframe(1)
            is_users = not (names.isdisjoint(frame.f_code.co_names) or is_library_file(frame.f_code.co_filename))
            if is_users and number.node.expr.free_symbols:
                callers[id(frame.f_globals)] = frame.f_globals
            return original(number)

        return convert

    with contextlib.ExitStack() as patches:
        for owner, method, names in _CONVERSIONS:
            patches.enter_context(mock.patch.object(owner, method, noting(getattr(owner, method), names)))
        yield


@contextlib.contextmanager
def _standing_in(callers: _Namespaces) -> Iterator[None]:
    def sqrt(number: Any, original: Any = math.sqrt) -> Any:
        return torch.sym_sqrt(number) if isinstance(number, torch.SymInt | torch.SymFloat) else original(number)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(math, "sqrt", sqrt))
        for namespace, name in itertools.product(list(callers.values()), _STAND_INS):
            if name not in namespace:
                namespace[name] = _STAND_INS[name]
                patches.callback(namespace.pop, name, None)
        yield


def _unfolded_floats() -> contextlib.AbstractContextManager[Any]:
    """Stops SymPy from folding `n * 0.1 * 3` into one multiplication, which would round differently.

    Each intermediate result is divided by 1, since SymPy does not look inside a division.
    """

    def sealed(number: Any) -> Any:
        folds = isinstance(number, torch.SymFloat) and (number.node.expr.is_Add or number.node.expr.is_Mul)
        return number / 1.0 if folds else number

    def sealing(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, b: original(sealed(a), sealed(b))

    names = [f"__{side}{name}__" for name in ("add", "sub", "mul") for side in ("", "r")]
    methods: dict[str, Any] = {name: sealing(getattr(torch.SymFloat, name)) for name in names}
    return mock.patch.multiple(torch.SymFloat, **methods)
