"""Says what to type in the place of what newcomers bring from other tools."""

import contextlib
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, UnsupportedError

_RANGE = (
    "TensorRT needs the ends of each range, so pass an Input in the place of the example tensor, as in "
    "trtcore.compile(model, trtcore.Input(min_shape=(1, 64), opt_shape=(8, 64), max_shape=(32, 64))). With a tensor, "
    "the shapes are fixed."
)
_ADVICE = {
    "dynamic dynamic_axes dynamic_batch max_batch_size min_shape opt_shape max_shape": _RANGE,
    "dynamic_shapes": f"{_RANGE} The result of torch.export.export(..., dynamic_shapes=...) can also be the model.",
    "args example example_input example_inputs input sample_inputs": "The example is the argument `inputs`.",
    "input_shape input_shapes input_size shape": "Pass a shape as the example: trtcore.Input((1, 3, 224, 224)).",
    "dtype enabled_precisions fp16 fp16_mode half": "For half precision, pass precision=torch.float16.",
    "bf16": "Pass precision=torch.bfloat16.",
    "int8 int8_mode fp8": "To quantise, use the option quantize.",
    "fullgraph require_full_compilation": "To refuse whatever cannot run in TensorRT, pass fallback=False.",
    "backend mode": "Leave it out, since the defaults are the fast ones. tune=True times some other settings.",
}
# What to write in the place of each keyword that belongs to another compiler.
FOREIGN_OPTIONS = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


@contextlib.contextmanager
def advising_on(inputs: Any, kwargs: Any, is_onnx: bool) -> Iterator[None]:
    """Adds advice to an error if the example looks like a known mistake.

    None of these is refused beforehand, since a model may well take a list of numbers, an array or a dict.
    """
    try:
        yield
    except (InputError, UnsupportedError) as error:
        if advice := _about_shape(inputs) or (None if is_onnx else _about_values(inputs, kwargs)):
            error.args = (f"{advice} As it is, {error}",)
        raise


def _about_shape(inputs: Any) -> str | None:
    listed = inputs if isinstance(inputs, tuple | list) else []
    shapes = [listed] if _is_shape(listed) else listed
    if not shapes or not all(map(_is_shape, shapes)):
        return None
    written = ", ".join(f"trtcore.Input({tuple(map(int, each))})" for each in shapes)
    return f"the example holds no tensor. For a shape, pass {written if len(shapes) == 1 else f'({written})'}."


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) > 0 and all(isinstance(each, Integral) for each in value)


def _about_values(inputs: Any, kwargs: Any) -> str | None:
    leaves = internals.tree_leaves((inputs, dict(kwargs) if isinstance(kwargs, Mapping) else None))
    for array in (each for each in leaves if isinstance(each, np.ndarray)):
        cast = ".float()" if array.dtype == np.float64 else ""
        return f"a NumPy array in the example is a constant. For an input, pass torch.from_numpy(array){cast}."
    if isinstance(inputs, torch.utils.data.DataLoader | Iterator):
        return "the example is the arguments of one call. Take them from a batch, as in next(iter(loader))."
    if isinstance(inputs, Mapping):
        return "a mapping as `inputs` is one positional argument. For keywords, write compile(model, kwargs=mapping)."
    if inputs is not None and all(isinstance(each, str | int | float | None) for each in leaves):
        return "the example holds no tensor. Pass the tensors that the model's `forward` gets, after any preprocessing."
    return None
