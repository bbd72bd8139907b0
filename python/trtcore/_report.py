"""What a compile did: which operators went into engines, and why the others did not."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

_MOST_LISTED = 20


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
class Repair:
    """An ONNX node that was rewritten for TensorRT's parser."""

    op: str
    node: str
    change: str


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

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Report":
        """The inverse of `dataclasses.asdict`."""
        kinds = {"engines": EngineInfo, "fallbacks": Fallback, "repairs": Repair}
        lists = {name: [kind(**each) for each in fields.get(name, ())] for name, kind in kinds.items()}
        return cls(**{**fields, **lists})

    def __str__(self) -> str:
        lines = [
            f"{_count(len(self.engines), 'engine')}, {_count(len(self.fallbacks), 'fallback')}; "
            f"builder: {self.builder}; executor: {self.executor}"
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
        alike = collections.defaultdict(list)
        for fallback in self.fallbacks:
            alike[fallback.op, fallback.source, fallback.reason].append(fallback.module)
        fallbacks = [
            (op, str(len(modules)), modules[0] or "-", source or "-", reason)
            for (op, source, reason), modules in alike.items()
        ]
        lines += _table((f"in {self.fallback_runtime}", "count", "module", "source", "reason"), fallbacks)
        repaired = collections.defaultdict(list)
        for repair in self.repairs:
            repaired[repair.op, repair.change].append(repair.node)
        repairs = [(op, str(len(nodes)), nodes[0], change) for (op, change), nodes in repaired.items()]
        lines += _table(("repaired", "count", "node", "change"), repairs)
        return "\n".join(lines)


def listing(fallbacks: Sequence[Fallback], most: int | None = _MOST_LISTED) -> str:
    """For the end of an error's message."""
    return "".join(f"\n  {each}" for each in fallbacks[:most])


def describe_place(op: str, module: str, source: str) -> str:
    return op + (f" in '{module}'" if module else "") + (f" at {source}" if source else "")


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
