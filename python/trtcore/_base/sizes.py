"""Size expressions in the form that the C++ core writes: an int, or text such as "add(mul(2,s0),1)"."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from trtcore._base import _C

Size = int | str

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": lambda a, b: np.minimum(a, b) if _has_array(a, b) else torch.sym_min(a, b),
    "max": lambda a, b: np.maximum(a, b) if _has_array(a, b) else torch.sym_max(a, b),
}


def evaluate(size: Size, symbols: Mapping[str, Any], functions: Mapping[str, Callable[..., Any]] = _FUNCTIONS) -> Any:
    """The value of a size, given its symbols as ints, arrays of ints, SymInts or FX proxies."""
    if isinstance(size, int):
        return size
    stack: list[Any] = []
    for step in _steps(size):
        if isinstance(step, tuple):
            stack[-2:] = [functions[step[0]](*stack[-2:])]
        else:
            stack.append(symbols[step] if isinstance(step, str) else step)
    return stack[0]


def substituted(size: Size, sizes: Mapping[str, Size]) -> Size:
    """The size with other sizes in the place of some symbols, in its canonical form."""
    return _C.canonical_size(re.sub(r"\w+", lambda word: str(sizes.get(word[0], word[0])), str(size)))


def is_less(a: Size, b: Size) -> Size:
    """A size that is 1 where a < b, and 0 elsewhere."""
    return f"min(max(add({b},mul(-1,{a})),0),1)"


def negation(condition: Size) -> Size:
    """A size that is 1 where the condition is 0, and 0 where it is 1."""
    return f"add(1,mul(-1,{condition}))"


def is_at_most(a: Size, b: Size) -> Size:
    return negation(is_less(b, a))


def is_equal(a: Size, b: Size) -> Size:
    return negation(f"add({is_less(a, b)},{is_less(b, a)})")


def _has_array(*values: Any) -> bool:
    return any(isinstance(value, np.ndarray) for value in values)


@functools.lru_cache(maxsize=4096)
def _steps(text: str) -> list[Any]:
    """The tokens of a size in postfix order, with functions as tuples. A long sum nests too deeply to recurse."""
    steps: list[Any] = []
    waiting = []
    for token in re.findall(r"[-\w]+\(?|\)", text):
        if token.endswith("("):
            waiting.append((token[:-1],))
        else:
            steps.append(waiting.pop() if token == ")" else token if token.isidentifier() else int(token))
    return steps
