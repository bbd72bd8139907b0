"""Sizes as the C++ core writes them: an int, or text such as "add(mul(2,s0),1)"."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

Size = int | str

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: np.minimum(a, b) if _has_array(a, b) else torch.sym_min(a, b),
    "max": lambda a, b: np.maximum(a, b) if _has_array(a, b) else torch.sym_max(a, b),
}


def evaluate(size: Size, symbols: Mapping[str, Any]) -> Any:
    """Works the size out from symbols that are ints, arrays of them, SymInts or FX proxies."""
    return size if isinstance(size, int) else _parsed(size)(symbols)


def is_less(a: Size, b: Size) -> Size:
    """1 where a < b, else 0."""
    return f"min(max(add({b},mul(-1,{a})),0),1)"


def negation(condition: Size) -> Size:
    return f"add(1,mul(-1,{condition}))"


def is_equal(a: Size, b: Size) -> Size:
    return negation(f"add({is_less(a, b)},{is_less(b, a)})")


def _has_array(*values: Any) -> bool:
    return any(isinstance(value, np.ndarray) for value in values)


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Callable[[Mapping[str, Any]], Any]:
    return _function(ast.parse(text, mode="eval").body)


def _function(tree: ast.expr) -> Callable[[Mapping[str, Any]], Any]:
    match tree:
        case ast.Name(id=symbol):
            return operator.itemgetter(symbol)
        case ast.Call(func=ast.Name(id=name), args=[first, second]):
            combine, left, right = _FUNCTIONS[name], _function(first), _function(second)
            return lambda symbols: combine(left(symbols), right(symbols))
    number = int(ast.literal_eval(tree))
    return lambda symbols: number
