"""Keeps what a model's Python computes from sizes symbolic, and as Python would round it."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch

from trtcore import _tracing
from trtcore._errors import Error, is_library_file

_Capturing = TypeVar("_Capturing", bound=Callable[..., Any])
_Namespaces = dict[int, dict[str, Any]]


class _LikeInt(type):
    """The metaclass of a stand-in for `int` that leaves a symbolic number symbolic."""

    dtype = np.dtype(int)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        match args:
            case [torch.SymInt() as size]:
                return size
            case [torch.SymFloat() as real]:
                # A slice would take a bound whose sign it cannot work out to depend on data.
                whole = torch.sym_int(real)
                return torch.sym_max(whole, 0) if real.node.hint is not None and whole >= 0 else whole
        return int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, int)

    def __eq__(cls, other: object) -> bool:
        return other is int or other is cls

    def __hash__(cls) -> int:
        return hash(int)


_INT = _LikeInt("int", (int,), {})


def with_symbolic_numbers(capture: _Capturing) -> _Capturing:
    """Makes `capture` try again if the model calls `int` on a size, which fixes that size.

    Python lets no class change what `int` returns, so the second trace finds a stand-in among the globals of the files
    that called it. That capture is taken only if it has the first one's operators, and sizes that engines can hold.
    """

    # The models for which a second trace has gained nothing.
    futile: weakref.WeakSet[Any] = weakref.WeakSet()

    @functools.wraps(capture)
    def retrying(subject: Any, *args: Any) -> Any:
        callers: _Namespaces = {}
        with _tracing.lock, _unfolded_floats(), _noting_callers_of_int(callers):
            first = capture(subject, *args)
            if not callers or subject.flat in futile:
                return first
            shadowed = 0
            with contextlib.suppress(Error):
                while len(callers) > shadowed:  # a number that stays symbolic may reach further files
                    shadowed = len(callers)
                    with _shadowing_int(callers):
                        another = capture(subject, *args)
                if _generalizes(another, first):
                    return another
            futile.add(subject.flat)
            # The model keeps notes of its latest trace.
            return capture(subject, *args)

    return retrying  # type: ignore[return-value]


def _generalizes(another: Any, first: Any) -> bool:
    def tensors(capture: Any) -> list[torch.fx.Node]:
        nodes = capture.module.graph.nodes
        return [node for node in nodes if node.op == "call_function" and torch.is_tensor(node.meta.get("val"))]

    def work(capture: Any) -> list[Any]:
        return [node.target for node in tensors(capture) if not getattr(node.target, "is_view", False)]

    def open_sizes(capture: Any) -> int:
        return sum(
            capture.translator.size(size) is None for node in tensors(capture) for size in node.meta["val"].shape
        )

    differs = (another.guards, another.bindings) != (first.guards, first.bindings)
    return differs and work(another) == work(first) and open_sizes(another) <= open_sizes(first)


@contextlib.contextmanager
def _noting_callers_of_int(callers: _Namespaces) -> Iterator[None]:
    def noting(original: Callable[[Any], int]) -> Callable[[Any], int]:
        def convert(number: Any) -> int:
            frame = sys._getframe(1)
            is_users = "int" in frame.f_code.co_names and not is_library_file(frame.f_code.co_filename)
            if is_users and number.node.expr.free_symbols and "int" not in frame.f_globals:
                callers[id(frame.f_globals)] = frame.f_globals
            return original(number)

        return convert

    with (
        mock.patch.object(torch.SymInt, "__int__", noting(torch.SymInt.__int__)),
        mock.patch.object(torch.SymFloat, "__int__", noting(torch.SymFloat.__int__)),
    ):
        yield


@contextlib.contextmanager
def _shadowing_int(callers: _Namespaces) -> Iterator[None]:
    namespaces = list(callers.values())
    try:
        for namespace in namespaces:
            namespace["int"] = _INT
        yield
    finally:
        for namespace in namespaces:
            namespace.pop("int", None)


def _unfolded_floats() -> contextlib.AbstractContextManager[Any]:
    """SymPy would make `n * 0.1 * 3` one product, which rounds otherwise. It does not look into a division by 1."""

    def sealed(number: Any) -> Any:
        folds = isinstance(number, torch.SymFloat) and (number.node.expr.is_Add or number.node.expr.is_Mul)
        return number / 1.0 if folds else number

    def sealing(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda a, b: original(sealed(a), sealed(b))

    names = [f"__{side}{name}__" for name in ("add", "sub", "mul") for side in ("", "r")]
    methods: dict[str, Any] = {name: sealing(getattr(torch.SymFloat, name)) for name in names}
    return mock.patch.multiple(torch.SymFloat, **methods)
