"""Finds out whether a changed module differs from its baseline only in caches of what it computes from sizes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._frontends.pytorch.state.watch import Watch, trial_run
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict, filled_caches, snapshot_of
from trtcore._hybrid.accelerate.engine import Engine
from trtcore._hybrid.accelerate.recording import bypassing
from trtcore._runtime.module import contents_of
from trtcore._spec.signature import zeros

# A value that no real call is filled with, so a cache that depends on the call's values cannot come out as it was.
_ODD_VALUE = 0.37


def refill_caches(
    module: torch.nn.Module, forward: Callable[..., Any], baseline: Baseline, engines: Sequence[Engine]
) -> None:
    """Calls the original on made-up values of each engine's shapes, until that brings it back to its baseline.

    The attributes that such a call fills are caches from then on. A call that does not get there is undone.
    """
    for engine in engines:
        contents, before = contents_of(engine.module), snapshot_of(module)
        signature, watch = contents.programs[0].signature, Watch(before.storages())
        symbols = {each.name: each.optimal[0] for each in signature.symbols}
        with bypassing(), trial_run():
            blanks = (zeros(each, symbols, engine.device) for each in signature.inputs)
            args, kwargs = contents.form.unflatten(x.fill_(_ODD_VALUE) if x.is_floating_point() else x for x in blanks)
            # A module that refuses these values stays changed, which is safe.
            with contextlib.suppress(Exception), watch:
                forward(*args, **kwargs)
            if baseline.look() is not Verdict.CHANGED:
                baseline.caches |= filled_caches(before) or set()
                return
            before.restore_objects()
            watch.undo()
    baseline.rule_out_caches()
