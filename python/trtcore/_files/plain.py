"""Runs a plain TensorRT plan, whoever built it, as a compiled module."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.cache import Cache, CacheOption
from trtcore._base.errors import LoadError
from trtcore._base.kinds import start_of_plain_plan
from trtcore._engines.installing import choice_hint
from trtcore._engines.plan import Plan
from trtcore._engines.release import TensorRT
from trtcore._engines.tensorrt import usable
from trtcore._runtime.contents import Contents
from trtcore._runtime.drivers.any_profile import Ranges
from trtcore._runtime.module import CompiledModule
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.call import CallForm
from trtcore._spec.options import locate
from trtcore._spec.report import EngineInfo, Report
from trtcore._spec.signature import located
from trtcore._spec.structure import named_results


def load_engine(
    path: str | os.PathLike[str], device: Any, executor: str = "auto", cache: CacheOption = True
) -> CompiledModule:
    """A compiled module that runs the plain TensorRT plan in a file."""
    location = locate(device, executor)
    try:
        if location.executor != "tensorrt":
            raise LoadError("it is a plain engine, which TensorRT opens on a GPU only; a .trtcore file needs none")
        data = memoryview(Path(path).read_bytes())[start_of_plain_plan(path) :]
        with torch.cuda.device(location.device):
            tensorrt, signature, profiles = _C.exclusively(lambda: _described(data, location.device))
    except LoadError as error:
        raise LoadError(f"cannot load '{os.fspath(path)}': {error}") from None

    facts = {"builder": tensorrt.name} | ({"profiles": profiles} if len(profiles) > 1 else {})
    plan, call = Plan.of(json.dumps(facts).encode(), data, b"", b""), located(signature, location)
    writer = ProgramWriter(len(call.inputs), location)
    writer.graph.output(writer.execute(plan.pack(Cache.of(cache)), call, writer.arguments))
    program = writer.finish(call, named_results([each.name for each in call.outputs]))
    report = Report(location.executor, tensorrt.name, [EngineInfo(0, 0, *call.describe_engine(), len(data))])
    form = CallForm.of_tensors([each.name for each in call.inputs])
    return CompiledModule(Contents(form, call, (program,), report), {"device": location.device})


def _described(data: memoryview, device: torch.device) -> tuple[TensorRT, _C.Signature, list[Ranges]]:
    """The first TensorRT that opens a plan, with the plan's signature and profiles."""
    refusals = []
    for tensorrt in usable(device):
        runtime = tensorrt.api.Runtime(tensorrt.logger)
        runtime.error_recorder = recorder = tensorrt.error_recorder()
        engine = runtime.deserialize_cuda_engine(data)
        try:
            if engine is not None:
                _require_weights(tensorrt, engine)
                return tensorrt, signature_of(tensorrt, engine), profiles_of(engine)
        finally:
            # TensorRT wants an engine destroyed before its runtime, and both before their recorder.
            del engine, runtime
        refusals.append(f"{tensorrt.name} refuses it ({'; '.join(recorder.errors) or 'it gave no reason'})")
    raise LoadError(
        f"{', and '.join(refusals)}. A plain engine opens only whole, under the release that built it, with its "
        f"plugins loaded, and on the kind of GPU that it is for. {choice_hint()}"
    )


def _require_weights(tensorrt: TensorRT, engine: Any) -> None:
    # The bindings raise TypeError where TensorRT makes no refitter.
    with contextlib.suppress(TypeError):
        if engine.refittable and tensorrt.api.Refitter(engine, tensorrt.logger).get_missing_weights():
            raise LoadError("its weights were stripped. Refit the engine and serialise it again")


def _names(engine: Any, mode: str) -> list[str]:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return [name for name in names if engine.get_tensor_mode(name).name == mode]


def profiles_of(engine: Any) -> list[Ranges]:
    """For each optimisation profile, the smallest, optimal and largest shape of each input that changes."""
    changing = [name for name in _names(engine, "INPUT") if -1 in tuple(engine.get_tensor_shape(name))]
    return [
        {name: [list(each) for each in engine.get_tensor_profile_shape(name, profile)] for name in changing}
        for profile in range(engine.num_optimization_profiles)
    ]


def signature_of(tensorrt: TensorRT, engine: Any) -> _C.Signature:
    """The signature of a plain engine, whose ranges cover those of all its profiles."""

    def described(name: str) -> tuple[str, list[Any]]:
        dtype, layout = engine.get_tensor_dtype(name), engine.get_tensor_format(name).name
        if engine.is_shape_inference_io(name):
            raise LoadError(f"its tensor '{name}' holds a shape. Compile the model, so that trtcore reads the shape")
        if (known := tensorrt.dtype_name(dtype)) in (None, "int4") or layout != "LINEAR":
            raise LoadError(f"its tensor '{name}' is {dtype.name} in the format {layout}, which PyTorch lacks")
        return str(known), list(engine.get_tensor_shape(name))

    tensors = {mode: {name: described(name) for name in _names(engine, mode)} for mode in ("INPUT", "OUTPUT")}
    symbols, profiles = list[_C.Symbol](), profiles_of(engine)
    for name, (_, shape) in tensors["INPUT"].items():
        for axis in [axis for axis, size in enumerate(shape) if size < 0]:
            lows, optima, highs = ([each[name][part][axis] for each in profiles] for part in range(3))
            symbols.append(_C.Symbol(f"d{len(symbols)}", min(lows), max(highs), optima[:1]))
            shape[axis] = symbols[-1].name
    inputs, outputs = ([_C.Binding(name, *each) for name, each in side.items()] for side in tensors.values())
    return _C.Signature(inputs, outputs, symbols)
