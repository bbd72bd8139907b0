"""Runs the checks in another process, so that one which crashes or hangs is reported and the rest still run."""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from trtcore._base.errors import InputError
from trtcore._cli.checks import calls, faults, layers
from trtcore._cli.checks.support import Failed, Skipped

PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"
_MOST_SECONDS = 600
_MOST_CHARACTERS = 1000
Check = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one check ended."""

    check: str
    result: str
    reason: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.result:8}{self.check} ({self.seconds:.0f} s){': ' if self.reason else ''}{self.reason}"


def select(words: Sequence[str]) -> dict[str, Check]:
    """The checks that have one of the words in their name, or all if there are no words."""
    groups: dict[str, Mapping[str, Check]] = {"layers": layers.CHECKS, "faults": faults.CHECKS, "calls": calls.CHECKS}
    named = {f"{group}: {name}": x for group, checks in groups.items() for name, x in checks.items()}
    for word in words:
        if not any(word in name for name in named):
            raise InputError(f"no check has '{word}' in its name. The groups are {', '.join(groups)}.")
    return {name: check for name, check in named.items() if not words or any(word in name for word in words)}


def outcomes_of(checks: Mapping[str, Check]) -> Iterator[Outcome]:
    """Yields the outcome of each check. A failure may leave CUDA unusable, so a new process takes over after one."""
    remaining = list(checks)
    while remaining:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            worker, result = pool.submit(os.getpid).result(), PASSED
            while remaining and result != FAILED:
                name, start = remaining.pop(0), time.monotonic()
                try:
                    result, reason = pool.submit(_attempt, checks[name]).result(_MOST_SECONDS)
                except concurrent.futures.BrokenExecutor:
                    result, reason = FAILED, "the process crashed"
                except concurrent.futures.TimeoutError:
                    result, reason = FAILED, "it did not end"
                    os.kill(worker, signal.SIGKILL)
                yield Outcome(name, result, " ".join(reason.split())[:_MOST_CHARACTERS], time.monotonic() - start)


def _attempt(check: Check) -> tuple[str, str]:
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            check()
    except Skipped as reason:
        return SKIPPED, str(reason)
    except Exception as error:
        return FAILED, str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
    return PASSED, ""
