"""Turns the ranges of sizes that an ExportedProgram was exported for into inputs for `compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError
from trtcore._spec.input import Input


def own_inputs(program: ExportedProgram) -> tuple[Any, Any]:
    """Returns the program's example inputs, with its dynamic sizes as ranges."""
    if program.example_inputs is None:
        raise InputError("this ExportedProgram holds no example inputs; pass inputs")
    for node in _input_nodes(program):
        if any(_range(program, size) is None for size in getattr(node.meta.get("val"), "shape", ())):
            raise InputError(
                f"a size of input '{node.name}' has no upper bound, and TensorRT needs one. Export with "
                "Dim(..., max=...), or pass trtcore.Input(min_shape=..., opt_shape=..., max_shape=...) as inputs."
            )
    return with_ranges(program, *program.example_inputs)


def with_ranges(program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns the call with each tensor turned into an `Input` that has the program's range.

    A call that already has an `Input` is left as it is. An axis with no upper bound keeps the example's size.
    """
    _, keywords = internals.tree_unflatten([None] * program.call_spec.in_spec.num_leaves, program.call_spec.in_spec)
    leaves, tree = internals.tree_flatten(
        (tuple(args), {name: kwargs[name] for name in keywords if name in kwargs} | {**kwargs})
    )
    if len(leaves) != len(nodes := _input_nodes(program)) or any(isinstance(each, Input) for each in leaves):
        return args, kwargs
    return internals.tree_unflatten([_ranged(program, *each) for each in zip(leaves, nodes, strict=True)], tree)


def _input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    nodes, specs = program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs
    return [node for node, spec in zip(nodes, specs, strict=True) if spec.kind.name == "USER_INPUT"]


def _ranged(program: ExportedProgram, example: Any, node: torch.fx.Node) -> Any:
    sizes = getattr(node.meta.get("val"), "shape", ())
    if not isinstance(example, torch.Tensor) or example.dim() != len(sizes):
        return example
    ranges = [_range(program, size) or (own, own) for size, own in zip(sizes, example.shape, strict=True)]
    if all(low == high for low, high in ranges):
        return example
    return Input(
        min_shape=[low for low, _ in ranges],
        max_shape=[high for _, high in ranges],
        example=example,
        names=[str(size) if low < high else None for size, (low, high) in zip(sizes, ranges, strict=True)],
        multiple_of=[_multiple(size) if low < high else 1 for size, (low, high) in zip(sizes, ranges, strict=True)],
    )


def _multiple(size: torch.SymInt) -> int:
    """Returns the factor of a size such as `8 * Dim("blocks")`, or else 1."""
    return int(size.node.expr.as_coeff_Mul()[0])


def _range(program: ExportedProgram, size: Any) -> tuple[int, int] | None:
    size = size.node.expr if isinstance(size, torch.SymInt) else size
    if isinstance(size, int) or size.is_number:
        return int(size), int(size)
    ranges = {symbol: program.range_constraints[symbol] for symbol in size.free_symbols}
    if not all(each.upper.is_Integer for each in ranges.values()):
        return None
    # Export records a lower bound of 1 as 2, and its own module accepts 1 for it.
    low = size.subs({symbol: 1 if each.lower <= 2 else each.lower for symbol, each in ranges.items()})
    return int(low), int(size.subs({symbol: each.upper for symbol, each in ranges.items()}))
