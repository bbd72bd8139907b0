"""The functions that take a model."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcore._capture.export import CaptureError
from trtcore._capture.model import Subject
from trtcore._compilation import Compilation
from trtcore._diagnosis.bisection import Diagnosis
from trtcore._errors import InputError, UnsupportedError, naming_errors
from trtcore._module import CompiledModule
from trtcore._onnx import is_onnx, require_onnx
from trtcore._options import Options
from trtcore._partial.module import PartialModule, compile_in_parts
from trtcore._progress import Step, progress
from trtcore._report import Report
from trtcore._state.study import StateError


def compile(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> CompiledModule:
    """Compiles a model into TensorRT engines, and returns a module that is called like it.

    `model` is a module, a function, an ExportedProgram, TorchScript, an ONNX model or a path, and is never changed.
    `inputs` is one tensor, or a tuple or list of the positional arguments; `kwargs` holds the keyword arguments.
    Any tensor in them may be a `trtcore.Input`. docs/api.md lists the options. Of a model that does not
    export, the parts that do are compiled; see docs/partial-models.md.
    """
    settings = Options.parse(options)
    with naming_errors("compiling"), progress(settings.progress) as step, torch.inference_mode(False):
        if is_onnx(model):
            return _onnx_compilation(model, inputs, kwargs, settings, step).module()
        subject = _subject(model, inputs, kwargs, settings)
        try:
            return Compilation(subject, settings, step).module()
        except (CaptureError, StateError) as refusal:
            return compile_in_parts(subject, settings, step, refusal)


def compile_generator(model: Any, max_length: int, max_batch: int = 1, **options: Any) -> Any:
    """Compiles a causal language model of transformers, and returns one whose `generate` runs through engines.

    `max_length` counts the prompt and the new tokens, and `max_batch` the sequences, beams included.
    """
    from trtcore._generation import generator

    return generator.compile_generator(model, max_length, max_batch, options)


def explain(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """The report that `compile` would give for these arguments, without building anything."""
    settings = Options.parse(options)
    with naming_errors("compiling"), progress(settings.progress) as step, torch.inference_mode(False):
        if is_onnx(model):
            return _onnx_compilation(model, inputs, kwargs, settings, step).explanation()
        subject = _subject(model, inputs, kwargs, settings)
        try:
            return Compilation(subject, settings, step).explanation()
        except (CaptureError, StateError) as refusal:
            return compile_in_parts(subject, settings, step, refusal, explaining=True).report


def diagnose(
    fast: CompiledModule, model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None
) -> Diagnosis | None:
    """Finds the first operator at which `fast` parts from the model on these tensors. None if the two agree."""
    if not isinstance(fast, CompiledModule):
        raise InputError(
            f"diagnose(fast, model, inputs) takes the result of trtcore.compile, not {type(fast).__name__}"
        )
    if isinstance(fast, PartialModule):
        raise UnsupportedError("this module was compiled in parts; compile and diagnose the submodules in its report")
    with naming_errors("diagnosing"), progress(True) as step, torch.inference_mode(False):
        options = Options.behind(fast.report, fast.device)
        if is_onnx(model):
            return _onnx_compilation(model, inputs, kwargs, options, step).diagnosis(fast)
        return Compilation(Subject.of(model, inputs, kwargs), options, step).diagnosis(fast)


def _subject(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options) -> Subject:
    if options.dims:
        raise InputError("dims names the sizes of an ONNX model. For a PyTorch model, pass a trtcore.Input as input.")
    return Subject.of(model, inputs, kwargs)


def _onnx_compilation(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options, step: Step) -> Any:
    if options.engine_operators:
        raise InputError("engine_operators is for PyTorch models. To cut an ONNX model, name nodes in run_in_torch.")
    require_onnx()
    from trtcore._onnx.compilation import OnnxCompilation

    return OnnxCompilation(model, inputs, kwargs, options, step)
