"""Encodes the FX graph of a program as JSON and a list of tensors, and rebuilds it for any device and executor."""

import contextlib
import keyword
import math
import operator
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtcore._base import torch_internals as internals
from trtcore._base.errors import LoadError, UnsupportedError
from trtcore._runtime.encoding.values import decode, encode, spelled_out
from trtcore._runtime.operators import check
from trtcore._runtime.resumption import ENGINE_CALLS, resume
from trtcore._spec.options import Location
from trtcore._spec.signature import located, parsed

# The only Python functions that a graph may call: arithmetic on sizes, and on numbers read from tensors, and `resume`.
FUNCTIONS: dict[str, Any] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        operator: "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_ "
        "lshift rshift",
        math: "floor ceil trunc sqrt log2 sin cos tan asin acos atan sinh cosh tanh",
        torch: "sym_int sym_float sym_not sym_min sym_max sym_ite sym_sum sym_sqrt _sym_sqrt _sym_log2 _sym_sin "
        "_sym_cos _sym_tan _sym_asin _sym_acos _sym_atan _sym_sinh _sym_cosh _sym_tanh",
    }.items()
    for name in names.split()
} | {"round": round, "resume": resume}
_FUNCTION_NAMES = {function: name for name, function in FUNCTIONS.items()}
_FILE_OPERATORS = ("aten.from_file", "aten.save")
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "associative_scan", "flex_attention")
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "wrap_with_autocast", "wrap_with_set_grad_enabled")


class Tensors:
    """The tensors of a module's graphs, each listed once with its role: "plan", "anchor" or "value"."""

    def __init__(self) -> None:
        self.items: list[tuple[str, torch.Tensor]] = []
        self._indices: dict[int, int] = {}

    def add(self, node: Node, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._indices:
            firsts = {user.target for user in node.users if user.args[:1] == (node,)}
            self._indices[id(tensor)] = len(self.items)
            role = "plan" if firsts.intersection(ENGINE_CALLS) else "anchor" if check in firsts else "value"
            self.items.append((role, tensor))
        return self._indices[id(tensor)]


def held(module: GraphModule, node: Node) -> Any:
    """Returns the tensor or subgraph that a `get_attr` node refers to."""
    return operator.attrgetter(str(node.target))(module)


def result_type(node: Node) -> str | None:
    """Returns the dtype of a node's tensor, "int", "float" or "truth" for a number, or None if it is unknown."""
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor):
        return str(example.dtype).removeprefix("torch.")
    kinds: dict[Any, str] = {
        (bool, torch.SymBool): "truth",
        (int, torch.SymInt): "int",
        (float, torch.SymFloat): "float",
    }
    return next((name for classes, name in kinds.items() if isinstance(example, classes)), node.meta.get("type"))


def encode_graph(module: GraphModule, tensors: Tensors) -> list[dict[str, Any]]:
    indices = {node: index for index, node in enumerate(module.graph.nodes)}

    def special(value: Any) -> Any:
        if isinstance(value, Node):
            return {"node": indices[value]}
        if isinstance(value, torch.device):
            return {"placement": None}
        return {"operator": _name(value)} if isinstance(value, internals.OpOverload) else None

    def entry(node: Node) -> dict[str, Any]:
        if node.op == "placeholder":
            return {"op": "input"}
        if node.op == "output":
            return {"op": "output", "value": encode(node.args[0], special)}
        if node.op == "get_attr":
            if isinstance(value := held(module, node), GraphModule):
                return {"op": "graph", "nodes": encode_graph(value, tensors)}
            if not isinstance(value, torch.Tensor):
                raise UnsupportedError(f"the model holds a {type(value).__name__}, which has no form in a file")
            return {"op": "tensor", "index": tensors.add(node, value)}
        return {
            "op": "call",
            "target": _name(node.target),
            "args": encode(list(node.args), special),
            "kwargs": {name: encode(value, special) for name, value in node.kwargs.items()},
            "type": result_type(node),
        }

    return [entry(node) for node in module.graph.nodes]


def decode_graph(entries: list[dict[str, Any]], tensors: Sequence[torch.Tensor], location: Location) -> GraphModule:
    """Rebuilds a graph from the result of `encode_graph`.

    FX turns a graph into Python source, so every name that comes from the entries is checked first.
    """
    root, graph, nodes = torch.nn.Module(), torch.fx.Graph(), list[Node]()
    special: Any = {"node": nodes.__getitem__, "placement": lambda _: location.device, "operator": _target}
    special |= dict.fromkeys(("enum", "named", "unavailable", "numpy", "path"), _refuse)
    for index, entry in enumerate(entries):
        name = f"{entry['op']}_{index}"
        match entry["op"]:
            case "input":
                nodes.append(graph.placeholder(name))
            case "output":
                nodes.append(graph.output(decode(entry["value"], special)))
            case "graph":
                root.add_module(name, decode_graph(entry["nodes"], tensors, location))
                nodes.append(graph.get_attr(name))
            case "tensor":
                root.register_buffer(name, tensors[entry["index"]], persistent=False)
                nodes.append(graph.get_attr(name))
            case "call":
                target, args = _target(entry["target"]), spelled_out(decode(entry["args"], special))
                if target in (*ENGINE_CALLS, check):
                    args[1] = located(parsed(args[1]), location).text()
                kwargs = {_identifier(key): decode(value, special) for key, value in entry["kwargs"].items()}
                nodes.append(graph.call_function(target, tuple(args), kwargs))
                nodes[-1].meta["type"] = entry["type"]
            case other:
                _refuse(other)
    return graph_module(root, graph)


def graph_module(root: torch.nn.Module, graph: torch.fx.Graph) -> GraphModule:
    module = GraphModule(root, graph)
    # FX makes every buffer persistent, which would put plans in the state dict.
    module._non_persistent_buffers_set.update(module._buffers)
    return module


def _refuse(what: Any) -> None:
    raise LoadError(f"its graph holds {reprlib.repr(what)}, which trtcore does not write")


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        _refuse(name)
    return name


def _name(target: Any) -> str:
    if isinstance(target, internals.OpOverload) and not str(target).startswith(_FILE_OPERATORS):
        return str(target).replace(".", "::", 1)
    if isinstance(target, internals.HigherOrderOperator) and target.name() in (*_CONTROL_FLOW, *_WRAPPERS):
        return f"higher_order::{target.name()}"
    if target not in _FUNCTION_NAMES:
        raise UnsupportedError(f"the model runs {getattr(target, '__name__', target)}, which has no form in a file")
    return _FUNCTION_NAMES[target]


def _target(name: str) -> Any:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if not re.fullmatch(r"\w+::\w+(\.\w+)?", name, re.ASCII):
        _refuse(name)
    try:
        target = operator.attrgetter(name.replace("::", "."))(torch.ops)
    except AttributeError:
        raise LoadError(f"it runs the operator {name} in PyTorch; import the library that defines it first") from None
    with contextlib.suppress(UnsupportedError):
        if _name(target) == name:
            return target
    return _refuse(name)
