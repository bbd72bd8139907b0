"""Torch-TensorRT's `save` and `load`."""

import os
from typing import Any

import torch

import trtcore
from trtcore._base.errors import InputError
from trtcore._base.kinds import Kind, kind_of
from trtcore._files.pytorch import save_program, save_script
from trtcore._frontends.pytorch.capture.model import load_model
from trtcore.compat._compiling import unscripted
from trtcore.compat._rules import screened

_WRITERS = {"exported_program": save_program, "torchscript": save_script}


def save(
    module: torch.nn.Module,
    file_path: str | os.PathLike[str],
    *,
    output_format: str = "exported_program",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> None:
    """Saves a result of `compile` as an exported program or as TorchScript.

    The module knows its inputs and their ranges, so those arguments are not needed. An exported program holds one path
    through the model, and TorchScript holds all of them.
    """
    for name in screened({name: value for name, value in settings.items() if value is not None}):
        raise TypeError(f"'{name}' is not an argument of save")
    if output_format not in _WRITERS:
        raise InputError(
            f"output_format must be 'exported_program' or 'torchscript', not {output_format!r}. A C++ program can "
            "run TorchScript."
        )
    _WRITERS[output_format](unscripted(module), file_path)


def load(file_path: str | os.PathLike[str], extra_files: Any = None, *, format: str | None = None) -> Any:
    """Loads a saved file as an ExportedProgram, a TorchScript module or a compiled module, according to its content.

    To run an ExportedProgram, call its `.module()`.
    """
    screened({"extra_files": extra_files})
    kind = kind_of(file_path)
    if kind is Kind.COMPILED_SCRIPT:
        return torch.jit.load(file_path)
    return load_model(os.fspath(file_path)) if kind in (Kind.PROGRAM, Kind.SCRIPT) else trtcore.load(file_path)
