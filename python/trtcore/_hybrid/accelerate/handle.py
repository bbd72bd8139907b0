"""`Handle`, the result of `accelerate`, and the function itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trtcore._base.cache import CacheOption
from trtcore._base.errors import InputError, warn
from trtcore._base.progress import log, progress
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._engines import tensorrt as _tensorrt
from trtcore._files.archive import Reader, Writer
from trtcore._files.saving import Loader
from trtcore._frontends.pytorch.state.opaque import Opaque
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.parts import Parts
from trtcore._hybrid.accelerate.shipping import attach, saved_options, write_parts
from trtcore._spec.options import Location, Options, locate
from trtcore._spec.report import Report


class Handle(Opaque):
    """The control over an object that `trtcore.accelerate`, or `trtcore.load` with `into`, has sped up.

    You go on calling the object itself, which keeps its engines even if you drop the handle.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._is_restored = False

    @property
    def report(self) -> Report:
        """The report of what is in engines now, with the counts of the calls so far."""
        return self._parts.report()

    def update(self, run: Callable[[], Any] | None = None) -> "Handle":
        """Compiles for the calls that were missed, and for the weights and attributes as they are now.

        `run` makes further calls first, as in `accelerate`. Other threads may call the object meanwhile. Returns the
        handle.
        """
        if self._is_restored:
            raise InputError("this handle has been restored; call trtcore.accelerate again")
        parts, context = self._parts, self._parts.context
        is_first = not parts.is_started
        parts.find()
        if run is not None:
            with _recording(parts):
                _require_run(run)()
        with progress(context.options.progress) as context.step:
            parts.compile(every_part=True)
        context.step = log.info
        parts.look_out(False)
        if is_first:
            self._warn_of_outcome()
        return self

    def restore(self) -> None:
        """Takes the engines out, and leaves the object as it would be had it never been accelerated."""
        self._is_restored = True
        self._parts.remove()

    def _warn_of_outcome(self) -> None:
        context, report = self._parts.context, self.report
        context.tally.warn(but=list(self._parts.inventory.modules))
        if report.engines:
            warn_of_reference_executor(context.options, Location(torch.device("cpu"), report.executor))
            self._parts.warn_of_work_outside()
        else:
            cause = report.fallbacks[0] if report.fallbacks else self._parts.last_cause
            warn(f"no module was compiled, so it all runs in PyTorch: {cause}")

    def _write(self, writer: Writer, portable: bool) -> dict[str, Any]:
        if self._is_restored:
            raise InputError("this handle has been restored, and has no engines to save")
        return write_parts(self._parts, writer, portable)

    def __repr__(self) -> str:
        return f"Handle({str(self.report).splitlines()[0]})"


def parts_in(target: Any, options: Options) -> Parts:
    """Puts a part into each module of the user's own object."""
    if isinstance(target, str | bytes | int | float | type | torch.Tensor | None):
        raise InputError(f"the object must be a module or hold modules, as a pipeline does, and not be {target!r:.60}")
    report = Report(locate(options.device, options.executor).executor, _tensorrt.find().name)
    return Parts(target, PartsContext(options, report, in_place=True))


def accelerate(target: Any, run: Callable[[], Any] | None, options: Options) -> Handle:
    for name, default in (("device", None), ("dims", None), ("cast_inputs", False)):
        if getattr(options, name) != default:
            raise InputError(f"accelerate takes no {name}, since each module keeps its own device and arguments")
    handle = Handle(parts := parts_in(target, options))
    if run is None:
        parts.look_out(True)
        return handle
    try:
        return handle.update(run)
    except BaseException:
        handle.restore()
        raise


def load_into(target: Any, reader: Reader, loader: Loader, executor: str, cache: CacheOption) -> Handle:
    """Attaches the engines in an archive to an object, which is left as it was if that fails."""
    handle = Handle(parts := parts_in(target, saved_options(reader.manifest, executor=executor, cache=cache)))
    try:
        attach(parts, reader, loader)
    except BaseException:
        handle.restore()
        raise
    return handle


def _require_run(run: Any) -> Callable[[], Any]:
    if not callable(run) or isinstance(run, torch.nn.Module):
        raise InputError(
            f"run must be a function that calls the object, such as lambda: model(x), not {type(run).__name__}"
        )
    return run


@contextlib.contextmanager
def _recording(parts: Parts) -> Iterator[None]:
    """Looks out for new modules, and counts no call as missed, within the block."""
    was_started, parts.is_started = parts.is_started, False
    parts.look_out(True)
    try:
        yield
    finally:
        parts.is_started = was_started
        parts.look_out(not was_started)
