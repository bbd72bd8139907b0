"""`Shortcut`: one program for a module that stays in Python only because it branches on data."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtcore._base.errors import InputError
from trtcore._hybrid.accelerate.adaptive import Built
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict
from trtcore._hybrid.accelerate.obstacles import obstacle_to

_LONGEST_PAUSE = 32


class Shortcut:
    """A program for calls of one size, which is right while they take its branches and its module is as `baseline`.

    It spares the launches of the small operators between the module's parts, which take most of a detector's time.
    """

    def __init__(self, built: Built, baseline: Baseline) -> None:
        self.built = built
        self.baseline = baseline
        # The next calls that will not be tried, and how many that becomes after another failure.
        self._pause = self._next_pause = 0

    def answer(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns a list of the call's result, which is empty if the module's Python has to give it."""
        engine, baseline = self.built.engine, self.baseline
        if engine is None or (taken := engine.taking(args, kwargs)) is None:
            return []
        if obstacle_to(taken[1], engine.device, baseline):
            return []
        if (pause := self._pause) > 0:
            self._pause = pause - 1
            return []
        if baseline.check() is not Verdict.SAME or engine.device not in baseline.devices:
            return []
        try:
            result = engine.run(*taken)
        except InputError:
            # Such calls come in runs, as the frames of an empty scene do, and each would be made twice.
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, _LONGEST_PAUSE)
            return []
        self._next_pause = 0
        return [result]
