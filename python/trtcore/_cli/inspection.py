"""`trtcore inspect`, which describes a model file without building anything."""

import argparse
import collections
import os
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import LoadError
from trtcore._base.kinds import Kind, kind_of
from trtcore._base.onnx_extra import require_onnx
from trtcore._cli.output import show
from trtcore._files.archive import reading
from trtcore._files.plain import load_engine
from trtcore._frontends.pytorch.capture.model import load_model
from trtcore._runtime.module import contents_of
from trtcore._runtime.torchscript.scripting import entry_of
from trtcore._spec.report import Report


def inspect(given: argparse.Namespace) -> None:
    kind = kind_of(given.model)
    facts = _READERS[kind](given.model)
    show({"format": kind.value, "bytes": os.path.getsize(given.model)} | facts, given.json)


def _ports(call: _C.Signature) -> dict[str, Any]:
    """Describes the inputs and outputs in a signature. That of a call that spans several engines has no outputs."""
    sides = {"inputs": call.inputs, "outputs": call.outputs}
    return {side: {each.name: call.describe(each) for each in ports} for side, ports in sides.items() if ports}


def _archive(path: str) -> dict[str, Any]:
    try:
        with reading(path) as reader:
            manifest = reader.manifest
    except LoadError as error:
        raise LoadError(f"cannot load '{path}': {error}") from None
    plans = [each for each in manifest["tensors"] if each["role"] == "plan"]
    first, *others = manifest["programs"]
    return {
        "written_by": f"trtcore {manifest['writer']}",
        "portable": all("network" in each for each in plans),
        **_ports(_C.Signature.parse(manifest["signature"] if others else first["signature"])),
        "report": Report.from_dict(manifest["report"]),
    }


def _engine(path: str) -> dict[str, Any]:
    return _ports(contents_of(load_engine(path, None)).signature)


def _compiled_script(path: str) -> dict[str, Any]:
    return _ports(entry_of(torch.jit.load(path, map_location="cpu")))


def _script(path: str) -> dict[str, Any]:
    return {"inputs": {each.name: str(each.type) for each in load_model(path).forward.schema.arguments[1:]}}


def _program(path: str) -> dict[str, Any]:
    program = load_model(path)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def described(names: Any) -> dict[str, str]:
        tensors = {name: values[name] for name in names if isinstance(values.get(name), torch.Tensor)}
        return {name: f"{dtype_name(each.dtype)}{list(each.shape)}" for name, each in tensors.items()}

    calls = (str(node.target) for node in program.graph.nodes if node.op == "call_function")
    return {
        "inputs": described(program.graph_signature.user_inputs),
        "outputs": described(program.graph_signature.user_outputs),
        "operators": dict(collections.Counter(calls).most_common()),
    }


def _onnx(path: str) -> dict[str, Any]:
    require_onnx()
    from trtcore._engines.onnx.graphs import type_name
    from trtcore._frontends.onnx.inputs import declared_shape
    from trtcore._frontends.onnx.reading import read

    def described(value: Any) -> str:
        shape = declared_shape(value)
        sizes = "..." if shape is None else ", ".join("?" if size is None else str(size) for size in shape)
        return f"{type_name(value)}[{sizes}]"

    model = read(path)
    return {
        "written_by": f"{model.producer_name or 'unknown'} {model.producer_version or ''}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "inputs": {value.name: described(value) for value in model.graph.inputs},
        "outputs": {value.name: described(value) for value in model.graph.outputs},
        "operators": dict(collections.Counter(node.op_type for node in model.graph.all_nodes()).most_common()),
    }


_READERS = {
    Kind.TRTCORE: _archive,
    Kind.ENGINE: _engine,
    Kind.COMPILED_SCRIPT: _compiled_script,
    Kind.SCRIPT: _script,
    Kind.PROGRAM: _program,
    Kind.ONNX: _onnx,
}
