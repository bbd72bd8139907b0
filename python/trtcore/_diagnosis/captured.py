"""Cuts of a PyTorch model."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trtcore._accuracy import Bounds, error_of
from trtcore._capture.dependence import dtypes_in, unspecified_nodes
from trtcore._capture.model import calling_line
from trtcore._capture.nodes import op_name, place_of, source_of
from trtcore._capture.running import Graph
from trtcore._diagnosis.bisection import MEASURES, Diagnosis, Measure, Way, guilty, unplaced
from trtcore._errors import AccuracyError, InputError
from trtcore._module import CompiledModule
from trtcore._progress import Step, log
from trtcore._randomness import private_random_numbers
from trtcore._recipe import Recipe
from trtcore._runtime.program import preserving
from trtcore._structure import Container, Leaf, describe
from trtcore._verify import Original, verify_call


def diagnose(
    recipe: Recipe, original: Original, tensors: Sequence[torch.Tensor], step: Step, fast: CompiledModule | None = None
) -> Diagnosis | None:
    """With `fast`, it is not known yet that anything differs."""
    if (graph := recipe.graph_for(tensors)) is None:
        raise InputError(f"the model was not compiled for the shapes {[tuple(each.shape) for each in tensors]}")
    difference = None
    if fast is not None:
        try:
            verify_call(fast, graph, original, tensors, dataclasses.replace(recipe.bounds, strict=True))
            return None
        except AccuracyError as error:
            difference = error
    with torch.no_grad(), private_random_numbers(0):
        found = _in_capture(graph, original, tensors, recipe.exact().bounds) or guilty(
            _Cuts(recipe, graph, tensors), step
        )
    if found is None and difference is not None:
        unplaced(difference)
    return found


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.layout == torch.strided]


class _Cuts:
    def __init__(self, recipe: Recipe, graph: Graph, tensors: Sequence[torch.Tensor]) -> None:
        self._recipe = dataclasses.replace(recipe, options=dataclasses.replace(recipe.options, fallback=True), state={})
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
        self.tolerance = recipe.bounds.tolerance
        self.measure: Measure = error_of
        self.on_tensorrt = recipe.maker.placement.executor == "tensorrt"
        self.is_lowered = recipe.options.lowers
        self.is_narrow = not dtypes_in(graph.capture).isdisjoint({torch.float16, torch.bfloat16})

    def _is_compared(self, node: Node) -> bool:
        return node in self._varying and isinstance(node.meta.get("val"), torch.Tensor)

    def error(self, index: int, way: Way) -> float:
        cut, last = self._cut(self._ends[index])
        recipe = self._recipe.exact() if way.is_exact else self._recipe
        maker = way.maker(recipe.maker)
        in_torch: Any = set(cut.capture.module.graph.nodes) - {last} if way is Way.ALONE else recipe.in_torch
        recipe = dataclasses.replace(recipe, maker=maker, in_torch=in_torch)
        program = recipe.program(cut.variant, maker.new_report(), log.debug)
        results = program.run([each.to(maker.placement.device) for each in self._tensors])
        return max(
            self.measure(got.cpu(), want.cpu()) for got, want in zip(results, cut.run(self._tensors), strict=True)
        )

    def _cut(self, end: int) -> tuple[Graph, Node]:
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
        return Graph(variant, self._graph.device), copies[_operator(self._nodes[end])]


def _operator(node: Node) -> Node:
    return node.all_input_nodes[0] if op_name(node.target) == "getitem" else node


def _in_capture(graph: Graph, original: Original, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
    """A decomposition may be wrong. Then some line of the source gives what none of its nodes does."""
    capture, unspecified = graph.capture, unspecified_nodes(graph.capture)
    by_line, lines = collections.defaultdict[str, list[Any]](list), _Lines()

    def keep(node: Node, result: Any) -> Any:
        by_line[source_of(node)] += [(node, each.cpu()) for each in _tensors_in(result) if node.op == "call_function"]
        return result

    wanted: list[tuple[str, Any]] = []
    with preserving(list(capture.changed_buffers.values())):
        given = [each.to(graph.device, copy=True) for each in tensors]
        with lines:
            returned = original(given)
        describe(returned, "output", wanted)
    outputs = zip(capture.outputs, graph.run(tensors, keep), strict=True)
    found = [(node, got) for node, got in list(outputs)[len(capture.mutated) :] if isinstance(got, torch.Tensor)]
    pairs = zip(found, wanted, strict=False)
    compared = [(got.cpu(), want.cpu()) for (node, got), (_, want) in pairs if node not in unspecified]
    measure = next((each for each in MEASURES if any(each(*pair) > bounds.tolerance for pair in compared)), None)
    if measure is None:
        return None
    for line, function, want in lines.results:
        alike = [(node, got) for node, got in by_line[line] if (got.shape, got.dtype) == (want.shape, want.dtype)]
        if alike and not any(node in unspecified for node, _ in alike):
            error, node = min(((measure(got, want), node) for node, got in alike), key=lambda pair: pair[0])
            if error > bounds.tolerance:
                is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
                name = ".".join(
                    str(function if is_operator else node.meta.get("original_aten", node.target)).split(".")[:2]
                )
                return Diagnosis(name, place_of(node).module, line, "converter", error, {"run_in_torch": [name]})
    return None


class _Lines(TorchFunctionMode):
    """Records what each of the model's calls gives."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[str, Any, torch.Tensor]] = []

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, line = func(*args, **(kwargs or {})), calling_line()
        # A call that gives back one of its arguments may have no node.
        fresh = [each for each in _tensors_in(result) if not any(each is given and not each._version for given in args)]
        self.results += [(line, func, each.to("cpu", copy=True)) for each in fresh]
        return result
