"""`resume`, the step of a program that runs an engine over sizes that depend on data."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._runtime.operators import execute
from trtcore._runtime.refusals import as_input_error
from trtcore._spec.signature import parsed

_execute_directly = execute._op
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def resume(
    plan: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int], spare: Any
) -> Sequence[torch.Tensor]:
    """Runs an engine as `execute` does, unless a size is outside its range. Saved programs name this function.

    The graph `spare` then computes the same in PyTorch, from the inputs and the sizes. A size that is too large is
    noted in its `outgrown`.
    """
    if _is_dynamo_compiling():
        return spare.forward(*inputs, *sizes)
    if torch.SymInt in map(type, sizes):
        return _exported(plan, signature, inputs, sizes, spare)
    fits = True
    for (name, low, high), size in zip(ranges_in(signature), sizes, strict=True):
        if not low <= size <= high:
            fits = False
            if size > high:
                spare.outgrown[name] = size
    if fits:
        return _execute_directly(plan, signature, inputs, sizes)
    try:
        return spare.forward(*inputs, *sizes)
    except (IndexError, ValueError, RuntimeError) as error:
        if (refusal := as_input_error(error, spare)) is None:
            raise
        raise refusal from error


def _exported(
    plan: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int], spare: Any
) -> Sequence[torch.Tensor]:
    """Traces the choice between an engine and its spare as a `torch.cond`, whose branches may hold no tensors."""
    constants, count = dict(spare.named_buffers()), len(inputs) + len(sizes)
    ends = zip(sizes, ranges_in(signature), strict=True)
    fits = functools.reduce(operator.and_, ((size >= low) & (size <= high) for size, (_, low, high) in ends))

    def in_engine(plan: torch.Tensor, *given: Any) -> tuple[torch.Tensor, ...]:
        return tuple(execute(plan, signature, given[: len(inputs)], given[len(inputs) : count]))

    def in_torch(plan: torch.Tensor, *given: Any) -> tuple[torch.Tensor, ...]:
        results = torch.func.functional_call(spare, dict(zip(constants, given[count:], strict=True)), given[:count])
        return tuple(each.clone(memory_format=torch.contiguous_format) for each in results)

    return torch.ops.higher_order.cond(fits, in_engine, in_torch, (plan, *inputs, *sizes, *constants.values()))


@functools.lru_cache(maxsize=1024)
def ranges_in(signature: str) -> list[tuple[str, int, int]]:
    """Returns the name and the ends of each size that an engine is passed, in order."""
    call = parsed(signature)
    ranges = {each.name: (each.name, each.low, each.high) for each in call.symbols}
    return [ranges[name] for name in call.passed]


# The steps that run an engine. Their first four arguments are alike.
ENGINE_CALLS = (execute, resume)
