"""Rules for branches and loops. Their graphs arrive as functions.

An engine holds both branches of an `If`, and every step that a short loop can take. Tensors then select the results.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.operators.pointwise import shape_from
from trtcore._frontends.onnx.operators.rules import integers, padded, repaired, rule, scalar
from trtcore._frontends.onnx.tracing.sizes import (
    Size,
    bounds,
    is_equal,
    is_from_data,
    is_same,
    larger,
    plain,
    require_equal,
)
from trtcore._frontends.onnx.tracing.tracer import current, is_limitation

aten = torch.ops.aten
Body = Callable[..., list[Any]]


class TooManySteps(NotImplementedError):
    """Raised for a loop that is too long to write out."""

    def __init__(self) -> None:
        super().__init__(f"it may take more than {current().most_steps} steps, which are too many to write out")


def steps_to_unroll(count: Size) -> int:
    """Returns the most steps that a count can stand for, or raises TooManySteps."""
    if (most := bounds(count)[1]) > current().most_steps:
        raise TooManySteps
    return max(int(most), 0)


def _truth(condition: Tensor) -> Any:
    """Returns a condition as 0 or 1, or as a size that is one of them, or None if it depends on a tensor's values."""
    return plain(current().elements.sizes(condition, read=False)[0])


@contextlib.contextmanager
def _only_if(condition: Tensor) -> Iterator[None]:
    """Keeps the value checks of a block from refusing the calls in which the condition is false."""
    tracer = current()
    before, tracer.active = tracer.active, condition if tracer.active is None else tracer.active & condition
    assumptions = tracer.assumptions
    try:
        yield
    finally:
        tracer.active = before
        if tracer.assumptions > assumptions:
            raise NotImplementedError("it has sizes that depend on data, and that need not fit where it is not taken")


def _have_one_form(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_have_one_form, a, b))
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and is_same(a.shape, b.shape))


class _Selection:
    """A choice between two values of the same form. If their sizes differ, the host reads which to use, once each."""

    def __init__(self, condition: Tensor) -> None:
        self._condition = condition
        self._sizes: dict[str, Size] = {}

    def __call__(self, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return list(map(self, a, b))
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim()):
            raise NotImplementedError("the rank of a result, or the length of a sequence, depends on data")
        pairs = list(zip(a.shape, b.shape, strict=True))
        room = [x if is_equal(x, y) else larger(x, y) for x, y in pairs]
        both = (padded(x, [0] * x.dim(), [n - own for n, own in zip(room, x.shape, strict=True)]) for x in (a, b))
        chosen = torch.where(self._condition, next(both), next(both))
        for axis, (x, y) in enumerate(pairs):
            if not is_equal(x, y):
                if (key := str((x, y))) not in self._sizes:
                    (self._sizes[key],) = shape_from(torch.where(self._condition, scalar(x), scalar(y)))
                chosen = aten.slice(chosen, axis, 0, self._sizes[key])
        return chosen


@rule("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    condition, tracer = condition.reshape(()), current()
    if isinstance(truth := _truth(condition), int):
        return tuple(then_branch() if truth else else_branch())
    results, failures = {}, []
    for taken, body in ((True, then_branch), (False, else_branch)):
        try:
            with _only_if(condition if taken else ~condition):
                results[taken] = body()
        except (IndexError, RuntimeError) as failure:
            if is_limitation(failure):
                raise
            failures.append(failure)
    if not results:
        raise failures[0]
    follows_sizes = truth is not None and not is_from_data(truth)
    if follows_sizes and (failures or not _have_one_form(*results.values())):
        if (taken := bool(truth == 1)) not in results:
            raise failures[0]
        return tuple(results[taken])
    if failures:
        ((taken, only),) = results.items()
        tracer.require(
            condition == taken, f"the branch that this call takes does not work for its shapes: {failures[0]}"
        )
        return tuple(only)
    repaired("both branches are computed, and the results of one are selected")
    return tuple(_Selection(condition)(results[True], results[False]))


@rule("Loop")
def loop(count: Tensor | None = None, go: Tensor | None = None, *carried: Any, body: Body) -> tuple[Any, ...]:
    repaired("its steps are written out")
    limit = None if count is None else current().elements.sizes(count, read=False)[0]
    stops, going = go is not None, torch.tensor(True) if go is None else go.reshape(())
    state, steps, taken = list(carried), list[list[Any]](), scalar(0)
    # A loop with a huge count, or none, may still end soon by a condition that is known.
    is_open = limit is None or (isinstance(limit, int) and limit > current().most_steps)
    for step in itertools.count() if is_open else range(steps_to_unroll(limit)):
        live = going if count is None else going & (count.reshape(()) > step)
        if isinstance(truth := _truth(live), int) and not truth:
            break
        if is_open and not (isinstance(truth, int) and stops and step < current().most_steps):
            raise TooManySteps
        with contextlib.nullcontext() if isinstance(truth, int) else _only_if(live):
            again, *results = body(
                torch.tensor(step), torch.tensor(True) if go is None else going.reshape(go.shape), *state
            )
        after = results[: len(state)]
        if not isinstance(truth, int) and not _have_one_form(after, state):
            raise NotImplementedError("the shapes that it carries change, and so does its number of steps")
        state = after if isinstance(truth, int) else _Selection(live)(after, state)
        going, taken = going & again.reshape(()) if stops else going, taken + live.long()
        steps.append(results[len(state) :])
    if not steps:
        raise NotImplementedError("it takes no step")
    is_counted = count is not None and _truth(going) == 1 and isinstance(_truth(going), int)
    (length,) = (shape_from(count.clamp(min=0) if is_counted else taken)) if steps[0] else [0]  # type: ignore[union-attr]
    return *state, *(aten.slice(torch.stack(each), 0, 0, length) for each in zip(*steps, strict=True))


@rule("Scan")
def scan(*inputs: Any, body: Body, num_scan_inputs: int, opset: int, **layout: Any) -> tuple[Any, ...]:
    repaired("its steps are written out")
    if opset > 8:
        return _scanned(inputs, body, num_scan_inputs, **layout)
    # Opset 8 starts with the lengths of the rows, and has a batch axis.
    lengths, *batches = inputs
    if lengths is not None:
        raise NotImplementedError("its rows have different lengths")
    rows = range(integers([batches[0].shape[0]])[0])
    runs = [_scanned([x[at] for x in batches], body, num_scan_inputs, (), layout.get("directions", ())) for at in rows]
    return tuple(map(torch.stack, zip(*runs, strict=True)))


def _scanned(
    inputs: Sequence[Tensor],
    body: Body,
    count: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def setting(values: Sequence[int], at: int) -> int:
        return values[at] if values else 0

    state, rows = list(inputs[:-count]), []
    for at, x in enumerate(inputs[-count:]):
        x = x.movedim(setting(scan_input_axes, at), 0)
        rows.append(x.flip(0) if setting(scan_input_directions, at) else x)
    length = rows[0].shape[0]
    for each in rows:
        require_equal(length, each.shape[0], "scanning")
    most = steps_to_unroll(length)
    rows = [padded(x, [0] * x.dim(), [most - length, *[0] * (x.dim() - 1)]) for x in rows]

    def step(at: Tensor, go: Tensor, *state: Tensor) -> list[Any]:
        return [go, *body(*state, *(x[int(at)] for x in rows))]

    results = loop(scalar(length), None, *state, body=step)
    stacks = [x.flip(0) if setting(scan_output_directions, at) else x for at, x in enumerate(results[len(state) :])]
    return *results[: len(state)], *(x.movedim(0, setting(scan_output_axes, at)) for at, x in enumerate(stacks))


@rule("SequenceMap")
def each_item(items: list[Tensor], *others: Any, body: Body, outputs: Any) -> tuple[list[Tensor], ...]:
    runs = [body(item, *(x[at] if isinstance(x, list) else x for x in others)) for at, item in enumerate(items)]
    return tuple([run[at] for run in runs] for at in range(len(outputs)))
