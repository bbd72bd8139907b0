"""Watches the operators of calls that trtcore makes on its own, and undoes what those calls change."""

import contextlib
from collections.abc import Iterator, Set
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base.modes import Rehearsing
from trtcore._base.randomness import private_random_numbers
from trtcore._frontends.pytorch.state.reachable import storage_of
from trtcore._frontends.pytorch.state.snapshot import Snapshot


class Watch(internals.TorchDispatchMode):
    """A mode that notices writes to the storages `held`, even through `.data`."""

    supports_higher_order_operators = True

    def __init__(self, held: Set[int]) -> None:
        super().__init__()
        self._held = held
        self._originals: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_by(func, args, kwargs):
            self._keep(tensor)
        return func(*args, **kwargs)

    def _keep(self, tensor: torch.Tensor) -> None:
        if tensor.layout == torch.strided and (key := storage_of(tensor)) in self._held and key not in self.written:
            self.written.add(key)
            self._originals.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))

    def undo(self) -> None:
        """Restores the earlier values of each storage that was written to."""
        for storage, original in self._originals:
            storage[: len(original)].copy_(original)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.undo()
            self._originals.clear()


@contextlib.contextmanager
def trial_run() -> Iterator[None]:
    """Runs calls so that they draw none of the user's random numbers, and no bad index reaches a GPU kernel."""
    guard = Rehearsing() if torch.cuda.is_initialized() else contextlib.nullcontext()
    # Outside inference mode, tensors count their writes.
    with torch.inference_mode(False), torch.no_grad(), guard, private_random_numbers():
        yield


@contextlib.contextmanager
def leaving_no_trace(state: Snapshot) -> Iterator[Watch]:
    """Yields a `Watch`, and on exit restores the objects and all values that were written while it was on."""
    watch = Watch(state.storages())
    with state.undoing(), watch.undoing():
        yield watch


def written_by(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors that an operator writes to."""
    declared = getattr(getattr(operator, "_schema", None), "arguments", ())
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    names = [each.name for each in declared if each.is_write]
    # Batch norm does not declare that it updates its statistics.
    names += ["running_mean", "running_var"] if given.get("training") else []
    return [
        each for each in internals.tree_leaves([given.get(name) for name in names]) if isinstance(each, torch.Tensor)
    ]
