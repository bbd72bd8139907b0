"""Makes a gradient through an engine raise, where it would otherwise leave out the engine's part."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from trtcore._base.errors import UnsupportedError
from trtcore._spec.structure import describe, mapped

_NO_GRADIENTS = (
    "trtcore compiles for inference only, so its results have no gradients. Use the original model, or pass the input "
    "with .detach() to treat the result as a constant."
)


class _NoGradient(torch.autograd.Function):
    """An identity function that links results to their inputs in autograd, and raises in `backward`."""

    @staticmethod
    def forward(ctx: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.sources = [(each.shape, each.dtype, each.device) for each in sources]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        # torch.compile traces this even if it never runs, so the error comes from an operator.
        return None, *(torch.ops.trtcore.refuse_gradient(gradients, *each) for each in ctx.sources)


def in_forward_mode() -> bool:
    """Returns whether tensors may carry tangents, as under `torch.func.jvp`. It is quick enough for every call."""
    return forward_ad._current_level >= 0


def refuse_tangents(inputs: Sequence[torch.Tensor]) -> None:
    if any(forward_ad.unpack_dual(each).tangent is not None for each in inputs):
        raise UnsupportedError(_NO_GRADIENTS)


def marked(results: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns for each result, by its id, a tensor with the same values through which `backward` raises."""
    distinct = {id(each): each for each in results}
    with torch.enable_grad():
        return dict(zip(distinct, _NoGradient.apply([x.detach() for x in distinct.values()], *sources), strict=True))


def refusing_gradients(call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
    """Runs `call`, some of whose inputs require grad, so that `backward` raises through all that it computes."""
    sources = [each for each in inputs if each.requires_grad]
    versions = [None if each.is_inference() else each._version for each in inputs]
    with torch.no_grad():
        returned = call()
    leaves: list[tuple[str, Any]] = []
    describe(returned, "output", leaves)
    given = set(map(id, inputs))
    results = [x for _, x in leaves if isinstance(x, torch.Tensor) and _is_inexact(x) and id(x) not in given]
    # Adding -0.0 changes no value, not even a negative zero, so it can mark an input that the call wrote to.
    zero = torch.tensor(-0.0, device="cpu")
    marks = marked([zero, *results], sources)
    for tensor, version in zip(inputs, versions, strict=True):
        is_written = version is not None and tensor._version != version
        if is_written and _is_inexact(tensor) and not (tensor.is_leaf and tensor.requires_grad):
            tensor.add_(marks[id(zero)])
    return mapped(returned, lambda each: marks.get(id(each), each)) if results else returned


def refusing_in_graph(results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> list[Any]:
    """Passes traced results through an operator that refuses gradients, since later inputs may require them."""
    sources = [each for each in inputs if _is_inexact(each)]
    return [
        torch.ops.trtcore.no_gradient(x, sources) if sources and isinstance(x, torch.Tensor) and _is_inexact(x) else x
        for x in results
    ]


def _no_gradient(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    if in_forward_mode():
        refuse_tangents(inputs)
    sources = [each for each in inputs if each.requires_grad] if torch.is_grad_enabled() else []
    return marked([result], sources)[id(result)] if sources else result


def _refuse_gradient(*arguments: Any) -> NoReturn:
    raise UnsupportedError(_NO_GRADIENTS)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


# Saved programs hold the first of these, so its schema is frozen.
_library = torch.library.Library("trtcore", "FRAGMENT")
_library.define("no_gradient(Tensor(a) result, Tensor[] inputs) -> Tensor(a)")
_library.define("refuse_gradient(Tensor[] gradients, SymInt[] shape, ScalarType dtype, Device device) -> Tensor")
_library.impl("no_gradient", _no_gradient, "CompositeImplicitAutograd")
_library.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "trtcore::refuse_gradient",
    lambda _, shape, dtype, device: torch.empty(shape, dtype=dtype, device=device),
    lib=_library,
)
