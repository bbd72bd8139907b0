"""Renders a report as HTML that has no scripts, fetches nothing, and escapes every name."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

_ENGINE_COLOURS = ("#2a7ab0", "#2e9d6b", "#7d5bb5", "#1a9ca6", "#8a8f2a", "#b05a96")
PLACEMENT_COLUMNS = ("placed", "count", "module", "kernel", "ms in TensorRT", "ms there")
_FALLBACK_COLOUR = "#d9534f"
_TYPE_COLOURS = {
    "float32": "#e0a030",
    "float16": "#2e9d6b",
    "bfloat16": "#1a9ca6",
    "8 bits": "#7d5bb5",
    "other": "#9aa3ab",
}
# The tree of modules starts open to this depth, and along the paths to this many fallbacks or pins.
_OPEN_DEPTH, _MOST_OPENED = 3, 1

_STYLE = """
.trtcore{font:14px/1.45 system-ui,sans-serif;color:#1c2329;background:#fff;max-width:1100px;margin:auto;padding:16px}
.trtcore h1{font-size:20px;margin:0}.trtcore h2{font-size:15px;margin:20px 0 6px}.trtcore p{margin:4px 0;color:#56606a}
.trtcore table{border-collapse:collapse;width:100%;font-size:13px}
.trtcore th,.trtcore td{text-align:left;vertical-align:top;padding:2px 10px 2px 0;border-bottom:1px solid #e6e9ec}
.trtcore td{overflow-wrap:anywhere}.trtcore td:nth-child(-n+3){overflow-wrap:normal}
.trtcore details td:nth-child(-n+3){white-space:nowrap}
.trtcore th{color:#56606a;font-weight:500}
.trtcore details>div{margin-left:7px;padding-left:12px;border-left:1px solid #d5dade}
.trtcore summary,.trtcore .head{display:flex;gap:10px;align-items:center;padding:1px 0}
.trtcore summary{cursor:pointer}.trtcore summary:hover{background:#f1f4f6}
.trtcore summary:before{content:"\\25B8";color:#56606a}.trtcore details[open]>summary:before{content:"\\25BE"}
.trtcore .name{flex:1;min-width:0;overflow-wrap:anywhere}.trtcore .head{color:#56606a}
.trtcore .count{width:50px;text-align:right;color:#56606a}
.trtcore .bar{display:flex;width:min(150px,18vw);flex:none}.trtcore .bar i{height:10px;min-width:3px}
.trtcore .key{display:inline-block;width:10px;height:10px;margin:0 4px 0 0}.trtcore p .key{margin-left:10px}
.trtcore .fallback,.trtcore .pin{font-size:11px;border-radius:8px;padding:1px 7px;margin-left:4px}
.trtcore .fallback{color:#9c211d;background:#fbe3e2}.trtcore .pin{color:#7a4f00;background:#fcefd2}
"""


@dataclasses.dataclass(frozen=True)
class _Row:
    """One row in a module's table of operators. `engine` is None for a fallback."""

    op: str
    count: int
    engine: int | None
    dtype: str
    source: str
    reason: str
    quantized: bool = False


@dataclasses.dataclass
class _Module:
    """One module in the page's tree, with its rows and its submodules."""

    rows: list[_Row] = dataclasses.field(default_factory=list)
    children: dict[str, "_Module"] = dataclasses.field(default_factory=dict)
    # The rows of this module and of all its submodules.
    within: list[_Row] = dataclasses.field(default_factory=list)
    is_open: bool = False
    milliseconds: float = 0

    def trail(self, path: str) -> list["_Module"]:
        # Exporters give ONNX nodes names like "/encoder/layer.0/Add", whose last part is not a module.
        names = path.split("/")[:-1] if "/" in path else path.split(".")
        trail = [self]
        for name in filter(None, names):
            trail.append(trail[-1].children.setdefault(name, _Module()))
        return trail

    def add(self, path: str, row: _Row, opens: bool) -> None:
        trail = self.trail(path)
        trail[-1].rows.append(row)
        for depth, module in enumerate(trail):
            module.within.append(row)
            module.is_open |= opens or depth < min(_OPEN_DEPTH, len(trail) - 1) or depth == 0


def page(report: Any) -> str:
    """Returns the report as a whole HTML document."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>trtcore report</title>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{fragment(report)}</body></html>\n'


def fragment(report: Any) -> str:
    """Returns the report as one HTML element, for a page or a notebook."""
    root = _tree(report)
    engines = [
        (
            index,
            each.operators,
            "-" if each.size_bytes is None else f"{each.size_bytes / 1e6:.1f} MB",
            *map(", ".join, (each.inputs, each.outputs)),
        )
        for index, each in enumerate(report.engines)
    ]
    places = (
        {"engines": _ENGINE_COLOURS[0]}
        if len(report.engines) < 2
        else {
            f"engine {index}": _engine_colour(index) for index in range(min(len(report.engines), len(_ENGINE_COLOURS)))
        }
    )
    keys = _keys(places | {report.fallback_runtime: _FALLBACK_COLOUR}), _keys(_TYPE_COLOURS)
    time = "\N{MICRO SIGN}s" if report.times else None
    head = _line("", "ops", time, '<span class="bar">runs in</span><span class="bar">precision</span>')
    slowest = [
        (f"{1e3 * x.milliseconds:.1f}", x.engine, ", ".join(each or "model" for each in x.modules), x.layer)
        for x in sorted(report.times, key=lambda x: -x.milliseconds)
    ]
    parts = [
        f"<style>{_STYLE}</style><h1>trtcore report</h1><p>{escape(str(report).splitlines()[0])}</p>",
        _section("Engines", ("engine", "operators", "size", "inputs", "outputs"), engines),
        _section("Padding", ("engine", "buckets"), [(each.engine, str(each)) for each in report.padding]),
        f'<h2>Modules</h2><p>Runs in:{keys[0]}</p><p>Precision:{keys[1]}</p><div class="head">{head}</div>',
        _details("model", root, report.fallback_runtime, bool(report.times)),
        *(
            _section(
                title,
                ("operator", "module", "source", "reason"),
                [(x.op, x.module, x.source, x.reason) for x in entries],
            )
            for title, entries in (
                (f"In {report.fallback_runtime}", report.fallbacks),
                ("Pinned to float32", report.pins),
            )
        ),
        _section("Faster outside TensorRT", PLACEMENT_COLUMNS, placement_rows(report)),
        _section("Repairs", ("operator", "node", "change"), [dataclasses.astuple(each) for each in report.repairs]),
        _section("Layers, slowest first", (str(time), "engine", "modules", "layer"), slowest),
    ]
    return f'<div class="trtcore">{"".join(parts)}</div>'


def placement_rows(report: Any) -> list[tuple[str, ...]]:
    """Returns a row of `PLACEMENT_COLUMNS` for each group of placed operators that do the same work."""
    alike = collections.defaultdict(list)
    for each in report.placements:
        alike[each.op, each.kernel, f"{each.tensorrt_milliseconds:.3f}", f"{each.milliseconds:.3f}"].append(each.module)
    return [(op, str(len(modules)), modules[0] or "-", *rest) for (op, *rest), modules in alike.items()]


def _tree(report: Any) -> _Module:
    root, opened = _Module(), set[str]()
    pins = {(each.op, each.module, each.source): each.reason for each in report.pins}

    def pin_of(operation: Any) -> str:
        # One source line may call an operator twice, with one call pinned and the other in lower precision.
        is_narrow = operation.is_lowered(report.precision)
        return "" if is_narrow else pins.get((operation.op, operation.module, operation.source), "")

    rows = [
        (x.module, _Row(x.op, x.count, x.engine, x.dtype, x.source, pin_of(x), x.quantized)) for x in report.operations
    ]
    rows += [
        (x.module, _Row(x.op, count, None, "", x.source, x.reason))
        for x, count in collections.Counter(report.fallbacks).items()
    ]
    rows += [(x.module, _Row(x.op, 1, None, "", x.source, "")) for x in report.placements]
    for path, row in sorted(rows, key=lambda entry: entry[1].engine is not None):
        if row.reason and len(opened) < _MOST_OPENED:
            opened.add(path)
    for path, row in rows:
        root.add(path, row, path in opened)
    for time in report.times:
        # The modules that are fused into a layer share its time equally.
        for path in (paths := time.modules or [""]):
            for module in root.trail(path):
                module.milliseconds += time.milliseconds / len(paths)
    return root


def _engine_colour(engine: int | None) -> str:
    return _FALLBACK_COLOUR if engine is None else _ENGINE_COLOURS[engine % len(_ENGINE_COLOURS)]


def _type_colour(row: _Row) -> str:
    return _TYPE_COLOURS.get("8 bits" if row.quantized else row.dtype, _TYPE_COLOURS["other"])


def _keys(colours: dict[str, str]) -> str:
    return "".join(f'<i class="key" style="background:{colour}"></i>{escape(name)}' for name, colour in colours.items())


def _bar(shares: Iterable[tuple[str, str, int]]) -> str:
    totals = collections.Counter[tuple[str, str]]()
    for title, colour, count in shares:
        totals[title, colour] += count
    cells = (
        f'<i title="{escape(title)}: {n}" style="flex:{n};background:{colour}"></i>'
        for (title, colour), n in sorted(totals.items())
    )
    return f'<span class="bar">{"".join(cells)}</span>'


def _line(title: str, count: int | str, time: str | None, bars: str) -> str:
    numbers = "".join(f'<span class="count">{each}</span>' for each in (count, time) if each is not None)
    return f'<span class="name">{title}</span>{numbers}{bars}'


def _details(name: str, module: _Module, runtime: str, timed: bool) -> str:
    def where(row: _Row) -> str:
        return runtime if row.engine is None else f"engine {row.engine}"

    while len(module.children) == 1 and not module.rows and name != "model":
        ((child, module),) = module.children.items()
        name = f"{name}.{child}"
    title = escape(name)
    for kind, is_outside, text in (("fallback", True, f"in {escape(runtime)}"), ("pin", False, "pinned")):
        if count := sum(x.count for x in module.within if x.reason and (x.engine is None) == is_outside):
            title += f' <span class="{kind}">{count} {text}</span>'
    places = _bar((where(x), _engine_colour(x.engine), x.count) for x in module.within)
    types = _bar((x.dtype, _type_colour(x), x.count) for x in module.within if x.dtype)
    time = (f"{1e3 * module.milliseconds:.0f}" if module.milliseconds else "-") if timed else None
    summary = _line(title, sum(x.count for x in module.within), time, places + types)
    rows = [
        (f"{x.op} \N{MULTIPLICATION SIGN}{x.count}" if x.count > 1 else x.op, where(x), x.dtype, x.source, x.reason)
        for x in module.rows
    ]
    own = _table(("operator", "runs in", "precision", "source", "reason"), rows)
    if own and module.children:
        own = f'<details><summary><span class="name">its own operators</span></summary><div>{own}</div></details>'
    children = "".join(_details(key, child, runtime, timed) for key, child in module.children.items())
    return f"<details{' open' * module.is_open}><summary>{summary}</summary><div>{children}{own}</div></details>"


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    return f"<h2>{escape(title)}</h2>{_table(header, rows)}" if rows else ""


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [
        "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row)
        for tag, part in (("th", [header]), ("td", rows))
        for row in part
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>" if rows else ""
