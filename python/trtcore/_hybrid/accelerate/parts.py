"""`Parts`, which finds the modules inside an object and compiles them from the outside in."""

import contextlib
import copy
import fnmatch
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trtcore._base.errors import BuildError, LoadError, UnsupportedError, ignoring_warnings, naming_errors, warn
from trtcore._frontends.pytorch.capture.selection import Selection
from trtcore._frontends.pytorch.state.opaque import Opaque
from trtcore._frontends.pytorch.work import warn_of_work_outside
from trtcore._hybrid.accelerate.adaptive import MOST_COMPILES, Built
from trtcore._hybrid.accelerate.baseline import Verdict
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.compiling import SELECTIONS, MisplacedError, SlowerError, renew
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.finding import Inventory, listen
from trtcore._hybrid.accelerate.generating import GeneratingPart, generates
from trtcore._hybrid.accelerate.part import Part
from trtcore._hybrid.accelerate.recording import CallLog, Seen, bypassing, thread
from trtcore._hybrid.accelerate.shortening import shortcut_for
from trtcore._spec.report import Report

_MISSES_BEFORE_WARNING = 2
_MOST_REFUSED = 16
_MANY_ENGINES = 8


class Parts(Opaque):
    """All the parts of one object: a `Part` in each of its modules that has weights. It changes `target` in place."""

    def __init__(self, target: Any, context: PartsContext) -> None:
        self.target = target
        self.context = context
        self.in_place = context.in_place
        self.by_path: dict[str, Part] = {}
        # Beside its part, a model of transformers has one of these for its `generate`.
        self.generating: dict[Part, GeneratingPart] = {}
        # What to do with the part at each of these paths once its module exists.
        self.awaited: dict[str, Callable[[Part], None]] = {}
        # Held while parts are added, compiled or removed.
        self.lock = threading.RLock()
        # Whether calls in PyTorch count as missed yet, and whether one has been recorded since the last compile.
        self.is_started = self.has_news = False
        # The recorded arithmetic: all of it, and that of the calls which engines take.
        self.work = self.work_in_engines = 0
        # Why nothing may have been compiled, if no part says so.
        self.last_cause = "none of the object's modules with weights was called"
        self._misses: dict[Part, int] | None = {}
        self._met = weakref.WeakSet[torch.nn.Module]()
        self.inventory = Inventory()
        self.find(is_first=True)

    def find(self, is_first: bool = False) -> None:
        """Puts a part into each module that the object holds now and did not before."""
        with self.lock:
            self.inventory = Inventory.of(self.target)
            present = set(map(id, self.inventory.modules.values()))
            for path, part in list(self.by_path.items()):
                if id(part.module) not in present:
                    self._retire(self.by_path.pop(path))
            held = {id(part.module) for part in self.by_path.values()}
            for path, module in self.inventory.modules.items():
                other = vars(module).get("forward")
                if id(module) in held or not _has_weights(module) or (isinstance(other, Part) and not is_first):
                    continue
                if isinstance(other, Part):
                    other.remove()
                held.add(id(module))
                self._add(path, module).is_late = not is_first

    def _add(self, path: str, module: torch.nn.Module) -> Part:
        if path in self.by_path:
            self._retire(self.by_path[path])
        part = self.by_path[path] = Part(self, path, module)
        patterns = (each for each in self.context.options.run_in_torch if isinstance(each, str))
        if any(fnmatch.fnmatch(path, each) for each in patterns):
            part.leave_in_python("run_in_torch names it", keeps_inside=True)
        elif self.in_place and generates(module):
            self.generating[part] = GeneratingPart(self, path, module)
        return part

    def _retire(self, part: Part) -> None:
        retired: list[Any] = [part, self.generating.pop(part, None)]
        for each in filter(None, retired):
            each.remove()
            self.context.report.engine_calls += each.engine_calls
            self.context.report.missed_calls += each.missed_calls

    def part_at(self, path: str) -> Part | None:
        """Returns the part of the module at a path, which may be known by another."""
        module = self.inventory.modules.get(path)
        return next((each for each in self.by_path.values() if each.module is module), None)

    def look_out(self, wanted: bool) -> None:
        """Starts or stops looking for new modules whenever an unknown one is called."""
        listen(self._meet, wanted or bool(self.awaited))

    def _meet(self, module: torch.nn.Module) -> None:
        if thread.bypassing or isinstance(vars(module).get("forward"), Part) or not _has_weights(module):
            return
        if type(module).__hash__ is None or module in self._met or not self.lock.acquire(blocking=False):
            return
        try:
            self._met.update(each for each in module.modules() if type(each).__hash__ is not None)
            self.find()
            for path in list(self.awaited):
                if (part := self.part_at(path)) is not None:
                    self.awaited.pop(path)(part)
            if self.is_started and not self.awaited:
                self.look_out(False)
        finally:
            self.lock.release()

    def note_miss(self, part: Part, cause: str) -> None:
        if not self.is_started:
            self.last_cause = f"calls ran in PyTorch, since {cause}"
            return
        part.missed_calls += 1
        if self.in_place and (misses := self._misses) is not None:
            misses[part] = misses.get(part, 0) + 1
            if misses[part] >= _MISSES_BEFORE_WARNING:
                self._misses = None
                warn(
                    f"calls of '{part.path or type(part.module).__name__}' run in PyTorch, since {cause}. "
                    "handle.update() compiles for the calls and the weights that have been seen."
                )

    def compile(self, every_part: bool) -> None:
        """Compiles for the recorded calls. With `every_part`, it also renews the parts that have recorded none."""
        with self.lock, _compiling():
            paths = list(self.inventory.modules)
            for name in SELECTIONS:
                Selection.of(name, self.context.options, paths)
            for generating in self.generating.values():
                generating.compile(paths)
            logs = {part: part.log for part in self.by_path.values()}
            seen = {part: calls for part, each in logs.items() if (calls := each.seen)}
            waiting = [part for part in logs if part in seen or (every_part and part.serving)]
            # The calls that count are those from outside all parts, and from parts that stay in Python.
            callers: set[Any] = {None, *(part for part in logs if part.is_idle)}
            done: set[tuple[Part, int]] = set()
            self.work += sum(each.work * each.callers[None] for calls in seen.values() for each in calls)
            while waiting:
                opened = {part for part in waiting if part.is_idle}
                for part in waiting:
                    calls = [each for each in seen.get(part, ()) if not callers.isdisjoint(each.callers)]
                    if part.fallback is None and (calls or part.serving) and (part, len(calls)) not in done:
                        done.add((part, len(calls)))
                        opened |= {part} if self._renew(part, paths, calls, logs[part]) else set()
                opened -= callers
                callers |= opened
                waiting = [part for part in seen if any(not opened.isdisjoint(each.callers) for each in seen[part])]
            for part, calls in seen.items():
                for each in calls if part.adaptive else ():
                    if part.adaptive is not None and part.adaptive.takes(each.samples[0]):
                        self.work_in_engines += each.work * sum(n for by, n in each.callers.items() if by in callers)
                part.log = CallLog()
            self._make_room()
            for part in logs:
                if (sample := self._sample_for_shortcut(part, seen.get(part, []))) is not None:
                    self.try_shortcut(part, sample)
            self.is_started, self.has_news, self._misses = True, False, {}

    def _make_room(self) -> None:
        for part, built in self.built():
            if built.engine is not None and (wider := built.engine.with_room()) is not built.engine:
                built.engine, built.report = wider, wider.module.report
                if part.serving is not None and part.adaptive is not None:
                    part.serving = part.serving._replace(engines=part.adaptive.engines)

    def may_gain_by_shortcut(self, part: Part, counts: bool, reads: bool) -> bool:
        """Returns whether one program may be worth compiling for a part whose calls count in data or read values.

        Counting takes many small operators. A branch on a value costs time only if it leaves many engines to call.
        """
        inside = set(part.module.modules())
        engines = sum(each.serving is not None and each.module in inside for each in self.by_path.values())
        return counts or (reads and engines >= _MANY_ENGINES)

    def _sample_for_shortcut(self, part: Part, calls: Sequence[Seen]) -> Sample | None:
        """Returns the call to compile a part's shortcut for, if it has none for its module as it is, and may gain one.

        Only an outermost part gets one, since each failure costs a trace, and only if its calls were all of one size.
        """
        if (shortcut := part.shortcut) is not None:
            engine, is_stale = shortcut.built.engine, shortcut.baseline.look() is not Verdict.SAME
            return engine.example if engine is not None and is_stale else None
        if not part.is_idle or len(calls) != 1 or None not in (only := calls[0]).callers:
            return None
        return only.samples[0] if self.may_gain_by_shortcut(part, only.counts, only.reads) else None

    def try_shortcut(self, part: Part, sample: Sample) -> None:
        """Gives a part that stays in Python one program for calls like `sample`, if that works and is faster."""
        if self.context.explaining:
            return
        with self.lock, _compiling():
            part.shortcut, counts = None, {each: each.engine_calls for each in self.by_path.values()}
            part.shortcut = shortcut_for(part, self.context, list(self.inventory.modules), sample)
            # The calls that time it are not the user's.
            for each, count in counts.items():
                each.engine_calls = count

    def _renew(self, part: Part, paths: Sequence[str], calls: Sequence[Seen], log: CallLog) -> bool:
        """Compiles one part, and returns whether these calls are left to the modules inside it."""
        # The commonest call comes first, and so becomes the example.
        samples: list[Sample] = [x for each in sorted(calls, key=_count, reverse=True) for x in each.samples]
        try:
            if log.is_crowded and part.serving is None:
                raise UnsupportedError("its arguments other than tensors differ from call to call")
            with naming_errors("compiling"):
                renew(part, self.context, paths, samples)
        except (UnsupportedError, BuildError, LoadError) as error:
            if not isinstance(error, UnsupportedError) and not self.in_place:
                raise
            if not self.context.options.fallback and not isinstance(error, SlowerError):
                raise
            if isinstance(error, MisplacedError):
                warn(f"'{part.path or 'the model'}' was not compiled, since {error}")
                self.last_cause = str(error)
                return False
            if not isinstance(error, UnsupportedError):
                warn(f"'{part.path or 'the model'}' stays in PyTorch, since {error}")
            if part.serving is None or part.adaptive is None or not part.adaptive.built:
                part.leave_in_python(error, keeps_inside=isinstance(error, SlowerError))
                return not part.keeps_inside
            # The engines for its other calls stay.
            part.serving = part.serving._replace(engines=part.adaptive.engines)
            part.refused = [*part.refused, *(x for x in samples if not part.adaptive.takes(x))][-_MOST_REFUSED:]
            self.context.leave_in_python(f"some calls of {type(part.module).__name__}.forward", part.path, error)
            return not isinstance(error, SlowerError)
        finally:
            part.is_full = not self.in_place and part.adaptive is not None and part.adaptive.compiles >= MOST_COMPILES
        return False

    def built(self) -> list[tuple[Part, Built]]:
        """Returns each compile whose engine is in use, with its part, in the order in which they were made."""
        parts = [(part, part.adaptive, part.shortcut) for part in list(self.by_path.values())]
        built = [(part, x) for part, own, _ in parts if own for x in own.built]
        built += [(part, shortcut.built) for part, _, shortcut in parts if shortcut]
        return sorted(built, key=lambda pair: pair[1].serial)

    def report(self) -> Report:
        """Returns the report of all parts as they are now."""
        report, generating = copy.deepcopy(self.context.report), list(self.generating.values())
        parts: list[Any] = [*self.by_path.values(), *generating]
        report.fallbacks += [each.fallback for each in parts if each.fallback not in (None, *report.fallbacks)]
        for part, built in self.built():
            report.include(built.report, part.path)
            report.executor = built.report.executor
            report.added_bytes += 0 if built.engine is None else built.engine.working_bytes
        for path, (engines, _) in ((each.path, serving) for each in generating if (serving := each.serving)):
            report.include(engines.report, path)
        report.added_bytes += sum(each.size_bytes or 0 for each in report.engines)
        report.engine_calls += sum(each.engine_calls for each in parts)
        report.missed_calls += sum(each.missed_calls for each in parts)
        report.work_share = self.work_in_engines / self.work if self.work else 0.0
        return report

    def warn_of_work_outside(self) -> None:
        """Warns if much of the recorded work is in no engine, unless the user asked for that or a generator has it."""
        if self.work and not self.context.options.run_in_torch and not self.generating:
            report = self.report()
            for cause in report.fallbacks[:1]:
                warn_of_work_outside(1 - report.work_share, cause)

    def remove(self) -> None:
        """Takes every part out of its module."""
        with self.lock:
            self.awaited.clear()
            self.look_out(False)
            while self.by_path:
                self._retire(self.by_path.popitem()[1])


def _count(seen: Seen) -> int:
    return seen.callers.total()


def _has_weights(module: torch.nn.Module) -> bool:
    is_callable = type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)
    return is_callable and next(itertools.chain(module.parameters(), module.buffers()), None) is not None


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    # The caller warns of a missing GPU once, for all the parts.
    with bypassing(), torch.inference_mode(False), torch.no_grad(), ignoring_warnings("trtcore: there is no GPU"):
        yield
