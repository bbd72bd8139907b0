"""Walks through an ONNX model, and has each node's rule write it in PyTorch's operators."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._base.errors import Error, UnsupportedError, first_line
from trtcore._engines.onnx.graphs import ONNX_DTYPES, TORCH_DTYPES, T, operands, subgraphs, to_torch, within
from trtcore._frontends.onnx.host import ON_HOST, Piece, port
from trtcore._frontends.onnx.inputs import no_tensor_for
from trtcore._frontends.onnx.operators.control import TooManySteps
from trtcore._frontends.onnx.operators.rules import HELD_IN, RULES, repaired
from trtcore._frontends.onnx.tracing.layers import recognised
from trtcore._frontends.onnx.tracing.tracer import current, is_limitation, is_traced
from trtcore._spec.report import Place

# The value of a result that nothing can compute.
_LOST = object()
# Integers with no more elements than this are shapes, axes and the like, and not weights.
_MOST_SETTINGS = 64
_ONLY_DEQUANTIZED = (T.FLOAT4E2M1, T.FLOAT8E8M0)


class NodeError(Exception):
    """Raised when a node refuses its operands, as the model would at these sizes."""

    def __init__(self, node: ir.Node, cause: Exception) -> None:
        super().__init__(f"{node.op_type} in '{node.name}' refuses its operands: {_reason(cause)}")
        self.node, self.reason = node, _reason(cause)


class Spoiled(Exception):
    """Raised when a node that is left to ONNX Runtime has already added conditions to the trace."""


def _reason(error: Exception) -> str:
    return first_line(error).partition(": ")[2]


def place_of(node: ir.Node) -> Place:
    return Place(node.op_type, node.name or "", "")


def tensor_of(tensor: ir.TensorProtocol) -> Tensor:
    """Returns a constant in the dtype that holds it. Raises NotImplementedError if there is none."""
    with internals.disable_current_modes():
        if tensor.dtype in HELD_IN or tensor.dtype in _ONLY_DEQUANTIZED:
            held = HELD_IN.get(tensor.dtype, torch.float32)
            return to_torch(np.asarray(tensor.numpy()).astype(ONNX_DTYPES[held].numpy()))
        if tensor.dtype not in TORCH_DTYPES:
            raise NotImplementedError(f"PyTorch has no {tensor.dtype.name.lower()}")
        return to_torch(tensor.numpy())


def weights_of(model: ir.Model) -> dict[ir.Value, Tensor]:
    """Returns the initializers that `update_weights` can replace. The others are numbers, shapes and axes."""
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return {value: tensor_of(x) for value in values if (x := value.const_value) is not None and _is_weight(value, x)}


def _is_weight(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    if tensor.dtype not in TORCH_DTYPES or tensor.dtype in HELD_IN:
        return False
    if tensor.size == 1 and all(node.op_type in ("Div", "Mul", "Pow") for node in value.consumers()):
        return False
    return tensor.size > _MOST_SETTINGS or (tensor.dtype.is_floating_point() and len(tensor.shape) > 0 < tensor.size)


class Translation:
    """One walk through a model, under a tracer.

    `hosted` has the nodes that must run in ONNX Runtime, with the reasons, and gains those that turn out to. `lost` has
    the nodes that nothing can run. `is_named` says whether an option names a node.
    """

    def __init__(
        self,
        model: ir.Model,
        weights: Mapping[ir.Value, Tensor],
        hosted: Mapping[ir.Node, str],
        is_named: Callable[[ir.Node], bool],
        examples: Callable[[], list[Tensor]],
    ) -> None:
        self._model, self._weights, self._is_named, self._examples = model, weights, is_named, examples
        self.hosted = dict(hosted)
        self.lost: dict[ir.Node, str] = {}
        self.long_loops: set[ir.Node] = set()
        # The operands of the lost nodes, up to which the model can still be reported on.
        self.stranded: list[Tensor] = []
        self._values: dict[ir.Value, Any] = {}
        self._live = functools.cache(_live)

    def results(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        """Returns each output by name: a tensor, a list of them, or None if it follows from a node that is `lost`."""
        graph, tracer = self._model.graph, current()
        self._values.update({value: _held(x, value) for value, x in zip(graph.inputs, inputs, strict=True)})
        nodes, needed = self._live(graph)
        for node in nodes:
            wanted = [value for value in node.outputs if value in needed]
            if any(self._value(each) is _LOST for each in operands(node)):
                self._values.update(dict.fromkeys(wanted, _LOST))
                continue
            with tracer.at(place_of(node), self._is_named(node)):
                assumptions = tracer.assumptions
                try:
                    if node not in self.hosted:
                        self._translate(node, needed, graph.opset_imports)
                except Error:
                    raise
                except Exception as error:
                    if not is_limitation(error):
                        raise NodeError(node, error) from error
                    self.hosted[node] = _reason(error)
                    self.long_loops.update([node] if isinstance(error, TooManySteps) else [])
                    if tracer.assumptions > assumptions:
                        raise Spoiled from None
                if node in self.hosted:
                    self._host(node, wanted)
        return {str(value.name): self._output(value) for value in graph.outputs}

    def _host(self, node: ir.Node, wanted: Sequence[ir.Value]) -> None:
        tracer = current()
        tracer.changes.pop(tracer.place, None)
        inner = (value for each in within(node) for graph in subgraphs(each) for value in graph.initializers.values())
        tracer.baked.update(str(value.name) for value in inner)
        try:
            results = Piece(self._model, node, self._value, self._examples).results(wanted, self.hosted[node])
        except UnsupportedError as error:
            self.lost[node], results = f"{self.hosted[node]}, and {error}", dict.fromkeys(wanted, _LOST)
            self.stranded += filter(is_traced, map(self._value, operands(node)))
        self._values.update({value: _held(each, value) for value, each in results.items()})

    def _output(self, value: ir.Value) -> Any:
        if (result := self._value(value)) is _LOST:
            return None
        source = value.producer()
        if result is ON_HOST and isinstance(value.type, ir.SequenceType) and source is not None:
            where = f"{source.op_type} in '{source.name}' runs in ONNX Runtime, since {self.hosted[source]}"
            raise UnsupportedError(f"the sequence '{value.name}' cannot be returned: {where}")
        is_packed = isinstance(result, Tensor) and value.dtype not in (None, *TORCH_DTYPES)
        if result is ON_HOST or result is None or is_packed:
            raise no_tensor_for(value)
        if not isinstance(result, Tensor) or value.dtype not in HELD_IN:
            return result
        with current().at(Place("Identity", str(value.name), "") if source is None else place_of(source)):
            return result.to(TORCH_DTYPES[value.dtype])

    def _value(self, value: ir.Value | None) -> Any:
        if value is None:
            return None
        if value in self._weights and value not in self._values:
            self._values[value] = current().weight(str(value.name), self._weights[value])
        elif value not in self._values:
            assert value.const_value is not None
            self._values[value] = ON_HOST
            with contextlib.suppress(NotImplementedError):
                self._values[value] = tensor_of(value.const_value)
        return self._values[value]

    def _run(self, graph: ir.Graph, opsets: Mapping[str, int], is_own: bool, *arguments: Any) -> list[Any]:
        """Returns the results of a subgraph. Unless it `is_own`, the user's, its nodes count as the present one."""
        self._values.update(zip(graph.inputs, arguments, strict=True))
        (nodes, needed), tracer = self._live(graph), current()
        for node in nodes:
            is_named = tracer.is_named or (is_own and self._is_named(node))
            with tracer.at(place_of(node) if is_own else tracer.place, is_named):
                self._translate(node, needed, opsets, is_own)
        if any(self._value(value) is ON_HOST for value in graph.outputs):
            raise NotImplementedError("it returns a value that no tensor can hold")
        return list(map(self._value, graph.outputs))

    def _translate(self, node: ir.Node, needed: set[ir.Value], opsets: Mapping[str, int], is_own: bool = True) -> None:
        inputs = list(map(self._value, node.inputs))
        if any(each is ON_HOST for each in inputs):
            raise NotImplementedError("it reads a value that no tensor can hold")
        while inputs and inputs[-1] is None:
            inputs.pop()
        used = [value in needed for value in node.outputs]
        results: Any = NotImplemented
        if (rule := RULES.get((node.domain, node.op_type))) is not None:
            signature = _signature(rule)
            given = {name: self._attribute(each, opsets, is_own) for name, each in node.attributes.items()}
            context = {"opset": opsets.get(node.domain, 1), "outputs": used, "node": node}
            given |= {name: value for name, value in context.items() if name in signature.parameters}
            try:
                signature.bind(*inputs, **given)
            except TypeError as error:
                reason = f"trtcore has no such form of {node.op_type} ({error})"
            else:
                results, reason = rule(*inputs, **given), f"trtcore has no such form of {node.op_type}"
        else:
            reason = f"trtcore has no translation of {node.op_type}"
        if results is NotImplemented:
            if (body := _definition(node, inputs, opsets)) is None:
                raise NotImplementedError(reason)
            repaired("its definition in ONNX is written out")
            found = iter(self._run(body, body.opset_imports, False, *(each for each in inputs if each is not None)))
            results = tuple(next(found) if value.name else None for value in node.outputs)
        results = results if isinstance(results, tuple) else (results,)
        if any(used[len(results) :]):
            raise NotImplementedError(f"trtcore does not compute all the results of {node.op_type}")
        for value, result in zip(node.outputs, results, strict=False):
            if value in needed:
                self._values[value] = _held(recognised(result) if is_traced(result) else result, value)

    def _attribute(self, attribute: ir.Attr, opsets: Mapping[str, int], is_own: bool) -> Any:
        match attribute.type:
            case ir.AttributeType.GRAPH:
                return functools.partial(self._run, attribute.value, opsets, is_own)
            case ir.AttributeType.TENSOR:
                return tensor_of(attribute.value)
        return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


_signature = functools.cache(inspect.signature)


def _live(graph: ir.Graph) -> tuple[list[ir.Node], set[ir.Value]]:
    """Returns the nodes and the values that a graph's results depend on."""
    nodes, needed = [], set(graph.outputs)
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(value for each in within(node) for value in each.inputs if value is not None)
            needed.update(value for each in within(node) for inner in subgraphs(each) for value in inner.outputs)
    return nodes[::-1], needed


def _held(x: Any, value: ir.Value) -> Any:
    """Returns a tensor of a narrow integer type in the wider one that holds it, wrapped as its own type would."""
    if not isinstance(x, Tensor) or (kind := value.dtype) not in HELD_IN:
        return x
    assert kind is not None
    if x.dtype != HELD_IN[kind]:
        return x.to(HELD_IN[kind]) if x.dtype == TORCH_DTYPES.get(kind) else _held(x.to(HELD_IN[kind]), value)
    source = value.producer()
    if source is not None and source.op_type == "QuantizeLinear":
        return x
    return (x - int(kind.min)) % (1 << kind.bitwidth) + int(kind.min)


def _definition(node: ir.Node, inputs: Sequence[Any], opsets: Mapping[str, int]) -> ir.Graph | None:
    """Returns ONNX's definition of a node with these inputs as a graph of other operators, if it has one."""
    if node.domain not in opsets or not onnx.defs.has(node.op_type, opsets[node.domain], node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    if not all(isinstance(each, Tensor | None) for each in inputs):
        return None
    alone = ir.serde.serialize_node(node)
    alone.input[:] = ["" if each is None else f"i{at}" for at, each in enumerate(inputs)]
    alone.output[:] = [name and f"o{at}" for at, name in enumerate(value.name or "" for value in node.outputs)]
    # The inliner of onnx 1.23 does not fill in defaults.
    defaults = (each.default_value for name, each in schema.attributes.items() if name not in node.attributes)
    alone.attribute.extend(each for each in defaults if each.name)
    ports = [
        port(name, x, value.dtype)
        for name, x, value in zip(alone.input, inputs, node.inputs, strict=False)
        if x is not None and value is not None
    ]
    graph = onnx.helper.make_graph([alone], "alone", ports, [onnx.ValueInfoProto(name=x) for x in alone.output if x])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(*each) for each in opsets.items()])
    try:
        model = onnx.inliner.inline_selected_functions(
            model, [(node.domain, node.op_type)], inline_schema_functions=True
        )
        model = onnx.shape_inference.infer_shapes(model)
    except Exception:  # they raise several unrelated classes for forms that have no definition
        return None
    return None if any(each.op_type == node.op_type for each in model.graph.node) else ir.from_proto(model).graph
