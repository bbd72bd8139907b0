"""Reads from a trace the sizes of its inputs, and the conditions on them under which it holds."""

import contextlib
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.errors import UnsupportedError
from trtcore._base.sizes import Size, evaluate, is_equal, negation, substituted
from trtcore._frontends.pytorch.capture.assumptions import missed_guards
from trtcore._frontends.pytorch.capture.expressions import Translator
from trtcore._frontends.pytorch.capture.solver import holds
from trtcore._spec.space import Point, ShapeSpace


class TracedSizes:
    """The input sizes and guards of one trace at `point`.

    After `read`, the trace's graph is right wherever none of `guards` is 0.
    """

    translator: Translator
    bindings: list[_C.Binding]
    guards: list[Size]

    def __init__(self, space: ShapeSpace, point: Point) -> None:
        self._space = space
        self._point = point
        self.fakes: Sequence[Any] | None = None
        self._faulty: list[Size] | None = None

    @contextlib.contextmanager
    def watching(self, flat: torch.nn.Module) -> Iterator[None]:
        """Remembers the fake input tensors while tracing, since a trace that fails returns nothing."""

        def remember(_: Any, fakes: Sequence[Any]) -> None:
            # The model may change an input's shape in place.
            self.fakes = [types.SimpleNamespace(shape=each.shape, fake_mode=each.fake_mode) for each in fakes]

        with flat.register_forward_pre_hook(remember):
            yield

    def read(
        self, inputs: Sequence[Node], graphs: Sequence[torch.fx.Graph], constants: Mapping[Node, torch.Tensor]
    ) -> str | None:
        """Reads the sizes and guards, and returns what the model does wrong at the traced sizes, if anything.

        It finds only the faults that tracing misses. `graphs` are the traced graph and its functional form.
        """
        self._read_recorded([node.meta["val"] for node in inputs])
        here = {name: evaluate(size, self._point) for name, size in own_symbols(self._space, self.bindings).items()}
        traced, functional = graphs
        for guard, fault in missed_guards(traced, functional, self.translator, constants):
            if not holds(guard := _C.canonical_size(guard), here):
                self._faulty = conditions(self._space, self.bindings, [*self.guards, negation(guard)])
                return fault
            if guard != 1 and guard not in self.guards:
                self.guards.append(guard)
        return None

    def region(self) -> list[Size] | None:
        """Returns the conditions on the space's symbols under which a trace takes the same path and fails alike."""
        if self._faulty is not None or self.fakes is None:
            return self._faulty
        try:
            self._read_recorded(self.fakes)
            return conditions(self._space, self.bindings, self.guards)
        except UnsupportedError:
            return None

    def _read_recorded(self, fakes: Sequence[Any]) -> None:
        space = self._space
        names = _name_symbols(fakes, space)
        ranges = {each.name: (each.low, each.high) for each in space.symbols}
        self.translator = Translator(names, ranges | {f"{name}_part": (0, high) for name, (_, high) in ranges.items()})
        self.bindings = [
            binding.replace(shape=[self._input_size(size) for size in fake.shape])
            for binding, fake in zip(space.bindings, fakes, strict=True)
        ]
        recorded = _recorded_guards(fakes[0].fake_mode.shape_env, names, self.translator) if names else []
        self.guards = recorded + _agreements(space, self.bindings)

    def _input_size(self, size: Any) -> Size:
        if (translated := self.translator.size(size)) is None:
            raise UnsupportedError(f"the model ties an input's size to {size}, which cannot be checked; fix that size")
        return translated


def own_symbols(space: ShapeSpace, bindings: Sequence[_C.Binding]) -> dict[str, Size]:
    """Returns each symbol of a capture's bindings as an expression in the symbols of the space."""
    names = sorted({name for each in bindings for size in each.shape for name in _C.size_symbols(size)})
    signature = _C.Signature(bindings, symbols=[_C.Symbol(name, 0, 0, [0]) for name in names])
    return {
        name: _C.canonical_size(f"div(add({space.bindings[index].shape[axis]},{-offset}),{scale})")
        for name, (index, axis, scale, offset) in signature.sources.items()
    }


def conditions(space: ShapeSpace, bindings: Sequence[_C.Binding], guards: Sequence[Size]) -> list[Size]:
    """Returns the conditions that a capture's bindings and guards put on the symbols of the space."""
    own = own_symbols(space, bindings)
    fits = [
        is_equal(substituted(size, own), stated)
        for found, each in zip(bindings, space.bindings, strict=True)
        for size, stated in zip(found.shape, each.shape, strict=True)
    ]
    listed = [*map(_C.canonical_size, fits), *(substituted(guard, own) for guard in guards)]
    return [each for each in dict.fromkeys(listed) if each != 1]


def _name_symbols(fakes: Sequence[Any], space: ShapeSpace) -> dict[Any, str]:
    """Names each of export's symbols after the first axis that has it."""
    axes = [
        (size.node.expr / axis.multiple, axis.symbol)
        for axis in space.axes()
        if isinstance(size := fakes[axis.input].shape[axis.index], torch.SymInt)
    ]
    names: dict[Any, str] = {}
    for expression, name in sorted(axes, key=lambda axis: not axis[0].is_Symbol):
        for symbol in expression.free_symbols:
            names.setdefault(symbol, name if expression.is_Symbol else f"{name}_part")
    return names


def _agreements(space: ShapeSpace, bindings: Sequence[_C.Binding]) -> list[Size]:
    """Returns guards that axes with the same name are equal, where export gave them different expressions."""
    first: dict[Size, Size] = {}
    pairs = (
        zip(stated.shape, found.shape, strict=True) for stated, found in zip(space.bindings, bindings, strict=True)
    )
    return [
        is_equal(first[name], size) for pair in pairs for name, size in pair if first.setdefault(name, size) != size
    ]


def _recorded_guards(environment: Any, names: dict[Any, str], translator: Translator) -> list[Size]:
    """Returns all that tracing assumed about the sizes. An ExportedProgram's range constraints omit most of it."""
    assumed = [guard.expr for guard in environment.guards]
    assumed += [each.expr for asserts in environment.deferred_runtime_asserts.values() for each in asserts]
    for symbol in names:
        bounds = environment.var_to_range[symbol]
        assumed += [symbol >= bounds.lower] + ([symbol <= bounds.upper] if bounds.upper.is_Integer else [])

    guards: list[Size | None] = []
    for expression in (each.xreplace(environment.replacements) for each in assumed):
        expression = environment.replace(expression) if expression.free_symbols else expression
        if not expression.free_symbols <= names.keys():
            continue  # It is about data, and stays in the graph as an assertion.
        guard = translator.size(expression)
        hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
        # A guard that cannot be expressed is known to hold only at the sizes that were traced.
        exact = [
            translator.size(sympy.Eq(symbol, hints[symbol])) for symbol in expression.free_symbols if guard is None
        ]
        guards += exact or [guard]
    return [guard for guard in dict.fromkeys(guards) if guard is not None and guard != 1]
