"""The recorded outcomes of the OpInfo sweep. Reading them needs no PyTorch."""

from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("opinfo_results.tsv")
DTYPES = ("float32", "float16", "int64", "bool")
FAILURES = ("wrong", "crash")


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
