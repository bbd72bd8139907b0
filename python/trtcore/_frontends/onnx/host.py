"""Leaves a node that has no translation to ONNX Runtime, as one operator of the graph."""

import base64
import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._base.dtypes import dtype_name
from trtcore._engines.onnx.graphs import ONNX_DTYPES, TORCH_DTYPES, T, is_random, operands, subgraphs, to_numpy, within
from trtcore._frontends.onnx.tracing.sizes import Size
from trtcore._frontends.onnx.tracing.tracer import current, is_traced
from trtcore._frontends.pytorch.capture.nodes import REFUSAL_KEY
from trtcore._runtime.onnx_operators import run_onnx, session_for

# The value of a result that no tensor can hold, such as strings. The nodes that read it compute it again.
ON_HOST = object()


class Piece:
    """A node as a model of its own, with the earlier nodes that give its operands which are not tensors.

    `examples` gives the inputs of a call, on which the piece is run if ONNX cannot tell the ranks of its results.
    """

    def __init__(
        self, model: ir.Model, node: ir.Node, value_of: Callable[[ir.Value], Any], examples: Callable[[], list[Tensor]]
    ) -> None:
        self._model, self._node, self._value_of, self._examples = model, node, value_of, examples
        self._nodes: dict[ir.Node, None] = {}
        self._inputs: dict[str, Tensor] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._gather(node)
        self._sizes = {str(size): size for x in self._inputs.values() for size in x.shape if not isinstance(size, int)}

    def _gather(self, last: ir.Node) -> None:
        waiting, found = [last], {last}
        while waiting:
            for value in operands(waiting.pop()):
                own, name, source = self._value_of(value), str(value.name), value.producer()
                if isinstance(own, Tensor) and (value.dtype is None or value.dtype in TORCH_DTYPES):
                    own = own if value.dtype is None else own.to(TORCH_DTYPES[value.dtype])
                    if is_traced(own):
                        self._inputs[name] = own
                    else:
                        with internals.disable_current_modes():
                            self._constants[name] = onnx.numpy_helper.from_array(to_numpy(own), name)
                elif source is None:
                    self._constants[name] = ir.serde.serialize_tensor(value.const_value)  # type: ignore[arg-type]
                    self._constants[name].name = name
                elif source not in found:
                    found.add(source)
                    waiting.append(source)
        self._nodes = dict.fromkeys(node for node in self._model.graph if node in found)

    def _proto(self, outputs: Sequence[ir.Value]) -> onnx.ModelProto:
        inputs = [port(name, x) for name, x in self._inputs.items()]
        nodes = [ir.serde.serialize_node(node) for node in self._nodes]
        results = [onnx.ValueInfoProto(name=each.name) for each in outputs]
        graph = onnx.helper.make_graph(nodes, "piece", inputs, results, list(self._constants.values()))
        domains = {""} | {each.domain for node in self._nodes for each in within(node)}
        opsets = [onnx.helper.make_opsetid(each, self._model.opset_imports.get(each, 1)) for each in sorted(domains)]
        proto = onnx.helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=opsets)
        with contextlib.suppress(onnx.shape_inference.InferenceError):
            proto = onnx.shape_inference.infer_shapes(proto)
        return proto

    def results(self, wanted: Sequence[ir.Value], reason: str) -> Mapping[ir.Value, Any]:
        """Records the piece, and returns these results of the node. Raises UnsupportedError if nothing can run it."""
        proto, tracer = self._proto(wanted), current()
        types = dict(zip(wanted, (each.type for each in proto.graph.output), strict=True))
        tensors = [value for value in wanted if _may_be_tensor(types[value])]
        if not tensors:
            return dict.fromkeys(wanted, ON_HOST)
        text, inputs = _text(proto if tensors == wanted else self._proto(tensors)), list(self._inputs.values())
        draws = any(map(is_random, self._nodes))
        with internals.disable_current_modes():
            session = session_for(text)
            if not (inputs or draws):
                return dict.fromkeys(wanted, ON_HOST) | dict(zip(tensors, session.run([]), strict=True))
        forms = [self._inferred(types[value]) for value in tensors]
        if None in forms:
            given = tracer.evaluated(inputs, self._examples())
            with internals.disable_current_modes():
                seen = session.run(given)
            if (kept := [value for value, x in zip(tensors, seen, strict=True) if isinstance(x, Tensor)]) != tensors:
                return {**dict.fromkeys(wanted, ON_HOST), **self.results(kept, reason)}
            forms = [form or self._observed(each, given) for form, each in zip(forms, seen, strict=True)]
        blanks = [
            tracer.blank([tracer.size_from_data() if size is None else size for size in shape], dtype)
            for shape, dtype in filter(None, forms)
        ]
        described = [(dtype_name(x.dtype), [n if isinstance(n, int) else None for n in x.shape]) for x in blanks]
        tracer.record(run_onnx, (text, inputs, json.dumps(described), torch.device("cpu")), {}, blanks, draws)
        call: Any = tracer.node_of(blanks[0]).args[0]
        call.meta["custom"][REFUSAL_KEY] = f"{reason}, so it runs in ONNX Runtime on the CPU"
        return dict.fromkeys(wanted, ON_HOST) | dict(zip(tensors, blanks, strict=True))

    def _inferred(self, kind: onnx.TypeProto) -> tuple[list[Size], torch.dtype] | None:
        if not (kind.tensor_type.elem_type and kind.tensor_type.HasField("shape")):
            return None
        sizes = [
            x.dim_value if x.HasField("dim_value") else self._sizes.get(x.dim_param) for x in kind.tensor_type.shape.dim
        ]
        return sizes, TORCH_DTYPES[T(kind.tensor_type.elem_type)]

    def _observed(self, seen: Tensor, given: Sequence[Tensor]) -> tuple[list[Size], torch.dtype]:
        """Returns the form of a result. Only a plain operator on floats is taken to have sizes that follow others."""
        is_plain = (
            len(self._nodes) == 1 and self._node.domain and not subgraphs(self._node) and self._node.op_type != "Unique"
        )
        if is_plain and seen.is_floating_point() and not self._sizes:
            return list(seen.shape), seen.dtype
        if is_plain and seen.is_floating_point() and seen.shape == given[0].shape:
            return list(next(iter(self._inputs.values())).shape), seen.dtype
        return [None] * seen.dim(), seen.dtype


def port(name: str, x: Tensor, dtype: T | None = None) -> onnx.ValueInfoProto:
    """Declares an input with a tensor's shape, in which a size that changes is named by its expression."""
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return onnx.helper.make_tensor_value_info(name, dtype or ONNX_DTYPES[x.dtype], shape)


def _may_be_tensor(kind: onnx.TypeProto) -> bool:
    if kind.WhichOneof("value") not in (None, "tensor_type"):
        return False
    return not kind.tensor_type.elem_type or T(kind.tensor_type.elem_type) in TORCH_DTYPES


def _text(proto: onnx.ModelProto) -> str:
    return base64.b64encode(proto.SerializeToString()).decode()
