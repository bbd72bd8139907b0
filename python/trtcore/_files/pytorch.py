"""Saves a compiled module in PyTorch's own formats, atomically."""

import io
import os
from collections.abc import Callable
from typing import Any

import torch

from trtcore._base import tracing as _tracing
from trtcore._base.atomic import replacing
from trtcore._base.errors import warn
from trtcore._files.saving import require_compiled
from trtcore._runtime.module import CompiledModule, shipped_contents, stepwise
from trtcore._spec.signature import zeros


def save_script(module: CompiledModule, path: str | os.PathLike[str]) -> None:
    require_compiled(module, path, "save")
    _write(torch.jit.save, torch.jit.script(module), path)


def save_program(module: CompiledModule, path: str | os.PathLike[str]) -> None:
    """Saves a module as an exported program.

    The program covers the module's whole range, or only the path of its optimal sizes if the model takes several.
    """
    require_compiled(module, path, "save")
    if (contents := stepwise(shipped_contents(module, "exported"))).report is not module.report:
        module = CompiledModule(contents, {"device": module.device})
    first, *others = contents.programs
    if others:
        warn("the model takes several paths over its range, and an exported program holds one. TorchScript holds all.")
    call = first.signature
    # torch.export treats a size of 1 in the example as fixed.
    point = {each.name: min(max(each.optimal[0], 2), each.high) for each in call.symbols}
    tensors = [zeros(binding, point, module.device) for binding in call.inputs]
    shapes = torch.export.ShapesCollection()
    for binding, tensor in zip(call.inputs, tensors, strict=True):
        shapes[tensor] = {
            axis: torch.export.Dim.AUTO for axis, size in enumerate(binding.shape) if isinstance(size, str)
        }
    args, kwargs = contents.form.unflatten(tensors)
    with _tracing.lock:
        program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=shapes, strict=False)
    _write(torch.export.save, program, path)


def _write(save: Callable[..., Any], value: Any, path: str | os.PathLike[str]) -> None:
    """Saves a value through a buffer in memory, since PyTorch's archive writer aborts the process if a write fails."""
    save(value, held := io.BytesIO())
    with replacing(path) as file:
        file.write(held.getbuffer())
