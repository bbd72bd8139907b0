"""Turns Torch-TensorRT's settings into trtcore's options."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, UnsupportedError, warn
from trtcore._spec.options import Options
from trtcore.compat._descriptions import Device
from trtcore.compat._rules import screened, warn_once

_HALF = torch.float16, torch.bfloat16
_NARROW = {torch.int8, torch.float8_e4m3fn, torch.float4_e2m1fn_x2}
# The settings that `options_for` translates. Those named as trtcore's own options need no translation.
TRANSLATED = (
    "enabled_precisions enable_autocast autocast_low_precision_type autocast_excluded_ops autocast_excluded_nodes "
    "autocast_calibration_dataloader calibrator disable_tf32 torch_executed_ops torch_executed_modules "
    "require_full_compilation workspace_size cache_built_engines reuse_cached_engines engine_cache_dir"
)


def options_for(model: Any, settings: Mapping[str, Any], for_engine: bool = False) -> dict[str, Any]:
    """Returns the options for compiling a model with these settings, among which may be trtcore's own."""
    own = screened(dict(settings), for_engine)
    if own.pop("dryrun", False):
        raise UnsupportedError("dryrun is refused here, since there is no report to print. Pass it to compile.")
    given = {name: own.pop(name, None) for name in TRANSLATED.split()}
    options = _precision(given) | {
        "tf32": not given["disable_tf32"],
        "fallback": not given["require_full_compilation"],
        "workspace_bytes": given["workspace_size"] or None,
        "cache": False not in (given["cache_built_engines"], given["reuse_cached_engines"])
        and (given["engine_cache_dir"] or True),
    }
    options |= own | {"device": _device(own.get("device"))}
    options["run_in_torch"] = [
        *_listed(given["torch_executed_ops"]),
        *(path for name in _listed(given["torch_executed_modules"]) for path in _of_class(name, model)),
        *_listed(own.get("run_in_torch")),
    ]
    options["keep_fp32"] = [
        *_listed(given["autocast_excluded_ops"]),
        *(entry for pattern in _listed(given["autocast_excluded_nodes"]) for entry in _matching(pattern, model)),
        *_listed(own.get("keep_fp32")),
    ]
    # Parsing reads the calibration data, which an iterator gives only once.
    return options | {"calibration": Options.parse(options).calibration}


def _precision(given: Mapping[str, Any]) -> dict[str, Any]:
    enabled = set(_listed(given["enabled_precisions"]))
    if others := enabled - {torch.float32, *_HALF, *_NARROW}:
        raise InputError(f"enabled_precisions takes dtypes such as torch.float16, not {others.pop()!r}")
    options: dict[str, Any] = {"precision": next((each for each in _HALF if each in enabled), None)}
    if given["enable_autocast"] and given["autocast_low_precision_type"] is not None:
        options["precision"] = given["autocast_low_precision_type"]
        options["calibration"] = given["autocast_calibration_dataloader"]
    if given["calibrator"] is not None and torch.int8 in enabled:
        return options | {"quantize": "int8", "calibration": given["calibrator"]}
    if given["calibrator"] is not None:
        warn_once("calibrator has no effect, since enabled_precisions lacks torch.int8")
    if enabled & _NARROW:
        warn_once(
            "8 or 4 bits in enabled_precisions quantise nothing, since the model's own quantisers decide. For a model "
            "that has none, pass quantize='int8' or 'fp8'."
        )
    return options


def _device(device: Any) -> Any:
    if isinstance(device, Mapping):
        known = "gpu_id", "dla_core", "device_type", "allow_gpu_fallback"
        if others := device.keys() - known:
            raise InputError(f"a device has the keys {', '.join(known)}, and not {others.pop()!r}")
        device = Device(**device)
    elif isinstance(device, str) and device.lower().startswith(("gpu", "dla")):
        device = Device(device)
    if not isinstance(device, Device):
        return device
    # Scripts name the first GPU by habit, and compiling needs none.
    return None if device.gpu_id == 0 and not torch.cuda.is_available() else device.gpu_id


def _listed(entries: Any) -> list[Any]:
    if isinstance(entries, str | torch.dtype | internals.OpOverload | internals.OpOverloadPacket):
        return [entries]
    return list(entries or ())


def _submodules(model: Any) -> dict[str, torch.nn.Module]:
    """Returns the submodules that a model calls, by their paths. A graph calls none."""
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.fx.GraphModule):
        return {}
    return {path: module for path, module in model.named_modules(remove_duplicate=False) if path}


def _class_name(module: torch.nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return re.sub(r"__torch__\.|___torch_mangle_\d+\.", "", str(module._c._type()))
    return f"{type(module).__module__}.{type(module).__qualname__}"


def _of_class(name: str, model: Any) -> list[str]:
    paths = [path for path, module in _submodules(model).items() if f".{_class_name(module)}".endswith(f".{name}")]
    if not paths:
        warn(
            f"torch_executed_modules: {name!r} has no effect, since the model calls no submodule of that class. An "
            "exported graph calls none, so name its operators in torch_executed_ops."
        )
    return paths


def _matching(pattern: str, model: Any) -> list[Any]:
    """Returns the submodules whose names match. For a graph, it returns the operators of the nodes that do."""

    def matches(path: str) -> bool:
        return any(re.match(pattern, each) for each in (path, path.rpartition(".")[2]))

    found: list[Any] = list(filter(matches, _submodules(model)))
    for node in model.graph.nodes if isinstance(model, torch.export.ExportedProgram | torch.fx.GraphModule) else ():
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        if isinstance(node.target, internals.OpOverload) and any(map(matches, [node.name, *paths])):
            found.append(node.target)
    if not found:
        warn(f"autocast_excluded_nodes: {pattern!r} has no effect, since it matches nothing in the model")
    return found
