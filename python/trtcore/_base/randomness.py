"""Separate random numbers for the calls that trtcore itself makes to a model.

PyTorch's generators belong to the whole process, so rewinding one would make other threads repeat their numbers.
"""

import contextlib
import functools
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from trtcore._base import torch_internals as internals


class _PrivateRandomNumbers(internals.TorchDispatchMode):
    """A dispatch mode that passes its own seeded generator to each random operator that can take one."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        if (overload := _taking_generator(func)) is None:
            if func is torch.ops.aten.native_dropout.default:
                with self:
                    return internals.decomposition_table[func](*args, **kwargs)
            return func(*args, **kwargs)
        tensors = [each for each in internals.tree_leaves(given) if isinstance(each, torch.Tensor)]
        device = torch.device(given.get("device") or (tensors[0].device if tensors else "cpu"))
        if given.get("generator") is None and device.type != "meta":
            return overload(**given | {"generator": self._generator(torch.empty(0, device=device).device)})
        return func(*args, **kwargs)


@functools.cache
def _taking_generator(operator: Any) -> Any:
    """Returns the overload that takes this operator's arguments and a generator, or None."""

    def arguments(overload: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in overload._schema.arguments}

    wanted, packet = arguments(operator) | {"generator": "Optional[Generator]"}, operator.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((each for each in overloads if arguments(each) == wanted), None)


def private_random_numbers(seed: int = 0) -> internals.TorchDispatchMode:
    """Returns a context in which this thread's operators draw random numbers from a private generator.

    Within it every operator passes through Python, and split modules record no CUDA graph.
    """
    return _PrivateRandomNumbers(seed)


@contextlib.contextmanager
def without_rewinding() -> Iterator[None]:
    """Stops this thread from rewinding the shared generators, as PyTorch's tracers do although they draw nothing."""
    thread = threading.get_ident()

    def for_other_threads(rewind: Callable[..., None]) -> Callable[..., None]:
        def guarded(*args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != thread:
                rewind(*args, **kwargs)

        return guarded

    with contextlib.ExitStack() as patches:
        for module, name in ((torch.random, "set_rng_state"), (torch.cuda, "set_rng_state"), (random, "setstate")):
            patches.enter_context(mock.patch.object(module, name, for_other_threads(getattr(module, name))))
        yield
