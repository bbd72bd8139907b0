"""Reads an ONNX model, and names what is wrong with its files."""

import contextlib
import os
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from trtcore._base.errors import InputError
from trtcore._base.kinds import require_model_file
from trtcore._base.progress import silenced
from trtcore._spec.report import Repair

_IR_VERSION = 8
# Before this opset, operators broadcast by other rules, and ONNX Runtime does not have them.
_FIRST_OPSET = 7


def read(source: Any) -> ir.Model:
    """Reads a model from a path or a ModelProto.

    The ModelProto is not changed. External data is memory-mapped, not read.
    """
    name, folder, proto = "the ModelProto", None, source
    if isinstance(source, str | os.PathLike):
        require_model_file(source)
        name, folder = f"'{os.fspath(source)}'", os.path.dirname(os.path.abspath(source))
        try:
            proto = onnx.load(source, format="protobuf", load_external_data=False)
        except DecodeError:
            raise InputError(f"{name} is cut off, damaged or not an ONNX model: it does not parse") from None
    if not (proto.graph.output and proto.opset_import):
        raise InputError(
            f"{name} is cut off or not an ONNX model: it has no {'opset' if proto.graph.output else 'outputs'}"
        )
    try:
        model = ir.from_proto(proto)
        model.graph.sort()
    except Exception as error:
        raise InputError(f"{name} is not a valid ONNX model: {error.__cause__ or error}") from None
    _require_sources(model, name)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", _FIRST_OPSET)
    # Old exporters list weights among the inputs. They count as constants, unless a call gives them.
    declared = [value.name for value in model.graph.inputs]
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _IR_VERSION)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        value.const_value = _detached(value.const_value, name, folder)
    for node in model.graph.all_nodes():
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR:
                tensor = _detached(attribute.value, name, folder)
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)
    if model.opset_imports[""] < _FIRST_OPSET:
        with contextlib.suppress(RuntimeError):
            model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), _FIRST_OPSET))
    _name_nodes(model)
    model.meta["declared_inputs"] = declared
    return model


def _name_nodes(model: ir.Model) -> None:
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = node.name or f"{node.op_type}_{index}"
        node.domain = "" if node.domain == "ai.onnx" else node.domain


def inline_functions(model: ir.Model) -> list[Repair]:
    """Writes out the calls of a model's own functions, and returns them for the report. It also infers all types."""
    calls = [node for node in model.graph if node.op_identifier() in model.functions]
    if model.functions:
        common.InlinePass()(model)
        _name_nodes(model)
    with silenced("onnx_ir"):
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    return [Repair(node.op_type, node.name or "", "the model's own function, written out") for node in calls]


def _require_sources(model: ir.Model, name: str) -> None:
    read = [value for node in model.graph.all_nodes() for value in node.inputs if value is not None]
    for value in (*read, *model.graph.outputs):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise InputError(f"{name} is not a valid ONNX model: nothing in it gives the value '{value.name}'")


def _detached(tensor: Any, name: str, folder: str | None) -> Any:
    """Returns a tensor with the same data, which can be renamed without changing the user's ModelProto."""
    if tensor.dtype == ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy(), name=tensor.name)
    if isinstance(tensor, ir.ExternalTensor):
        tensor = _external(tensor, name, folder)
    try:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    except ValueError as error:
        raise InputError(f"{name} is damaged: its tensor '{tensor.name}' does not load: {error}") from None


def _external(tensor: ir.ExternalTensor, name: str, folder: str | None) -> ir.ExternalTensor:
    location = os.path.normpath(tensor.location)
    if folder is None:
        raise InputError(f"{name} lacks its external data '{location}'; pass the path of the model instead")
    if os.path.isabs(location) or location.split(os.sep)[0] == os.pardir:
        raise InputError(f"{name} names the external data '{location}', which is outside its folder")
    path = os.path.join(folder, location)
    require_model_file(path, "external data file")
    if os.path.getsize(path) < (needed := (tensor.offset or 0) + tensor.nbytes):
        raise InputError(
            f"the external data file '{path}' is cut off: it has {os.path.getsize(path)} bytes of {needed} or more"
        )
    # Model caches keep each file as a link to another folder.
    real = os.path.realpath(path)
    return ir.ExternalTensor(real, tensor.offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name)
