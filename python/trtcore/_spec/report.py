"""`Report`, which says what a compilation put into engines, and why it left the other operators out."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trtcore._base.atomic import replacing
from trtcore._spec.page import PLACEMENT_COLUMNS, fragment, page, placement_rows

_MOST_LISTED = 20


class Place(NamedTuple):
    """The place of an operator in the user's model, which is the same in every capture.

    It consists of the operator's name, the path of its module, and the source line that calls it.
    """

    op: str
    module: str
    source: str

    @classmethod
    def of(cls, entry: "Fallback | Operation") -> "Place":
        return cls(entry.op, entry.module, entry.source)


class ComputedIn(NamedTuple):
    """The dtype that an operator computes in, and which of its tensors are quantised, such as "int8 weights"."""

    dtype: str
    quantized: str = ""

    def __str__(self) -> str:
        return f"{self.dtype} with {self.quantized}" if self.quantized else self.dtype


@dataclasses.dataclass(frozen=True)
class EngineInfo:
    """A summary of one engine, as an entry of `Report.engines`.

    `operators` counts the model's operators in it, and `layers` the layers of its network. `size_bytes` is None if the
    engine was not built, as in `explain`. `module` is the path of a submodule, if the engine holds only that one.
    """

    operators: int
    layers: int
    inputs: list[str]
    outputs: list[str]
    size_bytes: int | None
    module: str = ""


@dataclasses.dataclass(frozen=True)
class Fallback:
    """An operator that runs outside the engines, as an entry of `Report.fallbacks`.

    `reason` says why. `module` is the path of the submodule that calls it, or the name of an ONNX node. `source` is the
    file and line of the call.
    """

    op: str
    reason: str
    module: str
    source: str

    def __str__(self) -> str:
        return f"{describe_place(self.op, self.module, self.source)}: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Pin(Fallback):
    """An operator that keeps more precision than `precision` and `quantize` ask for, as an entry of `Report.pins`."""


@dataclasses.dataclass(frozen=True)
class Placement:
    """An operator that runs outside TensorRT because it is faster there, as an entry of `Report.placements`.

    `kernel` says whose kernel runs it: "PyTorch" or "trtcore". The times are those that were measured for one run in
    TensorRT and in that kernel.
    """

    op: str
    module: str
    source: str
    kernel: str
    tensorrt_milliseconds: float
    milliseconds: float


@dataclasses.dataclass(frozen=True)
class Operation:
    """A group of like operators inside an engine, as an entry of `Report.operations`.

    There are `count` of them, with the same `op`, `module` and `source`. `engine` is an index into `Report.engines`.
    `dtype` is the type that they compute in, and `quantized` says whether their weights have 8 bits or fewer.
    """

    op: str
    module: str
    source: str
    engine: int
    dtype: str
    count: int
    quantized: bool = False

    def is_lowered(self, precision: str | None) -> bool:
        """Says whether the option `precision` or `quantize` has lowered these operators' precision."""
        return self.dtype == precision or self.quantized


@dataclasses.dataclass(frozen=True)
class Padding:
    """How an engine serves a range of shapes, as an entry of `Report.padding`.

    `engine` is an index into `Report.engines`. Each of `buckets`, from the cheapest, gives the shapes to which the
    inputs that change are padded. If there are none, `reason` says why, and the general profile runs the calls.
    """

    engine: int
    buckets: list[dict[str, list[int]]]
    reason: str

    def __str__(self) -> str:
        shapes = (" & ".join(dict.fromkeys("x".join(map(str, x)) for x in each.values())) for each in self.buckets)
        return ", ".join(shapes) or f"none: {self.reason}"


@dataclasses.dataclass(frozen=True)
class Repair:
    """An ONNX node that was written out in several operators, as an entry of `Report.repairs`."""

    op: str
    node: str
    change: str


@dataclasses.dataclass(frozen=True)
class LayerTime:
    """The time of one layer of an engine, as an entry of `Report.times`.

    `engine` is an index into `Report.engines`. `modules` lists the submodules whose operators TensorRT fused into the
    layer.
    """

    engine: int
    layer: str
    milliseconds: float
    modules: list[str]


@dataclasses.dataclass(frozen=True)
class Alternative:
    """A set of options that `tune=True` timed, as an entry of `Report.tuning`.

    `options` lists those that differ from the ones you gave, and `chosen` marks the set that the module uses.
    """

    options: str
    milliseconds: float
    chosen: bool


@dataclasses.dataclass
class Report:
    """An account of which parts of a model were compiled into engines, and why the rest were not.

    Print it for a table, or use `to_dict` for plain data and `save` for an HTML page.

    - `executor` is what runs the engines: "tensorrt" or "reference".
    - `builder` is the TensorRT release that built them.
    - `engines` summarises each engine, and `operations` lists the operators in them.
    - `fallbacks` lists the operators outside the engines, and `fallback_runtime` names what runs those.
    - `placements` lists the operators that TensorRT could run, and that are faster outside it.
    - `precision` and `quantize` repeat those options, and `pins` lists the operators that keep more precision.
    - `padding` gives the buckets of each engine whose shapes change, or the reason why it has none.
    - `repairs` lists the ONNX nodes that were written out.
    - `times` holds the time of each layer, once `CompiledModule.profile` has run.
    - `tuning` lists the alternatives that `tune=True` timed.
    - `work_share` is the share of the model's arithmetic that is in engines, from 0 to 1.
    - `not_batchable` says why calls must not be joined along the first axis. It is None if they may be.

    These are for an accelerated object, or a module compiled in parts:

    - `engine_calls` counts the calls of modules that engines answered, and `missed_calls` those that no engine covered.
    - `added_bytes` is the GPU memory that the engines take besides the model's own.
    """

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
    engine_calls: int = 0
    missed_calls: int = 0
    added_bytes: int = 0
    work_share: float = 0.0
    not_batchable: str | None = "its rows were not examined when it was compiled"
    padding: list[Padding] = dataclasses.field(default_factory=list)
    placements: list[Placement] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickled report, with defaults for the fields that an earlier release did not have."""
        vars(self).update(vars(Report("", "")) | state)

    def include(self, part: "Report", path: str = "") -> None:
        """Adds the entries of another report to this one. `path` names the submodule that it describes, if any."""

        def placed(entries: Sequence[Any]) -> list[Any]:
            return [dataclasses.replace(each, module=joined_path(path, each.module)) for each in entries]

        first = len(self.engines)
        self.engines += placed(part.engines)
        self.operations += [dataclasses.replace(each, engine=first + each.engine) for each in placed(part.operations)]
        self.fallbacks = list(dict.fromkeys(self.fallbacks + placed(part.fallbacks)))
        self.padding += [dataclasses.replace(each, engine=first + each.engine) for each in part.padding]
        self.tuning += part.tuning
        self.placements += placed(part.placements)
        self.pins = list(dict.fromkeys(self.pins + placed(part.pins)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to `path` as one self-contained HTML page."""
        with replacing(path) as file:
            file.write(page(self).encode(errors="backslashreplace"))

    def _repr_html_(self) -> str:
        return fragment(self)

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as dicts, lists and plain values, which `json.dumps` accepts."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Report":
        """Rebuilds a report from the result of `to_dict`."""
        kinds = {
            "engines": EngineInfo,
            "fallbacks": Fallback,
            "repairs": Repair,
            "pins": Pin,
            "operations": Operation,
            "times": LayerTime,
            "tuning": Alternative,
            "padding": Padding,
            "placements": Placement,
        }
        lists = {name: [kind(**each) for each in fields.get(name, ())] for name, kind in kinds.items()}
        return cls(**{**fields, **lists})

    def __str__(self) -> str:
        lines = [
            f"{counted(len(self.engines), 'engine')}, {counted(len(self.fallbacks), 'fallback')}; "
            f"builder: {self.builder}; executor: {self.executor}"
            + "".join(f"; {name}: {value}" for name in ("precision", "quantize") if (value := getattr(self, name)))
        ]
        if self.added_bytes or self.missed_calls:
            lines.append(
                f"  {counted(self.engine_calls, 'call')} in engines and {self.missed_calls} missed; the engines add "
                f"{_megabytes(self.added_bytes)}, and took {self.work_share:.0%} of the recorded work"
            )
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
        lines += _table(("engine", "buckets"), [(str(each.engine), str(each)) for each in self.padding])
        lines += _reasons(f"in {self.fallback_runtime}", self.fallbacks) + _reasons("pinned", self.pins)
        lines += _table(PLACEMENT_COLUMNS, placement_rows(self))
        repaired = collections.defaultdict(list)
        for repair in self.repairs:
            repaired[repair.op, repair.change].append(repair.node)
        repairs = [(op, str(len(nodes)), nodes[0], change) for (op, change), nodes in repaired.items()]
        lines += _table(("repaired", "count", "node", "change"), repairs)
        timed = [(each.options, f"{each.milliseconds:.3f}", "chosen" * each.chosen) for each in self.tuning]
        lines += _table(("tuned", "ms", ""), timed)
        return "\n".join(lines)


def listing(fallbacks: Sequence[Fallback], most: int | None = _MOST_LISTED) -> str:
    """Returns the first `most` fallbacks as indented lines, for the end of an error message."""
    return "".join(f"\n  {each}" for each in fallbacks[:most])


def describe_place(op: str, module: str, source: str) -> str:
    return op + (f" in '{module}'" if module else "") + (f" at {source}" if source else "")


def joined_path(outer: str, inner: str) -> str:
    """Joins a submodule's path and a path within it. Either may be empty."""
    return ".".join(filter(None, (outer, inner)))


def operations(places: Iterable[tuple[Place, ComputedIn]], engine: int) -> list[Operation]:
    """Groups the operators of one engine, each given by its place and dtype, into entries for the report."""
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


def counted(number: int, noun: str) -> str:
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
