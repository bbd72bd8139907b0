"""A stand-in for `torch_tensorrt.logging`. Its levels print trtcore's log, or hide trtcore's warnings."""

import contextlib
import enum
import functools
import logging
from collections.abc import Iterator

from trtcore._base import progress
from trtcore._base.errors import ignoring_warnings
from trtcore.compat._rules import stand_ins

__all__ = [
    "Level",
    "debug",
    "errors",
    "get_is_colored_output_on",
    "get_logging_prefix",
    "get_reportable_log_level",
    "graphs",
    "info",
    "internal_errors",
    "log",
    "set_level",
    "set_reportable_log_level",
    "warnings",
]
__getattr__ = stand_ins("logging.")


class Level(enum.IntEnum):
    """The levels of the log, with the values of Python's."""

    InternalError = logging.CRITICAL
    Error = logging.ERROR
    Warning = logging.WARNING
    Info = logging.INFO
    Debug = logging.DEBUG
    Graph = logging.DEBUG - 1


_level = Level.Warning
# Undoes what the current level has changed.
_undo = contextlib.ExitStack()


def get_reportable_log_level() -> Level:
    return _level


def set_reportable_log_level(level: int) -> None:
    """Prints the log from `Info` down, and hides the calling thread's warnings from `Error` up."""
    global _level
    _undo.close()
    _level = next((each for each in Level if each <= level), Level.Graph)
    if _level >= Level.Error:
        _undo.enter_context(ignoring_warnings("trtcore: "))
    elif _level <= Level.Info:
        _undo.enter_context(progress.verbose(True))
        progress.log.setLevel(_level)


def set_level(level: int, logger: logging.Logger | None = None) -> None:
    """Sets one of Python's levels, for trtcore or else for `logger`."""
    set_reportable_log_level(level) if logger is None else logger.setLevel(level)


def log(level: Level, msg: str) -> None:
    progress.log.log(level, "%s", msg)


def get_logging_prefix() -> str:
    return ""


def get_is_colored_output_on() -> bool:
    return False


@contextlib.contextmanager
def _at(level: Level) -> Iterator[None]:
    earlier = _level
    set_reportable_log_level(level)
    try:
        yield
    finally:
        set_reportable_log_level(earlier)


internal_errors, errors, warnings, info, debug, graphs = (functools.partial(_at, each) for each in Level)
