"""Cuts a captured PyTorch model short, to find the operator at fault for a wrong result."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from trtcore._base import torch_internals as internals
from trtcore._base.accuracy import Bounds, error_of
from trtcore._base.operators import op_name
from trtcore._compiler.diagnosis import MEASURES, CutMode, Diagnosis, Measure
from trtcore._compiler.settings import Settings
from trtcore._frontends.pytorch.capture.coverage import Variant
from trtcore._frontends.pytorch.capture.model import calling_line
from trtcore._frontends.pytorch.capture.nodes import place_of, source_of
from trtcore._frontends.pytorch.dependence import dtypes_in, unspecified_nodes
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.verify import Original
from trtcore._runtime.program import Program, preserving
from trtcore._spec.structure import Container, Leaf, describe

# A function that builds the program of a cut. If it is given nodes, those stay in PyTorch in place of the ones that
# `run_in_torch` names.
ProgramBuilder = Callable[[Variant, Settings, Set[Node] | None], Program]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [
        each for each in internals.tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided
    ]


class TorchCuts:
    """The cuts of a captured graph: copies that end after one of the operators that depend on the inputs."""

    def __init__(
        self,
        graph: GraphRunner,
        settings: Settings,
        dtypes: Set[torch.dtype],
        tensors: Sequence[torch.Tensor],
        build: ProgramBuilder,
    ) -> None:
        self._settings = settings
        self._build = build
        self._graph = graph
        self._tensors = tensors
        self._nodes = list(graph.capture.module.graph.nodes)
        self._varying = set(graph.capture.inputs)
        for node in self._nodes:
            if self._varying.intersection(node.all_input_nodes):
                self._varying.add(node)
        self._varying -= {*graph.capture.inputs, *unspecified_nodes(graph.capture)}
        self._ends = [at for at, node in enumerate(self._nodes) if self._is_compared(node) and node.op != "output"]
        self.places = [place_of(_operator(self._nodes[at])) for at in self._ends]
        self.tolerance = Bounds.of([*dtypes, settings.options.precision], settings.options.quantize).tolerance
        self.measure: Measure = error_of
        self.on_tensorrt = settings.builder.location.executor == "tensorrt"
        self.is_lowered = settings.options.lowers
        self.is_narrow = not dtypes_in(graph.capture).isdisjoint({torch.float16, torch.bfloat16})

    def _is_compared(self, node: Node) -> bool:
        return node in self._varying and isinstance(node.meta.get("val"), torch.Tensor)

    def error(self, index: int, mode: CutMode) -> float:
        """Compiles the cut with this index, and returns its largest error against PyTorch."""
        cut, last = self._cut(self._ends[index])
        settings = mode.applied_to(self._settings)
        in_torch = set(cut.capture.module.graph.nodes) - {last} if mode is CutMode.ALONE else None
        program = self._build(cut.variant, settings, in_torch)
        results = program.run([each.to(settings.builder.location.device) for each in self._tensors])
        return max(
            self.measure(got.cpu(), want.cpu()) for got, want in zip(results, cut.run(self._tensors), strict=True)
        )

    def _cut(self, end: int) -> tuple[GraphRunner, Node]:
        capture, copy, copies = self._graph.capture, torch.fx.Graph(), dict[Node, Node]()
        for node in self._nodes[: end + 1]:
            copies[node] = copy.node_copy(node, copies.__getitem__)
        read_later = (node for node in copies if any(user not in copies for user in node.users))
        live = [copies[node] for node in dict.fromkeys([*read_later, self._nodes[end]]) if self._is_compared(node)]
        copy.output(live)
        module = torch.fx.GraphModule(capture.module, copy)
        module.meta = dict(capture.module.meta)
        shorter = dataclasses.replace(
            capture,
            module=module,
            result=Container("sequence", list, dict.fromkeys(range(len(live)), Leaf())),
            inputs=[copies[node] for node in capture.inputs],
            held={copies[node]: value for node, value in capture.held.items()},
            mutated=[],
        )
        variant = dataclasses.replace(self._graph.variant, capture=shorter)
        return GraphRunner(variant, self._graph.device), copies[_operator(self._nodes[end])]


def _operator(node: Node) -> Node:
    return node.all_input_nodes[0] if op_name(node.target) == "getitem" else node


def fault_in_capture(
    graph: GraphRunner, original: Original, tensors: Sequence[torch.Tensor], bounds: Bounds
) -> Diagnosis | None:
    """Looks for a fault in the capture itself, such as a wrong decomposition, by comparing it with the model."""
    lines = _Lines()
    with preserving(list(graph.capture.changed_buffers.values())):
        given = [each.to(graph.device, copy=True) for each in tensors]
        with lines:
            returned = original(given)
    if (found := first_misread(graph, tensors, returned, lines.results, source_of, bounds)) is None:
        return None
    function, node, error = found
    is_operator = isinstance(function, internals.OpOverload | internals.OpOverloadPacket)
    name = ".".join(str(function if is_operator else node.meta.get("original_aten", node.target)).split(".")[:2])
    return Diagnosis(name, place_of(node).module, source_of(node), "converter", error, {"run_in_torch": [name]})


def first_misread(
    graph: GraphRunner,
    tensors: Sequence[torch.Tensor],
    returned: Any,
    steps: Iterable[tuple[str, Any, torch.Tensor]],
    label_of: Callable[[Node], str],
    bounds: Bounds,
) -> tuple[Any, Node, float] | None:
    """Finds the model's first step with a result that none of the nodes from that step gives.

    `returned` is what the model gives for these tensors. Each of `steps` is the label that its nodes have, what the
    model called, and a result. This returns what was called, the node that comes nearest, and its error.
    """
    capture, unspecified = graph.capture, unspecified_nodes(graph.capture)
    by_label = collections.defaultdict[str, list[Any]](list)

    def keep(node: Node, result: Any) -> Any:
        by_label[label_of(node)] += [(node, each.cpu()) for each in _tensors_in(result) if node.op == "call_function"]
        return result

    wanted: list[tuple[str, Any]] = []
    describe(returned, "output", wanted)
    outputs = zip(capture.outputs, graph.run(tensors, keep), strict=True)
    found = [(node, got) for node, got in list(outputs)[len(capture.mutated) :] if isinstance(got, torch.Tensor)]
    pairs = zip(found, wanted, strict=False)
    compared = [(got.cpu(), want.cpu()) for (node, got), (_, want) in pairs if node not in unspecified]
    measure = next((each for each in MEASURES if any(each(*pair) > bounds.tolerance for pair in compared)), None)
    if measure is None:
        return None
    for label, called, want in steps:
        alike = [(node, got) for node, got in by_label[label] if (got.shape, got.dtype) == (want.shape, want.dtype)]
        if alike and not any(node in unspecified for node, _ in alike):
            error, node = min(((measure(got, want), node) for node, got in alike), key=lambda pair: pair[0])
            if error > bounds.tolerance:
                return called, node, error
    return None


class _Lines(TorchFunctionMode):
    """A mode that records the results of each PyTorch function that the model calls, with its source line."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[str, Any, torch.Tensor]] = []

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, line = func(*args, **(kwargs or {})), calling_line()
        # A call that returns one of its arguments may have no node in the graph.
        fresh = [each for each in _tensors_in(result) if not any(each is given and not each._version for given in args)]
        self.results += [(line, func, each.to("cpu", copy=True)) for each in fresh]
        return result
