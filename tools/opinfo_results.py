"""The recorded outcomes of the OpInfo sweep, and the slice of it that the tests run. Neither needs PyTorch."""

import os
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("opinfo_results.tsv")
DTYPES = ("float32", "float16", "int64", "bool")
FAILURES = ("wrong", "crash")
SEED_VARIABLE = "TRTCORE_SWEEP_SEED"
_SLICE = 0.1


class Outcome(NamedTuple):
    """`status` is whole, split (right, with some operators in PyTorch), refused, skipped, wrong or crash."""

    status: str
    detail: str = ""


class Results(NamedTuple):
    method: str
    # By entry and dtype.
    outcomes: dict[tuple[str, str], Outcome]


def read_results() -> Results:
    """A line says how they were measured. Each other line has an entry, a status, its dtypes and the detail."""
    method, *lines = PATH.read_text(encoding="utf-8").splitlines()
    outcomes = {}
    for line in lines:
        name, status, dtypes, *detail = line.split("\t")
        outcomes |= {(name, dtype): Outcome(status, *detail) for dtype in dtypes.split()}
    return Results(method, outcomes)


def write_results(results: Results) -> None:
    groups: dict[tuple[str, Outcome], list[str]] = {}
    for (name, dtype), outcome in results.outcomes.items():
        groups.setdefault((name, outcome), []).append(dtype)
    lines = [
        "\t".join([name, outcome.status, " ".join(sorted(dtypes, key=DTYPES.index)), outcome.detail]).rstrip()
        for (name, outcome), dtypes in sorted(groups.items())
    ]
    PATH.write_text("\n".join([results.method, *lines]) + "\n", encoding="utf-8")


def slice_seed() -> str:
    """The seed of the slice: the environment variable's value, else the commit, else "0" outside a git checkout."""
    if seed := os.environ.get(SEED_VARIABLE):
        return seed
    try:
        git = subprocess.run(["git", "rev-parse", "HEAD"], cwd=PATH.parent, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return "0"
    return git.stdout[:12]


def is_in_slice(case: tuple[str, str], seed: str) -> bool:
    """Whether an entry and dtype are in the tenth that the seed chooses. Other cases have no effect on that."""
    return random.Random(" ".join([seed, *case])).random() < _SLICE
