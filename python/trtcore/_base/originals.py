"""The model files that this process has read, which no save may overwrite: nothing compiled gives them back."""

import contextlib
import os

from trtcore._base.errors import InputError

# What each file is, by its identity, which no link or spelling changes.
_originals: dict[tuple[int, ...], str] = {}


def _identity(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """With the time of the last write, since a file system gives the number of a deleted file to another."""
    status = os.stat(os.path.realpath(path))
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def protect(path: str | os.PathLike[str], what: str) -> None:
    _originals[_identity(path)] = f"the {what} '{os.fspath(path)}'"


def require_not_original(path: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):
        if original := _originals.get(_identity(path)):
            raise InputError(f"writing '{os.fspath(path)}' would destroy {original}; name another file to write")
