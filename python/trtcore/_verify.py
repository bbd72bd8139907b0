"""Compares a compiled module with the original model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from trtcore._accuracy import Bounds, error_of, require_dtype
from trtcore._capture.export import Capture
from trtcore._capture.nodes import is_random
from trtcore._capture.running import Graph
from trtcore._errors import AccuracyError
from trtcore._module import CompiledModule
from trtcore._runtime.program import preserving, preserving_random_state
from trtcore._structure import describe

_NOISY_RUNS = 16

# Calls the model on the flat tensors of a call.
Original = Callable[[list[torch.Tensor]], Any]


def verify(
    fast: CompiledModule, graph: Graph, original: Original, tensors: Sequence[torch.Tensor], bounds: Bounds
) -> None:
    """Raises AccuracyError if the two disagree by more than rounding explains. Neither is left changed."""
    capture = graph.capture
    changed = list(capture.changed_buffers.values())
    state = [buffer for name, buffer in fast.named_buffers() if ".state_" in name]
    with torch.no_grad(), preserving_random_state(graph.device, fast.device), preserving([*changed, *state]):
        with preserving(changed):
            given = [each.to(graph.device, copy=True) for each in tensors]
            expected = _outcomes(capture, given, original(given))
        given = [each.to(fast.device, copy=True) for each in tensors]
        args, kwargs = fast._form.unflatten(given)
        actual = _outcomes(capture, given, fast(*args, **kwargs))

        shapes = [tuple(tensor.shape) for tensor in tensors]
        if list(actual) != list(expected):
            raise AccuracyError(
                f"for shapes {shapes} the model returns {list(expected)}, but its capture {list(actual)}"
            )
        unspecified = unspecified_nodes(capture)
        for (name, want), node in zip(expected.items(), _outcome_nodes(capture), strict=False):
            require_dtype(name, actual[name], want)
            noise = functools.partial(_noise, graph, node, tensors, bounds)
            if node not in unspecified and (objection := bounds.objection(actual[name], want, noise)):
                raise AccuracyError(f"for input shapes {shapes}, {name} differs from the model's: {objection}")


def _outcomes(capture: Capture, tensors: Sequence[torch.Tensor], returned: Any) -> dict[str, torch.Tensor]:
    """The inputs that the call changed, then the tensors that it returned."""
    leaves = [
        (f"the new value of '{binding.name}'", tensor)
        for node, binding, tensor in zip(capture.inputs, capture.bindings, tensors, strict=True)
        if node in capture.mutated
    ]
    describe(returned, "output", leaves)
    return {name: leaf.to("cpu", copy=True) for name, leaf in leaves}


def _outcome_nodes(capture: Capture) -> list[Node]:
    results = capture.outputs
    new_values = dict(zip(capture.mutated, results, strict=False))
    returned = [each for each in results[len(capture.mutated) :] if isinstance(each, Node)]
    tensors = [node for node in returned if isinstance(node.meta.get("val"), torch.Tensor)]
    return [new_values[node] for node in capture.inputs if node in new_values] + tensors


def dtypes_in(capture: Capture) -> set[torch.dtype]:
    values = tree_leaves([node.meta.get("val") for node in capture.module.graph.nodes])
    return {value.dtype for value in values if isinstance(value, torch.Tensor)}


def unspecified_nodes(capture: Capture) -> set[Node]:
    """Those whose values depend on random numbers, or on how a top-k or an unstable sort of integers breaks ties."""
    nodes: set[Node] = set()
    for node in capture.module.graph.nodes:
        if is_random(node) or _is_tie_order(node) or any(each in nodes for each in node.all_input_nodes):
            nodes.add(node)
    return nodes


def _is_tie_order(node: Any) -> bool:
    source = node.args[0] if node.args else None
    ranks = getattr(source, "target", None) in (torch.ops.aten.topk.default, torch.ops.aten.sort.default)
    return ranks and node.args[1:] == (1,) and not source.meta["val"][0].is_floating_point()  # type: ignore[union-attr]


def _noise(graph: Graph, node: Node, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Iterator[float]:
    """What rounding alone can do to a result: near-ties flip, and cancellation amplifies."""

    def disturbed(each: Node, result: Any) -> Any:
        return (
            result if getattr(each.target, "is_view", False) else tree_map_only(torch.Tensor, bounds.disturbed, result)
        )

    position = graph.capture.outputs.index(node)
    # Noise is measured from the capture's own result, so that a fault in the capture does not excuse itself.
    quiet = graph.run(tensors)[position].cpu()
    for seed in range(_NOISY_RUNS):
        torch.manual_seed(seed)
        yield error_of(graph.run(tensors, disturbed)[position].cpu(), quiet)
