"""Turns trtexec's flags into the arguments of `compile`."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch

import trtcore
from trtcore._base.errors import InputError, UnsupportedError, warn
from trtcore._base.kinds import Kind, kind_of
from trtcore._base.onnx_extra import require_onnx
from trtcore._cli import flags, sources
from trtcore._cli.compiled import compile_for
from trtcore._cli.destination import require_writable
from trtcore._cli.trtexec.parser import TYPES, Pair
from trtcore._engines import tensorrt as _tensorrt
from trtcore._spec.options import CURRENT_GPU, Options, locate

# The value of `quantize` for each flag. Of several flags, the first in this order counts.
_QUANTIZED = {"int8": "int8", "best": "int8", "fp8": "fp8", "int4": "int4_weights"}


def build(given: argparse.Namespace) -> trtcore.CompiledModule:
    """Compiles the model of --onnx as the flags ask."""
    sources.require_source(given.onnx)
    model, is_quantized = given.onnx, False
    if kind_of(given.onnx) is Kind.ONNX:
        require_onnx()
        from trtcore._cli.trtexec.onnx_model import prepared

        model, is_quantized = prepared(given.onnx, given.input_types, given.output_types)
    elif any((*(given.input_types or ()), *(given.output_types or ()))):
        raise InputError(f"only an ONNX model's inputs and outputs take other types; export '{given.onnx}' with them")
    arguments = sources.arguments(model, given)
    require_writable(given)
    options = flags.options(given) | _precision(given, is_quantized)
    options["cuda_graphs"] = not given.no_cuda_graph and given.rtx_cuda_graph_strategy != "disable"
    return compile_for(given.output, arguments, options | _hardware(given, Options.parse(options)))


def _precision(given: argparse.Namespace, is_quantized: bool) -> dict[str, Any]:
    """Returns the options for the narrowest types that the flags allow. trtexec's flags are permissions."""
    precision = torch.float16 if given.fp16 or given.best else torch.bfloat16 if given.bf16 else None
    if given.bf16 and precision != torch.bfloat16:
        warn("--bf16 has no effect, since an engine has one half type and float16 is allowed too")
    narrow = [name for name in _QUANTIZED if getattr(given, name)]
    quantize = given.quantize or (_QUANTIZED[narrow[0]] if narrow and not is_quantized else None)
    for name in narrow:
        if is_quantized and not given.quantize:
            warn(f"--{name} quantises nothing more, since the model's own quantisation nodes decide")
        elif _QUANTIZED[name] != quantize:
            warn(f"--{name} has no effect, since an engine has one kind of quantisation, which is {quantize} here")
    keep_fp32 = [*given.keep_fp32, *_in_float32(given.layer_precisions, precision)]
    return {"precision": precision, "quantize": quantize, "keep_fp32": keep_fp32}


def _in_float32(layers: Sequence[Pair], precision: torch.dtype | None) -> list[str]:
    """Returns the names that --layerPrecisions keeps in float32. The others may only repeat the engine's precision."""
    types = {name: {TYPES.get(each) for each in value.split("+")} for name, value in layers}
    for name, value in layers:
        if not types[name] <= {torch.float32, precision or torch.float32}:
            raise InputError(
                f"the layer type '{name}:{value}' is refused, since a layer can only be kept in fp32. Lower all "
                "layers with --fp16, --bf16 or --int8, and name those to keep."
            )
    return [name for name, each in types.items() if torch.float32 in each]


def _is_portable(given: argparse.Namespace) -> bool:
    return given.hardware_compatibility_level != "none" or given.runtime_platform != "SameAsBuild"


def _hardware(given: argparse.Namespace, options: Options) -> dict[str, Any]:
    """Returns the options for the GPUs that the flags ask for. This GPU is left out if it is not among them."""
    if given.use_gpu:
        if given.target or given.cpu_only or _is_portable(given):
            raise InputError("--useGpu ties the engine to this GPU, so it cannot go with flags that ask for others")
        return {"target": CURRENT_GPU}
    location = locate(options.device, options.executor)
    is_for_others = False
    if location.executor == "tensorrt" and options.target not in ((), CURRENT_GPU) and not given.cpu_only:
        is_for_others = _tensorrt.capability_of(location.device) not in options.target
        if is_for_others:
            warn("the engine is not for this GPU, so it is built as with --cpuOnly")
    if _is_portable(given):
        tensorrt = _tensorrt.find(location.device)
        if not tensorrt.is_rtx:
            raise UnsupportedError(
                f"{tensorrt.name} is used only for this GPU and platform. Set TRTCORE_TENSORRT=tensorrt_rtx, or write "
                "--saveEngine=model.trtcore, which is rebuilt for another GPU."
            )
        # An older GPU would otherwise get an engine for itself alone.
        is_old = bool(tensorrt.default_target(location.device))
        is_for_others |= is_old and given.hardware_compatibility_level == "ampere+" and not options.target
    return {"device": "cpu", "executor": "reference"} if given.cpu_only or is_for_others else {}
