"""What only the operators of an example call can show."""

import contextlib
from collections.abc import Iterator, Set
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trtcore._state.snapshot import storage_of


class Watch(TorchDispatchMode):
    """Notices sizes that depend on data, and writes to the storages `held`, even those through `.data`."""

    def __init__(self, held: Set[int]) -> None:
        super().__init__()
        self._held = held
        self._originals: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self.written: set[int] = set()
        # Whether the call under way has run an operator such as nonzero or torchvision's nms.
        self.sizes_follow_data = False

    def __exit__(self, *error: Any) -> None:
        self.sizes_follow_data = False
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.sizes_follow_data |= _has_size_from_data(func, args)
        for position, argument in enumerate(func._schema.arguments):
            if argument.is_write:
                for tensor in tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name)):
                    self._keep(tensor)
        return func(*args, **kwargs)

    def _keep(self, tensor: Any) -> None:
        if getattr(tensor, "layout", None) == torch.strided and storage_of(tensor) in self._held - self.written:
            self.written.add(storage_of(tensor))
            self._originals.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._originals:
                storage, original = self._originals.pop()
                storage[: len(original)].copy_(original)


def _has_size_from_data(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(getattr(each, "dtype", None) is torch.bool for each in args[1])
    return torch.Tag.dynamic_output_shape in operator.tags or operator.namespace not in ("aten", "prims", "profiler")
