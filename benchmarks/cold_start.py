"""Times compiling a float16 model and its first call, with no cache, beside Torch-TensorRT and without placement."""

import argparse
import functools
import importlib
import os
import tempfile
import time
from collections.abc import Callable

import torch

import harness
import models
import peers

# For each compiler, the package to import and the function that compiles.
COMPILERS = {
    "torch-trt": ("torch_tensorrt", peers.torch_trt),
    "trtcore-whole": ("trtcore", functools.partial(peers.ours, fallback=False, cache=False)),
    "trtcore": ("trtcore", functools.partial(peers.ours, cache=False)),
}


def prepare(folder: str, name: str, compiler: str) -> Callable[[], harness.Figures]:
    # Otherwise NVIDIA's driver would give one entry the kernels that it compiled for another.
    os.environ["CUDA_CACHE_PATH"] = tempfile.mkdtemp(dir=folder)
    package, compile_model = COMPILERS[compiler]
    model, inputs = models.load(name)
    expected = harness.in_float32(model, inputs)
    model, inputs = models.halved(model, inputs)

    def figures() -> harness.Figures:
        start = time.perf_counter()
        importlib.import_module(package)
        imported = time.perf_counter()
        result = compile_model(model, inputs)()
        torch.cuda.synchronize()
        end = time.perf_counter()
        return {"seconds": end - imported, "whole": end - start, "error": harness.relative_error(result, expected)}

    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=["resnet50-b1", "bert-32x128"])
    harness.add_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = harness.measure(functools.partial(prepare, folder), arguments.models, list(COMPILERS), arguments)
    harness.print_table("Seconds", results, arguments.models, list(COMPILERS), "seconds", ".1f")
    # Torch-TensorRT imports PyTorch's tracer at once, and trtcore in its first compile.
    harness.print_table("Seconds, with the import", results, arguments.models, list(COMPILERS), "whole", ".1f")
    harness.print_table("Relative L2 error against float32", results, arguments.models, list(COMPILERS), "error", ".4f")


if __name__ == "__main__":
    main()
