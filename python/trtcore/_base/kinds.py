"""Recognises what kind of model a file holds, and explains why a file cannot be read."""

import contextlib
import enum
import os
import zipfile

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.originals import protect

_LFS_POINTER = b"version https://git-lfs"
# Every exporter writes the field `ir_version` first.
_ONNX_START = b"\x08"
# A plain plan has this mark after its first byte, which differs between TensorRT releases.
_ENGINE_MARK = b"trt"


class Kind(enum.Enum):
    """The kinds of file that trtcore reads. The values are their names in messages."""

    ONNX = "ONNX"
    PROGRAM = "exported program"
    SCRIPT = "TorchScript"
    TRTCORE = "trtcore"
    COMPILED_SCRIPT = "TorchScript with engines"
    ENGINE = "TensorRT engine"


COMPILED_KINDS = (Kind.TRTCORE, Kind.COMPILED_SCRIPT, Kind.ENGINE)


PLAIN_SUFFIXES = (".engine", ".plan", ".trt")
# How to write the format that each of these suffixes promises to other tools.
_WRITERS = {
    **dict.fromkeys(PLAIN_SUFFIXES, "For a plain plan, use trtcore.save_engine(module, path)"),
    ".onnx": "For ONNX, use torch.onnx.export on the original model",
    ".pt2": "For an exported program, use torch.export.save(torch.export.export(module, inputs), path)",
    ".ts": "For TorchScript, use torch.jit.save(torch.jit.script(module), path)",
}


def require_archive_name(path: str | os.PathLike[str]) -> None:
    """Raises InputError if the name of a file for `trtcore.save` is that of another format."""
    stem, suffix = os.path.splitext(path)
    if (remedy := _WRITERS.get(suffix.lower())) is not None:
        raise InputError(
            f"trtcore.save writes trtcore's own format, which tools that expect a {suffix} file cannot read. "
            f"Name the file '{stem}.trtcore'. {remedy}."
        )


def kind_of(path: str | os.PathLike[str]) -> Kind:
    """Recognises a model file by its content, and protects a model that is not compiled from being overwritten.

    A damaged file whose name ends in .onnx counts as ONNX, so that ONNX's reader can say what is wrong with it.
    """
    require_readable(path, "model file")
    name, start = os.fspath(path), _start_of(path)
    if start.startswith(b"PK"):
        kind = _kind_of_archive(name)
    elif start_of_plain_plan(name) is not None:
        kind = Kind.ENGINE
    else:
        kind = Kind.ONNX if start.startswith(_ONNX_START) or name.lower().endswith(".onnx") else None
    if kind is None:
        raise UnsupportedError(
            f"'{name}' is neither a .pt2 file from torch.export.save, a TorchScript file, an ONNX model nor a compiled "
            "one; load the model and pass that"
        )
    if kind not in COMPILED_KINDS and not (kind is Kind.PROGRAM and _calls_engines(name)):
        protect(name, "model file")
    return kind


def start_of_plain_plan(path: str | os.PathLike[str]) -> int | None:
    """Returns the offset at which a file holds a plain plan, or None if it holds none or cannot be read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        start = file.read(5)
        # Ultralytics puts the length of some JSON, and that JSON, before the plan.
        has_json = start[4:] == b"{" and not start.startswith(_ENGINE_MARK, 1)
        offset = file.seek(4 + int.from_bytes(start[:4], "little") if has_json else 0)
        if file.read(4).startswith(_ENGINE_MARK, 1):
            return offset
    return None


def _calls_engines(program: str) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(program) as archive:
        return any(b"ops.trtcore." in archive.read(each) for each in archive.namelist() if each.endswith(".json"))
    return False


def _kind_of_archive(name: str) -> Kind | None:
    try:
        with zipfile.ZipFile(name) as archive:
            members = archive.namelist()
            inner = {member.partition("/")[2] for member in members}
            if "constants.pkl" in inner:
                has_engines = any(b"ops.trtcore." in archive.read(each) for each in members if each.endswith(".py"))
                return Kind.COMPILED_SCRIPT if has_engines else Kind.SCRIPT
    except zipfile.BadZipFile:
        raise InputError(f"'{name}' is cut off or damaged: its archive does not open") from None
    if "manifest.json" in members:
        return Kind.TRTCORE
    return Kind.PROGRAM if "archive_format" in inner or name.lower().endswith(".pt2") else None


def _start_of(path: str | os.PathLike[str]) -> bytes:
    with open(path, "rb") as file:
        return file.read(64)


def require_model_file(path: str | os.PathLike[str], what: str = "model file") -> None:
    """Checks that a file of the model to compile can be read, and protects it from being overwritten by a save."""
    require_readable(path, what)
    protect(path, what)


def require_readable(path: str | os.PathLike[str], what: str) -> None:
    """Raises InputError unless the path is a readable file with real content. `what` names it in the message."""
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise InputError(
            f"'{name}' is a folder, not a {what}" if os.path.isdir(name) else f"there is no {what} '{name}'"
        )
    if not os.access(name, os.R_OK):
        raise InputError(f"there is no permission to read the {what} '{name}'")
    if os.path.getsize(name) == 0:
        raise InputError(f"the {what} '{name}' is empty")
    if _start_of(name).startswith(_LFS_POINTER):
        raise InputError(f"'{name}' is a Git LFS pointer, not the {what} itself; fetch it with 'git lfs pull'")
