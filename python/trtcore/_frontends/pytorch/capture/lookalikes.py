"""Finds a model that tells apart inputs which an engine cannot: those with equal values, shapes and dtypes.

A trace takes one path through `query is key` or `x.is_contiguous()`. Most such code only picks a faster way to the same
result, so the model is run both ways, and stays in Python only if the results differ.
"""

import types
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from trtcore._base.accuracy import Bounds, Comparison, can_show_fault
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.state.code import compares_identities, words_in
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.study import StateError
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._spec.space import Point

# Makes other tensors of the same values.
Disguise = Callable[[Sequence[Tensor]], list[Tensor]]


def require_only_values(model_call: ModelCall, point: Point) -> None:
    """Raises StateError if the model's results depend on more of its inputs than an engine sees."""
    codes = [each.__code__ for each in model_call.flat.snapshot().each(types.FunctionType)]
    examples = (spec.example for spec in model_call.space.specs if type(spec.example) is Tensor)
    if attributes := {name for each in examples for name in vars(each)}:
        for name in sorted(attributes.intersection(word for code in codes for word in words_in(code))):
            raise StateError(f"it reads the attribute '{name}' of an input tensor")
    for what, tensors, disguise in _trials(model_call, point, codes):
        plain, disguised = (_results(model_call, each) for each in (_copies(tensors), disguise(tensors)))
        if plain is not None and disguised is not None and not _agree(plain, disguised, tensors):
            raise StateError(f"its result depends on {what}")


def _trials(
    model_call: ModelCall, point: Point, codes: Sequence[types.CodeType]
) -> Iterator[tuple[str, list[Tensor], Disguise]]:
    """Yields what the model's code asks about its inputs, with values to try and a way to change the answer."""

    def values() -> list[Tensor]:
        with trial_run():
            return list(map(_telling, model_call.space.examples(point, model_call.device)))

    if len(model_call.space.specs) > 1 and any(map(compares_identities, codes)):
        first: dict[Hashable, Tensor] = {}
        tensors = [first.setdefault(_kind(each), each) for each in values()]
        if len(first) < len(tensors):
            yield "whether two inputs are the same tensor", tensors, _tied
    asked, contiguous = model_call.flat.trace.asked, model_call.flat.form.contiguous
    if "layout" in asked:
        yield (
            "the memory layout of an input",
            values(),
            lambda tensors: [x.clone() if at in contiguous else _spread(x) for at, x in enumerate(tensors)],
        )
    if "requires_grad" in asked:
        yield (
            "whether an input requires grad",
            values(),
            lambda tensors: [x.clone().requires_grad_(x.is_floating_point()) for x in tensors],
        )


def _telling(example: Tensor) -> Tensor:
    """Returns an example, or other floats if its own, such as zeros, could hide a difference."""
    is_blank = example.is_floating_point() and example.itemsize > 1 and not can_show_fault(example.cpu())
    return example + torch.rand_like(example) / 2 if is_blank else example


def _kind(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tensors that may stand for each other. Integers may index, and must be equal."""
    return tensor.shape, tensor.dtype, tensor.is_floating_point() or tuple(tensor.flatten().tolist())


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone() for each in tensors]


def _tied(tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = {id(each): each.clone() for each in tensors}
    return [copies[id(each)] for each in tensors]


def _spread(tensor: Tensor) -> Tensor:
    """Returns a copy with gaps between its elements, and with its axes in memory in reverse order."""
    axes = list(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(axes)] * 2, -1).contiguous()[..., 0].permute(axes)


def _results(model_call: ModelCall, inputs: list[Tensor]) -> list[Tensor] | None:
    """Returns the results of one call, or None if the model refuses it or it writes to a tensor that is given twice."""
    repeated = [(each, each._version) for each in inputs if sum(each is other for other in inputs) > 1]
    with trial_run(), leaving_no_trace(model_call.flat.snapshot()) as watch, watch:
        try:
            results = _copies(Snapshot(model_call.flat.observe(inputs)).owned(Tensor))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
    return results if all(each._version == version for each, version in repeated) else None


def _agree(first: Sequence[Tensor], second: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    bounds = Bounds.of(each.dtype for each in (*inputs, *first))
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and not any(Comparison(a.cpu(), b.cpu(), bounds).objection for a, b in pairs)
