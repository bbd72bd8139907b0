"""Notices that a function among a call's arguments reads other values than when it was compiled."""

from collections.abc import Sequence
from typing import Any

from trtcore._base.errors import InputError
from trtcore._frontends.pytorch.state.opaque import Opaque
from trtcore._frontends.pytorch.state.reachable import name_of
from trtcore._frontends.pytorch.state.snapshot import Snapshot


class CallbackCheck(Opaque):
    """A check that raises InputError once anything has changed that these functions or modules can read."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._baked = Snapshot(None, callbacks)

    def __call__(self) -> None:
        if not self._baked.unchanged():
            names = (name_of(path[2:]) for path in self._baked.assigned())
            raise InputError(
                f"a function or module among the arguments reads values that were baked in, and have changed since "
                f"compiling (at '{next(names, '')}'). Pass them as tensors, or compile again."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CallbackCheck":
        return self

    def __reduce__(self) -> Any:
        """Makes a pickle hold None, since the objects that were read stay behind in this process."""
        return type(None), ()
