"""Times BERT-base in float16 at several sizes, as one module for the whole range and as one for each size."""

import argparse
import time
from collections.abc import Callable

import torch

import harness
import models
import trtcore

SIZES = ("1x16", "1x128", "8x128", "32x128", "32x512")
RANGE = {"min_shape": (1, 16), "opt_shape": (8, 128), "max_shape": (32, 512)}


def prepare(size: str, kind: str) -> Callable[[], harness.Figures]:
    model, (example,) = models.load("bert-1x128")
    tokens = torch.randint_like(example.new_empty(*map(int, size.split("x"))), 1000, 20000)
    expected = harness.in_float32(model, [tokens])
    spec = trtcore.Input(**RANGE, example=example.repeat(8, 1)) if kind == "dynamic" else tokens
    fast = trtcore.compile(model.half(), spec, verify=False, cache=False).warmup()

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
    arguments, kinds = parser.parse_args(), ("static", "dynamic")
    results = harness.measure(prepare, arguments.sizes, kinds, arguments)
    harness.print_times_and_errors(results, arguments.sizes, kinds)
    harness.print_table(
        "Milliseconds of the first call after `warmup`", results, arguments.sizes, kinds, "first", ".1f"
    )


if __name__ == "__main__":
    main()
