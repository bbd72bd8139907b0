"""`Shortcut`: one program for the example's sizes, for a model whose Python branches only on counts from data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base.errors import Error, InputError, ignoring_warnings, naming_errors
from trtcore._base.progress import log
from trtcore._frontends.pytorch.capture.presuming import presuming
from trtcore._frontends.pytorch.isolation import stand_in
from trtcore._frontends.pytorch.state.snapshot import Snapshot, global_hooks
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._hybrid.accelerate.adaptive import Adaptive, Callee
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict, snapshot_of
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.compiling import location_of, milliseconds, require_plain_calls
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.engine import Engine
from trtcore._hybrid.accelerate.part import Part
from trtcore._hybrid.accelerate.parts import Parts
from trtcore._hybrid.accelerate.recording import bypassing
from trtcore._spec.report import Report

_LONGEST_PAUSE = 32


class Shortcut:
    """A whole model as one program, which is right while its counts are ordinary and it is as `baseline` has it.

    It spares the launches of the small operators between the parts, which take most of a detector's time.
    """

    def __init__(self, model: torch.nn.Module, engine: Engine, baseline: Baseline) -> None:
        self.engine = engine
        self.calls = 0
        self._model = model
        self._baseline = baseline
        # The next calls that will not be tried, and how many that becomes after another failure.
        self._pause = self._next_pause = 0

    @classmethod
    def of(cls, parts: Parts, whole: Part, args: Sequence[Any], kwargs: dict[str, Any]) -> "Shortcut | None":
        """Compiles the model of the part `whole` for one call. Returns None unless that works and is faster."""
        sample = Sample.of(args, kwargs)
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                naming_errors("compiling"),
                leaving_no_trace(Snapshot(whole.module, global_hooks())) as watch,
            ):
                with trial_run(), bypassing(), watch:
                    has_settled = _settles(whole, sample)
                return cls._if_faster(parts, whole, sample) if has_settled and not watch.written else None
        except (Error, torch.OutOfMemoryError) as error:
            log.info("The model's Python runs in every call: %s", error)
            return None

    @classmethod
    def _if_faster(cls, parts: Parts, whole: Part, sample: Sample) -> "Shortcut | None":
        options = dataclasses.replace(parts.context.options, calibration=None)
        location, baseline = location_of(whole, options), Baseline(whole.module)
        require_plain_calls(whole, [sample], location.device)
        adaptive = Adaptive(PartsContext(options, Report("", ""), parts.context.step), "", options)
        twin, forward = stand_in((whole.module, whole.__wrapped__))
        with Snapshot(twin).undoing() as state, bypassing(), presuming(twin), ignoring_warnings("trtcore: "):
            adaptive.extend(Callee(forward, state.storages(), location), [sample])
        (engine,) = adaptive.engines
        if not engine.is_pure:
            return None
        counts = {part: part.engine_calls for part in parts.by_path.values()}
        ours, theirs = milliseconds(engine, whole.__wrapped__, baseline)
        for part, count in counts.items():
            part.engine_calls = count
        log.info("A call takes %.3f ms as one program, and %.3f ms in parts", ours, theirs)
        return cls(whole.module, engine, baseline) if ours <= theirs else None

    def answer(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Returns a list of the call's result, which is empty if the model's Python has to give it."""
        model = self._model
        if model._forward_hooks or model._forward_pre_hooks or torch.is_autocast_enabled(self.engine.device.type):
            return []
        if (taken := self.engine.taking(args, kwargs)) is None:
            return []
        if self._pause:
            self._pause -= 1
            return []
        if self._baseline.check() is not Verdict.SAME:
            return []
        try:
            result = self.engine.run(*taken)
        except InputError:
            # Such calls come in runs, as the frames of an empty scene do, and each would be made twice.
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)
            return []
        self.calls, self._next_pause = self.calls + 1, 0
        return [result]


def _settles(whole: Part, sample: Sample) -> bool:
    """Calls a model twice, and returns whether the second call left it as the first did, with its caches filled."""
    for _ in range(2):
        before, (args, kwargs) = snapshot_of(whole.module), sample.call(sample.filled())
        whole.__wrapped__(*args, **kwargs)
    # A list may have been made anew of the same items.
    return before.unchanged() and all(isinstance(each, list | tuple) for each in before.assigned().values())
