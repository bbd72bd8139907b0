"""Defines `Tracer`, which records PyTorch operators as the graph that the compiler takes.

`torch.export` would trace each operator three times. The code that is traced here is trtcore's own, which changes no
tensor and depends on no memory layout, so once is enough.
"""

import contextlib
import contextvars
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes as shapes
from torch.fx.node import map_aggregate, map_arg

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.operators import DRAWS_KEY, closure, op_name
from trtcore._base.randomness import private_random_numbers
from trtcore._frontends.onnx.tracing.elements import WRITING, Elements
from trtcore._frontends.onnx.tracing.results import name_of, types_of
from trtcore._frontends.onnx.tracing.sizes import Size, plain
from trtcore._frontends.onnx.tracing.views import VIEWS
from trtcore._frontends.pytorch.capture.decompositions import decomposition_table
from trtcore._frontends.pytorch.capture.model import FlatModel
from trtcore._frontends.pytorch.capture.nodes import NAME_KEY, OP_KEY
from trtcore._frontends.pytorch.capture.requirements import require
from trtcore._spec.report import Place, describe_place

aten = torch.ops.aten
_CPU = torch.device("cpu")
# Work on constants is done at once if its result cannot be larger than this.
_MOST_FOLDED_ELEMENTS = 1 << 16
_SIZE_FUNCTIONS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Min": torch.sym_min,
    "Max": torch.sym_max,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}
_current: contextvars.ContextVar["Tracer"] = contextvars.ContextVar("tracer")


def current() -> "Tracer":
    return _current.get()


def is_limitation(error: Exception) -> bool:
    """Says whether an error shows a limit of trtcore or of PyTorch, and not a fault of the model."""
    return isinstance(error, NotImplementedError | TypeError | shapes.GuardOnDataDependentSymNode)


def is_traced(value: Any) -> bool:
    """Says whether a value is a tensor of the graph. Any other tensor is a constant, and holds its values."""
    return isinstance(value, internals.FakeTensor)


@dataclasses.dataclass(frozen=True)
class Origin:
    """The call that gave a tensor. `is_named` says that an option names its node, which must then stay as it is."""

    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    place: Place
    is_named: bool

    @property
    def name(self) -> str:
        return name_of(self.func)


class Tracer(internals.TorchDispatchMode):
    """A mode that records the operators called under it, decomposed into those that have converters.

    Weights are placeholders, so that they can be replaced. Small work on other constants is done at once.
    """

    def __init__(self, most_steps: int) -> None:
        super().__init__()
        # The most steps of a loop that are written out.
        self.most_steps = most_steps
        self.graph = torch.fx.Graph()
        self.environment = shapes.ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.elements = Elements(self)
        self.inputs: list[Node] = []
        self.held: dict[Node, tuple[str, Tensor]] = {}
        # The names of the weights whose values have decided something about the graph.
        self.baked: set[str] = set()
        # How nodes were written out, for the report.
        self.changes: dict[Place, str] = {}
        # The ONNX node that is being translated, and whether an option names it.
        self.place, self.is_named = Place("", "", ""), False
        # Inside a branch that is computed whether or not it is taken, the tensor that says whether it is.
        self.active: Tensor | None = None
        self._mode = internals.FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True)
        self._converted = _C.converted_ops()
        # These four know a tensor by its id, which stays its own since the graph keeps it alive.
        self._nodes: dict[int, Node] = {}
        self._origins: dict[int, Origin] = {}
        self._varying: set[int] = set()
        self._nonzeros: dict[int, Tensor] = {}
        self._sizes: dict[Any, Node] = {}
        self._assertions: set[Any] = set()
        self._start = self.graph.call_function(operator.pos, (0,))

    @functools.cached_property
    def _table(self) -> Mapping[Any, Any]:
        with internals.disable_current_modes():
            return decomposition_table(set())

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = _current.set(self)
        oblivious = internals.fx_config.patch(backed_size_oblivious=True)
        # In inference mode, an operator such as `linear` arrives whole.
        with torch.inference_mode(), torch.autocast("cpu", enabled=False), torch.device(_CPU), oblivious, self:
            try:
                yield
            finally:
                _current.reset(token)

    @contextlib.contextmanager
    def at(self, place: Place, is_named: bool = False) -> Iterator[None]:
        """Attributes the operators of this block to an ONNX node."""
        before, (self.place, self.is_named) = (self.place, self.is_named), (place, is_named)
        try:
            yield
        finally:
            self.place, self.is_named = before

    def symbol(self, symbol: _C.Symbol, value: int) -> torch.SymInt:
        """Returns a size with the symbol's range, which has this value in the trace."""
        source, kind = internals.ConstantSource(symbol.name), shapes.DimDynamic.DYNAMIC
        made = self.environment.create_symbol(value, source, kind, positive=None, do_not_specialize_zero_one=True)
        size: Any = self.environment.create_symintnode(made, hint=value)
        shapes.constrain_range(size, min=symbol.low, max=symbol.high)
        return size

    def size_from_data(self) -> torch.SymInt:
        size = self.environment.create_unbacked_symint()
        shapes.constrain_range(size, min=0)
        return size

    def blank(self, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        """Returns a contiguous tensor without values, which is not in the graph yet."""
        with internals.DisableTorchDispatch():
            empty = torch.empty([plain(size) for size in shape], dtype=dtype, device="meta")
            return internals.FakeTensor(self._mode, empty, _CPU)

    def input(self, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        tensor = self.blank(shape, dtype)
        self.inputs.append(node := self._placeholder(tensor, tensor))
        self._varying.add(id(tensor))
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt):
                step, symbol = size.node.expr.as_coeff_Mul()
                whole = self._add(aten.sym_size.int, (node, axis), size)
                own = whole if step == 1 else self._add(operator.floordiv, (whole, int(step)), size // int(step))
                self._sizes.setdefault(symbol, own)
        return tensor

    def weight(self, name: str, value: Tensor) -> Tensor:
        tensor = self.blank(value.shape, value.dtype)
        self.held[self._placeholder(tensor, tensor)] = f"{FlatModel.PREFIX}.{name}", value
        return tensor

    def _placeholder(self, tensor: Tensor, example: Tensor) -> Node:
        with self.graph.inserting_before(self._start):
            node = self._nodes[id(tensor)] = self.graph.placeholder(f"given_{len(self._nodes)}")
        node.meta["val"] = example
        return node

    def origin(self, tensor: Any) -> Origin | None:
        return self._origins.get(id(tensor))

    def made_by(self, tensor: Any, *operators: Any) -> Origin | None:
        """Returns a tensor's origin, if it may be rewritten. If `operators` are given, it must be one of them."""
        if (origin := self.origin(tensor)) is None or origin.is_named or self.is_named:
            return None
        return origin if not operators or origin.func in operators else None

    def varies(self, tensor: Tensor) -> bool:
        """Says whether a tensor can differ from call to call."""
        return id(tensor) in self._varying or self.elements.is_listed(tensor)

    def constant(self, tensor: Tensor) -> Tensor | None:
        """Returns a tensor's values if they are the same in every call. Any weights behind them are then baked in."""
        if not is_traced(tensor) or self.varies(tensor):
            return None if is_traced(tensor) else tensor
        self.baked.update(self.held[node][0] for node in self._sources([tensor]) if node in self.held)
        with internals.disable_current_modes():
            return self.evaluated([tensor], [])[0].clone()

    def _sources(self, tensors: Sequence[Tensor]) -> list[Node]:
        return sorted(closure(map(self.node_of, tensors), lambda each: each.all_input_nodes))

    def evaluated(self, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the values that tensors have in a call with these inputs."""
        nodes, wanted = self._sources(tensors), list(map(self.node_of, tensors))
        values: dict[Node, Any] = dict(zip(self.inputs, inputs, strict=False))
        last_readers = {each: node for node in nodes for each in node.all_input_nodes if each not in wanted}
        with internals.disable_current_modes(), private_random_numbers(0):
            for node in nodes:
                if node in self.held:
                    values[node] = self.held[node][1]
                elif node.op == "call_function":
                    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                    target: Any = aten.reshape.default if node.target is aten.view.default else node.target
                    values[node] = target(*args, **kwargs)
                    values.update({each: None for each in node.all_input_nodes if last_readers.get(each) is node})
        return [values[node] for node in wanted]

    @property
    def assumptions(self) -> int:
        """The number of conditions on sizes from data that calls must meet."""
        return self.environment.num_deferred_runtime_asserts

    def require(self, condition: Tensor, problem: str) -> None:
        """Adds a value check that the condition is true everywhere."""
        holds = condition.all() if self.active is None else condition.all() | ~self.active
        if is_traced(holds):
            self._add(require, (self.node_of(holds), f"{describe_place(*self.place)}: {problem}"), None)
        elif not holds:
            raise RuntimeError(problem)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return _CPU
        leaves = internals.tree_leaves((args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random and _is_small_and_constant(func, leaves):
            return (aten.reshape.default if func is aten.view.default else func)(*args, **kwargs)
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} changes a tensor in place")
        with self:
            if func in VIEWS and (result := VIEWS[func](self, *args, **kwargs)) is not NotImplemented:
                return result
            if op_name(func) not in self._converted and not is_random:
                rule = self._table.get(func, func.decompose)
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        if (result := self.elements.computed(func, args, kwargs)) is not None:
            return result
        if func is aten.nonzero.default:  # exporters repeat it for each use of a mask, and each would end an engine
            if id(args[0]) not in self._nonzeros:
                self._nonzeros[id(args[0])] = self.record(func, args, kwargs, self._results(func, args, kwargs))
            return self._nonzeros[id(args[0])]
        return self.record(func, args, kwargs, self._results(func, args, kwargs))

    def _results(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (types := types_of(func, args, kwargs)) is not None:
            results = [self.blank(*each) for each in types]
            return results[0] if len(results) == 1 else tuple(results)
        with self._mode:
            found = func(*args, **kwargs)
        # With every tensor contiguous, no guard is about strides.
        return internals.tree_map_only(Tensor, lambda each: self.blank(each.shape, each.dtype), found)

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Any, draws: bool = False) -> Any:
        """Adds a call to the graph, and returns its `results`, which are blank tensors or a size.

        `draws` says that the call draws random numbers, though its operator has no such tag.
        """
        # The assertions come first, since computing a size may divide by one that they keep from being 0.
        self._add_assertions()
        node_args, node_kwargs = map_aggregate((tuple(args), kwargs), self._argument)
        if func is aten.view.default and id(args[0]) in self._origins and not self.varies(args[0]):
            # Constants are folded with their true layouts.
            copy = self._add(aten.clone.default, node_args[:1], args[0], {"memory_format": torch.contiguous_format})
            node_args = copy, *node_args[1:]
        node = self._add(func, node_args, results, node_kwargs)
        node.meta.update({DRAWS_KEY: True} if draws else {})
        draws = draws or torch.Tag.nondeterministic_seeded in func.tags
        varies = draws or any(map(self._varies, internals.tree_leaves((args, kwargs))))
        is_several = isinstance(results, tuple | list)
        for at, result in enumerate(results if is_several else [results]):
            own = self._nodes[id(result)] = self._add(operator.getitem, (node, at), result) if is_several else node
            if at == 0:
                self._origins[id(result)] = Origin(func, args, kwargs, self.place, self.is_named)
            self._varying.update([id(result)] * varies)
        # Writing a list of sizes that is an argument leaves the sizes of the call's own results pending.
        if self.environment.pending_fresh_unbacked_symbols and func not in WRITING:
            node.meta["unbacked_bindings"] = shapes.compute_unbacked_bindings(self.environment, results)
            for result in results if is_several else [results]:
                own = self._nodes[id(result)]
                for axis, size in enumerate(result.shape if isinstance(result, Tensor) else [result]):
                    if isinstance(size, torch.SymInt) and size.node.expr in node.meta["unbacked_bindings"]:
                        read = own if size is result else self._add(aten.sym_size.int, (own, axis), size)
                        self._sizes.setdefault(size.node.expr, read)
        return results

    def _varies(self, value: Any) -> bool:
        return self.varies(value) if isinstance(value, Tensor) else isinstance(plain(value), torch.SymInt)

    def _add(self, target: Any, args: Any, value: Any, kwargs: Mapping[str, Any] | None = None) -> Node:
        node = self.graph.call_function(target, tuple(args), dict(kwargs or {}))
        # An option may name the node's operator or the node, as it would name a module.
        paths = {each: (f"{FlatModel.PREFIX}.{each}", "") for each in self.place[:2]}
        node.meta.update(val=value, custom={OP_KEY: self.place.op}, nn_module_stack=paths)
        return node

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        return self._size(value.node.expr) if isinstance(value, torch.SymInt) else value

    def node_of(self, tensor: Tensor) -> Node:
        """Returns a tensor's node. A constant, or a list of sizes, enters the graph only now."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)]
        if is_traced(tensor):
            return self._nodes.setdefault(id(tensor), self.node_of(self.elements.written(tensor)))
        node = self._placeholder(tensor, self.blank(tensor.shape, tensor.dtype))
        with internals.disable_current_modes():
            dense = tensor.contiguous()
        # The entry keeps the tensor alive, and so its id unique.
        node.meta["constant"] = tensor
        self.held[node] = f"constant.%{len(self.held)}", dense
        return node

    def _size(self, expression: Any) -> Any:
        """Returns the node that computes a SymPy expression of sizes."""
        if not expression.free_symbols:
            return int(expression) if expression.is_Integer else bool(expression)
        if expression not in self._sizes:
            kind, operands = type(expression).__name__, [self._size(each) for each in expression.args]
            if kind in ("Pow", "PowByNatural"):
                kind, operands = "Mul", operands[:1] * operands[1]
            if kind not in _SIZE_FUNCTIONS:
                raise NotImplementedError(f"trtcore cannot compute the size {expression}")
            function = _SIZE_FUNCTIONS[kind]

            def apply(*pair: Any) -> Node:
                return self._add(function, pair, function(*map_arg(pair, lambda each: each.meta["val"])))

            self._sizes[expression] = functools.reduce(apply, operands)
        return self._sizes[expression]

    def _add_assertions(self) -> None:
        """Adds a check for each new assumption about a size that depends on data."""
        for assumed in list(self.environment.deferred_runtime_asserts.values()):
            for each in assumed:
                if each.expr not in self._assertions and each.expr.free_symbols <= self._sizes.keys():
                    self._assertions.add(each.expr)
                    if each.expr is not sympy.true:
                        message = f"sizes that depend on data do not fit, since {each.expr} must hold."
                        self._add(aten._assert_scalar.default, (self._size(each.expr), message), None)

    def finish(self, outputs: Sequence[tuple[str, Tensor]]) -> torch.fx.GraphModule:
        """Returns the graph that gives these tensors, under these names. The tracer must be active."""
        self.elements.check_read_sizes()
        nodes: list[Node] = []
        for name, each in outputs:
            # The caller may change one result without changing another.
            if (node := self.node_of(each)) in nodes or node.op == "placeholder":
                with self.at(Place("Identity", name, "")):
                    node = self._add(aten.clone.default, (node,), self.blank(each.shape, each.dtype))
            node.meta["custom"][NAME_KEY] = name
            nodes.append(node)
        self._add_assertions()
        self.graph.output(nodes)
        self.graph.eliminate_dead_code(_has_effect)
        for node in [each for each in self.held if not each.users]:
            del self.held[node]
            self.graph.erase_node(node)
        return torch.fx.GraphModule(torch.nn.Module(), self.graph)


def _has_effect(node: Node) -> bool:
    return node.op != "call_function" or node.target in (require, aten._assert_scalar.default, aten._assert_async.msg)


def _is_small_and_constant(func: Any, leaves: Sequence[Any]) -> bool:
    if any(is_traced(each) or isinstance(each, torch.SymInt) for each in leaves):
        return False
    counts = [each.numel() for each in leaves if isinstance(each, Tensor)]
    if func.overloadpacket is aten.arange:
        return max(abs(each) for each in leaves if isinstance(each, int | float)) <= _MOST_FOLDED_ELEMENTS
    if not counts or func in (aten.expand.default, aten.repeat.default):
        counts += [each for each in leaves if type(each) is int and each > 0]
    elif len(counts) == 1 or func is aten.cat.default:
        return True
    return math.prod(counts) <= _MOST_FOLDED_ELEMENTS
