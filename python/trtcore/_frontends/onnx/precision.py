"""Lowers the precision of an ONNX graph. The C++ core chooses as it does for PyTorch, and this writes the casts."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtcore._base import _C
from trtcore._base.dtypes import dtype_name, raw_bytes, torch_dtype
from trtcore._base.errors import InputError
from trtcore._compiler.precision.treatments import choose_treatments, is_telling, peak_of, telling_key, treated_dtype
from trtcore._engines.onnx.graphs import (
    ONNX_DTYPES,
    T,
    operands,
    origin,
    results,
    to_torch,
    torch_dtype_of,
    type_name,
    within,
)
from trtcore._engines.onnx.retyping import Retyper, typed_with_results
from trtcore._engines.onnx.storage import network_of
from trtcore._frontends.onnx.partition import evident_refusal
from trtcore._frontends.onnx.repairs.writing import Expr, Writer
from trtcore._frontends.onnx.sums import sums_of_magnitudes
from trtcore._runtime.drivers.onnx_runtime import Session
from trtcore._spec.options import Options
from trtcore._spec.report import ComputedIn, Pin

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
# For each ONNX operator that the core's precision rules tell apart: a similar ATen operator and its first arguments.
_KIN = {
    **dict.fromkeys(_SUMS, ("sum",)),
    **dict.fromkeys(("ConvTranspose", "Einsum", "GRU", "LSTM", "RNN"), ("bmm",)),
    "Attention": ("scaled_dot_product_attention",),
    "Conv": ("convolution", "input", "weight"),
    "Gemm": ("addmm", "mat1", "mat2"),
    "MatMul": ("matmul", "self", "other"),
    "Mul": ("mul", "self", "other"),
    "Div": ("div", "self", "other"),
    **{name: (name.lower(),) for name in ("Cos", "Erf", "Exp", "Log", "Pow", "Sigmoid", "Sign", "Sin", "Tanh")},
    **{f"{name}Normalization": ("native_layer_norm",) for name in ("Group", "Instance", "Layer", "RMS")},
    **dict.fromkeys(("ArgMax", "ArgMin", "Shape", "Size"), ("argmax",)),
    "BatchNormalization": ("_native_batch_norm_legit_no_training",),
    "Clip": ("clamp",),
    "Max": ("maximum",),
    "Min": ("minimum",),
    "Mod": ("remainder",),
    "Softmax": ("_softmax",),
}


def peaks_in(model: ir.Model, calls: Iterable[Sequence[torch.Tensor]], sums_only: bool = False) -> dict[str, float]:
    """Runs the model and returns, by name, the largest finite magnitude of each float value and convolution's sums.

    Calls that the model refuses are left out, since it need not take every size in its range.
    """
    graph, writer = model.graph.clone(), Writer()
    values = [] if sums_only else [*graph.inputs, *(x for node in graph for x in results(node))]
    sizes = {str(x.name): writer.Abs(Expr(writer, x).widened()) for x in values if _is_float(x)}
    sizes |= sums_of_magnitudes(graph, writer)
    if not sizes:
        return {}
    graph.outputs[:] = [writer.ReduceMax(writer.Where(x < np.inf, x, 0), keepdims=0).value for x in sizes.values()]
    graph.extend(writer.nodes)
    session, seen, refusals = Session(network_of(graph, model.ir_version)), [], []
    for tensors in calls:
        try:
            seen.append([*session.arrays(tensors), *map(is_telling, tensors)])
        except InputError as refusal:
            refusals.append(refusal)
    if not seen:
        raise InputError(f"{refusals[0]}. Pass real example inputs.")
    names = [*sizes, *(telling_key(str(each.name)) for each in graph.inputs)]
    return dict(zip(names, np.max(seen, axis=0, initial=0).tolist(), strict=True))


def _is_float(value: ir.Value) -> bool:
    return torch_dtype_of(value) in (torch.float32, torch.float16, torch.bfloat16)


def _hidden_peak(node: ir.Node) -> float:
    """Returns the largest scalar in the node's attributes, branches and bodies, such as the fill value of a mask."""
    attributes = [x.as_tensor() for each in within(node) for x in each.attributes.values() if x.type == x.type.TENSOR]
    inner = [x.const_value for each in list(within(node))[1:] for x in each.inputs if x and x.const_value is not None]
    numbers = [x for x in (*attributes, *inner) if x.dtype == T.FLOAT and x.size == 1]
    return max((peak_of(to_torch(each.numpy())) for each in numbers), default=0)


def _kin(node: ir.Node) -> tuple[str, list[str]]:
    """Returns the ATen operator that the core treats the node as, and a name for each of its inputs."""
    kin: Sequence[str] = ("",) if node.domain else _KIN.get(node.op_type, ("",))
    if node.op_type == "Gemm" and node.attributes.get_int("transB"):
        kin = "linear", "input", "weight"
    if node.op_type == "Gather" and not node.attributes.get_int("axis"):
        kin = "embedding", "weight"
    return f"aten.{kin[0]}", [*kin[1:], *map(str, range(len(node.inputs)))][: len(node.inputs)]


def lower(
    model: ir.Model, options: Options, peaks: Mapping[str, float], kept: Callable[[ir.Node], str | None]
) -> tuple[list[Pin], dict[tuple[str, str], ComputedIn]]:
    """Lowers the model's precision in place, and returns the pins and the type that each original node computes in.

    `kept` gives the reason why a node must stay in float32, if there is one.
    """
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
        arguments: dict[str, Any] = {name: ("value", id_of(value)) for name, value in inputs.items()}
        if (hidden := _hidden_peak(node)) > 1:
            arguments["value"] = hidden
        core.add_node(op, arguments, [id_of(value) for value in node.outputs], "", "", False)
    reasons = {index: reason for index, node in enumerate(nodes) if (reason := kept(node))}
    telling = {ids[x]: bool(peaks.get(telling_key(str(x.name)), 1)) for x in model.graph.inputs if x in ids}
    reasons = choose_treatments(core, options, seen, {}, dict.fromkeys(fixed, "") | reasons, telling)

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
    """Inserts the QuantizeLinear and DequantizeLinear nodes that the core chose, once for each value and axis."""

    def __init__(self, core: _C.Graph, ids: Mapping[ir.Value, int], model: ir.Model) -> None:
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
