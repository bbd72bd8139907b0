"""Decides which programs can be recorded as a CUDA graph.

Such a program only launches kernels, and launches the same ones whenever the shapes are the same.
"""

from collections.abc import Container

import torch
from torch.fx import GraphModule, Node

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.operators import is_random, op_name
from trtcore._runtime.kernel_operators import KERNELS, PRODUCTS
from trtcore._runtime.operators import check, execute
from trtcore._runtime.resumption import resume
from trtcore._spec.signature import parsed

aten = torch.ops.aten
# What programs do besides the model's own operators.
_PLUMBING = (check, execute, aten.to.device, aten.reshape.default, aten.sym_size.int, aten.copy_.default)


def can_record(program: GraphModule, vouched_for: Container[object] = ()) -> bool:
    """Whether every operator of the program is fit for a CUDA graph, or is one that the caller has `vouched_for`.

    If one turns out to wait for the GPU after all, the recording fails, which does no harm.
    """
    converted = _C.converted_ops()
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return all(node.target in vouched_for or _is_recordable(node, converted) for node in calls)


def wants_graphs(call: _C.Signature) -> bool:
    return call.cuda_graphs and call.driver == "tensorrt"


def has_heavy_operator(program: GraphModule) -> bool:
    """Whether the program runs more outside its engines than views and pointwise operators."""
    return _computes_besides(program, _PLUMBING)


def may_use_cublas(program: GraphModule) -> bool:
    """Whether the program has a PyTorch operator that may call cuBLAS."""
    return _computes_besides(program, {*_PLUMBING, *KERNELS} - PRODUCTS.keys())


def is_harmless_on_zeros(program: GraphModule) -> bool:
    """Whether a program that can be recorded changes no state, and gives PyTorch no index to check."""
    operators = _operators(program)
    names = {argument.name for each in operators for argument in each._schema.arguments}
    return aten.copy_.default not in operators and names.isdisjoint({"index", "indices", "target"})


def _operators(program: GraphModule) -> set[internals.OpOverload]:
    return {node.target for node in program.graph.nodes if isinstance(node.target, internals.OpOverload)}


def _computes_besides(program: GraphModule, ignored: Container[object]) -> bool:
    return not all(each in ignored or _is_simple(each) for each in _operators(program))


def _is_simple(operator: internals.OpOverload) -> bool:
    return operator.is_view or torch.Tag.pointwise in operator.tags


def _is_recordable(node: Node, converted: set[str]) -> bool:
    target = node.target
    if target is execute:
        return wants_graphs(parsed(str(node.args[1])))
    if target is aten.copy_.default:
        return node.all_input_nodes[0].op == "get_attr"  # the module's state, and not an input
    if not isinstance(target, internals.OperatorBase):
        return target is not resume  # arithmetic on sizes
    if target in _PLUMBING or target in KERNELS or target is aten._addmm_activation.default:
        return True
    if not isinstance(target, internals.OpOverload) or target.namespace != "aten" or is_random(node):
        return False
    # Others may keep plans on the host, as cuFFT does, or print, or count their calls.
    return op_name(target) in converted or _is_simple(target)
