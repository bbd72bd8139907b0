"""Torch-TensorRT's functions that compile a model, into a module or into a serialised engine."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import trtcore
from trtcore._base import torch_internals as internals
from trtcore._base.atomic import replacing
from trtcore._base.errors import InputError, UnsupportedError, ignoring_warnings, warn
from trtcore._base.progress import log, verbose
from trtcore.compat._settings import options_for

_SCRIPTED = "ts", "torchscript"
_IRS = "default", "dynamo", "fx", "torch_compile", *_SCRIPTED


def compile(
    module: Any,
    ir: str = "default",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    enabled_precisions: Any = None,
    *,
    input_signature: Any = None,
    debug: bool = False,
    dryrun: bool | str = False,
    **settings: Any,
) -> Any:
    """Compiles a model, taking the arguments of `torch_tensorrt.compile`. `settings` may hold trtcore's options too.

    The result is a compiled module. For a ScriptModule, or with `ir="torchscript"`, it is a ScriptModule that has the
    compiled module as `compiled`, and its `report`. With `ir="torch_compile"` it is the result of `torch.compile`.
    """
    if ir not in _IRS:
        raise InputError(f"ir must be 'default', 'dynamo', 'torchscript' or 'torch_compile', not {ir!r}")
    call = _call(module, [inputs, arg_inputs, input_signature], kwarg_inputs)
    options = options_for(module, settings | {"enabled_precisions": enabled_precisions})
    if dryrun:
        print(report := trtcore.explain(module, *call, **options))
        if isinstance(dryrun, str):
            with replacing(dryrun) as file:
                file.write(f"{report}\n".encode())
        return module.module() if isinstance(module, torch.export.ExportedProgram) else module
    if ir == "torch_compile":
        return torch.compile(module, backend="trtcore", options=options)
    with verbose(debug):
        fast = _compiled(module, call, options)
        log.debug("%s", fast.report)
    return _scripted(fast) if ir in _SCRIPTED or isinstance(module, torch.jit.ScriptModule) else fast


def convert_method_to_trt_engine(
    module: Any,
    method_name: str = "forward",
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    ir: str = "default",
    enabled_precisions: Any = None,
    *,
    debug: bool = False,
    **settings: Any,
) -> bytes:
    """Compiles a model into one engine, and returns the bytes that `trtcore.save_engine` would write."""
    inputs, kwargs = _call(module, [inputs, arg_inputs], kwarg_inputs)
    options = options_for(module, settings | {"enabled_precisions": enabled_precisions}, for_engine=True)
    if method_name != "forward" and isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            f"of a ScriptModule only `forward` compiles. Script a module that calls '{method_name}'."
        )
    model = module if method_name == "forward" else getattr(module, method_name)
    with verbose(debug):
        fast = trtcore.compile(model, inputs, kwargs, **options | {"fallback": False})
    return bytes_of(lambda path: trtcore.save_engine(fast, path))


def bytes_of(save: Callable[[str], None]) -> bytes:
    """Returns what a function writes to the path that it is given."""
    with tempfile.TemporaryDirectory(prefix="trtcore-") as folder:
        save(path := os.path.join(folder, "saved"))
        return Path(path).read_bytes()


def _call(model: Any, alternatives: Sequence[Any], kwargs: Mapping[str, Any] | None) -> tuple[Any, Any]:
    """Returns the `inputs` and `kwargs` for `trtcore.compile`."""
    given = [each for each in alternatives if each is not None]
    if len(given) > 1:
        raise InputError("give only one of inputs, arg_inputs and input_signature")
    inputs = given[0] if given else None
    if isinstance(model, torch.export.ExportedProgram) and isinstance(inputs, list | tuple) and not kwargs:
        # Torch-TensorRT takes a program's keyword arguments in the same list as the others.
        leaves, form = internals.tree_leaves(inputs), model.call_spec.in_spec
        if len(leaves) == form.num_leaves and (call := internals.tree_unflatten(leaves, form))[1]:
            return call
    return inputs, kwargs


def _compiled(model: Any, call: tuple[Any, Any], options: dict[str, Any]) -> trtcore.CompiledModule:
    """Compiles a model. If it refuses float inputs of another type than its weights, the module casts those."""
    try:
        return trtcore.compile(model, *call, **options)
    except InputError as error:
        state = model.state_dict if isinstance(model, torch.export.ExportedProgram) else {}
        weights = model.parameters() if isinstance(model, torch.nn.Module) else state.values()
        dtypes = {each.dtype for each in weights if each.is_floating_point()}
        given = {each.dtype for each in internals.tree_leaves(call) if _is_float(each)}
        if len(dtypes) != 1 or given <= dtypes:
            raise
        first = error
    (dtype,) = dtypes
    inputs, kwargs = internals.tree_map(lambda each: _retyped(each, dtype) if _is_float(each) else each, call)
    try:
        return trtcore.compile(model, inputs, kwargs, **options | {"cast_inputs": True})
    except InputError:
        raise first from None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor | trtcore.Input) and value.dtype.is_floating_point


def _retyped(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    ranges = {"min_shape": value.min_shape, "opt_shape": value.opt_shapes, "max_shape": value.max_shape}
    return trtcore.Input(**ranges, dtype=dtype, example=value.example, names=value.names, multiple_of=value.multiple_of)


def _scripted(fast: trtcore.CompiledModule) -> torch.nn.Module:
    try:
        with ignoring_warnings(".*torch.jit.script"):
            script = torch.jit.script(fast)
    except UnsupportedError as error:
        warn(f"the result is not TorchScript, since {error}")
        return fast
    vars(script).update(compiled=fast, report=fast.report)
    return script


def unscripted(module: Any) -> Any:
    """Returns the compiled module behind a result of `compile`."""
    return vars(module).get("compiled", module) if isinstance(module, torch.jit.ScriptModule) else module
