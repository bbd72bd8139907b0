"""Times BERT-base in float16 at several sizes: fixed, as one range, and as that range with `specialize=True`."""

import argparse
import time
from collections.abc import Callable

import torch

import harness
import models
import trtcore

SIZES = ("1x16", "1x128", "8x128", "32x128", "32x512")
RANGE = {"min_shape": (1, 16), "max_shape": (32, 512)}
KINDS = ("static", "dynamic", "specialized")


def prepare(size: str, kind: str) -> Callable[[], harness.Figures]:
    model, (example,) = models.load("bert-1x128")
    tokens = torch.randint_like(example.new_empty(*map(int, size.split("x"))), 1000, 20000)
    expected = harness.in_float32(model, [tokens])
    specialize = kind == "specialized"
    optimal = tokens.shape if specialize else (8, 128)
    spec = tokens if kind == "static" else trtcore.Input(**RANGE, opt_shape=optimal, example=example.repeat(8, 1))
    fast = trtcore.compile(model.half(), spec, specialize=specialize, verify=False, cache=False).warmup()

    def figures() -> harness.Figures:
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = fast(tokens)
        torch.cuda.synchronize()
        first, error = 1e3 * (time.perf_counter() - start), harness.relative_error(result, expected)
        return {"ms": harness.median_milliseconds(lambda: fast(tokens)), "error": error, "first": first}

    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    results = harness.measure(prepare, arguments.sizes, KINDS, arguments)
    harness.print_times_and_errors(results, arguments.sizes, KINDS)
    harness.print_table(
        "Milliseconds of the first call after `warmup`", results, arguments.sizes, KINDS, "first", ".1f"
    )


if __name__ == "__main__":
    main()
