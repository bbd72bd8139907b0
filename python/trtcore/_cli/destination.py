"""Checks the file that a command is to write, before the command starts its long work."""

import argparse
import contextlib
import os
import stat
import sys
from collections.abc import Sequence

from trtcore._base.atomic import is_stream
from trtcore._base.errors import InputError
from trtcore._base.originals import require_not_original
from trtcore._cli import arrays

_STDOUT = 1


def files_to_write(given: argparse.Namespace) -> list[str]:
    """Returns the paths in the flags that name files to write."""
    return [path for name in given.writes if (path := getattr(given, name)) is not None]


def require_writable(given: argparse.Namespace, suffixes: Sequence[str] = ()) -> None:
    """Raises InputError if an output cannot be written, or would overwrite another or one of the command's inputs.

    It is called again after an ONNX model has been read, since only then are its external data files known.
    """
    paths = files_to_write(given)
    for path in paths:
        _require_writable(path, given, suffixes)
        if not is_stream(path) and list(map(os.path.realpath, paths)).count(os.path.realpath(path)) > 1:
            raise InputError(f"two flags name '{path}' as the file to write")


def _require_writable(path: str, given: argparse.Namespace, suffixes: Sequence[str]) -> None:
    real = os.path.realpath(path)
    if os.path.isdir(real) or not os.path.basename(path):
        raise InputError(f"'{path}' is a folder; name a file to write")
    if suffixes and not path.lower().endswith(tuple(suffixes)):
        raise InputError(f"the name '{path}' must end in one of {', '.join(suffixes)}")
    if not is_stream(path):
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise InputError(f"cannot write '{path}': there is no folder '{folder}'")
        if not os.access(folder, os.W_OK):
            raise InputError(f"cannot write '{path}': there is no permission to write in '{folder}'")
    read = {arrays.split(word)[1]: "an input file" for word in given.inputs}
    read |= {source: "an input file" for _, source in given.load_inputs}
    for source, what in (read | {given.model or given.onnx or given.load_engine: "the model itself"}).items():
        if os.path.exists(real) and os.path.exists(source) and os.path.samefile(real, source):
            raise InputError(f"'{path}' is {what}; name another file to write")
    require_not_original(path)


def printing_elsewhere(paths: Sequence[str]) -> contextlib.AbstractContextManager[object]:
    """Returns a context that sends printed text to stderr if a file to write is the standard output."""
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.fstat(_STDOUT)
            if os.path.samestat(os.stat(path), status) and not stat.S_ISCHR(status.st_mode):
                return contextlib.redirect_stdout(sys.stderr)
    return contextlib.nullcontext()
