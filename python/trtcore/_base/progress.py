"""Reports what a compilation is doing: always to `logging`, and to the terminal if there is one."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

log = logging.getLogger("trtcore")
log.addHandler(logging.NullHandler())

Step = Callable[[str], None]


@contextlib.contextmanager
def progress(wanted: bool) -> Iterator[Step]:
    """Yields a function that announces the next step. The display in the terminal erases itself at the end."""
    if not (wanted and sys.stderr is not None and sys.stderr.isatty()):
        yield log.info
        return
    columns = SpinnerColumn(), TextColumn("trtcore: {task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task("Starting", total=None)

        def step(description: str) -> None:
            log.info(description)
            display.update(task, description=description, refresh=True)

        yield step


@contextlib.contextmanager
def _at_level(level: int, loggers: list[logging.Logger]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for logger in loggers:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield


def silenced(*names: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the loggers of these names log only critical messages."""
    return _at_level(logging.CRITICAL, [logging.getLogger(name) for name in names])


@contextlib.contextmanager
def verbose(wanted: bool) -> Iterator[None]:
    """Prints trtcore's whole log to stderr within the block, if `wanted`."""
    with contextlib.ExitStack() as undo:
        if wanted:
            log.addHandler(handler := logging.StreamHandler())
            undo.callback(log.removeHandler, handler)
            undo.enter_context(_at_level(logging.DEBUG, [log]))
        yield
