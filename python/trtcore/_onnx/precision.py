"""Lower precision for ONNX graphs. The core chooses as it does for PyTorch, and this writes the casts."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtcore import _C
from trtcore._dtypes import dtype_name, raw_bytes, torch_dtype
from trtcore._onnx.graphs import ONNX_DTYPES, T, operands, origin, results, to_torch, torch_dtype_of, type_name
from trtcore._onnx.partition import evident_refusal
from trtcore._onnx.repairs.writing import Expr, Writer
from trtcore._onnx.retyping import Retyper, typed_with_results
from trtcore._onnx.session import Session
from trtcore._onnx.storage import network_of
from trtcore._options import Options
from trtcore._precision.treatments import choose_treatments, peak_of, treated_dtype
from trtcore._report import Pin

_FIRST_OPSET_WITH_FLOAT8, _FIRST_IR_WITH_FLOAT8 = 19, 9
_SUMS = (
    "CumSum",
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMean",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
)
# The operators that the core's rules tell apart, as it names them and their leading arguments.
_KIN = {
    **dict.fromkeys(_SUMS, ("sum",)),
    **dict.fromkeys(("ConvTranspose", "Einsum", "GRU", "LSTM", "RNN"), ("bmm",)),
    "Attention": ("scaled_dot_product_attention",),
    "Conv": ("convolution", "input", "weight"),
    "Gemm": ("addmm", "mat1", "mat2"),
    "MatMul": ("matmul", "self", "other"),
    "Mul": ("mul", "self", "other"),
    "Pow": ("pow",),
}


def peaks_in(model: ir.Model, calls: Sequence[Sequence[torch.Tensor]]) -> dict[str, float]:
    """By its name, the largest finite magnitude of each float value."""
    graph, writer = model.graph.clone(), Writer()
    values = [x for x in (*graph.inputs, *(x for node in graph for x in results(node))) if _is_float(x)]
    peaks = []
    for value in values:
        size = writer.Abs(Expr(writer, value).widened())
        peaks.append(writer.ReduceMax(writer.Where(size < np.inf, size, 0), keepdims=0).value)
    graph.extend(writer.nodes)
    graph.outputs[:] = peaks
    if not peaks:
        return {}
    session = Session(network_of(graph, model.ir_version))
    largest = np.max([session.arrays(tensors) for tensors in calls], axis=0, initial=0)
    return {str(value.name): float(peak) for value, peak in zip(values, largest, strict=True)}


def _is_float(value: ir.Value) -> bool:
    return torch_dtype_of(value) in (torch.float32, torch.float16, torch.bfloat16)


def _kin(node: ir.Node) -> tuple[str, list[str]]:
    """The operator, and a name for each input."""
    kin: Sequence[str] = ("",) if node.domain else _KIN.get(node.op_type, ("",))
    if node.op_type == "Gemm" and node.attributes.get_int("transB"):
        kin = "linear", "input", "weight"
    if node.op_type == "Gather" and not node.attributes.get_int("axis"):
        kin = "embedding", "weight"
    return f"aten.{kin[0]}", [*kin[1:], *map(str, range(len(node.inputs)))][: len(node.inputs)]


def lower(
    model: ir.Model, options: Options, peaks: Mapping[str, float], kept: Callable[[ir.Node], str | None]
) -> tuple[list[Pin], dict[tuple[str, str], str]]:
    """Changes the model. Gives the pins, and what each of the user's nodes computes in."""
    nodes, core, ids, seen = list(model.graph), _C.Graph(), dict[ir.Value, int](), dict[int, float]()

    def id_of(value: ir.Value) -> int:
        if value not in ids and value.const_value is not None and _is_float(value):
            tensor = to_torch(value.const_value.numpy())
            ids[value] = core.add_constant(dtype_name(tensor.dtype), list(tensor.shape), raw_bytes(tensor))
            seen[ids[value]] = peak_of(tensor)
        elif value not in ids:
            ids[value] = core.add_tensor(type_name(value), [])
            seen[ids[value]] = peaks.get(str(value.name), 0)
        return ids[value]

    fixed = set()
    for index, node in enumerate(nodes):
        op, names = _kin(node)
        typed = typed_with_results(node, model.opset_imports, T.FLOAT)
        if typed is None or evident_refusal(node, model.opset_imports):
            fixed.add(index)
        inputs = {
            name: x
            for at, (name, x) in enumerate(zip(names, node.inputs, strict=True))
            if x is not None and (not typed or at in typed)
        }
        inputs |= {f"outer{at}": x for at, x in enumerate(operands(node)) if x not in node.inputs}
        arguments = {name: ("value", id_of(value)) for name, value in inputs.items()}
        core.add_node(op, arguments, [id_of(value) for value in node.outputs], "", "", False)
    reasons = {index: reason for index, node in enumerate(nodes) if (reason := kept(node))}
    reasons = choose_treatments(core, options, seen, {}, dict.fromkeys(fixed, "") | reasons)

    if options.quantize == "fp8":
        model.opset_imports[""] = max(model.opset_imports[""], _FIRST_OPSET_WITH_FLOAT8)
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FLOAT8)
    retyper, quantizer, dtypes = Retyper(model), _Quantizer(core, ids, model), {}
    for index, node in enumerate(nodes):
        treatment = _C.treatment(core, index)
        dtypes[origin(node)] = treated_dtype(core, index, type_name(node.outputs[0]))
        narrow = ONNX_DTYPES[torch_dtype(treatment.narrow)]
        if treatment.weight:
            quantizer.quantize(node, treatment, _kin(node)[1])
        if narrow != T.FLOAT:
            retyper.retype(node, T.FLOAT, narrow)
    return [Pin(origin(nodes[at])[0], why, origin(nodes[at])[1], "") for at, why in reasons.items() if why], dtypes


class _Quantizer:
    def __init__(self, core: Any, ids: Mapping[ir.Value, int], model: ir.Model) -> None:
        self._core = core
        self._ids = ids
        self._graph = model.graph
        self._done: dict[Any, dict[ir.Value, ir.Value]] = collections.defaultdict(dict)

    def quantize(self, node: ir.Node, treatment: Any, names: list[str]) -> None:
        writer, stored = Writer(), ONNX_DTYPES[torch_dtype(treatment.quantized)]
        for name, axis in ((treatment.weight, treatment.weight_axis), (treatment.activation, None)):
            if not name or (value := node.inputs[names.index(name)]) is None:
                continue
            if value not in (done := self._done[axis]):
                x = Expr(writer, value)
                wide = self._activation(x, treatment.activation_peak) if axis is None else self._weight(x, axis, stored)
                wide.value.dtype, wide.value.shape = T.FLOAT, value.shape
                done[value] = wide.cast(x.dtype).value
            node.replace_input_with(names.index(name), done[value])
        for each in writer.nodes:
            each.meta["origin"] = origin(node)
        self._graph.insert_before(node, writer.nodes)

    def _weight(self, x: Expr, axis: int, stored: T) -> Expr:
        name = "int8" if stored == T.INT8 else "float8_e4m3fn"
        elements, scales = _C.quantize(self._core, self._ids[x.value], axis, name, "float32")
        constant = x.writer.constant(elements.view(stored.numpy()).reshape(x.known_shape), stored)
        return x.writer.DequantizeLinear(constant, x.writer.constant(scales.view(np.float32), T.FLOAT), axis=axis)

    def _activation(self, x: Expr, peak: float) -> Expr:
        writer = x.writer
        scale, zero = writer.constant(_C.activation_scale(peak, "float32"), T.FLOAT), writer.constant(0, T.FLOAT8E4M3FN)
        rounded = writer.QuantizeLinear(x.widened(), scale, zero)
        rounded.value.dtype = T.FLOAT8E4M3FN
        return writer.DequantizeLinear(rounded, scale, zero)
