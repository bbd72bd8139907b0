"""Tells what a file that a user names holds."""

import os

from trtcore._errors import InputError

_LFS_POINTER = b"version https://git-lfs"


def start_of(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(64)
    except OSError:
        return b""


def require_model_file(path: str | os.PathLike[str], what: str = "model file") -> None:
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise InputError(f"'{name}' is a folder, not a {what}" if os.path.isdir(name) else f"there is no {what} '{name}'")
    if not os.access(name, os.R_OK):
        raise InputError(f"there is no permission to read the {what} '{name}'")
    if os.path.getsize(name) == 0:
        raise InputError(f"the {what} '{name}' is empty")
    if start_of(name).startswith(_LFS_POINTER):
        raise InputError(f"'{name}' is a Git LFS pointer, not the {what} itself; fetch it with 'git lfs pull'")
