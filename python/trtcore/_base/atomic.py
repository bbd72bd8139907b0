"""Writes a file so that readers see all of it, or the file that was there before."""

import contextlib
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trtcore._base.originals import require_not_original

_MOST_LINKS = 40


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file to write, which replaces `path` when the block ends without an error.

    With `durable`, it waits until the data is on the disk. A pipe, a device or an open descriptor is never replaced; it
    receives the bytes once they are complete.
    """
    require_not_original(path)
    try:
        with _written_into(path) if is_stream(path) else _swapped(Path(os.path.realpath(path)), durable) as file:
            yield file
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Says whether the path names an open descriptor, or something other than a regular file."""
    if _descriptor(path) is not None:
        return True
    for name in (path, os.path.realpath(path)):  # They differ for "missing/../name".
        with contextlib.suppress(FileNotFoundError):
            return not stat.S_ISREG(os.stat(name).st_mode)
    return False


def _descriptor(path: str | os.PathLike[str]) -> int | None:
    """Returns the file descriptor that a path such as /dev/stdout leads to, or None for any other path."""
    name = os.fspath(path)
    for _ in range(_MOST_LINKS):
        folder, last = os.path.split(name)
        if last.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return None


@contextlib.contextmanager
def _swapped(target: Path, durable: bool) -> Iterator[BinaryIO]:
    partial = target.parent / f".trtcore-{secrets.token_hex(8)}.partial"
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def _written_into(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    # Writers seek and read back what they wrote, which a stream does not allow.
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        # Opening a descriptor's file again would lose the descriptor's position in it.
        if (descriptor := _descriptor(path)) is not None and sys.stdout is not None:
            sys.stdout.flush()
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            shutil.copyfileobj(file, stream)
