"""Defines the flags of trtexec and tensorrt_rtx that work here, and parses their values."""

import argparse
import re
from typing import Any, NamedTuple

import torch

from trtcore._cli import flags

TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int32": torch.int32,
    "int64": torch.int64,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "bool": torch.bool,
    "fp8": torch.float8_e4m3fn,
}
_PAIR = re.compile(r"""\s*(?:\\?(['"])(?P<quoted>.+?)\\?\1|(?P<plain>[^,]+)):(?P<value>[^,]+)(?:,|\Z)""")


class Pair(NamedTuple):
    name: str
    value: str


def _pairs(text: str) -> list[Pair]:
    """Parses a list such as "'input:0':x.dat,mask:mask.dat"."""
    if not text or _PAIR.sub("", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as NAME:VALUE,NAME:VALUE")
    return [Pair(each["quoted"] or each["plain"], each["value"]) for each in _PAIR.finditer(text)]


def _formats(text: str) -> list[torch.dtype | None]:
    """Parses a list such as "fp16:chw,int32:chw" into dtypes, with None for an entry that has only a layout."""
    dtypes = []
    for entry in text.split(","):
        kind, _, layouts = entry.strip().rpartition(":")
        if kind and kind not in TYPES:
            raise argparse.ArgumentTypeError(f"{kind!r} is none of the types {', '.join(TYPES)}")
        if layouts in TYPES:
            raise argparse.ArgumentTypeError(f"{entry!r} lacks a layout, as in {layouts}:chw")
        if "chw" not in layouts.split("+"):
            raise argparse.ArgumentTypeError(
                f"the layout {layouts!r} is refused, since inputs and outputs always have the plain layout 'chw'. "
                "Export the model with a transposition in it"
            )
        dtypes.append(TYPES.get(kind))
    return dtypes


def _percentiles(text: str) -> list[float]:
    ranks = [float(each) for each in text.split(",")]
    if not all(0 <= each <= 100 for each in ranks):
        raise argparse.ArgumentTypeError(f"each must be from 0 to 100, not {text}")
    return ranks


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of trtcore's own commands, and those that only trtexec has."""
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--onnx", metavar="FILE", help="the model to build")
    source.add_argument("--loadEngine", dest="load_engine", metavar="FILE", help="the engine to time")
    parser.add_argument("--saveEngine", dest="output", metavar="FILE", help="where to write the engine")
    for add in (flags.add_inputs, flags.add_compiling, flags.add_timing, flags.add_reporting):
        add(parser)

    def switch(names: str, meaning: str) -> None:
        parser.add_argument(*names.split(), action="store_true", dest=_dest(names), help=meaning)

    def value(names: str, metavar: str, meaning: str, **settings: Any) -> None:
        settings.setdefault("dest", _dest(names))
        parser.add_argument(*names.split(), metavar=metavar, help=meaning, **settings)

    for name in ("--fp16", "--bf16", "--int8", "--fp8", "--int4"):
        switch(name, f"allow {name[2:]}")
    switch("--best", "allow fp16 and int8")
    listed: dict[str, Any] = {"type": _pairs, "action": "extend", "default": []}
    value("--layerPrecisions --layerOutputTypes", "SPEC", "such as conv_1:fp32,*norm*:fp32", **listed)
    value("--inputIOFormats", "SPEC", "such as fp16:chw", type=_formats, dest="input_types")
    value("--outputIOFormats", "SPEC", "such as fp16:chw", type=_formats, dest="output_types")
    value("--loadInputs", "SPEC", "raw values, such as x:x.dat", **listed)
    capabilities: dict[str, Any] = {"type": lambda text: text.split(","), "action": "extend", "dest": "target"}
    value("--computeCapabilities", "LIST", "such as 86,89", **capabilities)
    levels = "none", "ampere+", "sameComputeCapability"
    value("--hardwareCompatibilityLevel", "LEVEL", "such as ampere+", choices=levels, default="none")
    platforms = "SameAsBuild", "WindowsAMD64"
    value("--runtimePlatform", "NAME", "such as WindowsAMD64", choices=platforms, default="SameAsBuild")
    switch("--useGpu --useGPU", "build for the GPU that is present, and no other")
    switch("--cpuOnly", "build without the GPU")
    value("--staticPlugins --plugins", "FILE", "a library of plugins", action="append", default=[])
    switch("--noBuilderCache --noCompilationCache", "as --no-cache")
    value("--timingCacheFile", "FILE", "keeps what the builder has timed")
    value("--runtimeCacheFile", "FILE", "keeps the kernels that TensorRT-RTX has compiled")

    switch("--skipInference --buildOnly", "do not time the engine")
    switch("--noCudaGraph", "time without CUDA graphs")
    strategies = "wholeGraph", "disable"
    value("--rtxCudaGraphStrategy", "NAME", "disable is --noCudaGraph", choices=strategies, default="wholeGraph")
    value("--duration", "SECONDS", "time for at least so long", type=flags.at_least(0, float), default=0)
    value("--idleTime", "MS", "a pause after each call", type=flags.at_least(0, float), default=0)
    value("--infStreams --streams", "N", "threads that call at once", type=flags.at_least(1, int), default=1)
    switch("--includeDataTransfers", "also time the copies from and to the host")
    value("--percentile", "LIST", "such as 50,99.9", type=_percentiles)

    for subject, meaning in (("Output", "results"), ("Profile", "time of each layer"), ("LayerInfo", "layers")):
        switch(f"--dump{subject}", f"print the {meaning}")
        value(f"--export{subject}", "FILE", f"write the {meaning} as JSON")
    value("--exportTimes", "FILE", "write the time of each call as JSON")
    switch("--dumpOptimizationProfile", "print the range of each input")
    switch("--dumpRawBindingsToFile", "write each input and result as a raw file")
    written = "output timing_cache_file runtime_cache_file export_output export_profile export_layer_info export_times"
    parser.set_defaults(writes=written.split())


def _dest(names: str) -> str:
    """Returns the first of some flags, such as --cpuOnly, as an attribute, such as cpu_only."""
    return re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", names.split()[0][2:])
