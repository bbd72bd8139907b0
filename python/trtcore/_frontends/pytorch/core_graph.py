"""Hands a captured graph to the C++ core, which decides what goes into engines."""

import operator
from collections.abc import Callable, Container, Iterable, Mapping, Set
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.dtypes import dtype_name, raw_bytes
from trtcore._base.operators import is_random, named_arguments, op_name
from trtcore._base.sizes import Size, evaluate
from trtcore._compiler.precision.treatments import choose_treatments, peak_of, treated_dtype
from trtcore._frontends.pytorch.capture.coverage import Variant
from trtcore._frontends.pytorch.capture.nodes import REFUSAL_KEY, cast_of, mark_of, place_of
from trtcore._frontends.pytorch.capture.requirements import PROTECTS, protect_fallbacks, require
from trtcore._frontends.pytorch.data_sizes import DataSizes, gives_number
from trtcore._frontends.pytorch.simplify import simplify
from trtcore._frontends.pytorch.sums import is_convolution, reason_to_widen
from trtcore._frontends.pytorch.work import Work, multiplies, work_of
from trtcore._spec.options import Options
from trtcore._spec.report import ComputedIn, Fallback, Pin, Place, describe_place

_FROM_DATA = "it has a size or a number that depends on data"
_FROM_SIZES = "it takes a number that is computed from sizes in floating point"
_MAY_BE_EMPTY = "it has a size that depends on data, and that may be 0 where the others are not"
_TOO_LIGHT = "it has a size that depends on data, and too little work for an engine of its own"
# Calling an engine takes about as long as launching this many small operators.
_LEAST_OPERATORS = 6


class CoreGraph:
    """The C++ core's graph for one variant, with its segments and the mapping back to FX nodes.

    `refused` has the nodes that TensorRT has failed to build, with the reasons.
    """

    def __init__(
        self,
        variant: Variant,
        state: Set[str],
        in_torch: Container[Node],
        limits: _C.Limits,
        most_operators: int | None,
        refused: Mapping[Node, str] | None = None,
    ) -> None:
        self.variant = variant
        self.limits = limits
        self._in_torch = in_torch
        self._left_out = dict(refused or {})
        constants = simplify(variant.capture, state, in_torch)
        self.data = DataSizes(variant)
        self._origins = {each.node for each in self.data.origins.values()}
        self._translator = self.data.translator
        self._ranges = {each.name: (each.low, each.high) for each in self.data.symbols}
        self._describe(constants)
        self._partition(most_operators)
        while protect_fallbacks([x for x, why in zip(self.nodes, self._refusals, strict=True) if why], self.is_within):
            self._describe(constants)
            self._partition(most_operators)
        self._optimized: dict[int, _C.Graph] = {}

    def _describe(self, constants: dict[Node, Any]) -> None:
        self.core = _C.Graph()
        # The FX node of each of the core's nodes.
        self.nodes: list[Node] = []
        # The core's value for an FX node, or a list of them for one with several results.
        self.values: dict[Node, Any] = {}
        # Nodes that compute a size from the symbols. The core has only those that are origins or asserted.
        self.sizes: dict[Node, Size] = {}
        self.constants: dict[int, torch.Tensor] = {}

        for symbol in self.variant.signature.symbols:
            self.core.add_symbol(symbol.name, symbol.low, symbol.high)
        # Only the engines over a size from data may rely on its range.
        for name in self.data.origins:
            self.core.add_symbol(name, *self._translator.ranges[name])
        self._translate(self.variant.capture.module.graph, constants)
        self._refusals = self.core.refusals(self.limits, self._ranges)

    def _partition(self, most_operators: int | None) -> None:
        origins = {name: self.nodes.index(x.node) for name, x in self.data.origins.items()}
        light: set[int] = set()
        while True:
            self.segments = self.core.partition([not each for each in self._refusals], most_operators, origins, light)
            resumed = [each.nodes for each in self.segments if each.data_sizes]
            stages = [[at for at in each if self.nodes[at].target is not require] for each in resumed]
            stages = [each for each in stages if not any(multiplies(self.nodes[at]) for at in each)]
            if more := {at for each in stages for at in each} - light:
                light |= more
            elif too_few := [
                at for each in stages if _kernels(self.nodes[x] for x in each) < _LEAST_OPERATORS for at in each
            ]:
                for at in too_few:
                    self._refusals[at] = self._left_out[self.nodes[at]] = _TOO_LIGHT
            else:
                return

    def is_within(self, node: Node | None, *ends: Any) -> bool:
        """Returns whether a node's elements are known to lie between two sizes."""
        low, high = map(self._translator.size, ends)
        if low is None or high is None or node not in self.values:
            return False
        return self.core.lies_within(self.values[node], low, high)

    def reads_size(self, reader: Node | None, value: Node) -> bool:
        """Returns whether a node takes an argument as an expression in the symbols, and not from its node."""
        return value in self.sizes and not (value in self.values and reader in self.data.asserted)

    def needs_engine(self, segment: _C.Segment) -> bool:
        # A program that reads sizes from data waits for the GPU anyway, so it needs no engine only to check values.
        return segment.engine and not (
            self.data.origins and all(self.nodes[x].target is require for x in segment.nodes)
        )

    def call_for(self, segment: _C.Segment) -> _C.Signature:
        """Returns the signature of the whole call, with the segment's sizes from data and the guards on them."""
        call, own = self.variant.signature, segment.data_sizes
        if not own:
            return call
        symbols = [each for each in self.data.symbols if each.name in own]
        guards = [*call.guards, *(each for each in self.data.guards if self.data.within(each) <= own)]
        return _C.Signature(call.inputs, symbols=[*call.symbols, *symbols], passed=sorted(own), guards=guards)

    def symbols_read(self, segment: _C.Segment) -> set[str]:
        """Returns the symbols in the arguments of a segment's nodes."""
        read = {each for at in segment.nodes for each in self.nodes[at].all_input_nodes} & self.sizes.keys()
        return {name for each in read for name in _C.size_symbols(self.sizes[each])}

    def work(self) -> list[Work]:
        """Returns each node's arithmetic at the optimal sizes."""
        optimum = self.variant.signature.optimal[0] | {each.name: each.optimal[0] for each in self.data.symbols}

        def value(size: Any) -> int:
            translated = self._translator.size(size)
            return (size.node.hint or 1) if translated is None else max(evaluate(translated, optimum), 0)

        return [
            Work(work_of(node, value), _fallback(node, reason) if reason else None, node in self._in_torch)
            for node, reason in zip(self.nodes, self._refusals, strict=True)
            if PROTECTS not in node.meta
        ]

    def fallbacks(self, asked_for: bool = True) -> list[Fallback]:
        """Returns the operators that run in PyTorch.

        With `asked_for` false, those that `run_in_torch` names are left out. Arithmetic on Python numbers, and
        assertions about them, are never listed.
        """
        return [
            _fallback(node, reason)
            for node, reason in zip(self.nodes, self._refusals, strict=True)
            if reason
            and (asked_for or node not in self._in_torch)
            and not cast_of(node)
            and PROTECTS not in node.meta
            and (not gives_number(node) or _reads_data(node))
        ]

    def choose_treatments(self, options: Options, kept: Callable[[Node], str | None]) -> list[Pin]:
        """Chooses where to lower precision and which convolutions must sum in float32, and returns the pins.

        `kept` gives the reason why a node must stay in float32, if there is one.
        """
        reasons = self._lower_precision(options, kept) if options.lowers else {}
        for index, node in enumerate(self.nodes):
            if not is_convolution(node) or self._dtype(index).dtype != "float16":
                continue
            if reason := kept(node) or reason_to_widen(self.variant.capture.peaks, node):
                _C.widen_sum(self.core, index)
                reasons[index] = reason
        return [
            Pin(reason=why, **place_of(self.nodes[at])._asdict())
            for at, why in sorted(reasons.items())
            if not self._refusals[at] and not cast_of(self.nodes[at])
        ]

    def _lower_precision(self, options: Options, kept: Callable[[Node], str | None]) -> dict[int, str]:
        peaks, casts = dict[int, float](), dict[int, Any]()
        for node, ids in self.values.items():
            seen = [peak_of(self.constants[ids])] if isinstance(ids, int) and ids in self.constants else None
            listed = ids if isinstance(ids, list) else [ids]
            peaks.update(zip(listed, seen or self.variant.capture.peaks.get(node.name, []), strict=False))
            casts.update(dict.fromkeys(listed, cast) if (cast := _explicit_cast(node, seen is not None)) else {})
        reasons = {index: reason for index, node in enumerate(self.nodes) if (reason := kept(node))}
        return choose_treatments(self.core, options, peaks, casts, reasons)

    def optimized(self, segment: _C.Segment) -> _C.Graph:
        """Returns an engine's segment in the forms and types that TensorRT is given, once those have been chosen."""
        if (first := segment.nodes[0]) not in self._optimized:
            ranges = {name: self._ranges[name] for name in segment.data_sizes}
            self._optimized[first] = self.core.optimized(segment, self.limits, ranges)
        return self._optimized[first]

    def places(self, segment: _C.Segment) -> list[tuple[Place, ComputedIn]]:
        """Returns the place of each of the segment's nodes, with the dtype that it computes in."""
        return [(place_of(self.nodes[at]), self._dtype(at)) for at in segment.nodes if not cast_of(self.nodes[at])]

    def _dtype(self, index: int) -> ComputedIn:
        return treated_dtype(
            self.core, index, self.core.dtype(internals.tree_leaves(self.values[self.nodes[index]])[0])
        )

    def _translate(self, graph: torch.fx.Graph, constants: dict[Node, Any]) -> None:
        needed = _needed(graph, constants, self._origins)
        for node in graph.nodes:
            example = node.meta.get("val")
            if node in constants:
                self.values[node] = self._add_constant(constants[node])
            elif node.op == "placeholder":
                self.values[node] = self._add_value(example)
            elif node.op != "call_function" or node not in needed:
                continue
            elif isinstance(example, torch.SymInt | int) and (size := self._size_at(node)) is not None:
                self.sizes[node] = size
                is_from_data = self.variant.capture.translator.size(example) is None
                if node in self._origins or (is_from_data and node in self.data.asserted):
                    self._add_node(node, example)
            elif node.target is operator.getitem and isinstance(self.values[node.all_input_nodes[0]], list):
                self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            else:
                self._add_node(node, example)
        self.core.outputs = [self.values[each] for each in graph.output_node().all_input_nodes if each in self.values]

    def _size_at(self, node: Node) -> Size | None:
        """Returns the number that a node gives as an expression, unless that needs a size which is read only later."""
        size = self._translator.size(node.meta["val"])
        is_early = size is not None and any(node < self.data.origins[name].node for name in self.data.within(size))
        return None if is_early else size

    def _may_be_empty(self, node: Node) -> bool:
        examples = internals.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        sizes = (self._translator.size(size) for each in examples if torch.is_tensor(each) for size in each.shape)
        return any(self.data.may_be_empty(size) for size in sizes if size is not None)

    def _add_constant(self, tensor: torch.Tensor) -> int:
        if tensor.layout == torch.strided and not tensor.is_quantized and _C.fits_engine(dtype_name(tensor.dtype)):
            value = self.core.add_constant(dtype_name(tensor.dtype), list(tensor.shape), raw_bytes(tensor))
        else:
            value = self._add_value(tensor)
        self.constants[value] = tensor
        return value

    def _add_value(self, example: Any) -> int:
        if not isinstance(example, torch.Tensor):
            from_data = not hasattr(example, "node") or example.node.hint is None
            return self.core.add_opaque(_FROM_DATA if from_data else _FROM_SIZES)
        if example.layout != torch.strided:
            return self.core.add_opaque("TensorRT has no sparse tensors")
        if not _C.fits_engine(dtype_name(example.dtype)):
            return self.core.add_opaque(f"TensorRT has no {dtype_name(example.dtype)}")
        shape = [self._translator.size(size) for size in example.shape]
        if None in shape:
            return self._add_value(example.shape[shape.index(None)])
        return self.core.add_tensor(dtype_name(example.dtype), [size for size in shape if size is not None])

    def _add_node(self, node: Node, example: Any) -> None:
        several = isinstance(example, tuple | list)
        outputs = [self._add_value(each) for each in (example if several else [example])]
        self.values[node] = outputs if several else outputs[0]
        arguments = {name: self._argument(value, node) for name, value in named_arguments(node).items()}
        random = is_random(node)
        refusal = ""
        if node in self._in_torch:
            refusal = "run_in_torch names it"
        elif PROTECTS in node.meta:
            refusal = "it protects an operator that runs in PyTorch"
        elif mark_of(node, REFUSAL_KEY):
            refusal = mark_of(node, REFUSAL_KEY)
        elif random:
            refusal = "it draws random numbers from PyTorch's generator"
        elif node in self._origins:
            refusal = _FROM_DATA
        elif node in self._left_out:
            refusal = self._left_out[node]
        elif self.data.origins and self._may_be_empty(node):
            refusal = _MAY_BE_EMPTY
        name = op_name(node.target)
        if "upsample_" in name and isinstance(example, torch.Tensor):
            # PyTorch's kernels disagree where a scale factor leaves a size as it is.
            arguments["on_cpu"] = example.device.type == "cpu"
        origin = describe_place(*place_of(node))
        self.core.add_node(name, arguments, outputs, origin, refusal, random or node.is_impure())
        self.nodes.append(node)

    def _argument(self, value: Any, reader: Node) -> Any:
        if isinstance(value, tuple | list):
            return [self._argument(each, reader) for each in value]
        if isinstance(value, dict):
            return self._argument(list(value.values()), reader)
        if isinstance(value, Node) and self.reads_size(reader, value):
            return "size", self.sizes[value]
        if isinstance(value, Node) and value in self.values:
            ids = self.values[value]
            return [("value", each) for each in ids] if isinstance(ids, list) else ("value", ids)
        if isinstance(value, torch.dtype):
            return "dtype", dtype_name(value)
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            return float(value)
        return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def _fallback(node: Node, reason: str) -> Fallback:
    return Fallback(reason=reason, **place_of(node)._asdict())


def _kernels(nodes: Iterable[Node]) -> int:
    return sum(not getattr(node.target, "is_view", False) for node in nodes)


def _explicit_cast(node: Node, is_constant: bool) -> Any:
    """Returns the `_C.Cast` that the model applied to a value, looking back through a folded constant's reshapes."""
    while is_constant and not cast_of(node) and len(node.all_input_nodes) == 1:
        node = node.all_input_nodes[0]
    return cast_of(node)


def _reads_data(node: Node) -> bool:
    return node.target is torch.ops.aten._local_scalar_dense.default or node.target is torch.ops.aten.item.default


def _needed(graph: torch.fx.Graph, constants: dict[Node, Any], origins: Set[Node]) -> set[Node]:
    """Returns the nodes that the results, side effects and `origins` depend on, stopping at constants."""
    needed: set[Node] = set()
    for node in reversed(graph.nodes):
        # FX treats attention as random even without dropout. That would keep it, although it and its inputs may have
        # been folded.
        has_effect = node in origins or node.is_impure(impure_random=is_random(node))
        if node not in constants and (has_effect or any(user in needed for user in node.users)):
            needed.add(node)
    return needed
