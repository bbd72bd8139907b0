"""ONNX models. Only this file imports without the extra `trtcore[onnx]`."""

import importlib
import os
from typing import Any

from trtcore._errors import UnsupportedError
from trtcore._files.kinds import start_of

# Every exporter writes the field `ir_version` first.
_FIRST_BYTE = b"\x08"


def is_onnx(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model).lower().endswith(".onnx") or start_of(model).startswith(_FIRST_BYTE)
    return type(model).__name__ == "ModelProto"


def require_onnx() -> None:
    try:
        for name in ("onnx", "onnx_ir", "onnxruntime"):
            importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"ONNX models need {error.name}: pip install 'trtcore[onnx]'") from None
