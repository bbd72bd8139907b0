"""Turns a model file and the flags about its inputs into the arguments of `compile`."""

import argparse
import fnmatch
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base.errors import InputError
from trtcore._base.kinds import COMPILED_KINDS, kind_of
from trtcore._base.onnx_extra import is_onnx, require_onnx
from trtcore._cli import arrays
from trtcore._cli.flags import Shapes
from trtcore._frontends.pytorch.capture.model import load_model
from trtcore._frontends.pytorch.torchscript.mirror import mirrored
from trtcore._runtime.casting import cast_input
from trtcore._spec.call import CallForm
from trtcore._spec.input import Input

Arguments = tuple[Any, Any, Mapping[str, Any] | None]


def require_source(path: str) -> None:
    if kind_of(path) in COMPILED_KINDS:
        raise InputError(f"'{path}' is compiled already; 'trtcore inspect' describes it")


def arguments(path: Any, given: argparse.Namespace) -> Arguments:
    """Returns the `model`, `inputs` and `kwargs` to pass to `compile` for a file, or an ONNX model, and these flags."""
    if is_onnx(path):
        return _of_onnx(path, given)
    model = load_model(path)
    return _of_program(model, given) if isinstance(model, torch.export.ExportedProgram) else _of_script(model, given)


def by_input(shapes: Shapes, names: Sequence[str]) -> Shapes:
    """Returns the shapes by the names of the model's inputs.

    A name with a * applies to every input that it matches, except those that are also named exactly.
    """
    found: Shapes = {}
    for pattern, shape in shapes.items():
        matches = fnmatch.filter(names, re.sub(r"[\[?]", r"[\g<0>]", pattern))
        if not matches:
            raise InputError(f"a shape is given for '{pattern}', but the model's inputs are {', '.join(names)}")
        found |= {name: shape for name in matches if name == pattern or name not in shapes}
    return found


def _specs(
    given: argparse.Namespace, known: Mapping[str, torch.Tensor | torch.dtype], declared: Shapes
) -> dict[str, Input]:
    """Returns an `Input` for each of the model's inputs that the flags describe.

    `known` holds the model's own example of each input, or else its dtype. `declared` has its fixed shapes.
    """
    names = list(known)
    values, raw = arrays.read(given.inputs, names), arrays.raw_files(given.load_inputs, names)
    fixed, low, optimal, high = (
        by_input(each, names) for each in (given.shapes, given.min_shapes, given.opt_shapes, given.max_shapes)
    )
    specs = {}
    for name, own in known.items():
        example, dtype = (own, own.dtype) if isinstance(own, torch.Tensor) else (None, own)
        if (name in low) != (name in high):
            raise InputError(f"'{name}' needs both --minShapes and --maxShapes, or neither")
        shape = optimal.get(name, fixed.get(name, tuple(values[name].shape) if name in values else high.get(name)))
        if name in raw and (shape := declared.get(name) if shape is None else shape) is not None:
            values[name] = arrays.read_raw(raw[name], dtype, fixed.get(name, shape))
        if shape is None:
            continue
        if name in values:
            example = fitted(name, values[name], dtype, given.cast_inputs)
        elif example is None and not dtype.is_floating_point:
            example = torch.ones([1] * len(shape), dtype=dtype)
        try:
            smallest, largest = low.get(name, shape), high.get(name, shape)
            specs[name] = Input(min_shape=smallest, opt_shape=shape, max_shape=largest, dtype=dtype, example=example)
        except InputError as error:
            raise InputError(f"the shapes of '{name}' do not fit: {error}") from None
    return specs


def fitted(name: str, tensor: torch.Tensor, dtype: torch.dtype, cast: bool) -> torch.Tensor:
    """Converts an array to an input's dtype, which needs `cast` unless NumPy lacks that dtype."""
    if tensor.dtype != dtype and not cast and not (arrays.lacks(dtype) and tensor.is_floating_point()):
        raise InputError(f"input '{name}' must be {dtype}, but its array is {tensor.dtype}; --cast-inputs converts it")
    return cast_input(tensor, dtype, name)


def _of_onnx(path: Any, given: argparse.Namespace) -> Arguments:
    require_onnx()
    from trtcore._frontends.onnx.inputs import declared_shape, input_dtype, unbounded
    from trtcore._frontends.onnx.reading import read

    values = read(path).graph.inputs
    shapes: dict[str, Any] = {str(value.name): declared_shape(value) for value in values}
    declared = {name: tuple(x) for name, x in shapes.items() if x is not None and all(type(n) is int for n in x)}
    specs = _specs(given, {str(value.name): input_dtype(value) for value in values}, declared)
    if open_inputs := unbounded(values, specs):
        _ask_for_shapes({str(value.name): declared_shape(value) for value in open_inputs})
    return path, None, specs


def _ask_for_shapes(shapes: Mapping[str, Sequence[Any] | None]) -> None:
    def spec(filler: int) -> str:
        sizes = {name: ["SHAPE"] if shape is None else shape for name, shape in shapes.items()}
        return ",".join(
            f"{name}:{'x'.join(str(size if isinstance(size, int) or size == 'SHAPE' else filler) for size in shape)}"
            for name, shape in sizes.items()
        )

    raise InputError(
        f"the model leaves the sizes of {', '.join(map(repr, shapes))} open. With your own sizes, add "
        f"--shapes={spec(1)} or, for a range, --minShapes={spec(1)} --optShapes={spec(8)} --maxShapes={spec(32)}"
    )


def _of_program(program: torch.export.ExportedProgram, given: argparse.Namespace) -> Arguments:
    if not (
        given.inputs or given.load_inputs or given.shapes or given.min_shapes or given.opt_shapes or given.max_shapes
    ):
        return program, None, None
    if program.example_inputs is None:
        raise InputError("the exported program holds no example inputs, so the form of its call is unknown")
    form, leaves = CallForm.of(program.module().forward, *program.example_inputs)
    specs = _specs(given, dict(leaves), {name: tuple(example.shape) for name, example in leaves})
    if given.shapes or given.min_shapes or given.opt_shapes:
        return program, *form.unflatten(specs.get(name, example) for name, example in leaves)
    # If only values are given, the program keeps its own ranges.
    examples = (specs[name].example if name in specs else example for name, example in leaves)
    return program, *form.unflatten(examples)


def _of_script(script: Any, given: argparse.Namespace) -> Arguments:
    """Returns the arguments of `compile` for a TorchScript model.

    TorchScript records no dtypes, so an input takes the dtype of its array, or else that of the weights.
    """
    parameters = inspect.signature(mirrored(script).forward).parameters
    weights = (each.dtype for each in script.parameters() if each.is_floating_point())
    known = dict.fromkeys(parameters, next(weights, torch.float32))
    if not given.cast_inputs:
        known |= {name: each.dtype for name, each in arrays.read(given.inputs, list(known)).items()}
    specs = _specs(given, known, {})
    if missing := [name for name, each in parameters.items() if name not in specs and each.default is each.empty]:
        _ask_for_shapes(dict.fromkeys(missing))
    leading = next((index for index, name in enumerate(parameters) if name not in specs), len(specs))
    return script, list(specs.values())[:leading], dict(list(specs.items())[leading:])
