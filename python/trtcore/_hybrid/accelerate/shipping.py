"""Writes the engines of an object's parts into an archive, and attaches them to another object."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import torch

from trtcore._base.errors import LoadError, UnsupportedError, warn
from trtcore._files.archive import Reader, Writer
from trtcore._files.saving import Loader, write_module
from trtcore._hybrid.accelerate.adaptive import Adaptive, Built
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict
from trtcore._hybrid.accelerate.caches import refill_caches
from trtcore._hybrid.accelerate.compiling import options_for
from trtcore._hybrid.accelerate.engine import Behaviour, Engine
from trtcore._hybrid.accelerate.fingerprint import TENSOR, WEIGHT, Fingerprint, kinds_at
from trtcore._hybrid.accelerate.part import Part, Serving
from trtcore._hybrid.accelerate.parts import Parts
from trtcore._hybrid.accelerate.shortcut import Shortcut
from trtcore._spec.options import Options
from trtcore._spec.report import Fallback, joined_path

# The options that still apply when a loaded handle compiles for further calls.
_KEPT_OPTIONS = ("quantize", "verify", "cuda_graphs", "specialize", "optimization_level", "workspace_bytes")


@dataclasses.dataclass
class _Saved:
    """One part's engines as a file had them, and the fingerprint of the module that they were made from."""

    built: list[Built]
    fingerprint: Fingerprint
    caches: list[str]


def write_parts(parts: Parts, writer: Writer, portable: bool) -> dict[str, Any]:
    """Adds the parts' engines to an archive, and returns its manifest."""
    with parts.lock:
        if parts.awaited:
            raise UnsupportedError(f"the object has not made its '{next(iter(parts.awaited))}' yet; call it once first")
        entries = [_entry(x, writer, portable) for x in parts.by_path.values() if x.serving or x.fallback]
        generators = [each.write(writer, portable) for each in parts.generating.values() if each.serving]
        if not (generators or any(each["engines"] for each in entries)):
            raise UnsupportedError("there are no engines to save; call the object, and then handle.update()")
        options = parts.context.options
        kept = {name: getattr(options, name) for name in _KEPT_OPTIONS} | {"precision": options.precision_name}
        kept |= {name: list(map(str, getattr(options, name))) for name in ("run_in_torch", "keep_fp32")}
        return {
            "parts": entries,
            "generators": generators,
            "options": kept,
            "work": [parts.work, parts.work_in_engines],
        }


def _entry(part: Part, writer: Writer, portable: bool) -> dict[str, Any]:
    entry = {"path": part.path, "late": part.is_late, "engines": []}
    if (shortcut := part.shortcut) is not None and (engine := shortcut.built.engine) is not None:
        fingerprint = writer.add(json.dumps(shortcut.baseline.expected).encode())
        entry["shortcut"] = {"fingerprint": fingerprint} | _engine_entry(engine, writer, portable)
    if part.serving is None:
        return entry | {"fallback": dataclasses.asdict(part.fallback), "keeps_inside": part.keeps_inside}  # type: ignore[arg-type]
    baseline, engines = part.serving
    if baseline.look() is Verdict.CHANGED and baseline.may_differ_in_caches_only:
        refill_caches(part.module, part.__wrapped__, baseline, engines)
    if baseline.verdict is Verdict.CHANGED:
        raise UnsupportedError(
            f"'{joined_path(part.path, baseline.changes[0])}' has changed since the engines were made, so they would "
            f"not fit the model. {'Call handle.update()' if part.owner.in_place else 'Call the module'} first."
        )
    return entry | {
        "fingerprint": writer.add(json.dumps(baseline.expected).encode()),
        "caches": sorted(baseline.caches),
        "engines": [_engine_entry(each, writer, portable) for each in engines],
    }


def _engine_entry(engine: Engine, writer: Writer, portable: bool) -> dict[str, Any]:
    return {
        "module": write_module(engine.module, writer, portable, attributes=False),
        "behaviour": dataclasses.asdict(engine.behaviour),
        "working_bytes": engine.working_bytes,
    }


def saved_options(manifest: Mapping[str, Any], **given: Any) -> Options:
    kept = manifest["options"]
    precision = kept["precision"] and {"float16": torch.float16, "bfloat16": torch.bfloat16}[kept["precision"]]
    named = {name: kept[name] for name in (*_KEPT_OPTIONS, "run_in_torch", "keep_fp32")}
    return Options(precision=precision, **named, **given)


def attach(parts: Parts, reader: Reader, loader: Loader) -> None:
    """Gives the parts the engines in an archive. A module that does not exist yet gets them at its first call."""
    parts.work, parts.work_in_engines = map(int, reader.manifest["work"])
    for entry in reader.manifest["parts"]:
        path, part = entry["path"], parts.part_at(entry["path"])
        own = loader if part is None else loader.near(next(iter(part.module.parameters()), None))
        if not entry["engines"]:
            whole = None
            if shortcut := entry.get("shortcut"):
                whole = _Saved(
                    [_read_engine(shortcut, reader, own)], json.loads(reader.blob(shortcut["fingerprint"])), []
                )
            settle = functools.partial(_leave, Fallback(**entry["fallback"]), entry["keeps_inside"], whole)
        else:
            built = [_read_engine(each, reader, own) for each in entry["engines"]]
            saved = _Saved(built, json.loads(reader.blob(entry["fingerprint"])), entry["caches"])
            settle = functools.partial(_serve, parts, saved, is_late=part is None)
        if part is not None:
            settle(part)
        elif entry["late"] or parts.inventory.may_get(path):
            parts.awaited[path] = settle
        elif entry["engines"]:
            raise LoadError(f"it has engines for the module '{path}', which this {type(parts.target).__name__} lacks")
    for entry in reader.manifest["generators"]:
        if (part := parts.part_at(entry["path"])) is None or part not in parts.generating:
            raise LoadError(f"it has a generator for '{entry['path']}', which this {type(parts.target).__name__} lacks")
        parts.generating[part].read(entry, reader, loader)
    parts.is_started = True
    parts.look_out(False)


def _read_engine(entry: Mapping[str, Any], reader: Reader, loader: Loader) -> Built:
    engine = Engine(loader.module(reader, entry["module"]), Behaviour(**entry["behaviour"]))
    engine.working_bytes = int(entry["working_bytes"])
    return Built(engine, engine.module.report)


def _leave(fallback: Fallback, keeps_inside: bool, shortcut: _Saved | None, part: Part) -> None:
    part.leave_in_python(fallback.reason, keeps_inside)
    if shortcut is not None:
        part.shortcut = Shortcut(shortcut.built[0], Baseline(part.module, expected=shortcut.fingerprint))


def _serve(parts: Parts, saved: _Saved, part: Part, is_late: bool) -> None:
    options = options_for(part, parts.context.options, list(parts.inventory.modules))
    adaptive = Adaptive(parts.context, part.path, options, saved.built)
    baseline = Baseline(part.module, set(saved.caches), saved.fingerprint)
    if baseline.verdict is Verdict.CHANGED and not _differing(baseline, WEIGHT):
        refill_caches(part.module, part.__wrapped__, baseline, adaptive.engines)
    # An attribute that only one side has may be one that the object's first call adds. Until then, calls are missed.
    in_both = [name for name in baseline.major_changes if baseline.expected.get(name) and baseline.current.get(name)]
    weights = _differing(baseline, WEIGHT) + [name for name in _differing(baseline, TENSOR) if name in in_both]
    if settings := weights + in_both:
        cause = f"'{joined_path(part.path, settings[0])}' differs from what was compiled"
        if weights and not is_late:
            raise LoadError(f"{cause}. Load the same weights first, or call trtcore.accelerate on this object.")
        warn(f"{cause}, so '{part.path or 'the model'}' runs in PyTorch. After a call, handle.update() compiles it.")
    part.adaptive, part.serving = adaptive, Serving(baseline, adaptive.engines)


def _differing(baseline: Baseline, kind: str) -> list[str]:
    """Returns the changed names of one kind."""
    return [name for name in baseline.changes if kind in kinds_at(name, baseline.expected, baseline.current)]
