"""Times one synchronised float16 call of each model with trtcore and its peers, and prints a table."""

import argparse
import time
from collections.abc import Callable
from statistics import geometric_mean

import harness
import models
import peers

GROUPS = {
    "classics": models.CLASSICS,
    "other families": models.OTHER_FAMILIES | models.HELD_OUT,
    "held out": models.HELD_OUT,
}
Results = dict[harness.Entry, harness.Figures]


def prepare(name: str, peer: str) -> Callable[[], harness.Figures]:
    model, inputs = models.load(name)
    expected = harness.in_float32(model, inputs)
    model, inputs = models.halved(model, inputs)
    eager_error = harness.relative_error(model(*inputs), expected)
    start = time.perf_counter()
    call = peers.PEERS[peer](model, inputs)
    for _ in range(4):
        error = harness.relative_error(call(), expected)
    figures = {"error": error, "error_ratio": error / eager_error, "seconds": time.perf_counter() - start}
    return lambda: figures | {"ms": harness.median_milliseconds(call)}


def print_leads(results: Results, names: list[str], columns: list[str]) -> None:
    """Prints trtcore's speed-up over the best peer of each row, and its geometric mean in each group of rows."""
    others, leads = [each for each in columns if not each.startswith("trtcore")], {}
    for name in names:
        times = [results[name, peer]["ms"] for peer in others if (name, peer) in results]
        if times and (name, "trtcore") in results:
            leads[name] = min(times) / results[name, "trtcore"]["ms"]
    for title, group in GROUPS.items():
        if group.keys() <= leads.keys():
            leads[f"Geometric mean, {title}"] = geometric_mean(leads[name] for name in group)
    table = {(name, "trtcore"): {"lead": lead} for name, lead in leads.items()}
    harness.print_table("Speed-up over the best peer", table, list(leads), ["trtcore"], "lead", ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    results = harness.measure(prepare, arguments.models, arguments.peers, arguments)
    harness.print_times_and_errors(results, arguments.models, arguments.peers)
    harness.print_table(
        "That error, relative to eager's", results, arguments.models, arguments.peers, "error_ratio", ".2f"
    )
    print_leads(results, arguments.models, arguments.peers)


if __name__ == "__main__":
    main()
