"""Recognises ONNX models and checks that the extra `trtcore[onnx]` is installed, without needing it."""

import importlib
import os
from typing import Any

from trtcore._base.errors import UnsupportedError
from trtcore._base.kinds import Kind, kind_of


def is_onnx(model: Any) -> bool:
    if isinstance(model, str | os.PathLike):
        return kind_of(model) is Kind.ONNX
    return type(model).__name__ == "ModelProto"


def require_onnx() -> None:
    try:
        for name in ("onnx", "onnx_ir", "onnxruntime"):
            importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"ONNX models need {error.name}: pip install 'trtcore[onnx]'") from None
