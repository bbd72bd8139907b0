"""Checks the ways in which modules are called: through CUDA graphs, from threads, with changing shapes, from files."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn, randn

import trtcore
from trtcore._cli.checks.faults import Shortcut
from trtcore._cli.checks.support import Skipped, agree, by_name, compare, compiled, ranged

# Enough calls of one shape for it to be recorded in a CUDA graph, and replayed.
_REPEATS = 12


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise Skipped("there is no GPU")


def capture_of_a_split_module() -> None:
    layer, calls = nn.Linear(32, 32), [(randn(8, 32),) for _ in range(_REPEATS)]
    agree(lambda x: layer(layer(x).sigmoid().lgamma()), calls[0][0], calls=calls)


def capture_that_tensorrt_may_refuse() -> None:
    model, calls = nn.LSTM(8, 16), [(randn(length, 2, 8),) for length in [5] * _REPEATS + [9]]
    agree(model, ranged((2, 2, 8), (6, 2, 8), (12, 2, 8)), calls=calls)


def capture_by_the_caller() -> None:
    _require_gpu()
    model, x = nn.Sequential(nn.Linear(32, 32), nn.GELU()), randn(8, 32, device="cuda")
    fast, graph = compiled(model, x.cpu()), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    x.normal_()
    graph.replay()
    compare(y, model(x.cpu()))


def four_threads() -> None:
    _require_gpu()
    model, images = Shortcut(), randn(4, 1, 256, 28, 28)
    fast = compiled(model, images[0], precision=torch.float16, fallback=False)

    def call_often(x: torch.Tensor) -> None:
        want, x = model(x).detach().half(), x.to(fast.device)
        for call, got in enumerate([fast(x) for _ in range(200)]):
            compare(got.half(), want, f"in call {call} of a thread")

    with ThreadPoolExecutor(len(images)) as threads:
        list(threads.map(call_often, images))


def dynamic_transformer() -> None:
    model = nn.TransformerEncoderLayer(128, 4, 256, activation="gelu", batch_first=True).half()
    shapes = [(1, 2), (8, 96), (3, 17), (5, 81), *[(2, 32)] * _REPEATS]
    spec = ranged((1, 2, 128), (2, 32, 128), (8, 96, 128), torch.float16)
    agree(model, spec, calls=[(randn(*each, 128).half(),) for each in shapes])


def saved_file_and_plain_plan() -> None:
    _require_gpu()
    model, x = nn.Conv2d(3, 8, 3), randn(2, 3, 16, 16)
    fast = compiled(model, x)
    with tempfile.TemporaryDirectory() as folder:
        for save, name in (trtcore.save, "model.trtcore"), (trtcore.save_engine, "model.engine"):
            save(fast, Path(folder, name))
            compare(trtcore.load(Path(folder, name), cache=False)(x.to(fast.device)), model(x), f"from {name}")


CHECKS = by_name(
    capture_of_a_split_module,
    capture_that_tensorrt_may_refuse,
    capture_by_the_caller,
    four_threads,
    dynamic_transformer,
    saved_file_and_plain_plan,
)
