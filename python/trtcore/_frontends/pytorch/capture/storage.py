"""Makes `as_strided` independent of the memory layout that was traced.

`as_strided` addresses the storage behind its input. But engines and callers give tensors of any layout, and a view
that goes into or out of an engine loses the rest of its storage.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError
from trtcore._base.operators import named_arguments, op_name
from trtcore._frontends.pytorch.capture.nodes import module_of, source_of
from trtcore._spec.report import describe_place

aten = torch.ops.aten

_BY_STORAGE = (aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter)


def addresses_storage(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _BY_STORAGE


def fix_layouts(module: torch.fx.GraphModule) -> None:
    """Gives each storage that `as_strided` addresses the layout that it has in eager.

    Call this before decomposing, which may change strides.
    """
    readers = [node for node in module.graph.nodes if addresses_storage(node)]
    for owner in dict.fromkeys(_owner(node.all_input_nodes[0]) for node in readers):
        order = _memory_order(owner.meta["val"])
        if owner.op != "call_function" or order is None:
            continue
        users = list(owner.users)
        with module.graph.inserting_before(owner.next):
            laid_out = _restored(_row_major(owner, order, owner), order, owner)
        for user in users:
            user.replace_input_with(owner, laid_out)
    module.recompile()


def address_row_major(graph: Graph) -> None:
    """Makes the input of each `as_strided` a row-major copy of the whole storage. Call this after decomposing."""
    for node in list(graph.nodes):
        if node.target not in (aten.as_strided.default, aten.as_strided_scatter.default):
            continue
        writes = node.target is aten.as_strided_scatter.default
        arguments = named_arguments(node)
        owner = arguments["self"] if writes else _owner(arguments["self"])
        storage = owner.meta["val"]
        size, stride, offset = (_example(arguments[name]) for name in ("size", "stride", "storage_offset"))
        offset = (_example(arguments["self"]).storage_offset() if offset is None else offset) - storage.storage_offset()
        order = _memory_order(storage)
        last = _hint(offset) + sum((_hint(each) - 1) * _hint(step) for each, step in zip(size, stride, strict=True))
        outside = all(map(_hint, size)) and (_hint(offset) < 0 or last >= _hint(storage.numel()))
        if order is None or outside:
            place = describe_place(op_name(node.target), module_of(node), source_of(node))
            raise UnsupportedError(f"{place} addresses memory outside its tensor; call it on a contiguous copy")
        with graph.inserting_before(node):
            arguments |= {"self": _row_major(owner, order, node), "storage_offset": _size_node(graph, offset)}
            result = _add(node.target, tuple(arguments.values()), node)
            node.replace_all_uses_with(_restored(result, order, node) if writes else result)
        graph.erase_node(node)


def _example(argument: Any) -> Any:
    return map_arg(argument, lambda node: node.meta["val"])


def _hint(size: Any) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    if hint is None:
        raise UnsupportedError("as_strided is given a size that depends on data; use unfold or indexing instead")
    return int(hint)


def _storages(node: Node) -> set[StorageWeakRef]:
    tensors = (each for each in internals.tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    return {StorageWeakRef(each.untyped_storage()) for each in tensors}


def _owner(node: Node) -> Node:
    """Returns the node that allocated the storage that this node is a view of."""
    source = next((each for each in node.all_input_nodes if _storages(each) & _storages(node)), None)
    made_here = source is None or (isinstance(source.meta["val"], tuple | list) and _owner(source) is source)
    return node if source is None or made_here else _owner(source)


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Returns the axes from outermost to innermost, or None if the elements have gaps or overlaps in memory."""
    order = sorted(range(tensor.dim()), key=lambda axis: -_hint(tensor.stride(axis)))
    expected = 1
    for axis in reversed(order):
        if _hint(tensor.shape[axis]) > 1 and _hint(tensor.stride(axis)) != expected and _hint(tensor.numel()):
            return None
        expected *= _hint(tensor.shape[axis])
    return order


def _add(target: Any, args: tuple[Any, ...], like: Node, **kwargs: Any) -> Node:
    node = like.graph.call_function(target, args, kwargs)
    with args[0].meta["val"].fake_mode:
        node.meta = like.meta | {"val": target(*_example(args), **kwargs)}
    return node


def _row_major(node: Node, order: list[int], like: Node) -> Node:
    return _add(aten.clone.default, (_permuted(node, order, like),), like, memory_format=torch.contiguous_format)


def _restored(node: Node, order: list[int], like: Node) -> Node:
    return _permuted(node, [order.index(axis) for axis in range(len(order))], like)


def _permuted(node: Node, order: list[int], like: Node) -> Node:
    # Export cannot trace a write through as_strided of another view.
    return node if order == sorted(order) else _add(aten.permute.default, (node, order), like)


def _size_node(graph: Graph, size: Any) -> Any:
    """Returns a size as a number, or as a node that only holds its expression.

    The node is never called: the translation to the core's graph computes it from the expression.
    """
    if statically_known_true(size == _hint(size)):
        return _hint(size)
    node = graph.call_function(torch.sym_int)
    node.meta["val"] = size
    return node
