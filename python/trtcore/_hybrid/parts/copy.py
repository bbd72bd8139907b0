"""`AcceleratedCopy`: a private copy of a model with engines in it, which compiles for each call that they miss."""

import contextlib
import inspect
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcore._base.errors import failed_on_examples
from trtcore._frontends.pytorch.state.snapshot import Snapshot, global_hooks
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._hybrid.accelerate.baseline import Verdict
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.compiling import require_eval
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.parts import Parts
from trtcore._hybrid.accelerate.recording import metering


class AcceleratedCopy:
    """A model that is accelerated as `accelerate` does it, and updated after every call that needs that.

    It changes `model`, which must be a private copy. `entry` is the method to call, or the model itself.
    """

    def __init__(self, context: PartsContext, model: torch.nn.Module, entry: Any) -> None:
        self._model = model
        self._entry = entry
        # The model's Python may have state of its own.
        self._lock = threading.RLock()
        self.parts = Parts(model, context)
        self._whole = self.parts.by_path.get("") if entry is model else None
        if self._whole is not None:
            self._whole.is_idle, self._whole.fallback = True, context.report.fallbacks[0]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock, torch.no_grad():
            result = self._entry(*args, **kwargs)
            if self.parts.has_news:
                self.parts.compile(every_part=False)
            return result

    def prepare(self, calls: Sequence[tuple[list[Any], dict[str, Any]]], callbacks: Sequence[Any]) -> None:
        """Compiles the parts that these calls reach, and leaves no trace of them in the model or in `callbacks`."""
        require_eval("", self._model)
        work = 0
        with trial_run(), leaving_no_trace(Snapshot(self._model, [*callbacks, *global_hooks()])) as watch, watch:
            for args, kwargs in calls:
                try:
                    with metering() as meter:
                        self._entry(*args, **kwargs)
                    work += meter.work
                except Exception as error:
                    is_training = getattr(self._model, "training", False)
                    hint = " It is in training mode; call `.eval()` on it first." * is_training
                    raise failed_on_examples(error, Sample.of(args, kwargs).tensors, hint) from error
        self.parts.compile(every_part=False)
        # The parts have not recorded what the model does between them.
        self.parts.work = max(self.parts.work, work)
        if self._whole is None or len(calls) != 1:
            return
        if self.parts.may_gain_by_shortcut(self._whole, meter.sizes_from_data > 0, meter.values_read > 0):
            self.parts.try_shortcut(self._whole, Sample.of(*calls[0]))

    def has_attribute(self, name: str) -> bool:
        """Returns whether the model has such an attribute, other than a method, which would bypass the lock."""
        return name != "forward" and hasattr(self._model, name) and not inspect.ismethod(getattr(self._model, name))

    @contextlib.contextmanager
    def changing(self) -> Iterator[torch.nn.Module]:
        """Yields the model between two calls. A part whose weights or attributes change is compiled again."""
        with self._lock:
            try:
                yield self._model
            finally:
                for part in self.parts.by_path.values():
                    if part.serving is not None and part.serving.baseline.check() is not Verdict.SAME:
                        part.serving, part.adaptive, part.is_full = None, None, False
