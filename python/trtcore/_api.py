"""The public functions that take a model. They check their arguments and pick a front end.

A front end is imported when it is first needed, so that loading and running a module depends on none of them.
"""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from trtcore._base.cache import CacheOption
from trtcore._base.errors import InputError, LoadError, UnsupportedError, naming_errors
from trtcore._base.kinds import start_of_plain_plan
from trtcore._base.onnx_extra import is_onnx, require_onnx
from trtcore._base.progress import Step, progress
from trtcore._compiler.diagnosis import Diagnosis
from trtcore._files.plain import load_engine
from trtcore._files.saving import loading
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.mistakes import advising_on
from trtcore._spec.options import Options
from trtcore._spec.report import Report

Rule = TypeVar("Rule", bound=Callable[..., Any])


def compile(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> CompiledModule:
    """Compiles a model into TensorRT engines, and returns a module that is called like the model.

    - `model` is an `nn.Module`, a function, an `ExportedProgram`, TorchScript, an ONNX model, or the path of a file
      with one of the last three. It is never changed.
    - `inputs` is the example: one tensor, or a tuple or list of the positional arguments.
    - `kwargs` holds the example's keyword arguments.
    - `options` are settings such as `precision=torch.float16`. docs/api.md lists them.

    The module accepts only the example's shapes. For a range of shapes, put a `trtcore.Input` in the place of a tensor.
    Arguments that are not tensors are baked in. If the model cannot be captured whole, its submodules are compiled; see
    docs/partial-models.md.

    Raises InputError if an argument does not fit, UnsupportedError if the model cannot be compiled as asked, BuildError
    if TensorRT fails, and AccuracyError if the module's results differ from the model's.
    """
    parsed = Options.parse(options)
    with advising_on(inputs, kwargs, is_onnx(model)), _working("compiling", parsed.progress) as step:
        if is_onnx(model):
            return _onnx_model(model, inputs, kwargs, parsed, step).compiled()
        from trtcore._hybrid.parts.whole_or_parts import compile_model

        return compile_model(_model_call(model, inputs, kwargs, parsed), parsed, step)


def accelerate(target: Any, run: Callable[[], Any] | None = None, **options: Any) -> Any:
    """Puts engines in place of the modules inside any object, such as a pipeline, and returns a handle on them.

    - `target` is a module, or any object that holds modules. You go on calling it as before.
    - `run` is a function that makes typical calls of the object, such as `lambda: pipe("a cat")`. It is called once.
      Without it, nothing is compiled until you have called the object and then `handle.update()`.
    - `options` are those of `compile`.

    A call that no engine covers runs in the original module, and so does any call after the module has changed. The
    handle has `update()`, `restore()` and `report`, and `trtcore.save` takes it. See docs/accelerate.md.
    """
    from trtcore._hybrid.accelerate import handle

    return handle.accelerate(target, run, Options.parse(options))


def load(
    path: str | os.PathLike[str],
    device: torch.device | str | int | None = None,
    executor: str = "auto",
    *,
    cache: CacheOption = True,
    into: Any = None,
) -> Any:
    """Reads a file that `trtcore.save` wrote, and returns the compiled module or the generator.

    It also opens a plain TensorRT plan from any tool, as a module that takes and returns the engine's tensors by name.

    An engine is GPU code, so load only files that you would trust as code.

    `device` is the current GPU by default, whichever one the module was compiled on. `executor` and `cache` are as in
    `compile`. The engines of a portable file are rebuilt, with a warning, if they do not suit this TensorRT or GPU.

    A file from a handle, or from a module compiled in parts, needs the model's own Python. Pass a newly built object
    with the same weights as `into`. It gets the engines, and a handle is returned, as from `accelerate`.

    Raises LoadError if the file is damaged or cannot be used here.
    """
    if isinstance(path, str | os.PathLike) and start_of_plain_plan(path) is not None:
        if into is not None:
            raise LoadError(f"cannot load '{os.fspath(path)}': a plain engine needs no model. Leave out into=.")
        return load_engine(path, device, executor, cache)
    with loading(path, device, executor, cache) as (reader, loader):
        if "parts" not in reader.manifest:
            if into is not None:
                raise LoadError("it holds a whole compiled module, which needs no model. Leave out into=.")
            if "generator" in reader.manifest:
                return _generation().load_generator(reader, loader)
            return loader.module(reader, reader.manifest)
        if into is None:
            raise LoadError(
                "it holds engines for the modules of a pipeline or model. Build that as usual, and call "
                "trtcore.load(path, into=model)."
            )
        from trtcore._hybrid.accelerate import handle

        return handle.load_into(into, reader, loader, executor, cache)


def compile_generator(model: Any, max_length: int, max_batch: int = 1, **options: Any) -> Any:
    """Compiles a model of `transformers` that generates, and returns a model whose `generate` runs through engines.

    `max_length` is the most tokens in a sequence, counting the prompt and the new tokens. `max_batch` is the most
    sequences in a call, counting beams. See docs/generation.md.
    """
    return _generation().compile_generator(model, max_length, max_batch, options)


def _generation() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise UnsupportedError("generating text needs transformers: pip install 'trtcore[transformers]'")
    from trtcore._hybrid.generation import generator

    return generator


def explain(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """Returns the report that `compile` would give for the same arguments.

    It builds no engine, so it is a quick test of what will convert.
    """
    parsed = Options.parse(options)
    with advising_on(inputs, kwargs, is_onnx(model)), _working("compiling", parsed.progress) as step:
        if is_onnx(model):
            return _onnx_model(model, inputs, kwargs, parsed, step).report()
        from trtcore._hybrid.parts.whole_or_parts import explain_model

        return explain_model(_model_call(model, inputs, kwargs, parsed), parsed, step)


def diagnose(
    fast: CompiledModule, model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None
) -> Diagnosis | None:
    """Finds the first operator at which the compiled module `fast` differs from its model on these inputs.

    `model`, `inputs` and `kwargs` are as in `compile`, with real tensors. Returns a `Diagnosis`, or None if the results
    agree. Raises AccuracyError if they differ but no one operator is at fault.
    """
    if not isinstance(fast, CompiledModule):
        raise InputError(
            f"diagnose(fast, model, inputs) takes the result of trtcore.compile, not {type(fast).__name__}"
        )
    if not contents_of(fast).programs:
        raise UnsupportedError("this module was compiled in parts; compile and diagnose the submodules in its report")
    with _working("diagnosing", True) as step:
        options = Options.behind(fast.report, fast.device)
        if is_onnx(model):
            return _onnx_model(model, inputs, kwargs, options, step).diagnosis(fast)
        from trtcore._frontends.pytorch.entry import diagnose_whole

        return diagnose_whole(fast, _model_call(model, inputs, kwargs, options), options, step)


def decomposition(operator: Any) -> Callable[[Rule], Rule]:
    """Returns a decorator that registers a PyTorch function to replace `operator` in later compilations.

    `operator` is the result of `torch.library.custom_op`, or an entry of `torch.ops` with or without its overload. The
    function takes the operator's arguments and returns its results, or NotImplemented to leave a call as it is. It is
    traced, so it may branch on shapes and dtypes but not on values. Eager PyTorch is not affected.
    """
    from trtcore._frontends.pytorch.capture.decompositions import registering

    return registering(operator)


@contextlib.contextmanager
def _working(work: str, shows_progress: bool) -> Iterator[Step]:
    with naming_errors(work), progress(shows_progress) as step, torch.inference_mode(False):
        yield step


def _model_call(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, options: Options) -> Any:
    if options.dims:
        raise InputError("dims names the sizes of an ONNX model. For a PyTorch model, pass a trtcore.Input as input.")
    from trtcore._frontends.pytorch.capture.model import ModelCall

    return ModelCall.of(model, inputs, kwargs)


def _onnx_model(*arguments: Any) -> Any:
    require_onnx()
    from trtcore._frontends.onnx.entry import OnnxModel

    return OnnxModel(*arguments)
