"""Defines the flags that the commands share, and parses their values."""

import argparse
import math
import re
from typing import Any

import torch

from trtcore._base.cache import CacheOption
from trtcore._spec.options import QUANTIZED_TYPES

Shapes = dict[str, tuple[int, ...]]

# A name may hold colons, and commas too if it is quoted. Shells leave a backslash before some quotes.
_ENTRY = re.compile(r"""(?:\s*\\?(['"])(?P<quoted>.+?)\\?\1|(?P<plain>[^,]+)):(?P<sizes>[^,:]*)(?:,|\Z)""", re.DOTALL)
_BYTES = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:(b)|([kmg])(?:i?b)?)?", re.IGNORECASE | re.ASCII)
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_IN_FLAGS = {
    "verify=False": "--no-verify",
    "fallback=False": "--no-fallback",
    "portable=False": "--no-portable",
    "executor='reference'": "--executor=reference",
    "tf32=False": "--no-tf32",
    "cast_inputs=True": "--cast-inputs",
    "run_in_torch": "--run-in-torch",
    "keep_fp32": "--keep-fp32",
    "trtcore.save or TorchScript": ".trtcore or .ts files",
    "Pass real example inputs": "Pass real values with --inputs",
}


def reworded(message: str) -> str:
    """Returns a message with the names of Python's options replaced by the command's flags."""
    return re.sub("|".join(map(re.escape, _IN_FLAGS)), lambda found: _IN_FLAGS[found[0]], message)


def shapes(text: str) -> Shapes:
    """Parses a list of named shapes, such as "input:0:1x3x224x224,'mask':1x224"."""
    found: Shapes = {}
    position = 0
    while position < len(text) or not found:
        if (entry := _ENTRY.match(text, position)) is None:
            raise argparse.ArgumentTypeError(
                f"{text[position:]!r} is not a name and a shape, such as input:1x3x224x224"
            )
        name, sizes = entry["quoted"] or entry["plain"].strip(), entry["sizes"].strip().lower()
        if not re.fullmatch(r"|scalar|\d{1,10}(x\d{1,10})*", sizes, re.ASCII):
            raise argparse.ArgumentTypeError(f"the shape of {name!r} is {sizes!r}, and must be such as 1x3x224x224")
        if name in found:
            raise argparse.ArgumentTypeError(f"{name!r} has two shapes")
        found[name], position = tuple(map(int, re.findall(r"\d+", sizes))), entry.end()
    return found


def workspace_bytes(text: str) -> int:
    """Parses a workspace size into bytes, such as "workspace:1024" (in MiB) or "workspace:1G"."""
    for entry in text.split(","):
        pool, _, size = entry.rpartition(":")
        if pool.strip() not in ("", "workspace"):
            raise argparse.ArgumentTypeError(
                f"the pool {pool!r} is refused, since trtcore sets only 'workspace'. Leave it out"
            )
        if (parts := _BYTES.fullmatch(size.strip())) is None:
            raise argparse.ArgumentTypeError(f"{entry!r} is not a size such as workspace:1024 (MiB) or workspace:1G")
    if "," in text:
        raise argparse.ArgumentTypeError("the pool 'workspace' is given twice")
    assert parts is not None
    return int(float(parts[1]) * _UNITS[(parts[2] or parts[3] or "m").lower()])


def at_least(least: int, kind: type) -> Any:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"it must be {least} or more, not {text}")
        return value

    return number


class Once(argparse.Action):
    """An action that stores a flag's value, and refuses a second, different one that argparse would accept."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        given = vars(namespace).setdefault("flags_given", {})
        if given.setdefault(self.dest, values) != values:
            raise argparse.ArgumentError(self, "it is given twice, with different values")
        setattr(namespace, self.dest, values)


class _MergedShapes(argparse.Action):
    """An action that adds a flag's shapes to those from its earlier uses."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        for name in (name for name, shape in values.items() if earlier.get(name, shape) != shape):
            raise argparse.ArgumentError(self, f"{name!r} has two shapes")
        setattr(namespace, self.dest, earlier | values)


def add_page(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--html", dest="output", nargs="?", const="report.html", metavar="FILE", help=meaning)


def add_reporting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--verbose", "-v", action="store_true", help="log each step and TensorRT's messages")


def _add_shapes(parser: argparse.ArgumentParser) -> None:
    settings: dict[str, Any] = {"type": shapes, "action": _MergedShapes, "default": {}, "metavar": "SPEC"}
    parser.add_argument("--shapes", **settings, help="such as ids:1x128,'x:0':1x3x8x8")
    for end, meaning in (("min", "smallest"), ("opt", "optimal"), ("max", "largest")):
        names = f"--{end}-shapes", f"--{end}Shapes"
        parser.add_argument(*names, **settings, help=f"the {meaning} shapes of a range")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    arrays = "real values: X.npy in order, NAME=X.npy, or an .npz file"
    parser.add_argument("--inputs", nargs="+", action="extend", default=[], metavar="ARRAYS", help=arrays)
    parser.add_argument("--cast-inputs", action="store_true", help="convert inputs of another dtype")
    parser.set_defaults(load_inputs=[])
    _add_shapes(parser)


def add_precision(parser: argparse.ArgumentParser) -> None:
    precision = parser.add_mutually_exclusive_group()
    for flag, dtype in (("--fp16", torch.float16), ("--bf16", torch.bfloat16)):
        precision.add_argument(flag, dest="precision", action="store_const", const=dtype, help=f"compute in {dtype}")


def add_compiling(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(precision=None, cache=True)
    parser.add_argument("--no-tf32", "--noTF32", action="store_true", help="keep float32's full precision")
    parser.add_argument("--workspace", "--memPoolSize", type=workspace_bytes, metavar="SIZE", help="workspace:MiB")
    parser.add_argument("--optimization-level", "--builderOptimizationLevel", type=int, choices=range(6))
    parser.add_argument("--quantize", choices=QUANTIZED_TYPES, help="activations are calibrated on --inputs")
    for flag, meaning in (("--keep-fp32", "in float32"), ("--run-in-torch", "out of engines")):
        parser.add_argument(flag, action="append", default=[], metavar="GLOB", help=f"modules or operators {meaning}")
    parser.add_argument("--no-fallback", action="store_true", help="fail if anything cannot run in TensorRT")
    parser.add_argument("--no-verify", action="store_true", help="do not compare with the original")
    parser.add_argument("--no-cache", action="store_true", help="neither read nor write the cache")
    parser.add_argument("--target", action="append", metavar="CAPABILITY", help="such as 8.9; may be repeated")
    parser.add_argument("--device", type=lambda text: int(text) if text.isdecimal() else text, help="such as cuda:1")
    parser.add_argument("--executor", choices=("auto", "tensorrt", "reference"), default="auto")


def add_timing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--iterations", type=at_least(1, int), metavar="N", help="timed calls (default: 200)")
    warm_up = "milliseconds of calls before timing (default: 200)"
    parser.add_argument("--warm-up", "--warmUp", type=at_least(0, float), default=200, metavar="MS", help=warm_up)


def cache(given: argparse.Namespace) -> CacheOption:
    return not given.no_cache and given.cache


def options(given: argparse.Namespace) -> dict[str, Any]:
    """Returns the options of `compile` that the flags ask for."""
    same = "precision quantize keep_fp32 run_in_torch cast_inputs target device executor optimization_level"
    return {name: getattr(given, name) for name in same.split()} | {
        "workspace_bytes": given.workspace,
        "tf32": not given.no_tf32,
        "fallback": not given.no_fallback,
        "verify": not given.no_verify,
        "cache": cache(given),
        "progress": not given.verbose,
    }
