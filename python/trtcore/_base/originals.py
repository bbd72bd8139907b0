"""Remembers the model files that this process has read, so that no save overwrites one.

The original model cannot be recovered from a compiled file.
"""

import contextlib
import os

from trtcore._base.errors import InputError

# A description of each protected file, by its identity, which is the same through any link or spelling of its path.
_originals: dict[tuple[int, ...], str] = {}


def _identity(path: str | os.PathLike[str]) -> tuple[int, ...]:
    """Returns a key that identifies a file.

    It includes the size and the time of the last write, because a file system reuses the inodes of deleted files.
    """
    status = os.stat(os.path.realpath(path))
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def protect(path: str | os.PathLike[str], what: str) -> None:
    """Marks a file as one that no save may overwrite. `what` names it in the error."""
    _originals[_identity(path)] = f"the {what} '{os.fspath(path)}'"


def require_not_original(path: str | os.PathLike[str]) -> None:
    with contextlib.suppress(OSError):
        if original := _originals.get(_identity(path)):
            raise InputError(f"writing '{os.fspath(path)}' would destroy {original}; name another file to write")
