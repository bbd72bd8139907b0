"""A stand-in for Torch-TensorRT's everyday API: `import trtcore.compat as torch_tensorrt`.

docs/migrating.md lists what each of its settings does here.
"""

import os as _os
import types as _types
import typing as _typing

import torch as _torch

import trtcore as _trtcore
from trtcore._base.errors import warn as _warn
from trtcore._base.kinds import Kind as _Kind
from trtcore._base.kinds import kind_of as _kind_of
from trtcore._base.progress import log as _log
from trtcore._base.progress import verbose as _verbose
from trtcore._files.pytorch import save_program as _save_program
from trtcore._files.pytorch import save_script as _save_script
from trtcore._frontends.pytorch.capture.model import load_model as _load_model
from trtcore._spec.options import Options as _Options

__all__ = ["Input", "compile", "dynamo", "load", "save"]

_Any = _typing.Any
_Path = str | _os.PathLike[str]

# The settings of Torch-TensorRT that are ignored, each with the reason why trtcore does not need it.
_MEANINGLESS = {
    "min_block_size": "whatever converts goes into an engine",
    "pass_through_build_failures": "a failed build is always an error",
    "truncate_double": "float64 keeps its precision, in PyTorch",
    "truncate_long_and_double": "engines have int64, and float64 keeps its precision, in PyTorch",
    "use_python_runtime": "there is one runtime",
    "use_explicit_typing": "networks are always strongly typed",
    "format": "inputs may have any strides",
    "retrace": "saving always works in one way",
}
_warned: set[str] = set()


def _ignore(setting: str) -> None:
    if setting not in _warned:
        _warned.add(setting)
        _warn(f"{setting} has no effect, since {_MEANINGLESS[setting]}")


class Input(_trtcore.Input):
    """A `trtcore.Input` that also takes Torch-TensorRT's `format` and `name`.

    An input of integers or booleans needs no `example` here. Without one, it is verified on a tensor of ones.
    """

    def __init__(self, shape: _Any = None, *, format: _Any = None, name: str = "", **described: _Any) -> None:
        if format not in (None, _torch.contiguous_format):
            _ignore("format")
        dtype, sizes = described.get("dtype"), described.get("min_shape", shape)
        if isinstance(dtype, _torch.dtype) and not dtype.is_floating_point and sizes is not None:
            described.setdefault("example", _torch.ones([1] * len(sizes), dtype=dtype))
        super().__init__(shape, **described)
        self.name = name


def compile(
    module: _Any,
    ir: str = "default",
    inputs: _Any = None,
    arg_inputs: _Any = None,
    kwarg_inputs: _Any = None,
    **settings: _Any,
) -> _Any:
    """Compiles a model, taking the arguments of `torch_tensorrt.compile`.

    `settings` may hold trtcore's own options too. With `ir="torch_compile"` it returns the result of `torch.compile`.
    """
    if ir not in ("default", "dynamo", "ts", "torchscript", "fx", "torch_compile"):
        raise _trtcore.InputError(f"ir must be 'default', 'dynamo', 'torchscript' or 'torch_compile', not {ir!r}")
    if inputs is not None and arg_inputs is not None:
        raise _trtcore.InputError("give inputs or arg_inputs, not both")
    debug, options = settings.pop("debug", False), _options(settings)
    if ir == "torch_compile":
        return _torch.compile(module, backend="trtcore", options=options)
    with _verbose(debug):
        fast = _trtcore.compile(module, arg_inputs if inputs is None else inputs, kwarg_inputs, **options)
        _log.debug("%s", fast.report)
    return fast


def _options(settings: dict[str, _Any]) -> dict[str, _Any]:
    for name in [name for name in settings if name in _MEANINGLESS]:
        del settings[name]
        _ignore(name)
    given = settings.pop("enabled_precisions", None) or ()
    precisions = {given} if isinstance(given, _torch.dtype) else set(given)
    if others := precisions - {_torch.float32, _torch.float16, _torch.bfloat16}:
        raise _trtcore.InputError(
            f"enabled_precisions takes float32, float16 and bfloat16, not {others.pop()!r}; "
            "pass quantize='int8_weights' or 'fp8' for 8 bits"
        )
    translated = {
        "precision": next((each for each in (_torch.float16, _torch.bfloat16) if each in precisions), None),
        "run_in_torch": [
            *_listed(settings.pop("torch_executed_ops", None)),
            *_listed(settings.pop("run_in_torch", None)),
        ],
        "fallback": not settings.pop("require_full_compilation", False),
        "workspace_bytes": settings.pop("workspace_size", None) or None,
    }
    _Options.parse(options := translated | settings)
    return options


def _listed(names: _Any) -> list[_Any]:
    if isinstance(names, str | _torch._ops.OpOverload | _torch._ops.OpOverloadPacket):
        return [names]
    return list(names or ())


def _compile_exported(exported_program: _Any, inputs: _Any = None, **settings: _Any) -> _Any:
    return compile(exported_program, "dynamo", inputs, **settings)


dynamo = _types.SimpleNamespace(compile=_compile_exported)


def save(
    module: _trtcore.CompiledModule,
    file_path: _Path,
    *,
    output_format: str = "exported_program",
    inputs: _Any = None,
    arg_inputs: _Any = None,
    kwarg_inputs: _Any = None,
    retrace: bool | None = None,
) -> None:
    """Saves a compiled module as an exported program or as TorchScript.

    Neither format needs inputs, so they are ignored. An exported program holds one path through the model, and
    TorchScript holds all of them.
    """
    if retrace is not None:
        _ignore("retrace")
    if output_format == "exported_program":
        _save_program(module, file_path)
    elif output_format == "torchscript":
        _save_script(module, file_path)
    else:
        raise _trtcore.InputError(f"output_format must be 'exported_program' or 'torchscript', not {output_format!r}")


def load(file_path: _Path) -> _Any:
    """Loads a saved file as an ExportedProgram, a TorchScript module or a compiled module, according to its content.

    To run an ExportedProgram, call its `.module()`.
    """
    kind = _kind_of(file_path)
    if kind is _Kind.COMPILED_SCRIPT:
        return _torch.jit.load(file_path)
    return _load_model(_os.fspath(file_path)) if kind in (_Kind.PROGRAM, _Kind.SCRIPT) else _trtcore.load(file_path)
