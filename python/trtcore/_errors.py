"""The public errors, and how they and warnings come back from C++."""

import contextlib
import os
import re
import sys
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


def is_library_file(path: str) -> bool:
    """Whether code belongs to trtcore or PyTorch, or was generated, and so is not the user's."""
    return path.startswith((*_LIBRARY_FOLDERS, "<eval_with_key>", contextlib.__file__))


def warn(message: str) -> None:
    """Warns at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"trtcore: {message}", stacklevel=level)
