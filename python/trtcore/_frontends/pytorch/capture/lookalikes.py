"""Finds a model that tells apart what trtcore cannot: inputs with equal values, or its own modules and their copies.

A trace takes one path through `query is key` or `x.is_contiguous()`. Most such code only picks a faster way to the same
result, so the model is run both ways, and only a difference in the results counts.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from trtcore._base.accuracy import Bounds, Comparison, can_show_fault
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.isolation import may_tell_copies_apart, private_copy
from trtcore._frontends.pytorch.state.authorship import Path
from trtcore._frontends.pytorch.state.back_references import BackReferences, Footprint, different_copy
from trtcore._frontends.pytorch.state.code import compares_identities, words_in
from trtcore._frontends.pytorch.state.loans import Loan
from trtcore._frontends.pytorch.state.reachable import Reach
from trtcore._frontends.pytorch.state.snapshot import Snapshot, global_hooks
from trtcore._frontends.pytorch.state.study import StateError
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._spec.space import Point

# Makes other tensors of the same values.
Disguise = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclasses.dataclass(frozen=True)
class _Outcome:
    results: list[Tensor]
    # The objects that the call's hooks and callbacks changed.
    effects: set[Path]
    footprint: Footprint


def require_only_values(model_call: ModelCall, point: Point) -> None:
    """Raises StateError if the model's results depend on more of its inputs than an engine sees."""
    state = model_call.flat.snapshot()
    examples = [spec.example for spec in model_call.space.specs if spec.example is not None]
    model_call.flat.form.tighten(absent=_sought_in_dicts(state))
    read = {name for name in model_call.flat.form.absent if any(hasattr(each, name) for each in examples)}
    if attributes := {name for each in examples if type(each) is Tensor for name in vars(each)}:
        read |= attributes & words_in(*state.code())
    if read:
        raise StateError(f"it reads the attribute '{min(read)}' of an input tensor")
    for what, tensors, disguise in _trials(model_call, point, state):
        plain, disguised = (_outcome(model_call, each) for each in (_copies(tensors), disguise(tensors)))
        if plain is not None and disguised is not None and not _agree(plain, disguised, tensors):
            raise StateError(f"its result depends on {what}")


def _sought_in_dicts(state: Snapshot) -> set[str]:
    """Returns the attributes that the user's code may look for in `vars(x)`, which a trace does not see."""
    words = {word for each in map(words_in, state.users_code()) if each & {"vars", "__dict__"} for word in each}
    texts = state.each(str) if words else []
    return {word for word in (*words, *texts) if word.isidentifier() and not hasattr(Tensor, word)}


def require_copies_alike(model_call: ModelCall, point: Point, parameters: bool = True) -> list[Loan]:
    """Raises UnsupportedError if a `private_copy` of the model would not do what the model does.

    Returns what a copy would still read from the model.
    """
    if not may_tell_copies_apart(reached := model_call.flat.snapshot()):
        return []
    tensors, twin = _values(model_call, point), private_copy(model_call, parameters)
    first, second, copied = (_outcome(each, _copies(tensors)) for each in (model_call, model_call, twin))
    # The caller passes the same callbacks to a copy.
    of_copy = Snapshot(twin.flat.target, [*model_call.flat.callbacks(), *global_hooks()])
    footprints = (each.footprint if each else Footprint() for each in (first, copied))
    loans = BackReferences(reached, of_copy, *footprints).loans()
    if first and second and _agree(first, second, tensors) and not _acts_like(first, copied, tensors):
        raise different_copy("code reaches the model's own objects from outside")
    return loans


def _acts_like(model: _Outcome, copied: _Outcome | None, tensors: Sequence[Tensor]) -> bool:
    return copied is not None and _agree(model, copied, tensors) and model.effects <= copied.effects


def _values(model_call: ModelCall, point: Point) -> list[Tensor]:
    with trial_run():
        return list(map(_telling, model_call.space.examples(point, model_call.device)))


def _trials(model_call: ModelCall, point: Point, state: Snapshot) -> Iterator[tuple[str, list[Tensor], Disguise]]:
    """Yields what the model's code asks about its inputs, with values to try and a way to change the answer."""
    values = functools.partial(_values, model_call, point)
    if len(model_call.space.specs) > 1 and any(map(compares_identities, state.code())):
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
    for cls in _named_subclasses(state):
        yield f"whether an input is a {cls.__name__}", values(), functools.partial(_as_instances, cls)


def _named_subclasses(state: Snapshot) -> Iterator[type[Tensor]]:
    """Yields the classes of tensors that the user's code names, and that a plain tensor can be given."""
    words = words_in(*state.users_code())
    held, classes = set(map(id, state.each(type))), Tensor.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        if cls.__torch_dispatch__ is Tensor.__torch_dispatch__ and (cls.__name__ in words or id(cls) in held):
            yield cls


def _as_instances(cls: type[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone().as_subclass(cls) for each in tensors]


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


def _outcome(model_call: ModelCall, inputs: list[Tensor]) -> _Outcome | None:
    """Returns what one call does, or None if the model refuses it or it writes to a tensor that is given twice."""
    repeated = [(each, each._version) for each in inputs if sum(each is other for other in inputs) > 1]
    with trial_run(), leaving_no_trace(state := model_call.flat.snapshot()) as watch, watch:
        try:
            results = _as_instances(Tensor, Snapshot(model_call.flat.observe(inputs)).owned(Tensor))
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        effects = {path for path in state.changed() if state.reach[path] is Reach.CALLS_BACK}
        outcome = _Outcome(results, effects, Footprint.of(state, watch.written))
    return outcome if all(each._version == version for each, version in repeated) else None


def _agree(one: _Outcome, other: _Outcome, inputs: Sequence[Tensor]) -> bool:
    first, second = one.results, other.results
    bounds = Bounds.of(each.dtype for each in (*inputs, *first))
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and not any(Comparison(a.cpu(), b.cpu(), bounds).objection for a, b in pairs)
