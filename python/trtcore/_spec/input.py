"""`Input`, which describes a tensor argument by its shape or its range of shapes."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch

from trtcore._base.errors import InputError

_Shape = tuple[int, ...]
_FOR_A_RANGE = "for a range give min_shape, opt_shape and max_shape"


class Input:
    """Describes one tensor argument to `compile` by its shape, or by a range of shapes.

    Give either `shape`, or `min_shape`, `opt_shape` and `max_shape`.

    - `shape` is the one shape that the compiled module accepts.
    - `min_shape` and `max_shape` are the smallest and the largest shape that it accepts.
    - `opt_shape` is the shape that the engine is optimised for. A list of shapes makes a profile for each.
    - `dtype` is by default that of `example`, or else float32. For an ONNX model, the model's own replaces float32.
    - `example` is a tensor of real values, and is required for integers and booleans. Its shape is used if you give
      neither `shape` nor `opt_shape`.
    - `names` gives each axis a name, or None. Axes of the same name must have the same size in every call.
    - `multiple_of` gives each axis a number that its size is a multiple of, as in (1, 1, 8, 8). One number stands for
      every axis that has a range. A model that halves its sizes compiles much sooner with it.

    docs/shapes.md has examples.
    """

    __module__ = "trtcore"

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        example: torch.Tensor | None = None,
        names: Sequence[str | None] | None = None,
        multiple_of: int | Sequence[int | None] | None = None,
    ) -> None:
        if example is not None and not isinstance(example, torch.Tensor):
            raise InputError(f"example must be a tensor, not {type(example).__name__}; use torch.as_tensor")
        if isinstance(shape, torch.Tensor) and (shape.dim() != 1 or shape.is_floating_point()):
            raise InputError("Input's first argument is a shape. For a tensor, write Input(example=tensor)")
        if shape is not None and (min_shape, opt_shape, max_shape) != (None, None, None):
            raise InputError("give Input either shape, or min_shape, opt_shape and max_shape, not both")
        if opt_shape is None:
            opt_shape = shape if shape is not None or example is None else example.shape
            if min_shape is None and max_shape is None:
                min_shape = max_shape = opt_shape
        if min_shape is None or opt_shape is None or max_shape is None:
            raise InputError("Input needs shape, or all of min_shape, opt_shape and max_shape")

        self.min_shape = _shape("min_shape" if shape is None else "shape", min_shape)
        self.max_shape = _shape("max_shape", max_shape)
        several = isinstance(opt_shape, Sequence) and len(opt_shape) > 0 and isinstance(opt_shape[0], Sequence)
        self.opt_shapes = [_shape("opt_shape", each) for each in (opt_shape if several else [opt_shape])]
        self.dtype = dtype or (torch.float32 if example is None else example.dtype)
        self.example = example
        # An ONNX model declares its own dtype, which takes the place of the default.
        self._dtype_is_default = dtype is None and example is None
        self.names = (None,) * len(self.min_shape) if names is None else tuple(names)
        self._validate()
        self.multiple_of = self._multiples(multiple_of)

    def _validate(self) -> None:
        rank = len(self.min_shape)
        for optimal in self.opt_shapes:
            shapes = f"min_shape {self.min_shape}, opt_shape {optimal} and max_shape {self.max_shape}"
            if len(optimal) != rank or len(self.max_shape) != rank:
                raise InputError(f"{shapes} must have the same number of axes")
            if not all(a <= b <= c for a, b, c in zip(self.min_shape, optimal, self.max_shape, strict=True)):
                raise InputError(f"{shapes} must be in that order on every axis")
        if len(self.names) != rank:
            raise InputError(f"names needs an entry for each of the {rank} axes, but is {self.names}")
        if not isinstance(self.dtype, torch.dtype):
            raise InputError(f"dtype must be a torch.dtype such as torch.float16, not {self.dtype!r}")
        if self.example is None:
            if not (self.dtype.is_floating_point or self.dtype.is_complex):
                raise InputError(f"an Input of {self.dtype} needs example=, since random values prove nothing")
        elif self.example.dim() != rank or (self.example.numel() == 0 and 0 not in self.max_shape):
            raise InputError(f"an example of shape {tuple(self.example.shape)} cannot fill {self.max_shape}")

    def _multiples(self, given: Any) -> _Shape:
        if not isinstance(given, Iterable):
            given = [given if low < high else 1 for low, high in zip(self.min_shape, self.max_shape, strict=True)]
        multiples = tuple(1 if each is None else each for each in given)
        if len(multiples) != len(self.min_shape) or not all(isinstance(x, Integral) and int(x) > 0 for x in multiples):
            raise InputError(
                f"multiple_of needs a whole number above 0 for each of the {len(self.min_shape)} axes, "
                f"but is {multiples}"
            )
        shapes = [("min_shape", self.min_shape), ("max_shape", self.max_shape)]
        for name, shape in [*shapes, *(("opt_shape", each) for each in self.opt_shapes)]:
            for axis, (size, multiple) in enumerate(zip(shape, multiples, strict=True)):
                if size % multiple:
                    raise InputError(
                        f"multiple_of is {multiples}, but {name} {shape} has the size {size} on axis {axis}. Make "
                        f"that size a multiple of {multiple}, such as {size + -size % multiple}, or give that axis 1."
                    )
        return tuple(map(int, multiples))

    def __repr__(self) -> str:
        if self.min_shape == self.max_shape:
            return f"Input({self.min_shape}, dtype={self.dtype})"
        optimal = self.opt_shapes if len(self.opt_shapes) > 1 else self.opt_shapes[0]
        shapes = f"min_shape={self.min_shape}, opt_shape={optimal}, max_shape={self.max_shape}"
        multiples = f", multiple_of={self.multiple_of}" if max(self.multiple_of) > 1 else ""
        return f"Input({shapes}{multiples}, dtype={self.dtype})"


def _shape(name: str, sizes: object) -> _Shape:
    try:
        shape = tuple(operator.index(size) for size in sizes)  # type: ignore[attr-defined]
    except TypeError:
        raise InputError(f"{name} must be a sequence of integers, not {sizes!r}; {_FOR_A_RANGE}") from None
    if any(size < 0 for size in shape):
        raise InputError(f"{name} {shape} has a negative size; {_FOR_A_RANGE}")
    return shape
