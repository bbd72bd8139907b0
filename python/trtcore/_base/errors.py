"""The public errors, and how they and warnings come back from C++."""

import contextlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch


class Error(RuntimeError):
    """The base of every error that trtcore raises."""

    __module__ = "trtcore"


class InputError(Error, ValueError):
    """A call, or an argument to `compile`, does not fit."""

    __module__ = "trtcore"


class UnsupportedError(Error):
    """The model does something that cannot be compiled as asked."""

    __module__ = "trtcore"


class BuildError(Error):
    """TensorRT is missing, or failed to build an engine."""

    __module__ = "trtcore"


class AccuracyError(Error):
    """The compiled module disagrees with the original. `diagnosis` says where, if that was found."""

    __module__ = "trtcore"

    diagnosis: Any = None
    # The flat tensors of the call that failed.
    inputs: Any = None


class LoadError(Error):
    """An engine or a file cannot be loaded on this machine."""

    __module__ = "trtcore"


_TAG = re.compile(r"\[trtcore\.(\w+)\] (.*)", re.DOTALL)
_CLASSES: dict[str, type[BaseException]] = {
    "Error": Error,
    **{error.__name__: error for error in Error.__subclasses__()},
    "OutOfMemoryError": torch.OutOfMemoryError,
    "KeyboardInterrupt": KeyboardInterrupt,
}
_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))


def restored(error: RuntimeError) -> BaseException:
    """The exception that a tagged message from C++ stands for; `error` itself if it has no tag."""
    tagged = _TAG.search(str(error))
    if tagged is None:
        return error
    kind, message = tagged.groups()
    return _CLASSES[kind](message) if kind in _CLASSES else Error(f"{kind}: {message}")


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Gives errors from C++ their class back."""
    try:
        yield
    except RuntimeError as error:
        original = restored(error)
        if original is error:
            raise
        raise original from None


@contextlib.contextmanager
def naming_errors(work: str) -> Iterator[None]:
    """Like `restoring`, and turns a failure that trtcore did not foresee into a BuildError that says what to try."""
    try:
        with restoring():
            yield
    except (Error, Warning, OSError, MemoryError, ImportError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BuildError(
            f"trtcore failed while {work}: {first_line(error)}. Please report this with its traceback. Until it is "
            "mended, name the module at fault in run_in_torch, or compile the model's submodules."
        ) from error


def first_line(error: BaseException) -> str:
    """The class of an error and the start of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"


def is_library_file(path: str) -> bool:
    """Whether code belongs to trtcore or PyTorch, or was generated, and so is not the user's."""
    return path.startswith((*_LIBRARY_FOLDERS, "<eval_with_key>", contextlib.__file__))


def warn(message: str) -> None:
    """Warns at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"trtcore: {message}", stacklevel=level)


class _InThisThread:
    """The pattern of a warning filter, which matches nothing for other threads or once its time is over."""

    def __init__(self, message: str) -> None:
        self.pattern = message
        self.thread: int | None = threading.get_ident()

    def match(self, text: str) -> Any:
        return threading.get_ident() == self.thread and re.match(self.pattern, text, re.IGNORECASE)


@contextlib.contextmanager
def ignoring_warnings(message: str) -> Iterator[None]:
    """Hides this thread's warnings that match. `catch_warnings` would hide those of all, and undo their filters."""
    pattern = _InThisThread(message)
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread = None
        for each in (filters, warnings.filters):
            with contextlib.suppress(ValueError):
                each.remove(entry)
