"""A stand-in for `torch_tensorrt.dynamo`."""

import contextlib
import copy
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import trtcore
from trtcore._base import torch_internals as internals
from trtcore._base.errors import AccuracyError, InputError, UnsupportedError
from trtcore._base.progress import verbose
from trtcore._files.pytorch import save_program
from trtcore._hybrid.parts.dynamo import graph_for
from trtcore._spec.options import Options
from trtcore.compat import _compiling, logging
from trtcore.compat._descriptions import example_of
from trtcore.compat._rules import stand_ins, warn_once
from trtcore.compat._settings import options_for

__all__ = [
    "Debugger",
    "compile",
    "convert_exported_program_to_serialized_trt_engine",
    "export",
    "refit_module_weights",
    "trace",
]
__getattr__ = stand_ins("dynamo.")
_LEVELS = {
    "graphs": logging.graphs,
    "debug": logging.debug,
    "info": logging.info,
    "warning": logging.warnings,
    "error": logging.errors,
    "internal_errors": logging.internal_errors,
}


def compile(exported_program: Any, inputs: Any = None, **settings: Any) -> Any:
    """Compiles an ExportedProgram. Tensors in `inputs` are examples, and the program keeps its ranges."""
    return _compiling.compile(exported_program, "dynamo", inputs, **settings)


def convert_exported_program_to_serialized_trt_engine(
    exported_program: Any, inputs: Any = None, **settings: Any
) -> bytes:
    """Compiles an ExportedProgram into one engine, and returns it as a plain plan."""
    return _compiling.convert_method_to_trt_engine(exported_program, "forward", inputs, **settings)


def trace(
    mod: torch.nn.Module, inputs: Any = None, *, arg_inputs: Any = None, kwarg_inputs: Any = None, **settings: Any
) -> torch.export.ExportedProgram:
    """Exports a model for the ranges of its inputs. `settings` are those of `compile`, and exporting needs none."""
    given = arg_inputs if inputs is None else inputs
    args = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    device = next(mod.parameters(), torch.empty(0)).device
    shapes, dims = torch.export.ShapesCollection(), dict[Any, Any]()

    def example(spec: trtcore.Input) -> torch.Tensor:
        # torch.export treats a size of 1 in the example as fixed.
        sizes = [min(max(size, 2), high) for size, high in zip(spec.opt_shapes[0], spec.max_shape, strict=True)]
        tensor = example_of(spec, sizes).to(device)
        shapes[tensor] = {
            axis: dims.setdefault(name or (axis, low, high), torch.export.Dim(f"d{len(dims)}", min=low, max=high))
            for axis, (name, low, high) in enumerate(zip(spec.names, spec.min_shape, spec.max_shape, strict=True))
            if low < high
        }
        return tensor

    call = internals.tree_map_only(trtcore.Input, example, (args, dict(kwarg_inputs or {})))
    return torch.export.export(mod, *call, dynamic_shapes=shapes, strict=False)


def export(gm: torch.nn.Module, *, arg_inputs: Any = None, kwarg_inputs: Any = None) -> torch.export.ExportedProgram:
    """Returns a compiled module as an ExportedProgram. The module knows its inputs, so they are not needed."""
    saved = _compiling.bytes_of(lambda path: save_program(_compiling.unscripted(gm), path))
    return torch.export.load(io.BytesIO(saved))


def refit_module_weights(
    compiled_module: Any,
    new_weight_module: torch.export.ExportedProgram,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    verify_output: bool = False,
    use_weight_map_cache: bool = True,
    in_place: bool = False,
) -> trtcore.CompiledModule:
    """Returns a compiled module with the weights of a program. It is always compared with that program, on one call."""
    if not isinstance(compiled_module, trtcore.CompiledModule):
        raise UnsupportedError(
            f"a {type(compiled_module).__name__} takes no new weights, since only the result of dynamo.compile keeps "
            "its captured graph. Refit that before you save it, or compile the new model."
        )
    if not isinstance(program := new_weight_module, torch.export.ExportedProgram):
        raise InputError(f"the new weights must be an ExportedProgram, not {type(program).__name__}; export the model")
    unsaved = {name: program.constants[name] for name in program.graph_signature.non_persistent_buffers}
    refitted = copy.deepcopy(compiled_module).update_weights(weights := program.state_dict | unsaved)
    call = internals.tree_map_only(trtcore.Input, lambda x: example_of(x, x.opt_shapes[0]), (arg_inputs, kwarg_inputs))
    call = program.example_inputs if arg_inputs is None and not kwarg_inputs else call
    # Only parameters and buffers are replaced, and the program may also differ in its other tensors or its graph.
    try:
        is_same = trtcore.diagnose(refitted, program.module(), *call) is None
    except AccuracyError:
        is_same = False
    if not is_same:
        raise AccuracyError(
            "with the new parameters and buffers, the module still differs from the new program, which must have "
            "other constants or operators. Compile the new program."
        )
    return compiled_module.update_weights(weights) if in_place else refitted


def Debugger(log_level: str = "debug", **settings: Any) -> contextlib.AbstractContextManager[None]:
    """Returns a context that prints the log at a level such as "debug". It writes no files."""
    for name in settings:
        warn_once(f"{name} has no effect, since Debugger only prints the log. See the module's report and profile().")
    if log_level not in _LEVELS:
        raise InputError(f"log_level must be one of {', '.join(_LEVELS)}, not {log_level!r}")
    return _LEVELS[log_level]()


def backend(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """The back end for `torch.compile` under Torch-TensorRT's names, which takes its settings as `options`."""
    settings = dict(options or {})
    debug = settings.pop("debug", False)
    graph = graph_for(module, inputs, Options.parse(options_for(None, settings)), options, mode)
    return verbose(True)(graph) if debug else graph
