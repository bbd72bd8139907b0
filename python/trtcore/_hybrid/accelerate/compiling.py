"""Brings one part's engines up to date with its recorded calls and its weights, or finds why it can have none."""

import dataclasses
import fnmatch
import glob
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import Error, InputError, UnsupportedError, first_line
from trtcore._base.progress import log
from trtcore._compiler import timing
from trtcore._frontends.pytorch.isolation import stand_in
from trtcore._frontends.pytorch.state.boxes import GENERATORS
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._hybrid.accelerate.adaptive import CHANGES_ITSELF, Adaptive, Built, Callee
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict, filled_caches, snapshot_of
from trtcore._hybrid.accelerate.caches import refill_caches
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.engine import Engine
from trtcore._hybrid.accelerate.hooks import hooks_inside
from trtcore._hybrid.accelerate.part import Part, Serving
from trtcore._runtime.module import contents_of
from trtcore._spec.options import Location, Options, locate
from trtcore._spec.report import joined_path
from trtcore._spec.structure import Constant, within

CHANGED_BY_OTHERS = "its attributes or weights change between calls"
# The options that hold globs of module paths.
SELECTIONS = ("run_in_torch", "keep_fp32")
_ACTIVE_IN_TRAINING = (internals.Dropout, internals.BatchNorm)
# The calls on which a module's side effects are looked for.
_MOST_TRIED = 4
# These are enough calls for a shape of a dynamic engine to get its CUDA graph.
_WARM_UP_CALLS = 12


class SlowerError(UnsupportedError):
    """Raised when a part's new engines are all slower than the original."""


class MisplacedError(UnsupportedError):
    """Raised when a part is on a device where no engine runs. It may yet be moved."""


def require_eval(path: str, module: torch.nn.Module) -> None:
    for name, each in module.named_modules(prefix=path):
        if isinstance(each, _ACTIVE_IN_TRAINING) and each.training and getattr(each, "p", 1):
            raise InputError(f"'{name}' is in training mode; call `.eval()` on the model before compiling")


def renew(part: Part, context: PartsContext, paths: Sequence[str], samples: Sequence[Sample]) -> None:
    """Gives a part engines for these calls, and for its module as it is now. `paths` are those of all the modules.

    Raises UnsupportedError if the part must stay in Python.
    """
    location = location_of(part, context.options)
    require_eval(part.path, part.module)
    serving = part.serving
    is_futile = serving and serving.baseline.is_restless and part.engine_calls == part.calls_at_compile
    if serving and part.adaptive and (is_futile or not _still_serves(part, serving.baseline, context)):
        part.serving = None
        if is_futile or not context.in_place:
            raise UnsupportedError(CHANGED_BY_OTHERS)
        # Earlier calls would not fit a module that has been cast or moved.
        samples = [*samples, *(part.adaptive.samples if _weight_kinds(part) == part.weight_kinds else ())]
        part.adaptive, part.refused = None, []
    adaptive = part.adaptive or Adaptive(context, part.path, options_for(part, context.options, paths))
    if not (samples := [each for each in samples if not adaptive.takes(each)]):
        adaptive.compiles += 1
        return
    require_plain_calls(part, samples, location.device)
    baseline = part.serving.baseline if part.serving else Baseline(part.module)
    earlier = list(adaptive.built)
    # Tracing changes a module for a while, so it gets a copy, and other threads can go on calling this one.
    twin, forward = stand_in((part.module, part.__wrapped__))
    state = Snapshot(twin)
    with leaving_no_trace(state) as watch:
        with watch:
            caches = _caches_of(twin, forward, [*samples, *adaptive.samples], part.open_batch)
        if watch.written:
            raise UnsupportedError(CHANGES_ITSELF)
    baseline.caches |= caches
    if part.open_batch:
        samples = [dataclasses.replace(x, open_axes=_first_axes(x)) for x in samples]
    with state.undoing():
        adaptive.extend(Callee(forward, state.storages(), location), samples)
        baseline.look()
        if context.in_place:
            _drop_slower(adaptive, [each for each in adaptive.built if each not in earlier], forward, baseline)
    part.weight_kinds, part.calls_at_compile = _weight_kinds(part), part.engine_calls
    part.adaptive, part.serving = adaptive, Serving(baseline, adaptive.engines)


def _still_serves(part: Part, baseline: Baseline, context: PartsContext) -> bool:
    """Returns whether the part's engines are right for its module, after giving them new weights if that is enough."""
    assert part.adaptive is not None
    was_rejected = baseline.verdict is Verdict.CHANGED and not baseline.has_major_changes
    engines = part.adaptive.engines
    if baseline.look() is Verdict.CHANGED and baseline.may_differ_in_caches_only:
        refill_caches(part.module, part.__wrapped__, baseline, engines)
    verdict = baseline.verdict
    if any(each.device not in baseline.devices for each in engines):
        return False
    if verdict is not Verdict.CHANGED:
        return verdict is Verdict.SAME or not was_rejected
    if not baseline.differs_in_values_only or not all(contents_of(each.module).rebuilder for each in engines):
        return False
    context.step(f"{part.path or 'model'}: Updating weights")
    module, part.serving = part.module, None
    held = dict(module.named_buffers(remove_duplicate=False)) | dict(module.named_parameters(remove_duplicate=False))
    try:
        for engine in engines:
            engine.module.update_weights({key: value.detach() for key, value in held.items()})
    except Error as error:
        log.info("'%s' is captured again, since %s", part.path, error)
        return False
    for built in part.adaptive.built:
        if (old := built.engine) is not None:
            built.engine, built.report = Engine(old.module, old.behaviour, old.example), old.module.report
            built.engine.working_bytes = old.working_bytes
    part.serving = Serving(baseline.with_current_weights(), part.adaptive.engines)
    return True


def _weight_kinds(part: Part) -> set[tuple[torch.dtype, torch.device]]:
    return {(each.dtype, each.device) for each in (*part.module.parameters(), *part.module.buffers())}


def location_of(part: Part, options: Options) -> Location:
    """Returns where the part's engines run, which is where its weights are."""
    device = next(itertools.chain(part.module.parameters(), part.module.buffers()), torch.empty(0)).device
    try:
        return locate(device, options.executor)
    except InputError as error:
        raise MisplacedError(f"it is on {device}, and TensorRT runs on a GPU. Move it there, and update.") from error


def require_plain_calls(part: Part, samples: Sequence[Sample], device: torch.device) -> None:
    if any(each.device != device for sample in samples for each in sample.tensors):
        raise UnsupportedError(f"it takes a tensor that is not on {device}")
    values = [x.value for sample in samples for x in within(sample.structure) if isinstance(x, Constant)]
    # An engine would serve that one array, and a saved file would hold it.
    if any(isinstance(each, np.ndarray | bytes | bytearray) for each in values):
        raise UnsupportedError("it takes a NumPy array or bytes, which an engine would bake in")
    if any(callable(each) and not isinstance(each, type) for each in values):
        raise UnsupportedError("it takes a module or a function as an argument")
    if any(isinstance(each, GENERATORS) for each in values):
        raise UnsupportedError("it takes a random generator as an argument")
    if not all(each.tensors for each in samples):
        raise UnsupportedError("it takes no tensor")
    if hooks_inside(part.module):
        raise UnsupportedError("a module inside it has a hook")


def _first_axes(sample: Sample) -> dict[tuple[int, int], str]:
    return {(index, 0): "batch" for index, each in enumerate(sample.tensors) if each.dim()}


def _caches_of(
    module: torch.nn.Module, forward: Callable[..., Any], samples: Sequence[Sample], open_batch: bool
) -> set[str]:
    """Returns the attributes in which these calls keep tensors that a repeated call leaves alone.

    Raises UnsupportedError for any other change, since other code may read what an engine would not write.
    """

    def changes(sample: Sample, before: Snapshot) -> set[str] | None:
        with trial_run():
            args, kwargs = sample.call(sample.filled())
            try:
                forward(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if sample is not doubled:
                    raise UnsupportedError(f"it fails on a recorded call, with {first_line(error)}") from error
        return filled_caches(before)

    # What a module notes of its sizes shows only in calls of several.
    distinct = list({each.shapes: each for each in samples}.values())
    tried = [*distinct[:_MOST_TRIED], *samples[:_MOST_TRIED]][:_MOST_TRIED]
    shapes = tuple(torch.Size([2 * each[0], *each[1:]]) if each else each for each in tried[0].shapes)
    doubled = dataclasses.replace(tried[0], shapes=shapes)
    caches, before = set[str](), snapshot_of(module)
    for sample in [*tried, *[doubled] * open_batch]:
        if (filled := changes(sample, before)) is None:
            raise UnsupportedError(CHANGES_ITSELF)
        if filled and changes(sample, before := snapshot_of(module)) != set():
            raise UnsupportedError(CHANGES_ITSELF)
        caches |= filled
    return caches


def _drop_slower(adaptive: Adaptive, new: Sequence[Built], forward: Callable[..., Any], baseline: Baseline) -> None:
    """Drops each new engine that is slower than the original on its example. Raises SlowerError if all are."""
    for built in new:
        # Timing a part that draws random numbers would use up the user's.
        if built.engine is None or built.engine.draws:
            continue
        ours, theirs = milliseconds(built.engine, forward, baseline)
        log.info("A call takes %.3f ms in the engine, and %.3f ms in PyTorch", ours, theirs)
        if ours > theirs:
            adaptive.built.remove(built)
            reason = f"its engine is slower on this GPU: {ours:.3f} ms against {theirs:.3f} ms"
    if new and not set(new) & set(adaptive.built):
        raise SlowerError(reason)


def milliseconds(engine: Engine, forward: Callable[..., Any], baseline: Baseline) -> tuple[float, float]:
    """Returns the time of the engine's example in the engine, checks included, and in the original.

    Both are 0 on the reference executor, whose speed says nothing.
    """
    assert engine.example is not None
    if engine.module.report.executor != "tensorrt":
        return 0.0, 0.0
    args, kwargs = engine.example.call(engine.example.filled())

    def in_engine() -> None:
        if (found := engine.taking(args, kwargs)) is not None:
            engine.run(*found)
        baseline.check()

    for _ in range(_WARM_UP_CALLS):
        in_engine()
    ours, theirs = timing.in_turns({0: in_engine, 1: lambda: forward(*args, **kwargs)}, engine.device).values()
    return ours, theirs


def options_for(part: Part, options: Options, paths: Sequence[str]) -> Options:
    """Returns the options, with module paths made relative to the part."""
    inside = [path for path, _ in part.module.named_modules(remove_duplicate=False) if path]

    def relative(entry: Any) -> list[Any]:
        if not isinstance(entry, str) or not fnmatch.filter(paths, entry):
            return [entry]
        return [glob.escape(path) for path in inside if fnmatch.fnmatch(joined_path(part.path, path), entry)]

    changes: dict[str, Any] = {
        name: [each for entry in getattr(options, name) for each in relative(entry)] for name in SELECTIONS
    }
    around = list(itertools.accumulate(part.path.split("."), joined_path))
    is_kept = any(isinstance(entry, str) and fnmatch.filter(around, entry) for entry in options.keep_fp32)
    return dataclasses.replace(options.exact() if is_kept else options, **changes)
