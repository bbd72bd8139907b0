"""Captures a model together with its state, and finds the rules that its calls must keep."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base.errors import Error, first_line
from trtcore._base.operators import is_random
from trtcore._frontends.pytorch.capture.export import Capture, CaptureError, capture
from trtcore._frontends.pytorch.capture.model import FlatModel, ModelCall
from trtcore._frontends.pytorch.capture.selection import Selection
from trtcore._frontends.pytorch.state.callbacks import CallbackCheck
from trtcore._frontends.pytorch.state.reachable import name_of, storage_of
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.study import StateError, compute_alike, find_state, require_forgetful
from trtcore._spec import assignments as _assignments
from trtcore._spec.call import extra_keywords, takes_keyword
from trtcore._spec.space import Point
from trtcore._spec.structure import Constant, Container, mapped, rebuild, within

# A Hugging Face model reads these keywords from its `config` unless a call gives them, and callers often do.
_FROM_CONFIG = ("return_dict", "output_attentions", "output_hidden_states", "use_cache")
# The functions that set PyTorch's generators. A trace does not record them.
_SEEDING = ("manual_seed", "manual_seed_all", "set_rng_state", "set_state", "fork_rng", "set_seed", "seed_everything")


def capture_with_state(model_call: ModelCall, point: Point, in_torch: Selection) -> Capture:
    """Returns a capture in which all the model's state is in buffers. Raises StateError if that is impossible.

    Most models change nothing, or only their buffers in place. Those are traced once, and never run eagerly here.
    """
    flat, failure = model_call.flat, None
    for path in flat.snapshot().iterators():
        raise StateError(f"it reads the iterator '{name_of(path)}'")
    if Snapshot(None, flat.callbacks(defaults=False)).tensors:
        raise StateError("it takes a module or a function that holds tensors, which may change between calls")
    try:
        made = capture(model_call, point, in_torch)
        if any(map(is_random, made.module.graph.nodes)) and any(map(flat.snapshot().uses, _SEEDING)):
            raise StateError("it sets the generator from which it draws random numbers")
        may_alias = bool(made.mutated) and _assignments.are_in(made.result)
        if not (flat.trace.changed or may_alias) and _are_private(flat, list(made.changed_buffers.values())):
            flat.is_captured = True
            return made
    except CaptureError as error:
        # Export may also refuse a write once the model has returned.
        if flat.trace.result is None and not flat.trace.stopped:
            raise
        failure = error
    try:
        state = find_state(flat, model_call.space.examples(point, model_call.device), flat.state)
    except (Error, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise failure or CaptureError(f"the model itself fails with {first_line(error)}") from error
    if state != flat.state:
        if flat.is_captured:
            raise StateError("the tensors that it carries from call to call depend on the sizes of its inputs")
        flat.carry(state)
        made = capture(model_call, point, in_torch)
    elif failure is not None:
        raise failure
    flat.keeps_caches |= flat.trace.changed
    flat.is_captured = True
    return made


def _are_private(flat: FlatModel, written: Sequence[torch.Tensor]) -> bool:
    """Returns whether each tensor is a buffer of trtcore's own copy of the model, reached by one name only."""
    if not written:
        return True
    places = flat.snapshot().places.values()
    dense = (each for each in places if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    names = collections.Counter(map(storage_of, dense))
    own = {storage_of(each) for each in flat.buffers() if each.layout == torch.strided} if flat.is_copy else set()
    return all(storage_of(each) in own and names[storage_of(each)] <= 1 for each in written)


def require_no_history(model_call: ModelCall, points: Sequence[Point]) -> None:
    """Raises StateError if a cache that the model fills at one of these sizes changes its result at another."""
    if model_call.flat.keeps_caches and len(points) > 1:
        calls = [model_call.space.examples(point, model_call.device) for point in points]
        require_forgetful(model_call.flat, model_call.flat.state, calls)


def settle_call_form(model_call: ModelCall, points: Sequence[Point]) -> None:
    """Records in the call's form what trial calls at these points show about the model's arguments."""
    _find_order(model_call, points[0])
    _find_hidden_defaults(model_call, min(points, key=lambda point: math.prod(point.values())))
    if callbacks := model_call.flat.callbacks(defaults=False):
        model_call.flat.form.check_callbacks = CallbackCheck(callbacks)


def _find_order(model_call: ModelCall, point: Point) -> None:
    """Records in the call's form whether the order of keywords and mappings matters to the model.

    Raises StateError if the model treats an example's subclass of Tensor differently from a plain tensor.
    """
    flat, form = model_call.flat, model_call.flat.form
    keywords = extra_keywords(flat.function, form.given[form.positional_count :])
    parts = (part for structure in form.arguments.values() for part in within(structure))
    counts = [len(each.children) for each in parts if isinstance(each, Container) and each.kind == "mapping"]
    has_order = max([len(keywords), *counts]) > 1
    if not has_order and not model_call.has_subclasses:
        return

    def call(arrange: Any, tensors: Sequence[torch.Tensor]) -> Any:
        args, given = form.unflatten(tensors)
        args, values = mapped((args, list(given.values())), lambda value: value, arrange)
        kwargs = dict(zip(given, values, strict=True))
        kwargs |= arrange({name: kwargs.pop(name) for name in keywords})
        return flat.target(*args, **kwargs), args, kwargs

    plain, as_given = model_call.space.examples(point, model_call.device), functools.partial(call, dict)
    if model_call.has_subclasses and not compute_alike(flat, [as_given] * 2, [plain, model_call.examples(point)]):
        raise StateError("it treats the class of an input, a subclass of Tensor, otherwise than a plain tensor")
    if has_order and not compute_alike(flat, [as_given, functools.partial(call, _rotated)], [plain] * 2):
        form.order = keywords


def _find_hidden_defaults(model_call: ModelCall, point: Point) -> None:
    """Records in the call's form the keywords that are the same as none when they are None or as in `config`."""
    flat, form = model_call.flat, model_call.flat.form
    config, defaults = getattr(flat.model, "config", None), dict[str, bool]()
    for name in _FROM_CONFIG:
        if isinstance(value := getattr(config, name, None), bool) and takes_keyword(flat.function, name):
            baked = form.arguments.get(name, Constant(None))
            is_default = isinstance(baked, Constant) and (baked.value is None or baked.value is value)
            defaults |= {name: value} if is_default and name not in form.given[: form.positional_count] else {}
    if not defaults or form.order is not None:
        return

    def call(keywords: dict[str, Any], tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = form.unflatten(tensors)
        return flat.target(*args, **{name: each for name, each in kwargs.items() if name not in defaults}, **keywords)

    given = {name: rebuild(form.arguments[name], iter(())) for name in defaults if name in form.given}
    ways = [given, *(each for each in ({}, defaults, dict.fromkeys(defaults)) if each != given)]
    examples = model_call.space.examples(point, model_call.device)
    if compute_alike(flat, [functools.partial(call, each) for each in ways], [examples] * len(ways)):
        form.hidden_defaults = tuple((name, each) for name, value in defaults.items() for each in (value, None))
        form.optional |= given.keys()


def _rotated(items: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the dictionary with its first item moved to the end, so that every item changes its position."""
    pairs = list(items.items())
    return dict(pairs[1:] + pairs[:1])
