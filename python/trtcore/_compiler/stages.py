"""Runs the nodes that placement leaves between two engines, or writes them into a program."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype

# Calls a node's operator with positional and keyword arguments, and returns a list of its results.
Apply = Callable[[_C.Node, Any, tuple[Any, ...], dict[str, Any]], list[Any]]


def type_of(graph: _C.Graph, value: int) -> tuple[list[int], torch.dtype]:
    """Returns the shape and the dtype of a value, in a graph of fixed shapes."""
    return list(map(int, graph.shape(value))), torch_dtype(graph.dtype(value))


def constant_of(graph: _C.Graph, value: int, device: torch.device) -> torch.Tensor:
    """Returns a copy of one of the graph's constants."""
    shape, dtype = type_of(graph, value)
    return torch.from_numpy(graph.constant(value)).to(device, copy=True).view(dtype).view(shape)


def ports_of(graph: _C.Graph) -> tuple[list[_C.Binding], list[_C.Binding]]:
    """Returns the inputs and the outputs of a stage's engine.

    With names that do not depend on their place, the like blocks of a model share their compiled kernels.
    """
    inputs, outputs = (
        [_C.Binding(f"%{side}{at}", graph.dtype(x), graph.shape(x), graph.is_bound(x)) for at, x in enumerate(values)]
        for side, values in (("in", graph.inputs), ("out", graph.outputs))
    )
    return inputs, outputs


def run_stage(
    graph: _C.Graph, inputs: Mapping[int, Any], constant: Callable[[int], Any], apply: Apply
) -> dict[int, Any]:
    """Applies each node in turn, and returns the outputs. The values may be tensors, or the nodes of a program."""
    values = dict(inputs)

    def resolved(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(resolved, argument))
        if not isinstance(argument, tuple):
            return argument
        _, value = argument
        return values[value] if value in values else constant(value)

    for node in graph.nodes:
        target = operator.attrgetter(node.op if node.op.count(".") == 2 else f"{node.op}.default")(torch.ops)
        named = {name: resolved(argument) for name, argument in node.arguments.items()}
        args = tuple(named.pop(x.name, x.default_value) for x in target._schema.arguments if not x.kwarg_only)
        values.update(zip(node.outputs, apply(node, target, args, named), strict=True))
    return {value: values[value] for value in graph.outputs}


def launcher(graph: _C.Graph, device: torch.device) -> Callable[[], None]:
    """Runs a stage on random inputs, and returns a function that launches its kernels again."""
    generator, calls = torch.Generator(device), []

    def apply(node: _C.Node, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        calls.extend([] if target.is_view else [(target, args, kwargs)])
        results = target(*args, **kwargs)
        return list(results) if isinstance(results, tuple) else [results]

    def launch() -> None:
        for target, args, kwargs in calls:
            target(*args, **kwargs)

    def noise(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    inputs = {value: noise(*type_of(graph, value)) for value in graph.inputs}
    run_stage(graph, inputs, lambda value: constant_of(graph, value, device), apply)
    return launch
