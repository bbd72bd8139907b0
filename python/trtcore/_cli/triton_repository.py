"""`trtcore triton`, which writes a model repository for Triton Inference Server."""

import argparse
import hashlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import trtcore
from trtcore._base.atomic import replacing
from trtcore._base.errors import InputError, UnsupportedError, ignoring_warnings
from trtcore._base.kinds import Kind, kind_of
from trtcore._cli.batching import most_rows
from trtcore._cli.output import show
from trtcore._cli.ports import Port, inputs_of, outputs_of
from trtcore._runtime.module import CompiledModule, contents_of

MODEL_FILE = "model.trtcore"
_VERSION = "1"
_CODE = "from trtcore._cli.triton_backend import TritonPythonModel  # noqa: F401\n"
_TYPES = {"float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64", "bool": "BOOL"}
_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}


def triton(given: argparse.Namespace) -> None:
    if (kind := kind_of(given.model)) is not Kind.TRTCORE:
        raise InputError(
            f"'{given.model}' is of the kind '{kind.value}', and this command takes a .trtcore file. "
            "Make one with 'trtcore build MODEL -o model.trtcore', or with trtcore.save."
        )
    name = Path(given.model).stem if given.name is None else given.name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise InputError(f"'{name}' cannot name a model in a URL; give --name with letters, digits, '_', '-' or '.'")
    with ignoring_warnings("trtcore: there is no GPU"):
        module = trtcore.load(given.model)
    if not isinstance(module, CompiledModule):
        raise UnsupportedError(f"'{given.model}' needs the model's own Python, and Triton is given only the file")
    inputs, outputs = inputs_of(contents_of(module)), outputs_of(contents_of(module))
    folder = Path(given.output, name)
    texts = {folder / _VERSION / "model.py": _CODE, folder / "config.pbtxt": _config(module, inputs, outputs)}
    for path in texts:
        _require_unedited(path)

    (folder / _VERSION).mkdir(parents=True, exist_ok=True)
    with open(given.model, "rb") as source, replacing(folder / _VERSION / MODEL_FILE) as copy:
        shutil.copyfileobj(source, copy)
    for path, text in texts.items():
        with replacing(path) as file:
            file.write(_signed(text.encode()))
    reason = module.report.not_batchable
    batching = f"none, since {reason}" if reason else f"up to {most_rows(module)} rows"
    sides = {"inputs": inputs, "outputs": outputs}
    ports = {side: {x.name: f"{x.dtype}{x.shape}" for x in each} for side, each in sides.items()}
    show({"wrote": str(folder), **ports, "batching": batching}, given.json)


def _config(module: CompiledModule, inputs: list[Port], outputs: list[Port]) -> str:
    rows = most_rows(module)
    lines = ['backend: "python"', f"max_batch_size: {rows}", *(["dynamic_batching {}"] if rows else [])]
    # KIND_AUTO makes an instance on each GPU. Several instances would each keep a state of their own.
    lines.append(f"instance_group {{ count: 1 kind: {'KIND_MODEL' if contents_of(module).state() else 'KIND_AUTO'} }}")
    return "\n".join([*lines, *_ports("input", inputs, bool(rows)), *_ports("output", outputs, bool(rows)), ""])


def _ports(side: str, ports: list[Port], is_batched: bool) -> Iterator[str]:
    if not ports or len({each.name for each in ports}) < len(ports):
        raise UnsupportedError(f"Triton needs at least one {side} tensor, and a different name for each")
    for name, dtype, shape in ports:
        if dtype not in _TYPES:
            raise UnsupportedError(
                f"{side} '{name}' is {dtype}, which Triton cannot send. Compile a wrapper that casts it."
            )
        # Triton allows neither a size of 0 nor an empty list of sizes.
        sizes = [size or -1 for size in shape[is_batched:]]
        dims = f"dims: {sizes or [1]}" + (" reshape { shape: [] }" if is_batched and not sizes else "")
        yield f"{side} {{ name: {_quoted(name)} data_type: TYPE_{_TYPES[dtype]} {dims} }}"


def _quoted(text: str) -> str:
    """Returns a string in the text format of Protocol Buffers."""
    return '"{}"'.format(re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\{ord(found[0]):03o}", text))


def _signed(text: bytes) -> bytes:
    """Returns the text under a comment that shows whether it has been edited since."""
    return f"# Written by 'trtcore triton'. Checksum: {hashlib.sha256(text).hexdigest()[:16]}\n".encode() + text


def _require_unedited(path: Path) -> None:
    if path.exists() and (held := path.read_bytes()) != _signed(held.partition(b"\n")[2]):
        raise InputError(f"'{path}' has been edited, and would be overwritten. Remove it, or give another --name.")
