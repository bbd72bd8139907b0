"""The public errors, and helpers that raise errors and warnings in the form that a user should see."""

import contextlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch


class Error(RuntimeError):
    """The base class of all of trtcore's errors."""

    __module__ = "trtcore"


class InputError(Error, ValueError):
    """Raised when an input of a compiled module, or an argument to one of trtcore's functions, does not fit.

    A module that has raised it still works afterwards.
    """

    __module__ = "trtcore"


class UnsupportedError(Error):
    """Raised when the model cannot be compiled or saved as you asked."""

    __module__ = "trtcore"


class BuildError(Error):
    """Raised when TensorRT is missing or cannot build an engine, or when compiling fails for an unforeseen reason."""

    __module__ = "trtcore"


class AccuracyError(Error):
    """Raised when a compiled module's results differ from the model's by more than rounding explains.

    It comes from verification, or from an engine's check at first use. `diagnosis` is the `Diagnosis` that names the
    operator at fault, or None if none was found.
    """

    __module__ = "trtcore"

    diagnosis: Any = None
    # The input tensors of the call that failed, as a flat list.
    inputs: Any = None


class LoadError(Error):
    """Raised when a saved file is damaged, or when it or one of its engines cannot be loaded on this machine."""

    __module__ = "trtcore"


_TAG = re.compile(r"\[trtcore\.(\w+)\] (.*)", re.DOTALL)
_CLASSES: dict[str, type[BaseException]] = {
    "Error": Error,
    **{error.__name__: error for error in Error.__subclasses__()},
    "OutOfMemoryError": torch.OutOfMemoryError,
    "KeyboardInterrupt": KeyboardInterrupt,
}
_LIBRARY_FOLDERS = tuple(os.path.dirname(each) + os.sep for each in (os.path.dirname(__file__), torch.__file__))


def restored(error: RuntimeError) -> BaseException:
    """Returns the exception that an error from C++ stands for, or `error` itself if its message has no tag.

    A tag such as "[trtcore.InputError]" names the class.
    """
    tagged = _TAG.search(str(error))
    if tagged is None:
        return error
    kind, message = tagged.groups()
    return _CLASSES[kind](message) if kind in _CLASSES else Error(f"{kind}: {message}")


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Raises errors from C++ within the block again, as the classes that their tags name."""
    try:
        yield
    except RuntimeError as error:
        original = restored(error)
        if original is error:
            raise
        raise original from None


@contextlib.contextmanager
def naming_errors(work: str) -> Iterator[None]:
    """Restores errors from C++, and turns an unforeseen failure into a BuildError that says what to try.

    `work` names the activity in the message, as in "compiling".
    """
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
    """Returns the name of an error's class and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"


def failed_on_examples(error: Exception, tensors: Iterable[torch.Tensor], hint: str = "") -> InputError:
    """Returns the error to raise when the model itself, run in PyTorch, refuses its example inputs."""
    shapes = [tuple(each.shape) for each in tensors]
    return InputError(f"the model itself fails on the example inputs, of shapes {shapes}: {first_line(error)}.{hint}")


def is_library_file(path: str) -> bool:
    """Says whether a source file belongs to trtcore or PyTorch, or was generated, and so is not the user's."""
    return path.startswith((*_LIBRARY_FOLDERS, "<eval_with_key>", contextlib.__file__))


def warn(message: str) -> None:
    """Issues a warning that points at the user's own line of code."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"trtcore: {message}", stacklevel=level)


class _InThisThread:
    """A message pattern for a warning filter, which matches only in the thread that made it.

    Setting `thread` to None turns it off.
    """

    def __init__(self, message: str) -> None:
        self.pattern = message
        self.thread: int | None = threading.get_ident()

    def match(self, text: str) -> Any:
        return threading.get_ident() == self.thread and re.match(self.pattern, text, re.IGNORECASE)


@contextlib.contextmanager
def ignoring_warnings(message: str) -> Iterator[None]:
    """Hides the calling thread's warnings that match `message`.

    `warnings.catch_warnings` would hide those of other threads too, and undo their filters.
    """
    pattern = _InThisThread(message)
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread = None
        current: Any = warnings.filters
        for each in (filters, current):
            with contextlib.suppress(ValueError):
                each.remove(entry)
