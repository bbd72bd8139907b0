"""Describes the tensors that a compiled module takes and returns, without running it."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from trtcore._base import torch_internals as internals
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import UnsupportedError
from trtcore._runtime.contents import Contents
from trtcore._runtime.operators import execute
from trtcore._runtime.program import Program
from trtcore._spec.assignments import require_none
from trtcore._spec.signature import parsed, zeros
from trtcore._spec.structure import Container, Leaf, Structure, leaf_paths

_NUMBERS = {(bool, torch.SymBool): "bool", (int, torch.SymInt): "int64", (float, torch.SymFloat): "float32"}


class Port(NamedTuple):
    """An input or an output. Its shape has -1 for each size that may differ between calls."""

    name: str
    dtype: str
    shape: list[int]


def inputs_of(contents: Contents) -> list[Port]:
    return [Port(each.name, each.dtype, list(map(_fixed, each.shape))) for each in contents.signature.inputs]


def outputs_of(contents: Contents) -> list[Port]:
    """Returns the flat results. Raises UnsupportedError if their form depends on the sizes of a call."""
    first, *others = (_outputs(each, not contents.signature.symbols) for each in contents.programs)
    if len({tuple((x.name, x.dtype, len(x.shape)) for x in each) for each in (first, *others)}) > 1:
        raise UnsupportedError(
            "the names, dtypes or numbers of axes of the model's results depend on the sizes of its inputs. Compile it "
            "for a range in which they do not."
        )
    return list(map(_common, first, *others))


def _common(*ports: Port) -> Port:
    axes = zip(*(each.shape for each in ports), strict=True)
    return ports[0]._replace(shape=[sizes[0] if len(set(sizes)) == 1 else -1 for sizes in axes])


def _outputs(program: Program, is_static: bool) -> list[Port]:
    call = program.signature
    with internals.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), torch.no_grad():
        results = program.graph(*(zeros(each, call.optimal[0], program.device) for each in call.inputs))
    nodes: Any = program.graph.graph.output_node().args[0]
    ports = []
    for name, node, result in zip(_names(require_none(program.result), nodes), nodes, results, strict=True):
        if not isinstance(result, torch.Tensor):
            ports.append(Port(name, next(dtype for kind, dtype in _NUMBERS.items() if isinstance(result, kind)), []))
            continue
        binding = _binding(node)
        shape = result.shape if is_static else binding.shape if binding else [None] * result.dim()
        ports.append(Port(name, dtype_name(result.dtype), list(map(_fixed, shape))))
    return ports


def _binding(node: Any) -> Any:
    """Returns the output of an engine that a node is, or None if it is something else."""
    if node.target is not operator.getitem or (engine := node.all_input_nodes[0]).target is not execute:
        return None
    return parsed(engine.args[1]).outputs[node.args[1]]


def _names(result: Structure, nodes: list[Any]) -> list[str]:
    """Returns the names of a result's leaves: the keys of a mapping, or else paths that begin with "output"."""
    if isinstance(result, Leaf):
        # The name of an ONNX model's only output is kept by its engine, whose result a value check may mask.
        binding = _binding(nodes[0].args[0] if nodes[0].target is torch.ops.aten.masked_fill.Scalar else nodes[0])
        return [(binding.name.partition("%")[0] if binding else "") or "output"]
    if isinstance(result, Container) and result.kind == "mapping":
        return [path for key, child in result.children.items() for path in leaf_paths(child, str(key))]
    return list(leaf_paths(result, "output"))


def _fixed(size: Any) -> int:
    return size if isinstance(size, int) else -1
