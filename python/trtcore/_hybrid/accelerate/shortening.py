"""Compiles the `Shortcut` of a part that stays in Python, and keeps it only if it is faster."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base.errors import Error, UnsupportedError, ignoring_warnings, naming_errors
from trtcore._base.progress import log
from trtcore._compiler import timing
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._frontends.pytorch.capture.presuming import Branches, presuming
from trtcore._frontends.pytorch.isolation import stand_in
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._hybrid.accelerate.adaptive import CHANGES_ITSELF, Adaptive, Callee
from trtcore._hybrid.accelerate.baseline import Baseline, snapshot_of
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.compiling import location_of, milliseconds, options_for, require_plain_calls
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.fingerprint import differences
from trtcore._hybrid.accelerate.part import Part
from trtcore._hybrid.accelerate.recording import bypassing
from trtcore._hybrid.accelerate.shortcut import Shortcut
from trtcore._spec.report import Report


def shortcut_for(part: Part, context: PartsContext, paths: Sequence[str], sample: Sample) -> Shortcut | None:
    """Returns a part's shortcut for calls like `sample`, if there is a GPU to time it on and it is faster there."""
    try:
        with naming_errors("compiling"), ignoring_warnings("trtcore: "):
            return _if_faster(part, context, paths, sample)
    except (Error, torch.OutOfMemoryError) as error:
        log.info("The Python of '%s' runs in every call: %s", part.path or "the model", error)
        return None


def _if_faster(part: Part, context: PartsContext, paths: Sequence[str], sample: Sample) -> Shortcut | None:
    options = dataclasses.replace(options_for(part, context.options, paths), calibration=None)
    location = location_of(part, options)
    if not timing.timed_gpu(PlanBuilder(options, location.device)):
        return None
    require_plain_calls(part, [sample], location.device)
    adaptive = Adaptive(PartsContext(options, Report("", ""), context.step), part.path, options)
    twin, forward = stand_in((part.module, part.__wrapped__))
    with leaving_no_trace(state := Snapshot(twin)) as watch:
        unfilled = Baseline(twin).expected
        with trial_run(), watch, Branches() as branches:
            has_settled = _settles(twin, forward, sample)
        if watch.written or not has_settled:
            raise UnsupportedError(CHANGES_ITSELF)
        # The program is for the module as it is after a call, which may fill caches.
        filled, own = Baseline(twin).expected, Baseline(part.module).expected
        own |= {name: filled.get(name, "") for name in differences(unfilled, filled, set())}
        baseline = Baseline(part.module, expected=own)
        with presuming(twin, branches):
            adaptive.extend(Callee(forward, state.storages(), location), [sample])
    (built,) = adaptive.built
    if built.engine is None or not built.engine.is_pure:
        raise UnsupportedError("it draws random numbers or changes an input, so a call could not be made again")

    def in_parts(*args: Any, **kwargs: Any) -> Any:
        with bypassing(False):
            return part.__wrapped__(*args, **kwargs)

    # The user's own module has been called before. A private copy must not be left as if it had.
    with contextlib.nullcontext() if context.in_place else Snapshot(part.module).undoing():
        ours, theirs = milliseconds(built.engine, in_parts, baseline)
    log.info("A call takes %.3f ms as one program, and %.3f ms in parts", ours, theirs)
    return Shortcut(built, baseline) if ours <= theirs else None


def _settles(module: torch.nn.Module, forward: Callable[..., Any], sample: Sample) -> bool:
    """Calls a module twice, and returns whether the second call left it as the first did."""
    for _ in range(2):
        before, (args, kwargs) = snapshot_of(module), sample.call(sample.filled())
        forward(*args, **kwargs)
    # A list may have been made anew of the same items.
    return before.unchanged() and all(isinstance(each, list | tuple) for each in before.assigned().values())
