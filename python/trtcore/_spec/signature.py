"""Writes the text form of a signature, which the C++ runtime reads."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name
from trtcore._base.sizes import Size, evaluate
from trtcore._spec.options import Options, Placement

_VERSION = 3
# In an output's shape, a size that only the driver can tell.
OPEN = -1
# For a signature that only checks.
ANYWHERE = Placement(torch.device("cpu"), "reference")


@dataclasses.dataclass(frozen=True)
class Binding:
    """An input or output. `bound` is False for one that the engine does not have."""

    name: str
    dtype: str
    shape: Sequence[Size]
    bound: bool = True


# The last output of an engine with checks: the number of the first that failed, counted from 1, or else -1.
FLAG = Binding(_C.FLAG_NAME, "int32", ())


@dataclasses.dataclass(frozen=True)
class Symbol:
    """A size that changes between calls, with the size that each profile is tuned for."""

    name: str
    low: int
    high: int
    optimal: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Signature:
    """The parts are those of `Signature` in csrc/runtime/signature.h."""

    inputs: Sequence[Binding]
    outputs: Sequence[Binding] = ()
    symbols: Sequence[Symbol] = ()
    passed: Sequence[str] = ()
    rulers: Sequence[Binding] = ()
    guards: Sequence[Size] = ()
    cast_inputs: bool = False
    cuda_graphs: bool = True
    host: bool = False
    specialized: bool = False
    checks: Sequence[str] = ()
    written: Sequence[int] = ()

    @classmethod
    def read(cls, text: str) -> "Signature":
        """The inputs, the outputs and the ranges of a signature's text."""
        call = parsed(text)
        inputs, outputs = (
            [Binding(x.name, x.dtype, x.shape, x.bound) for x in side] for side in (call.inputs, call.outputs)
        )
        return cls(inputs, outputs, [Symbol(*each) for each in call.symbols])

    def running_as(self, options: Options) -> "Signature":
        """For an engine that was built with these options."""
        return dataclasses.replace(self, cuda_graphs=options.cuda_graphs, specialized=options.specialize)

    def require(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raises the error that a call with such tensors would."""
        parsed(self.text(ANYWHERE)).check([(dtype_name(each.dtype), list(each.shape)) for each in tensors])

    def text(self, placement: Placement) -> str:
        lines: list[Sequence[object]] = [
            ("trtcore", _VERSION),
            _device_line(placement.device),
            ("driver", placement.executor),
            ("cuda_graphs", int(self.cuda_graphs)),
            ("cast_inputs", int(self.cast_inputs)),
            *([("host", 1)] if self.host else []),
            *([("specialized", 1)] if self.specialized and self.symbols else []),
            *(("symbol", each.name, each.low, each.high, *each.optimal) for each in self.symbols),
            *(("single", profile, name) for profile, names in enumerate(singles(self.symbols)) for name in names),
            *(("passed", name) for name in self.passed),
            *(("guard", guard) for guard in self.guards),
            *(("check", printable(message)) for message in self.checks),
            *(("written", index) for index in self.written),
        ]
        for key, bindings in (("input", self.inputs), ("ruler", self.rulers), ("output", self.outputs)):
            lines += [(key, each.dtype, int(each.bound), len(each.shape), *each.shape, each.name) for each in bindings]
        return "\n".join(" ".join(map(str, line)) for line in lines)

    def describe_engine(self) -> tuple[list[str], list[str]]:
        """The inputs and the outputs that the engine has."""
        inputs, outputs = ([self.describe(each) for each in side if each.bound] for side in (self.inputs, self.outputs))
        return inputs, outputs

    def describe(self, binding: Binding) -> str:
        """Such as "float16[1..8, 3, 224, 224]"."""
        ranges = {symbol.name: (symbol.low, symbol.high) for symbol in self.symbols}
        bounds = (_C.size_bounds(size, ranges) for size in binding.shape)
        sizes = ("?" if a == b == OPEN else str(a) if a == b else f"{a}..{b}" for a, b in bounds)
        return f"{binding.dtype}[{', '.join(sizes)}]"


def singles(symbols: Sequence[Symbol]) -> list[list[str]]:
    """For each profile, the symbols that it takes only as 1. TensorRT then has its kernels for vectors.

    They are those that it is tuned for at 1, provided that some other profile takes every size.
    """
    profiles = range(len(symbols[0].optimal) if symbols else 0)
    found = [[each.name for each in symbols if each.optimal[at] == each.low == 1 < each.high] for at in profiles]
    return [] if all(found) or not any(found) else found


def in_lane(text: str, lane: str) -> str:
    """The signature of an engine that shares its scratch memory with the others of this lane."""
    return f"{text}\nlane {lane}"


def _device_line(device: torch.device) -> tuple[object, ...]:
    return ("device", "cpu") if device.type == "cpu" else ("device", device.type, device.index)


def _with_place(text: str, device: Sequence[object], driver: str) -> str:
    version, _, _, rest = text.split("\n", 3)
    return "\n".join([version, " ".join(map(str, device)), f"driver {driver}", rest])


def moved(text: str, placement: Placement) -> str:
    """The signature for another device or executor."""
    return _with_place(text, _device_line(placement.device), placement.executor)


def following(text: str) -> str:
    """The signature of a call that has one more tensor at its end, and runs on that tensor's device."""
    call = parsed(text)
    # On the CPU the reference executor runs every such call, so there it was not necessarily chosen.
    return _with_place(text, ("device", "follow"), "tensorrt" if call.device == "cpu" else call.driver)


def printable(name: str) -> str:
    """A name that fits on one line of a signature, and that TensorRT takes."""
    return name.encode("unicode_escape").decode().strip() or "_"


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> Any:
    """The C++ form of a signature."""
    return _C.Signature(text)


def solve(text: str, shapes: Sequence[Any]) -> dict[str, Any]:
    """The symbols that the inputs' shapes give. Sizes may be ints, SymInts or FX proxies."""
    symbols = {}
    for name, (index, axis, scale, offset) in parsed(text).sources.items():
        size = shapes[index][axis]
        symbols[name] = size if (scale, offset) == (1, 0) else (size - offset) // scale
    return symbols


def zeros(binding: Any, symbols: dict[str, Any], device: torch.device | str) -> torch.Tensor:
    """A tensor that fits the binding. One with open sizes can be made only while tracing."""
    shape = [
        torch.library.get_ctx().new_dynamic_size() if size == OPEN else evaluate(size, symbols)
        for size in binding.shape
    ]
    return torch.zeros(shape, dtype=getattr(torch, binding.dtype), device=device)
