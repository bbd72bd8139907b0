"""`resume`, the step of a program that runs an engine over sizes that depend on data."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base.sizes import evaluate
from trtcore._runtime.operators import execute
from trtcore._runtime.refusals import as_input_error
from trtcore._spec.signature import parsed

_execute_directly = execute._op
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def resume(
    plan: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int], spare: Any
) -> Sequence[torch.Tensor]:
    """Runs an engine as `execute` does, unless a size is outside its range. Saved programs name this function.

    The graph `spare`, which `prepare` has seen, then computes the same in PyTorch from the inputs and the sizes.
    """
    if _is_dynamo_compiling():
        return _as_cond(plan, signature, inputs, sizes, spare)
    if torch.SymInt in map(type, sizes):
        if torch.compiler.is_exporting():
            return _as_cond(plan, signature, inputs, sizes, spare)
        return execute(plan, signature, inputs, sizes)
    fits = True
    for (name, low, high), size in zip(spare.ranges, sizes, strict=True):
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


def prepare(spare: Any, signature: str, outgrown: dict[str, int]) -> None:
    """Gives a spare its engine's ranges and the shapes of its results, and the place to note excessive sizes."""
    call = parsed(signature)
    ranges = {each.name: (each.name, each.low, each.high) for each in call.symbols}
    spare.ranges, spare.outgrown = [ranges[name] for name in call.passed], outgrown
    # Dynamo cannot trace `evaluate`, so that is traced here.
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    symbols = {name: torch.fx.Proxy(graph.placeholder(f"size_{at}"), tracer) for at, name in enumerate(call.passed)}
    shapes = [[evaluate(size, symbols) for size in each.shape] for each in call.outputs]
    graph.output([[getattr(size, "node", size) for size in shape] for shape in shapes])
    spare.shapes = torch.fx.GraphModule({}, graph).forward


def _as_cond(
    plan: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int], spare: Any
) -> Sequence[torch.Tensor]:
    """Traces the choice between an engine and its spare as a `torch.cond`, whose branches may hold no tensors."""
    constants, count = dict(spare.named_buffers()), len(inputs) + len(sizes)
    ends = zip(sizes, spare.ranges, strict=True)
    fits = functools.reduce(operator.and_, [(size >= low) & (size <= high) for size, (_, low, high) in ends])

    # PyTorch 2.11 can match the results of two branches only if they are flat.
    def in_engine(plan: torch.Tensor, *given: Any) -> tuple[torch.Tensor, ...]:
        return tuple(x.flatten() for x in execute(plan, signature, given[: len(inputs)], given[len(inputs) : count]))

    def in_torch(plan: torch.Tensor, *given: Any) -> tuple[torch.Tensor, ...]:
        results = torch.func.functional_call(spare, dict(zip(constants, given[count:], strict=True)), given[:count])
        return tuple(x.clone(memory_format=torch.contiguous_format).flatten() for x in results)

    flat = torch.ops.higher_order.cond(fits, in_engine, in_torch, (plan, *inputs, *sizes, *constants.values()))
    return [x.view(shape) for x, shape in zip(flat, spare.shapes(*sizes), strict=True)]


# The steps that run an engine. Their first four arguments are alike.
ENGINE_CALLS = (execute, resume)
