"""Gives an ONNX model the types of --inputIOFormats and --outputIOFormats, by casts at its two ends."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import InputError
from trtcore._frontends.onnx.reading import read

Types = Sequence[torch.dtype | None] | None

_FLOATS = {ir.DataType.DOUBLE, ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_INTEGERS = {ir.DataType.INT64, ir.DataType.INT32}


def prepared(path: str, input_types: Types, output_types: Types) -> tuple[Any, bool]:
    """Returns the model to compile, which is its path unless a type changes, and whether it is quantised already."""
    model = read(path)
    graph = model.graph
    is_quantized = any(node.op_type.endswith("DequantizeLinear") for node in graph.all_nodes())
    inputs = list(_changes(graph.inputs, input_types, "--inputIOFormats"))
    outputs = list(_changes(graph.outputs, output_types, "--outputIOFormats"))
    for index, inner, outer in outputs:
        if inner.is_graph_input():
            raise InputError(f"--outputIOFormats cannot change '{inner.name}', which is an input too")
        inner.name = f"{outer.name}%inner"
        graph.append(ir.node("Cast", [inner], {"to": int(outer.dtype or 0)}, outputs=[outer]))
        graph.outputs[index] = outer
    for index, old, outer in inputs:
        inner = ir.Value(name=f"{old.name}%inner", type=old.type, shape=old.shape)
        old.replace_all_uses_with(inner, replace_graph_outputs=True)
        graph.inputs[index] = outer
        graph.append(ir.node("Cast", [outer], {"to": int(inner.dtype or 0)}, outputs=[inner]))
    graph.sort()
    return ir.to_proto(model) if inputs or outputs else path, is_quantized


def _changes(values: Sequence[ir.Value], types: Types, flag: str) -> Iterator[tuple[int, ir.Value, ir.Value]]:
    """Yields the position of each value that gets another type, the value, and a new one of that type."""
    if not types:
        return
    if len(types) not in (1, len(values)):
        names = ", ".join(str(each.name) for each in values)
        raise InputError(f"{flag} has {len(types)} entries, and needs one for all of {names}, or one for each")
    for index, value in enumerate(values):
        if (wanted := types[index % len(types)]) is None or (dtype := from_torch_dtype(wanted)) == value.dtype:
            continue
        if not any({dtype, value.dtype} <= family for family in (_FLOATS, _INTEGERS)):
            raise InputError(
                f"{flag} cannot make '{value.name}' {dtype_name(wanted)}, since a cast from {value.dtype} would change "
                "its values by more than rounding. Give it its own type, or export the model with the conversion in it."
            )
        yield index, value, ir.Value(name=value.name, type=ir.TensorType(dtype), shape=value.shape)
