"""Converts the entries of the option `calibration` to the form of the compiled call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import InputError, restoring
from trtcore._runtime.program import describe_tensors
from trtcore._spec.call import CallForm
from trtcore._spec.space import ShapeSpace


def samples(calibration: Sequence[Any] | None, form: CallForm, space: ShapeSpace) -> list[list[torch.Tensor]]:
    """Returns the flat tensors of each calibration call."""
    call, found = _C.Signature(space.bindings, symbols=space.symbols), []
    for index, entry in enumerate(calibration or ()):
        args = () if isinstance(entry, Mapping) else entry if type(entry) in (tuple, list) else (entry,)
        try:
            with restoring():
                tensors = form.flatten(args, entry if isinstance(entry, Mapping) else {})
                for batch in _batches([each.detach().to("cpu", copy=True) for each in tensors], space):
                    call.check(describe_tensors(batch))
                    found.append(batch)
        except InputError as error:
            raise InputError(f"calibration[{index}] is not a call of the model: {error}") from None
    return found


def _batches(tensors: list[torch.Tensor], space: ShapeSpace) -> Iterator[list[torch.Tensor]]:
    """Splits or repeats the rows of a batch so that its size is in the compiled range.

    A data loader's batches need not have the compiled size, least of all its last one.
    """
    counts = {tensor.shape[0] if tensor.dim() else 0 for tensor in tensors}
    ranges = {(spec.min_shape[:1], spec.max_shape[:1], spec.multiple_of[:1]) for spec in space.specs}
    if len(counts) != 1 or len(ranges) != 1 or 0 in counts or ((), (), ()) in ranges:
        yield tensors
        return
    (count,), (((low,), (high,), (step,)),) = counts, ranges
    for start in range(0, count, max(high, 1)):
        size = max(low, min(high, count - start))
        rows = torch.arange(start, start + size + -size % step) % count
        yield [tensor[rows] for tensor in tensors]
