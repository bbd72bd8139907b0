"""What a compile did: which operators went into engines, and why the others did not."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trtcore._base.atomic import replacing
from trtcore._spec.page import fragment, page

_MOST_LISTED = 20


class Place(NamedTuple):
    """Where in the user's model an operator is. It is the same in every capture."""

    op: str
    module: str
    source: str

    @classmethod
    def of(cls, entry: "Fallback | Operation") -> "Place":
        return cls(entry.op, entry.module, entry.source)


class ComputedIn(NamedTuple):
    """The dtype that an operator computes in, and what it holds in eight bits, such as "int8 weights"."""

    dtype: str
    quantized: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} with {self.quantized}" if self.quantized else self.dtype


@dataclasses.dataclass(frozen=True)
class EngineInfo:
    """One engine. `size_bytes` is None if it was not built; `module` names the submodule, if it holds only one."""

    operators: int
    layers: int
    inputs: list[str]
    outputs: list[str]
    size_bytes: int | None
    module: str = ""


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operator outside the engines. `source` is the line that called it; an ONNX node's name is its `module`."""

    op: str
    reason: str
    module: str
    source: str

    def __str__(self) -> str:
        return f"{describe_place(self.op, self.module, self.source)}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Pin(Fallback):
    """An operator that `precision` and `quantize` leave as it is."""


@dataclasses.dataclass(frozen=True)
class Operation:
    """`count` alike operators in the engine with that index. `dtype` is what they compute in."""

    op: str
    module: str
    source: str
    engine: int
    dtype: str
    count: int
    quantized: bool = False

    def is_lowered(self, precision: str | None) -> bool:
        """Whether the options `precision` or `quantize` have narrowed it."""
        return self.dtype == precision or self.quantized


@dataclasses.dataclass(frozen=True)
class Repair:
    """An ONNX node that was rewritten for TensorRT's parser."""

    op: str
    node: str
    change: str


@dataclasses.dataclass(frozen=True)
class LayerTime:
    """A layer of the engine with that index, into which TensorRT has fused operators of these modules."""

    engine: int
    layer: str
    milliseconds: float
    modules: list[str]


@dataclasses.dataclass(frozen=True)
class Alternative:
    """Options that `tune` timed, beyond those that were given."""

    options: str
    milliseconds: float
    chosen: bool


@dataclasses.dataclass
class Report:
    """`executor` is "tensorrt" or "reference"; `builder` is the TensorRT release that builds the engines."""

    __module__ = "trtcore"

    executor: str
    builder: str
    engines: list[EngineInfo] = dataclasses.field(default_factory=list)
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)
    repairs: list[Repair] = dataclasses.field(default_factory=list)
    fallback_runtime: str = "PyTorch"
    precision: str | None = None
    quantize: str | None = None
    pins: list[Pin] = dataclasses.field(default_factory=list)
    operations: list[Operation] = dataclasses.field(default_factory=list)
    times: list[LayerTime] = dataclasses.field(default_factory=list)
    tuning: list[Alternative] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The pickle of an earlier release lacks some fields."""
        vars(self).update(vars(Report("", "")) | state)

    def include(self, part: "Report", path: str = "") -> None:
        """Adds the report of further engines, which are those of the submodule at `path` if there is one."""

        def placed(entries: Sequence[Any]) -> list[Any]:
            return [dataclasses.replace(each, module=joined_path(path, each.module)) for each in entries]

        first = len(self.engines)
        self.engines += placed(part.engines)
        self.operations += [dataclasses.replace(each, engine=first + each.engine) for each in placed(part.operations)]
        self.fallbacks = list(dict.fromkeys(self.fallbacks + placed(part.fallbacks)))
        self.tuning += part.tuning
        self.pins = list(dict.fromkeys(self.pins + placed(part.pins)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page."""
        with replacing(path) as file:
            file.write(page(self).encode(errors="backslashreplace"))

    def _repr_html_(self) -> str:
        return fragment(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, as for JSON."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Report":
        """The inverse of `to_dict`."""
        kinds = {
            "engines": EngineInfo,
            "fallbacks": Fallback,
            "repairs": Repair,
            "pins": Pin,
            "operations": Operation,
            "times": LayerTime,
            "tuning": Alternative,
        }
        lists = {name: [kind(**each) for each in fields.get(name, ())] for name, kind in kinds.items()}
        return cls(**{**fields, **lists})

    def __str__(self) -> str:
        lines = [
            f"{_count(len(self.engines), 'engine')}, {_count(len(self.fallbacks), 'fallback')}; "
            f"builder: {self.builder}; executor: {self.executor}"
            + "".join(f"; {name}: {value}" for name in ("precision", "quantize") if (value := getattr(self, name)))
        ]
        engines = [
            (
                f"{index} {engine.module}".rstrip(),
                str(engine.operators),
                str(engine.layers),
                _megabytes(engine.size_bytes),
                _few(engine.inputs),
                _few(engine.outputs),
            )
            for index, engine in enumerate(self.engines)
        ]
        lines += _table(("engine", "ops", "layers", "size", "inputs", "outputs"), engines)
        lines += _reasons(f"in {self.fallback_runtime}", self.fallbacks) + _reasons("pinned", self.pins)
        repaired = collections.defaultdict(list)
        for repair in self.repairs:
            repaired[repair.op, repair.change].append(repair.node)
        repairs = [(op, str(len(nodes)), nodes[0], change) for (op, change), nodes in repaired.items()]
        lines += _table(("repaired", "count", "node", "change"), repairs)
        timed = [(each.options, f"{each.milliseconds:.3f}", "chosen" * each.chosen) for each in self.tuning]
        lines += _table(("tuned", "ms", ""), timed)
        return "\n".join(lines)


def listing(fallbacks: Sequence[Fallback], most: int | None = _MOST_LISTED) -> str:
    """For the end of an error's message."""
    return "".join(f"\n  {each}" for each in fallbacks[:most])


def describe_place(op: str, module: str, source: str) -> str:
    return op + (f" in '{module}'" if module else "") + (f" at {source}" if source else "")


def joined_path(outer: str, inner: str) -> str:
    """The path of a module within a submodule. Either may be empty."""
    return ".".join(filter(None, (outer, inner)))


def operations(places: Iterable[tuple[Place, ComputedIn]], engine: int) -> list[Operation]:
    """From the place and the dtype of each operator in an engine."""
    counted = collections.Counter(places).items()
    return [Operation(*place, engine, str(types), count, bool(types.quantized)) for (place, types), count in counted]


def _reasons(title: str, entries: Sequence[Fallback]) -> list[str]:
    alike = collections.defaultdict(list)
    for entry in entries:
        alike[entry.op, entry.source, re.sub(r"(?<=reaches )\S+|(?<=below )\S+", "", entry.reason)].append(entry)
    rows = [
        (each[0].op, str(len(each)), each[0].module or "-", each[0].source or "-", each[0].reason)
        for each in alike.values()
    ]
    return _table((title, "count", "module", "source", "reason"), rows)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f} MB"


def _few(items: list[str], shown: int = 2) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "") or "-"


def _table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
