"""`Part`, which stands in for one module's `forward` and sends each call to an engine or to the original."""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.accuracy import Bounds, can_show_fault
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.modes import Rehearsing
from trtcore._frontends.pytorch.state.opaque import Interposed
from trtcore._hybrid.accelerate.adaptive import Adaptive
from trtcore._hybrid.accelerate.agreement import agree
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict
from trtcore._hybrid.accelerate.caches import refill_caches
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.context import fallback_for
from trtcore._hybrid.accelerate.engine import Engine, Taken, tensors_in
from trtcore._hybrid.accelerate.methods import keep_out_of_copies
from trtcore._hybrid.accelerate.obstacles import obstacle_to
from trtcore._hybrid.accelerate.recording import CallLog, bypassing, metering, thread
from trtcore._hybrid.accelerate.shortcut import Shortcut
from trtcore._spec.report import Fallback

# The modules inside one that has no engines are recorded in this many of its calls, since each may take another
# branch: many before the first compile, and few while serving. Otherwise, only in calls of a new form or size.
_CALLS_LOOKED_INTO, _CALLS_LOOKED_INTO_LATER = 256, 8
_MOST_TRIALS = 3
_is_compiling, _is_tracing = torch.compiler.is_compiling, internals.is_tracing
_SAME = Verdict.SAME


class Owner(Protocol):
    """What a part needs from the object that holds all the parts."""

    # Whether the parts are the user's own modules, and not a copy's.
    in_place: bool
    # Whether a call has been recorded since the last compile.
    has_news: bool
    # Whether the first compile is over.
    is_started: bool

    def note_miss(self, part: "Part", cause: str) -> None: ...


class Serving(NamedTuple):
    """The engines that a part's calls may use, and what they have baked in. It is replaced as a whole."""

    baseline: Baseline
    engines: tuple[Engine, ...]


class Part(Interposed):
    """A callable that is set as one module's `forward`. The module's class, hooks and attributes stay as they are."""

    name = "forward"

    def __init__(self, owner: Owner, path: str, module: torch.nn.Module) -> None:
        self.owner = owner
        self.path = path
        self.module = module
        self.replaces_attribute = "forward" in vars(module)
        # A plain method is looked up in each call, since the class may be patched or swapped.
        is_plain = isinstance(inspect.getattr_static(type(module), "forward"), types.FunctionType)
        self._replaced = None if is_plain and not self.replaces_attribute else module.forward
        self.serving: Serving | None = None
        self.adaptive: Adaptive | None = None
        self.log = CallLog()
        # Why it stays in Python for good, if it does, and whether the modules inside it then do too.
        self.fallback: Fallback | None = None
        self.keeps_inside = False
        # What may answer some of its calls all the same.
        self.shortcut: Shortcut | None = None
        # The calls that did not compile although others did. They are left to the modules inside it.
        self.refused: list[Sample] = []
        # Whether it has only to pass calls on.
        self.is_idle = False
        # Whether it takes no further engines, so that a miss need not be recorded.
        self.is_full = False
        # Whether its first axis has been seen to depend on data.
        self.open_batch = False
        # Whether its module was not there until the object had been called.
        self.is_late = False
        # The dtypes and devices of its weights when it was last compiled.
        self.weight_kinds: set[tuple[torch.dtype, torch.device]] = set()
        self.engine_calls = self.missed_calls = self._trials = 0
        # The count of engine calls when it was last compiled.
        self.calls_at_compile = 0
        self._methods = keep_out_of_copies(module)
        vars(module)["forward"] = self

    @property
    def __wrapped__(self) -> Any:
        return types.MethodType(type(self.module).forward, self.module) if self._replaced is None else self._replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_bypassed = (_is_compiling() and _tracing.in_this_thread()) or thread.bypassing or _is_tracing()
        if is_bypassed or self.is_idle:
            if not is_bypassed and (shortcut := self.shortcut) is not None:
                for result in shortcut.answer(args, kwargs):
                    self.engine_calls += 1
                    return result
            # Dynamo cannot trace the making of a method.
            if self._replaced is None:
                return type(self.module).forward(self.module, *args, **kwargs)
            return self._replaced(*args, **kwargs)
        if (serving := self.serving) is not None:
            for engine in serving.engines:
                if (taken := engine.taking(args, kwargs)) is not None:
                    return self._serve(serving.baseline, engine, taken, args, kwargs)
        elif self.keeps_inside:
            with bypassing():
                return self.__wrapped__(*args, **kwargs)
        return self._miss("they have new sizes, dtypes or arguments", args, kwargs)

    def _serve(self, baseline: Baseline, engine: Engine, taken: Taken, args: Any, kwargs: Any) -> Any:
        if obstacle := obstacle_to(taken[1], engine.device, baseline):
            return self._pass(obstacle, args, kwargs)
        # The module is checked while the GPU works, where the results can be thrown away if it has changed.
        is_early = engine.is_pure and baseline.verdict is _SAME
        try:
            result = engine.run(*taken) if is_early else None
            if (verdict := baseline.check()) is Verdict.CHANGED and self._tries_caches(baseline):
                verdict = baseline.verdict
            if engine.device not in baseline.devices:
                return self._miss("it has moved to another device", args, kwargs)
            if verdict is _SAME:
                result = result if is_early else engine.run(*taken)
                self.engine_calls += 1
                if taken[0].outgrown and taken[0].may_grow:
                    self.owner.has_news = True
                return result
        except InputError:
            if (verdict := baseline.check()) is _SAME and not self.owner.in_place:
                raise
            # The original gives its own error. A bad index must not reach a kernel, which would end all use of the GPU.
            with bypassing(), Rehearsing() if engine.device.type == "cuda" else contextlib.nullcontext():
                self.missed_calls += 1
                return self.__wrapped__(*args, **kwargs)
        if verdict is Verdict.DOUBTFUL:
            return self._try(baseline, engine, taken, args, kwargs)
        cause = f"its '{baseline.changes[0]}' has changed" if baseline.changes else "it keeps changing"
        return self._miss(cause, args, kwargs, was_covered=True)

    def _tries_caches(self, baseline: Baseline) -> bool:
        """Gets the baseline a new verdict if earlier misses may only have filled caches, and says if it did."""
        if baseline.is_restless or not baseline.may_differ_in_caches_only or (serving := self.serving) is None:
            return False
        refill_caches(self.module, self.__wrapped__, baseline, serving.engines)
        return True

    def _try(self, baseline: Baseline, engine: Engine, taken: Taken, args: Any, kwargs: Any) -> Any:
        """Makes a call both ways, to settle whether a small change to the module matters."""
        got: list[torch.Tensor] = []
        with contextlib.suppress(InputError), bypassing():
            if engine.is_pure:
                got = tensors_in(engine.run(*taken))
        with bypassing():
            result = self.__wrapped__(*args, **kwargs)
        baseline.after_original()
        want, report = tensors_in(result), engine.module.report
        dtypes = [each.dtype for each in (*taken[1], *self.module.parameters())]
        bounds = Bounds.of([*dtypes, torch_dtype(report.precision or "float32")], report.quantize)
        with bypassing():
            agrees = agree(got, want, bounds, lambda: self.__wrapped__(*args, **kwargs))
        self._trials += 1
        if agrees and any(can_show_fault(each.cpu()) for each in want) and baseline.look() is not Verdict.CHANGED:
            baseline.accept()
            self._trials, self.engine_calls = 0, self.engine_calls + 1
            return result
        # One call may be blank, or hold a near-tie.
        if self._trials >= _MOST_TRIALS:
            baseline.reject()
            self._trials = 0
        self.missed_calls += 1
        return result

    def _pass(self, cause: str, args: Any, kwargs: Any) -> Any:
        """Makes a call in PyTorch that no engine could take."""
        if thread.caller is None:
            self.owner.note_miss(self, cause)
        with bypassing():
            return self.__wrapped__(*args, **kwargs)

    def _miss(self, cause: str, args: Any, kwargs: Any, was_covered: bool = False) -> Any:
        """Makes a call in PyTorch, and records it for the next compile."""
        try:
            sample = Sample.of(args, kwargs)
        except UnsupportedError as error:
            self.leave_in_python(error)
            return self.__wrapped__(*args, **kwargs)
        except RuntimeError:  # a nested tensor has no shape
            return self._pass("they have nested tensors", args, kwargs)
        if any(each.shapes == sample.shapes and each.is_like(sample) for each in self.refused):
            return self.__wrapped__(*args, **kwargs)
        if any(each.numel() == 0 or each.layout != torch.strided or each.is_meta for each in sample.tensors):
            return self._pass("they have empty or sparse tensors", args, kwargs)
        if any(torch.is_autocast_enabled(each) for each in {x.device.type for x in sample.tensors}):
            return self._pass("they run under autocast; cast the model instead", args, kwargs)
        if self.is_full or internals.is_transforming():
            return self._pass(cause, args, kwargs)
        if thread.caller is None:
            self.owner.note_miss(self, cause)
        if (serving := self.serving) is not None and not was_covered:
            serving.baseline.before_original()
        result = self._record(sample, lambda: self.__wrapped__(*args, **kwargs))
        if serving is not None:
            serving.baseline.after_original()
        return result

    def _record(self, sample: Sample, call: Callable[[], Any]) -> Any:
        seen, is_new = self.log.add(sample)
        self.owner.has_news = True
        most = _CALLS_LOOKED_INTO_LATER if self.owner.is_started else _CALLS_LOOKED_INTO
        if not is_new and (self.serving is not None or self.log.count > most):
            with bypassing():
                return call()
        outer = thread.caller
        thread.caller, thread.depth = self, thread.depth + 1
        try:
            if seen is None or not is_new:
                return call()
            with metering() as meter:
                self.open_batch |= meter.sizes_from_data > 0
                work, sizes, reads, result = meter.work, meter.sizes_from_data, meter.values_read, call()
                seen.reads = meter.values_read > reads
                seen.work, seen.counts, seen.has_returned = meter.work - work, meter.sizes_from_data > sizes, True
                return result
        finally:
            thread.caller, thread.depth = outer, thread.depth - 1

    def leave_in_python(self, reason: str | Exception, keeps_inside: bool = False) -> None:
        """Drops the part's engines for good. Unless `keeps_inside`, the modules inside it get their own turn."""
        self.fallback = fallback_for(f"{type(self.module).__name__}.forward", self.path, reason)
        self.is_idle, self.keeps_inside = not keeps_inside, keeps_inside
        self.serving = self.adaptive = None

    def remove(self) -> None:
        """Gives the module its own `forward` back. If other code has wrapped this one since, it passes calls on."""
        if self.serving is not None:
            self.serving.baseline.release()
        if self.shortcut is not None:
            self.shortcut.baseline.release()
        self.shortcut = None
        self.is_idle, self.serving, self.adaptive, self.log = True, None, None, CallLog()
        for method in self._methods:
            method.remove()
        self.withdraw(vars(self.module))

    def __getattr__(self, name: str) -> Any:
        """Returns an attribute of the original `forward`, for the libraries that inspect it."""
        if name in ("__wrapped__", "__deepcopy__", "_replaced"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
