"""Prints and writes what trtexec's --dump and --export flags ask for, in the forms of JSON that trtexec has."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base.atomic import replacing
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import warn
from trtcore._cli.compiled import Runnable
from trtcore._cli.timing import Call
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.tensorrt import TensorRTDriver
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.signature import parsed

_SHORT_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "fp8"}


def of_engine(model: Runnable, given: argparse.Namespace) -> dict[str, Any]:
    """Exports what is known without a call, and returns the part of it that is to be printed."""
    shown: dict[str, Any] = {}
    if given.dump_optimization_profile:
        shown["optimization_profile"] = {each.name: model.signature.describe(each) for each in model.signature.inputs}
    if (given.dump_layer_info or given.export_layer_info) and (module := _module(model, "layers")):
        layers = _layers(module)
        _export(given.export_layer_info, layers)
        shown |= {"layers": layers["Layers"]} if given.dump_layer_info else {}
    return shown


def of_calls(
    model: Runnable, tensors: Sequence[torch.Tensor], calls: Sequence[Call], given: argparse.Namespace
) -> dict[str, Any]:
    """Exports the times of the calls and the results of one more, and returns the part that is to be printed."""
    shown: dict[str, Any] = {}
    times = [{"startMs": start, "endMs": end, "latencyMs": end - start} for start, end in calls]
    _export(given.export_times, times)
    if given.dump_output or given.export_output or given.dump_raw_bindings_to_file:
        results = model.named_results(tensors)
        if given.export_output:
            listed = [
                {"name": name, "dimensions": _sizes(x), "values": x.flatten().tolist()} for name, x in results.items()
            ]
            _export(given.export_output, listed)
        shown |= {"outputs": {name: x.tolist() for name, x in results.items()}} if given.dump_output else {}
        if given.dump_raw_bindings_to_file:
            inputs = {each.name: x for each, x in zip(model.signature.inputs, tensors, strict=True)}
            shown["raw_files"] = [*_write_raw("input", inputs), *_write_raw("output", results)]
    if (given.dump_profile or given.export_profile) and (module := _module(model, "times of layers")):
        layers = _profile(module)
        _export(given.export_profile, [{"count": 1}, *layers])
        shown |= {"layer_ms": {each["name"]: each["timeMs"] for each in layers}} if given.dump_profile else {}
    return shown


def _module(model: Runnable, subject: str) -> CompiledModule | None:
    if model.module is None:
        warn(f"a TorchScript file gives no {subject}; pass the model, a .trtcore file or a plain plan")
    return model.module


def _layers(module: CompiledModule) -> dict[str, list[Any]]:
    """Returns the layers of all the engines as TensorRT's inspector describes them, and the engines' bindings."""
    found: dict[str, list[Any]] = {"Layers": [], "Bindings": []}
    if module.report.executor != "tensorrt":
        warn("TensorRT describes an engine only on a GPU, so the layers are the model's operators before fusion")
        operations = module.report.operations
        return found | {"Layers": [{"Name": x.module, "LayerType": x.op, "Precision": x.dtype} for x in operations]}
    for packed, text in contents_of(module).engines():
        if len((plan := Plan.unpack(packed)).engine):
            with torch.cuda.device(module.device):
                driver = TensorRTDriver.of(plan, parsed(text))
                inspector = driver.engine.create_engine_inspector()
                described = json.loads(
                    inspector.get_engine_information(driver.tensorrt.api.LayerInformationFormat.JSON)
                )
            for key, entries in described.items():
                found.setdefault(key, []).extend(entries if isinstance(entries, list) else [entries])
    return found


def _profile(module: CompiledModule) -> list[dict[str, Any]]:
    times = module.profile().times
    total = sum(each.milliseconds for each in times) or 1
    return [
        {"name": each.layer if each.engine == 0 else f"{each.layer} (engine {each.engine})"}
        | dict.fromkeys(("timeMs", "averageMs", "medianMs"), each.milliseconds)
        | {"percentage": 100 * each.milliseconds / total}
        for each in times
    ]


def _sizes(tensor: torch.Tensor) -> str:
    return "x".join(map(str, tensor.shape))


def _write_raw(side: str, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Writes each tensor's bytes into the current folder, and returns the names of the files."""
    paths: list[str] = []
    for name, tensor in tensors.items():
        dtype, stem = dtype_name(tensor.dtype), re.sub(r"[^\w.-]", "_", name)
        ending = f".{side}.{'.'.join(map(str, tensor.shape))}.{_SHORT_TYPES.get(dtype, dtype)}.raw"
        while stem + ending in paths:
            stem += "_"
        paths.append(stem + ending)
        with replacing(paths[-1]) as file:
            file.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return paths


def _export(path: str | None, value: Any) -> None:
    if path is not None:
        with replacing(path) as file:
            file.write(json.dumps(value).encode() + b"\n")
