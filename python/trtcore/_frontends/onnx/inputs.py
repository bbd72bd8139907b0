"""Works out the call that an ONNX model is compiled for, from its declared inputs, `dims` and the user's example."""

import dataclasses
import difflib
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._engines.onnx.graphs import to_torch, torch_dtype_of, type_name
from trtcore._spec.call import CallForm
from trtcore._spec.input import Input
from trtcore._spec.space import ShapeSpace
from trtcore._spec.structure import Container, Leaf, Structure

# The smallest, the optimal and the largest size of an axis.
_Range = tuple[int, int, int]
# What exporters write for a size that has no name.
_NO_NAMES = {None, "", "?", "None", "-1"}


def bound(model: ir.Model, inputs: Any, kwargs: Mapping[str, Any] | None, dims: Any) -> tuple[CallForm, ShapeSpace]:
    """Returns the form and the ranges of a call, and leaves the model with one tensor as input for each of the call's.

    An input that is optional, or that has a default, is an argument only if the example has it. A sequence has as many
    tensors as in the example.
    """
    graph, declared = model.graph, model.meta["declared_inputs"]
    own = {str(value.name): value for value in graph.inputs}
    given = _by_name(declared, [name for name in declared if name in own], inputs, kwargs)
    arguments: dict[str, Structure] = {}
    graph.inputs.clear()
    # Inputs with defaults come last, unless the example gives them by position.
    is_ordered = isinstance(inputs, tuple | list) and len(inputs) > len(own)
    names: list[str] = declared if is_ordered else [*own, *(each for each in declared if each not in own)]
    for name in names:
        if name not in own and name in given:
            own[name] = graph.initializers.pop(name)
            own[name].const_value = None
        if (value := own.get(name)) is None:
            continue
        if isinstance(value.type, ir.OptionalType) and given.get(name) is None:
            _make(
                graph, value, "Optional", [], type=ir.AttrTypeProto("type", ir.TypeAndShape(value.type.elem_type, None))
            )
            given.pop(name, None)
            continue
        if isinstance(value.type, ir.OptionalType):
            inner = ir.Value(name=name, type=value.type.elem_type, shape=value.shape)
            _make(graph, value, "Optional", [value := inner])
        arguments[name], tensors = Leaf(), [value]
        if isinstance(value.type, ir.SequenceType):
            if not (isinstance(items := given.pop(name, None), list | tuple) and items):
                raise InputError(f"input '{name}' is a sequence, so it needs an example: kwargs={{'{name}': [a, b]}}")
            # The tensors of a sequence need not share the sizes that the model names.
            shape = value.shape and ir.Shape([size if isinstance(size, int) else None for size in value.shape])
            tensors = [
                ir.Value(name=f"{name}[{at}]", type=value.type.elem_type, shape=shape) for at in range(len(items))
            ]
            _make(graph, value, "SequenceConstruct", tensors)
            given.update(zip((str(each.name) for each in tensors), items, strict=True))
            arguments[name] = Container("sequence", type(items), dict.fromkeys(range(len(items)), Leaf()))
        graph.inputs.extend(tensors)
    form = dataclasses.replace(CallForm.of_tensors(list(arguments)), arguments=arguments)
    return form, shape_space(graph.inputs, given, dims)


def _make(graph: ir.Graph, value: ir.Value, op: str, operands: list[ir.Value], **attributes: Any) -> None:
    """Has a new node give what was an input."""
    name = f"{value.name}/{op}"
    node = ir.node(op, operands, attributes, outputs=[ir.Value(name=name, type=value.type)], name=name)
    graph.insert_before(graph[0], node) if len(graph) else graph.append(node)
    value.replace_all_uses_with(node.outputs[0], replace_graph_outputs=True)


def shape_space(values: Sequence[ir.Value], given: Mapping[str, Any], dims: Any) -> ShapeSpace:
    """Returns the ranges of the model's inputs `values`, or raises InputError if a size has no range."""
    ranges = _ranges(dims, values)
    specs = {name: _given_spec(value, given[name], ranges) for value in values if (name := str(value.name)) in given}
    ranges = _shown_ranges(values, specs) | ranges
    _require_bounds(unbounded(values, specs, ranges), ranges)
    specs = {str(value.name): specs.get(str(value.name)) or _own_spec(value, ranges) for value in values}
    return ShapeSpace.of([(str(value.name), _tied(value, specs[str(value.name)])) for value in values])


def _shown_ranges(values: Sequence[ir.Value], specs: Mapping[str, Input]) -> dict[str, _Range]:
    """Returns the range of each named size in the given inputs, which also holds for the inputs that were not given."""
    ranges: dict[str, _Range] = {}
    for value in values:
        if (spec := specs.get(str(value.name))) is not None:
            axes = zip(declared_shape(value) or (), spec.min_shape, spec.opt_shapes[0], spec.max_shape, strict=False)
            ranges = {name: (low, optimal, high) for name, low, optimal, high in axes if isinstance(name, str)} | ranges
    return ranges


def unbounded(values: Sequence[ir.Value], specs: Mapping[str, Input], named: Collection[str] = ()) -> list[ir.Value]:
    """Returns the inputs with a size that is bounded by neither the model, `specs` nor a range in `named`."""
    known = {*named, *_shown_ranges(values, specs)}

    def is_open(shape: Sequence[int | str | None] | None) -> bool:
        return shape is None or any(not isinstance(size, int) and size not in known for size in shape)

    return [value for value in values if value.name not in specs and is_open(declared_shape(value))]


def declared_shape(value: ir.Value) -> list[int | str | None] | None:
    """Returns the shape that the model declares: a number, a name or None for each axis, or None if it has no rank."""
    if value.shape is None:
        return None
    sizes = [size if isinstance(size, int) else size.value for size in value.shape]
    return [None if size in _NO_NAMES or (isinstance(size, int) and size < 0) else size for size in sizes]


def input_dtype(value: ir.Value) -> torch.dtype:
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if (dtype := torch_dtype_of(ir.Value(type=kind))) is None:
        raise no_tensor_for(value)
    return dtype


def no_tensor_for(value: ir.Value) -> UnsupportedError:
    return UnsupportedError(f"'{value.name}' has the type {type_name(value)}, which a PyTorch tensor cannot hold")


def _by_name(names: list[str], usual: list[str], inputs: Any, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(f"kwargs must be a mapping, not {type(kwargs).__name__}")
    if inputs is None or isinstance(inputs, Mapping):
        given = dict(inputs or {})
    else:
        listed = inputs if isinstance(inputs, tuple | list) else [inputs]
        if len(listed) > len(names):
            raise InputError(f"the model has {len(usual)} inputs ({', '.join(usual)}), but {len(listed)} were given")
        given = dict(zip(names if len(listed) > len(usual) else usual, listed, strict=False))
    for name in given.keys() & (kwargs or {}).keys():
        raise InputError(f"input '{name}' is given twice")
    given.update(kwargs or {})
    for name in given.keys() - set(names):
        raise InputError(f"the model has no input '{name}'{_nearest(name, names)}; its inputs are {', '.join(usual)}")
    return given


def _nearest(name: Any, names: Sequence[str]) -> str:
    return "".join(f" (did you mean '{each}'?)" for each in difflib.get_close_matches(str(name), names, n=1))


def _ranges(dims: Any, values: Sequence[ir.Value]) -> dict[str, _Range]:
    if dims is not None and not isinstance(dims, Mapping):
        raise InputError(f"dims must be such as {{'batch': (1, 8, 32)}}, not {dims!r}")
    names = list(
        dict.fromkeys(size for value in values for size in declared_shape(value) or () if isinstance(size, str))
    )
    ranges = {}
    for name, entry in (dims or {}).items():
        if name not in names:
            raise InputError(
                f"dims: the model has no size named '{name}'{_nearest(name, names)}; "
                f"it has {', '.join(names) or 'none'}"
            )
        try:
            low, optimal, high = map(operator.index, entry if isinstance(entry, tuple | list) else [entry] * 3)
            if not 0 <= low <= optimal <= high:
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(
                f"dims['{name}'] must be one size, or the smallest, the optimal and the largest, not {entry!r}"
            ) from None
        ranges[name] = low, optimal, high
    return ranges


def _require_bounds(values: Sequence[ir.Value], ranges: Mapping[str, _Range]) -> None:
    shapes = {str(value.name): declared_shape(value) for value in values}
    if not shapes:
        return
    if all(shape is not None and None not in shape for shape in shapes.values()):
        names = dict.fromkeys(size for shape in shapes.values() for size in shape or () if isinstance(size, str))
        line = f"dims={ {name: ranges.get(name, (1, 8, 32)) for name in names} }"
    else:
        line = f"kwargs={{{', '.join(f'{name!r}: {_suggested_input(shape)}' for name, shape in shapes.items())}}}"
    listed = ", ".join(f"'{name}' {'of any rank' if shape is None else shape}" for name, shape in shapes.items())
    raise InputError(
        f"TensorRT needs a range for each open size of {listed}. Add this, with your own smallest, optimal and "
        f"largest sizes: {line}"
    )


def _suggested_input(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "trtcore.Input(shape=...)"
    low, optimal, high = (tuple(size if isinstance(size, int) else each for size in shape) for each in (1, 8, 32))
    return f"trtcore.Input(min_shape={low}, opt_shape={optimal}, max_shape={high})"


def _spec(value: ir.Value, low: Any, optimal: Any, high: Any, example: torch.Tensor | None, **axes: Any) -> Input:
    dtype = input_dtype(value)
    # A module keeps its examples, which the caller's later changes must not reach.
    example = None if example is None else example.detach().to("cpu", copy=True)
    if example is None and not dtype.is_floating_point:
        # The number 1 is valid as a token, a mask, an index and a divisor.
        example = torch.ones([1] * len(low), dtype=dtype, device="cpu")
    return Input(min_shape=low, opt_shape=optimal, max_shape=high, dtype=dtype, example=example, **axes)


def _own_spec(value: ir.Value, ranges: Mapping[str, _Range]) -> Input:
    axes = [(size,) * 3 if isinstance(size, int) else ranges[str(size)] for size in declared_shape(value) or ()]
    low, optimal, high = ([each[end] for each in axes] for end in range(3))
    return _spec(value, low, optimal, high, None)


def _given_spec(value: ir.Value, given: Any, ranges: Mapping[str, _Range]) -> Input:
    name, dtype, declared = value.name, input_dtype(value), declared_shape(value)
    if isinstance(given, np.ndarray | np.generic):
        given = to_torch(np.asarray(given))
    if not isinstance(given, torch.Tensor | Input):
        raise InputError(f"input '{name}' must be a tensor, an array or a trtcore.Input, not {type(given).__name__}")
    spec = given if isinstance(given, Input) else Input(example=given)
    if spec.dtype != dtype and not spec._dtype_is_default:
        raise InputError(f"input '{name}' must be {dtype}, but is {spec.dtype}. Convert it with .to({dtype}).")
    low, optimal, high = list(spec.min_shape), [list(each) for each in spec.opt_shapes], list(spec.max_shape)
    if declared is not None:
        pairs = zip(declared, low, high, strict=False)
        if len(declared) != len(low) or any(isinstance(size, int) and {a, b} != {size} for size, a, b in pairs):
            shapes = tuple(low) if low == high else f"{tuple(low)} to {tuple(high)}"
            raise InputError(f"input '{name}' has the shape {declared} in the model, which does not allow {shapes}")
    # A tensor only supplies values, and takes its ranges from `dims`. An Input has its own ranges.
    for axis, size in enumerate(() if isinstance(given, Input) else declared or ()):
        if isinstance(size, str) and size in ranges:
            low[axis], optimal[0][axis], high[axis] = ranges[size]
    return _spec(value, low, optimal if low else (), high, spec.example, names=spec.names, multiple_of=spec.multiple_of)


def _tied(value: ir.Value, spec: Input) -> Input:
    """Names the axes of `spec`, so that axes with the same name in the model and the same range must be equal."""
    if not any(spec.names) and (declared := declared_shape(value)):
        axes = zip(declared, spec.min_shape, spec.max_shape, strict=True)
        spec.names = tuple(f"{size} {low}..{high}" if isinstance(size, str) else None for size, low, high in axes)
    return spec
