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


def require_writable(given: argparse.Namespace, suffixes: Sequence[str] = ()) -> None:
    """Raises InputError if the output cannot be written, or would overwrite one of the command's inputs.

    It is called again after an ONNX model has been read, since only then are its external data files known.
    """
    if (path := given.output) is None:
        return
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
    for source, what in (read | {given.model or given.onnx: "the model itself"}).items():
        if os.path.exists(real) and os.path.exists(source) and os.path.samefile(real, source):
            raise InputError(f"'{path}' is {what}; name another file to write")
    require_not_original(path)


def printing_elsewhere(path: str | None) -> contextlib.AbstractContextManager[object]:
    """Returns a context that sends printed text to stderr if the file to write is the standard output."""
    with contextlib.suppress(OSError):
        status = os.fstat(_STDOUT)
        if path and os.path.samestat(os.stat(path), status) and not stat.S_ISCHR(status.st_mode):
            return contextlib.redirect_stdout(sys.stderr)
    return contextlib.nullcontext()
