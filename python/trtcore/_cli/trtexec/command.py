"""Does what trtexec does: builds or loads an engine, saves it, and times it."""

import argparse
import ctypes
import os
from typing import Any

import torch

from trtcore._base.errors import InputError, UnsupportedError, warn
from trtcore._base.kinds import Kind, kind_of
from trtcore._cli import commands, timing
from trtcore._cli.compiled import Runnable, open_compiled, save
from trtcore._cli.destination import require_writable
from trtcore._cli.output import show
from trtcore._cli.trtexec import dumps
from trtcore._cli.trtexec.building import build
from trtcore._cli.trtexec.cache_files import cache_files
from trtcore._engines import tensorrt as _tensorrt
from trtcore._runtime.module import contents_of
from trtcore._spec.options import locate

# The flags that decide how an engine is built.
_FOR_BUILDING = (
    "fp16 bf16 int8 fp8 int4 best layer_precisions no_tf32 target input_types output_types no_cuda_graph workspace "
    "use_gpu quantize min_shapes max_shapes"
)
# The flags that ask for a call, and so get one from the reference executor too.
_FOR_CALLING = "iterations export_times dump_output export_output dump_raw_bindings_to_file"


def run(given: argparse.Namespace) -> None:
    if given.onnx is None and given.load_engine is None:
        raise InputError("give a command, --onnx=FILE or --loadEngine=FILE (see 'trtcore --help')")
    if given.load_engine is not None and given.output is not None:
        raise InputError("--saveEngine needs --onnx, not --loadEngine")
    if given.device == 0 and not torch.cuda.is_available():
        given.device = None  # Scripts name the first GPU by habit, and building needs none.
    given.no_cache |= given.no_builder_cache
    require_writable(given)
    _load_plugins(given)
    with cache_files(given):
        result = _loaded(given) if given.onnx is None else _built(given)
    show(result, given.json)


def _load_plugins(given: argparse.Namespace) -> None:
    """Loads each library of plugins, which registers them with the TensorRT that is loaded already."""
    for path in given.static_plugins:
        if (tensorrt := _tensorrt.find(locate(given.device, given.executor).device)).is_rtx:
            raise UnsupportedError(
                f"--staticPlugins is refused, since {tensorrt.name} takes no plugins. Use classic TensorRT, or export "
                f"the model with standard operators. {_tensorrt.choice_hint()}"
            )
        try:
            ctypes.CDLL(os.path.abspath(path) if os.path.exists(path) else path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"the plugin library does not load: {error}") from None


def _any(given: argparse.Namespace, names: str) -> bool:
    return any(getattr(given, name) for name in names.split())


def _loaded(given: argparse.Namespace) -> dict[str, Any]:
    if (model := open_compiled(given.load_engine, given)) is None:
        given.onnx = given.load_engine
        model = Runnable.of(build(given))
    elif _any(given, _FOR_BUILDING) or given.rtx_cuda_graph_strategy == "disable":
        warn(f"'{given.load_engine}' is compiled already, so the flags for building have no effect")
    given.shapes = given.opt_shapes | given.shapes
    tensors = None if given.skip_inference else commands.tensors_for(model, given, may_invent=True)
    return {"loaded": given.load_engine} | _examined(model, tensors, given)


def _built(given: argparse.Namespace) -> dict[str, Any]:
    fast = build(given)
    model, result = Runnable.of(fast), dict[str, Any](report=fast.report)
    has_gpu = fast.report.executor == "tensorrt"
    is_timed = not given.skip_inference and (has_gpu or _any(given, _FOR_CALLING))
    tensors = commands.tensors_for(model, given, may_invent=True) if is_timed else None
    if given.output is not None:
        save(fast, given.output)
        result["wrote"] = given.output
        if os.path.isfile(given.output) and kind_of(given.output) is Kind.ENGINE:
            for each in (each for each in contents_of(fast).programs[0].signature.inputs if not each.bound):
                warn(f"the model never reads '{each.name}', so the engine has no such input")
            # A plain plan has no buckets, checks or placed operators, so the module's times would not be its own.
            if has_gpu and tensors and (plain := open_compiled(given.output, given)):
                by_name = dict(zip((each.name for each in model.signature.inputs), tensors, strict=True))
                if all(each.name in by_name for each in plain.signature.inputs):
                    model, tensors = plain, [by_name[each.name] for each in plain.signature.inputs]
    return result | _examined(model, tensors, given)


def _examined(model: Runnable, tensors: list[torch.Tensor] | None, given: argparse.Namespace) -> dict[str, Any]:
    """Times the model unless `tensors` is None, and adds what the flags ask to see."""
    result = dumps.of_engine(model, given)
    if (given.dump_profile or given.export_profile) and model.location.executor != "tensorrt":
        warn("layers are timed only on a GPU, so there is no profile")
        given.dump_profile, given.export_profile = False, None
    if tensors is None:
        if _any(given, f"{_FOR_CALLING} dump_profile export_profile"):
            warn("--skipInference makes no calls, so there are no times or results")
        return result
    load = timing.Load(
        given.iterations,
        given.warm_up,
        seconds=given.duration,
        idle_ms=given.idle_time,
        streams=given.inf_streams,
        transfers=given.include_data_transfers,
    )
    summary, calls = timing.measure(model, tensors, load, given.percentile)
    return result | summary | dumps.of_calls(model, tensors, calls, given)
