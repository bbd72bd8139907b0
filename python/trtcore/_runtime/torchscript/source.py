"""Writes programs as TorchScript source.

TorchScript picks each operator's overload from the types of its arguments, and has no boolean scalars. So
arguments are written in the types of the captured overload, and each result is cast to the captured dtype.
"""

import keyword
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError
from trtcore._runtime.encoding.graphs import FUNCTIONS, Tensors, held, result_type
from trtcore._runtime.operators import check, execute
from trtcore._runtime.program import Program
from trtcore._runtime.resumption import resume
from trtcore._spec.signature import parsed

aten = torch.ops.aten

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
}
_FORMS: dict[Any, str] = {
    **{getattr(operator, name): f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{each: f"math.{name.rpartition('_')[2]}({{0}})" for name, each in FUNCTIONS.items() if "._sym_" in name},
    **{each: f"{name}({{0}})" for name, each in FUNCTIONS.items() if name.startswith("math.")},
    operator.getitem: "{0}[{1}]",
    operator.neg: "-{0}",
    operator.pos: "{0}",
    operator.abs: "abs({0})",
    operator.not_: "not {0}",
    math.trunc: "int({0})",
    round: "round({0})",
    torch.sym_int: "int({0})",
    torch.sym_float: "float({0})",
    torch.sym_not: "not {0}",
    torch.sym_min: "min({0}, {1})",
    torch.sym_max: "max({0}, {1})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_sum: "sum({0})",
    torch.sym_sqrt: "math.sqrt({0})",
    aten.sym_size.int: "{0}.size({1})",
    aten.sym_numel.default: "{0}.numel()",
    aten._local_scalar_dense.default: "{0}.item()",
}
# These operators only inform the compiler, and do nothing in a call.
_SKIPPED = (check, aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
_NUMBERS = {"int": "int", "float": "float", "truth": "bool"}
# `heaviside` has no derivative, so `backward` raises there. Otherwise it would silently skip the engines.
_NO_GRADIENT = """def no_gradient(result: Tensor, inputs: List[Tensor]):
    tied = result
    for x in inputs:
        if x.requires_grad and torch.is_grad_enabled() and result.is_floating_point():
            zero = x.flatten()[:0].sum().to(result)
            tied = tied - torch.heaviside(zero, zero)
    return tied"""
# A tangent would skip them too. An inference tensor can have none, and may not be asked. A missing tangent is None
# where this source runs as Python, and an empty tensor in TorchScript.
_NO_TANGENTS = """def no_tangents(inputs: List[Tensor]):
    for x in inputs:
        if not x.is_inference():
            tangent = annotate(Optional[Tensor], torch.ops.aten._unpack_dual(x, 0)[1])
            if tangent is not None and tangent.numel() > 0:
                raise RuntimeError('trtcore compiles for inference only, so its results have no tangents')"""


class Source:
    """The TorchScript source of the function `run(inputs, held, home)`, which returns the result's leaves as a tuple.

    Its argument `held` is the tensors in `self.held`, and `home` is a tensor on the device to run on.
    """

    def __init__(self, entry: _C.Signature, programs: Sequence[Program]) -> None:
        self._tensors = Tensors()
        self._lines = [_NO_GRADIENT, _NO_TANGENTS]
        self._names: dict[Node, str] = {}
        for index, program in enumerate(programs):
            self._lines.append(f"def program_{index}(inputs: List[Tensor], held: List[Tensor], home: Tensor):")
            count = len(program.graph.graph.find_nodes(op="placeholder"))
            detach = "" if program.whole else ".detach()"
            results = self._graph(program.graph, [f"inputs[{each}]{detach}" for each in range(count)], 1)
            outputs: Any = program.graph.graph.output_node().args[0]
            is_tensor = [isinstance(each, Node) and result_type(each) not in _NUMBERS for each in outputs]
            results = [f"no_gradient({x}, inputs)" if tied else x for x, tied in zip(results, is_tensor, strict=True)]
            self._emit(1, f"return {tuple_of(results)}")
        self._dispatch(entry, programs)

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    @property
    def held(self) -> list[torch.Tensor]:
        return [tensor for _, tensor in self._tensors.items]

    def _emit(self, depth: int, line: str) -> None:
        self._lines.append("    " * depth + line)

    def _dispatch(self, entry: _C.Signature, programs: Sequence[Program]) -> None:
        def admits(signature: _C.Signature, required: bool) -> str:
            return f"torch.ops.trtcore.admits(home, {signature.following().text()!r}, inputs + [home], {required})"

        self._emit(0, "def run(inputs: List[Tensor], held: List[Tensor], home: Tensor):")
        self._emit(1, "no_tangents(inputs)")
        if len(programs) == 1 and programs[0].whole:
            self._emit(1, "return program_0(inputs, held, home)")
            return
        for index, program in enumerate(programs):
            self._emit(1, f"if {admits(program.signature, len(programs) == 1)}:")
            self._emit(2, f"return program_{index}(inputs, held, home)")
        self._emit(1, f"if {admits(entry, True)}:")
        self._emit(2, "raise ValueError('the model was not captured for these shapes, although they are in its range')")
        self._emit(1, "raise ValueError('the inputs do not fit')")

    def _assign(self, depth: int, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._emit(depth, f"{name} = {expression}")
        return name

    def _graph(self, module: GraphModule, arguments: Sequence[str], depth: int) -> list[str]:
        """Writes a graph's statements, and returns the expressions for its results."""
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            self._names[node] = self._assign(depth, argument)
        for node in module.graph.nodes:
            if node.op == "get_attr" and isinstance(value := held(module, node), torch.Tensor):
                if any(user.target is not check for user in node.users):
                    self._names[node] = self._assign(depth, f"held[{self._tensors.add(node, value)}]")
            elif node.op == "call_function" and node.target not in _SKIPPED:
                self._names[node] = self._statement(module, node, depth)
        results: Any = module.graph.output_node().args[0]
        return [self._value(each) for each in (results if isinstance(results, tuple | list) else [results])]

    def _statement(self, module: GraphModule, node: Any, depth: int) -> str:
        if node.target is torch.ops.higher_order.cond:
            return self._branches(module, depth, *node.args)
        if node.target is torch.ops.higher_order.while_loop:
            return self._loop(module, depth, *node.args)
        if node.target is resume:
            return self._resumed(module, depth, *node.args)
        if node.target is aten._assert_scalar.default:
            self._emit(depth, f"if not bool({self._value(node.args[0])}):")
            self._emit(depth + 1, f"raise RuntimeError({node.args[1]!r})")
            return "None"
        expression, kind = self._call(node), result_type(node)
        if kind in _NUMBERS:
            expression = f"{_NUMBERS[kind]}({expression})"
        elif kind is not None and node.target is not operator.getitem:
            expression = f"{expression}.to({self._value(getattr(torch, kind))})"
        return self._assign(depth, expression)

    def _branches(self, module: GraphModule, depth: int, test: Any, first: Node, second: Node, operands: Any) -> str:
        name = f"branch{len(self._lines)}"
        for heading, branch in ((f"if bool({self._value(test)}):", first), ("else:", second)):
            self._emit(depth, heading)
            results = self._graph(held(module, branch), [self._value(each) for each in operands], depth + 1)
            self._emit(depth + 1, f"{name} = {tuple_of(results)}")
        return name

    def _resumed(
        self, module: GraphModule, depth: int, plan: Node, text: str, inputs: Any, sizes: Any, spare: Node
    ) -> str:
        name, ends = f"resumed{len(self._lines)}", zip(map(self._value, sizes), held(module, spare).ranges, strict=True)
        self._emit(depth, f"if {' and '.join(f'{low} <= {x} and {x} <= {high}' for x, (_, low, high) in ends)}:")
        self._emit(depth + 1, f"{name} = {self._execution(plan, text, inputs, sizes)}")
        self._emit(depth, "else:")
        results = self._graph(held(module, spare), [self._value(each) for each in (*inputs, *sizes)], depth + 1)
        self._emit(depth + 1, f"{name} = annotate(List[Tensor], [{', '.join(results)}])")
        return name

    def _loop(self, module: GraphModule, depth: int, test: Node, body: Node, carried: Any, fixed: Any) -> str:
        state = self._assign(depth, tuple_of([self._value(each) for each in carried]))
        arguments = [f"{state}[{index}]" for index in range(len(carried))] + [self._value(each) for each in fixed]
        going = self._assign(depth, f"bool({self._graph(held(module, test), arguments, depth)[0]})")
        self._emit(depth, f"while {going}:")
        self._emit(depth + 1, f"{state} = {tuple_of(self._graph(held(module, body), arguments, depth + 1))}")
        self._emit(depth + 1, f"{going} = bool({self._graph(held(module, test), arguments, depth + 1)[0]})")
        return state

    def _execution(self, plan: Node, text: str, inputs: Any, sizes: Any) -> str:
        following = parsed(text).following().text()
        tensors = ", ".join([*map(self._value, inputs), "home"])
        numbers = f"annotate(List[int], {self._value(list(sizes))})"
        return f"torch.ops.trtcore.execute({self._value(plan)}, {following!r}, [{tensors}], {numbers})"

    def _call(self, node: Any) -> str:
        if node.target is execute:
            return self._execution(*node.args)
        if node.target in _FORMS:
            return _FORMS[node.target].format(*map(self._value, node.args))
        if not isinstance(node.target, internals.OpOverload):
            raise UnsupportedError(f"TorchScript has no {getattr(node.target, '__name__', node.target)}")
        schema = node.target._schema
        types = {each.name: each.type for each in schema.arguments}
        arguments = [self._typed(value, each.type) for value, each in zip(node.args, schema.arguments, strict=False)]
        arguments += [f"{name}={self._typed(value, types[name])}" for name, value in node.kwargs.items()]
        return f"torch.ops.{schema.name.replace('::', '.')}({', '.join(arguments)})"

    def _typed(self, value: Any, wanted: Any) -> str:
        if value is not None and isinstance(wanted, torch.OptionalType):
            wanted = wanted.getElementType()
        if isinstance(value, tuple | list) and isinstance(wanted, torch.ListType):
            items = ", ".join(self._typed(each, wanted.getElementType()) for each in value)
            return f"annotate({wanted.annotation_str}, [{items}])"
        is_truth = isinstance(value, bool) or (isinstance(value, Node) and result_type(value) == "truth")
        if isinstance(wanted, torch.FloatType):
            return f"float({self._value(value)})"
        if is_truth and not isinstance(wanted, torch.BoolType):
            return f"int({self._value(value)})"
        return f"bool({self._value(value)})" if isinstance(wanted, torch.BoolType) else self._value(value)

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._names[value]
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self._value, value))}]"
        return "home.device" if isinstance(value, torch.device) else literal(value)


def literal(value: Any) -> str:
    if value is None or type(value) in (bool, str):
        return repr(value)
    if type(value) is int:
        # TorchScript negates a literal after reading it, and 2**63 does not fit.
        return f"({value + 1} - 1)" if value == -(1 << 63) else f"({value})" if value < 0 else str(value)
    if type(value) is float:
        return f"({value!r})" if math.isfinite(value) else f"float('{value}')"
    if type(value) is complex:
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    raise UnsupportedError(f"TorchScript has no values of the type {type(value).__name__}")


def tuple_of(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def is_identifier(name: Any) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
