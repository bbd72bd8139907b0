"""Runs a plain TensorRT plan, whoever built it, as a compiled module."""

import json
from pathlib import Path
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.cache import Cache
from trtcore._base.errors import LoadError
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.plan import Plan
from trtcore._engines.tensorrt import TensorRT
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import CompiledModule
from trtcore._runtime.writer import ProgramWriter
from trtcore._spec.call import CallForm
from trtcore._spec.options import locate
from trtcore._spec.report import EngineInfo, Report
from trtcore._spec.signature import located
from trtcore._spec.structure import named_results


def load_engine(path: str, device: Any) -> CompiledModule:
    """A compiled module that runs the plain TensorRT plan in a file."""
    location, tensorrt = locate(device, "auto"), _tensorrt.find()
    if location.executor != "tensorrt":
        raise LoadError(f"'{path}' is a plain engine, which TensorRT opens on a GPU only; a .trtcore file needs none")
    data = Path(path).read_bytes()
    runtime = tensorrt.api.Runtime(tensorrt.logger)
    with torch.cuda.device(location.device):
        if (engine := runtime.deserialize_cuda_engine(data)) is None:
            raise LoadError(f"{tensorrt.name} refuses '{path}': it is cut off, or is for another release or GPU")
        call = located(signature_of(tensorrt, engine), location)
        del engine

    plan = Plan.of(json.dumps({"builder": tensorrt.name}).encode(), data, b"", b"")
    writer = ProgramWriter(len(call.inputs), location)
    writer.graph.output(writer.execute(plan.pack(Cache.of(True)), call, writer.arguments))
    program = writer.finish(call, named_results([each.name for each in call.outputs]))
    report = Report(location.executor, tensorrt.name, [EngineInfo(0, 0, *call.describe_engine(), len(data))])
    form = CallForm.of_tensors([each.name for each in call.inputs])
    return CompiledModule(Contents(form, call, (program,), report), {"device": location.device})


def signature_of(tensorrt: TensorRT, engine: Any) -> _C.Signature:
    """The signature of a plain engine, with the ranges of its first optimisation profile."""
    inputs, outputs, symbols = [], [], list[_C.Symbol]()
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        dtype, shape = tensorrt.dtype_name(engine.get_tensor_dtype(name)), list(engine.get_tensor_shape(name))
        if dtype is None or engine.is_shape_inference_io(name) or engine.get_tensor_format(name).name != "LINEAR":
            raise LoadError(f"the engine's tensor '{name}' is a shape, or has a type or a layout that PyTorch lacks")
        if engine.get_tensor_mode(name).name == "OUTPUT":
            outputs.append(_C.Binding(name, dtype, shape))
            continue
        for axis in (axis for axis, size in enumerate(shape) if size < 0):
            low, optimal, high = (each[axis] for each in engine.get_tensor_profile_shape(name, 0))
            symbols.append(_C.Symbol(f"d{len(symbols)}", low, high, [optimal]))
            shape[axis] = symbols[-1].name
        inputs.append(_C.Binding(name, dtype, shape))
    return _C.Signature(inputs, outputs, symbols)
