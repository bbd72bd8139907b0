"""Keeps trtcore's cache in the files of --timingCacheFile and --runtimeCacheFile, each a zip archive of its entries."""

import argparse
import contextlib
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from trtcore._base.atomic import replacing
from trtcore._base.errors import warn

# Tells these files from those of trtexec, and from any other archive.
_MARK = b"trtcore cache"


@contextlib.contextmanager
def cache_files(given: argparse.Namespace) -> Iterator[None]:
    """Sets `given.cache` to a folder with the files' entries, and writes the files again after the block.

    Engines are left out, as they are of trtexec's files.
    """
    paths = [] if given.no_cache else list(filter(None, (given.timing_cache_file, given.runtime_cache_file)))
    if not paths:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="trtcore-") as given.cache:
        ours = [path for path in paths if _unpacked(path, given.cache)]
        yield
        for path in ours:
            with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
                archive.comment = _MARK
                for entry in sorted(Path(given.cache).iterdir()):
                    if entry.is_file() and entry.suffix != ".engine":
                        archive.write(entry, entry.name)


def _unpacked(path: str, folder: str) -> bool:
    """Unpacks a file if there is one, and returns whether it may be written."""
    if not os.path.exists(path) or os.path.getsize(path) == 0:
        return True
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == _MARK:
            archive.extractall(folder)
            return True
    warn(f"'{path}' is not a whole cache of trtcore's, so it is neither used nor changed. Delete it, or name another.")
    return False
