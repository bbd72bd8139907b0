"""Writes a file so that readers see all of it, or the file that was there before."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` at the end. `durable` waits until it is on the disk."""
    target = Path(os.path.realpath(path))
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
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
