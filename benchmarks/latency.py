"""Times one synchronised float16 call of each model with trtcore and its peers, and prints a table."""

import argparse
from collections.abc import Callable
from statistics import geometric_mean

import harness
import models
import peers


def prepare(name: str, peer: str) -> Callable[[], harness.Figures]:
    model, inputs = models.load(name)
    expected = harness.in_float32(model, inputs)
    model, inputs = models.halved(model, inputs)
    eager_error = harness.relative_error(model(*inputs), expected)
    call = peers.PEERS[peer](model, inputs)
    for _ in range(4):
        error = harness.relative_error(call(), expected)
    return lambda: {"ms": harness.median_milliseconds(call), "error": error, "error_ratio": error / eager_error}


def print_speedups(results: dict[harness.Entry, harness.Figures], names: list[str], columns: list[str]) -> None:
    """Prints trtcore's mean speed-up over each peer, where both have a time for every one of these models."""
    complete = [peer for peer in columns if names and all((name, peer) in results for name in names)]
    ours = [peer for peer in complete if peer.startswith("trtcore")]
    means = {
        (own, peer): {"mean": geometric_mean(results[name, peer]["ms"] / results[name, own]["ms"] for name in names)}
        for own in ours
        for peer in complete
    }
    harness.print_table("Geometric mean of the speed-up, without the MLP", means, ours, complete, "mean", ".2f")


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
    print_speedups(results, [name for name in arguments.models if name != "mlp"], arguments.peers)


if __name__ == "__main__":
    main()
