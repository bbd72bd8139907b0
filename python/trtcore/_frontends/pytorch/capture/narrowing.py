"""Computes in float32 what a model takes through complex numbers or float64, as rotary embeddings do.

TensorRT has neither type, so such work would run in PyTorch and split the engine. It is rewritten only where it ends
in a tensor of an engine's type, and only if the result is as accurate as that type allows. A complex64 becomes two
real tensors. A float64 or a complex128 may be moved, be the sine or cosine of a position times a constant, or take
part in one complex product. Sums of them, which is what float64 is usually for, stay in PyTorch.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from trtcore._base import torch_internals as internals
from trtcore._base.operators import aten_name, closure, is_random, named_arguments
from trtcore._frontends.pytorch.capture.pairs import PairWriter, Parts
from trtcore._frontends.pytorch.capture.storage import addresses_storage

aten = torch.ops.aten

_WIDE = (torch.float64, torch.complex64, torch.complex128)
_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_RESHAPES = {"view", "_unsafe_view"}
# Applying one of these to each part of a value gives the parts of its result.
_MOVES = _RESHAPES | {"alias", "cat", "clone", "embedding", "expand", "flip", "gather", "index", "index_select"}
_MOVES |= {"neg", "permute", "repeat", "select", "select_scatter", "slice", "slice_scatter", "split_with_sizes"}
_MOVES |= {"squeeze", "unsqueeze", "where"}


class _Form(enum.Enum):
    """How the parts of a wide value stand for it."""

    # The value itself, in the narrow type that it was widened from.
    EXACT = enum.auto()
    # The value rounded to float32.
    ROUNDED = enum.auto()
    # A product of rounded values. A second product could overflow where float64 does not.
    PRODUCT = enum.auto()
    # The value less a whole number of turns.
    ANGLE = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Rewrite:
    """A way to compute one node: `write` makes its parts, given a writer and the parts of each of `operands`."""

    form: _Form
    operands: Sequence[Any]
    write: Callable[..., Parts]


def narrow(graph: Graph, varying: Sequence[Node], in_torch: Container[Node]) -> None:
    """Rewrites a functional graph. `varying` are the placeholders that differ from call to call."""
    wide = [node for node in graph.nodes if _dtype(node) in _WIDE]
    # `as_strided` may address the memory of a wide tensor through a narrow view.
    if not wide or any(map(addresses_storage, graph.nodes)):
        return
    rewrites = _Rewrites(closure([*varying, *filter(is_random, graph.nodes)], lambda node: node.users))
    nearby = {*wide, *(user for node in wide for user in node.users)}
    for node in graph.nodes:
        if node in nearby and node not in in_torch:
            rewrites.consider(node)
    found = rewrites.found
    ends = [node for node in found if _dtype(node) in _NARROW]
    needed = closure(ends, lambda node: [each for each in found[node].operands if _dtype(each) in _WIDE])
    parts: dict[Node, Parts] = {}
    for node in (each for each in found if each in needed):
        parts[node] = found[node].write(PairWriter(node), *(parts.get(each, [each]) for each in found[node].operands))
    for node in ends:
        node.replace_all_uses_with(parts[node][0])
    for size in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if (measured := size.all_input_nodes[0]) in parts and measured.op != "placeholder":
            size.replace_input_with(measured, parts[measured][0])


class _Rewrites:
    """The rewrites that are possible in one graph, whose nodes it is shown in order."""

    def __init__(self, varying: Container[Node]) -> None:
        self._varying = varying
        self.found: dict[Node, _Rewrite] = {}

    def consider(self, node: Node) -> None:
        dtype = _dtype(node)
        if node not in self._varying:
            rewrite = _given(node) if dtype in _WIDE else None
        elif node.op == "placeholder":
            rewrite = _given(node) if dtype is not torch.float64 else None
        else:
            rewrite = self._computed(node) if dtype in (*_WIDE, *_NARROW) else None
        if rewrite is not None:
            self.found[node] = rewrite

    def _form(self, value: Any) -> _Form | None:
        """Returns the form of an operand, or None if it has no parts."""
        if _dtype(value) in _WIDE:
            return self.found[value].form if value in self.found else None
        return _Form.EXACT if _dtype(value) or isinstance(value, int | float | complex) else None

    def _computed(self, node: Node) -> _Rewrite | None:
        name, dtype, arguments = aten_name(node), _dtype(node), named_arguments(node)
        if (name in _MOVES and node.target is not aten.view.dtype) or node.target is operator.getitem:
            return self._moved(node)
        if dtype is torch.float64 and name in ("mul", "div") and len(arguments) == 2:
            return self._angle(name, *arguments.values())
        if name == "arange" and dtype is torch.float64 and all(_is_whole(each) for each in node.args):
            kwargs = node.kwargs | {"dtype": torch.int64}
            args = [int(each) if isinstance(each, float) else each for each in node.args]
            return _Rewrite(_Form.EXACT, [], lambda w: [w.call(node.target, *args, **kwargs)])
        if not arguments:
            return None
        first, *others = arguments.values()
        form = self._form(first)
        if name == "full_like" and dtype is torch.float64 and form and isinstance(others[0], int | float):
            return _Rewrite(_Form.ROUNDED, [first], lambda w, x: [w.call(node.target, w.cast(x[0]), others[0])])
        if name in ("sin", "cos") and form is _Form.ANGLE:
            return _Rewrite(_Form.ROUNDED, [first], lambda w, x: [w.call(node.target, x[0])])
        if form in (None, _Form.ANGLE):
            return None
        assert form is not None
        if name == "_to_copy" and node.meta["val"].device == first.meta["val"].device:
            return _cast(node, first, form)
        inexact = _Form.ROUNDED if form is _Form.EXACT else form
        if name == "view_as_real":
            return _Rewrite(inexact, [first], lambda w, z: [w.stacked(z)])
        if name == "view_as_complex":
            return _Rewrite(inexact, [first], lambda w, x: w.unstacked(x[0]))
        return self._arithmetic(node, inexact, first, *others) if dtype and dtype.is_complex else None

    def _moved(self, node: Node) -> _Rewrite | None:
        operands = [each for each in node.all_input_nodes if _dtype(each) in (*_WIDE, *_NARROW)]
        forms = {self._form(each) for each in operands}
        if {_dtype(each) for each in operands} != {_dtype(node)} or None in forms:
            return None
        if _Form.ANGLE in forms and len(forms) > 1:
            return None
        # Exact operands may have different types, and an integer may overflow when it is negated.
        stays_exact = forms == {_Form.EXACT} and len(operands) == 1 and aten_name(node) != "neg"
        form = next((each for each in (_Form.ANGLE, _Form.PRODUCT) if each in forms), _Form.ROUNDED)

        def write(w: PairWriter, *parts: Parts) -> Parts:
            def moved(*tensors: Node) -> Node:
                if not stays_exact and node.target is not operator.getitem:
                    tensors = tuple(map(w.cast, tensors))
                if aten_name(node) in _RESHAPES:  # the parts have other strides than the whole
                    tensors = (w.call(aten.clone.default, tensors[0], memory_format=torch.contiguous_format),)
                swaps = dict(zip(operands, tensors, strict=True))
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: swaps.get(each, each))
                return w.call(node.target, *args, **kwargs)

            return list(map(moved, *parts))

        return _Rewrite(_Form.EXACT if stays_exact else form, operands, write)

    def _angle(self, name: str, a: Any, b: Any) -> _Rewrite | None:
        position, rate = (a, b) if a in self._varying or name == "div" else (b, a)
        is_constant = rate not in self._varying if isinstance(rate, Node) else isinstance(rate, int | float)
        if not is_constant or self._form(position) is not _Form.EXACT:
            return None

        def write(w: PairWriter, x: Parts) -> Parts:
            if isinstance(rate, Node):
                wide = w.cast(rate, torch.float64)
            else:
                device = position.meta["val"].device
                wide = w.call(aten.scalar_tensor.default, rate, dtype=torch.float64, device=device)
            return [w.angle(x[0], w.call(aten.reciprocal.default, wide) if name == "div" else wide)]

        return _Rewrite(_Form.ANGLE, [position], write)

    def _arithmetic(self, node: Node, form: _Form, first: Node, other: Any = None, alpha: Any = 1, *_: Any) -> Any:
        """Returns the rewrite of an operator with a complex result, whose first operand has this form."""
        name, is_single, second = aten_name(node), _dtype(node) is torch.complex64, self._form(other)
        if name in ("_conj", "_conj_physical"):
            return _Rewrite(form, [first], lambda w, z: [z[0], w.call(aten.neg.default, z[1])])
        if name == "exp" and is_single:
            return _Rewrite(form, [first], lambda w, z: w.polar(w.call(aten.exp.default, z[0]), z[1]))
        if name == "polar" and second is (_Form.EXACT if is_single else _Form.ANGLE):
            return _Rewrite(form, [first, other], lambda w, length, angle: w.polar(w.cast(length[0]), angle[0]))
        if second in (None, _Form.ANGLE):
            return None
        has_product = _Form.PRODUCT in (form, second)
        if name == "complex" and first.meta["val"].shape == other.meta["val"].shape:
            form = _Form.PRODUCT if has_product else form
            return _Rewrite(form, [first, other], lambda w, x, y: [w.cast(x[0]), w.cast(y[0])])
        if name == "mul" and (is_single or not has_product):
            form = _Form.ROUNDED if is_single else _Form.PRODUCT
            return _Rewrite(form, [first, other], lambda w, a, b: w.product(_complex(w, a), _complex(w, b)))
        if name in ("add", "sub") and is_single and alpha == 1:
            combine = PairWriter.plus if name == "add" else PairWriter.minus
            return _Rewrite(
                form,
                [first, other],
                lambda w, a, b: [combine(w, x, y) for x, y in zip(_complex(w, a), _complex(w, b), strict=True)],
            )
        return None


def _given(node: Node) -> _Rewrite | None:
    """Returns the rewrite of a constant or an input, which PyTorch takes apart before any engine runs."""
    if not isinstance(example := node.meta["val"], torch.Tensor) or example.layout != torch.strided:
        return None
    if not example.is_complex():
        return _Rewrite(_Form.ROUNDED, [], lambda w: [w.cast(node)])
    # The copy resolves a lazy conjugate, which has no view as real numbers.
    return _Rewrite(
        _Form.ROUNDED, [], lambda w: w.unstacked(w.call(aten.view_as_real.default, w.call(aten.clone.default, node)))
    )


def _cast(node: Node, source: Node, form: _Form) -> _Rewrite:
    dtype = node.meta["val"].dtype
    if dtype.is_complex:
        return _Rewrite(_Form.ROUNDED if form is _Form.EXACT else form, [source], _complex)
    return _Rewrite(form, [source], lambda w, x: [x[0] if dtype is torch.float64 else w.cast(x[0], dtype)])


def _complex(w: PairWriter, parts: Parts) -> Parts:
    """Returns the two parts of a value that may be real, or a Python number."""
    if len(parts) == 2:
        return parts
    if not isinstance(parts[0], Node):
        return [complex(parts[0]).real, complex(parts[0]).imag]
    return [real := w.cast(parts[0]), w.call(aten.full_like.default, real, 0)]


def _dtype(value: Any) -> torch.dtype | None:
    """Returns the dtype of a node's tensor, or of the first of its tensors."""
    leaves = internals.tree_leaves(value.meta.get("val")) if isinstance(value, Node) else ()
    return next((each.dtype for each in leaves if isinstance(each, torch.Tensor)), None)


def _is_whole(number: Any) -> bool:
    number = number.meta["val"] if isinstance(number, Node) else number
    return isinstance(number, int | torch.SymInt) or (isinstance(number, float) and number.is_integer())
