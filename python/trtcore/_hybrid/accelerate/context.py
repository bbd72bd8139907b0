"""`PartsContext`, which holds what all the parts of one model share while they are compiled."""

import dataclasses
import traceback

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trtcore._base.errors import is_library_file, warn
from trtcore._base.progress import Step, log
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._runtime.module import CompiledModule
from trtcore._spec.options import Options
from trtcore._spec.report import Fallback, Report


@dataclasses.dataclass
class PartsContext:
    """The options and the report that all parts of one model share.

    With `explaining`, nothing is built. With `in_place`, the parts are the user's own modules, whose weights may change
    and whose sizes are known only from calls.
    """

    options: Options
    report: Report
    step: Step = log.info
    explaining: bool = False
    in_place: bool = False
    # The compiled modules whose engines `report` lists.
    modules: list[CompiledModule] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.tally = Tally(self.options)
        self.report.precision = self.options.precision_name
        self.report.quantize = self.options.quantize
        if self.options.calibration:
            warn("calibration has no effect on a model that is compiled in parts; each uses the calls that it gets")

    def leave_in_python(self, name: str, path: str, reason: str | Exception) -> None:
        """Adds a fallback to the report, for code that stays in Python."""
        if (fallback := fallback_for(name, path, reason)) not in self.report.fallbacks:
            self.report.fallbacks.append(fallback)


def fallback_for(name: str, path: str, reason: str | Exception) -> Fallback:
    """Logs and returns the report's entry for code that stays in Python."""
    fallback = Fallback(name, _summary(reason), path, _source(reason))
    log.info("%s", fallback)
    return fallback


def _summary(reason: str | Exception) -> str:
    if isinstance(getattr(reason, "__cause__", None), GuardOnDataDependentSymNode):
        return "torch.export cannot capture Python that branches on a data-dependent value or size"
    return str(reason).splitlines()[0]


def _source(reason: str | Exception) -> str:
    """Returns the line of the user's code at which a capture failed."""
    cause = getattr(reason, "__cause__", None)
    frames = traceback.extract_tb(cause.__traceback__) if cause is not None else traceback.StackSummary()
    lines = [f"{frame.filename}:{frame.lineno}" for frame in frames if not is_library_file(frame.filename)]
    return lines[-1] if lines else ""
