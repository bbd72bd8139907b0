"""CUDA graphs that a caller records around a module."""

import gc

import pytest
import torch
from torch import nn, randn

from support import compile_unchecked

pytestmark = pytest.mark.gpu


def wide_module(**options):
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.Tanh()))).cuda()
    return compile_unchecked(model, (randn(2048, 512).cuda(),), **options).warmup()


def recorded(fast, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(x)
    return graph, result


@pytest.mark.parametrize("options", [{}, {"run_in_torch": ["5"]}], ids=["whole", "split"])
def test_graphs_of_one_module_run_side_by_side(options):
    fast, inputs = wide_module(**options), randn(3, 2048, 512).cuda()
    wanted, graphs = [fast(x) for x in inputs], [(torch.cuda.Stream(), *recorded(fast, x)) for x in inputs]
    for _ in range(20):
        torch.cuda.synchronize()
        for stream, graph, _ in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close([result for *_, result in graphs], wanted)


def test_recording_again_and_again_keeps_no_memory():
    fast, x = wide_module(), randn(2048, 512).cuda()
    want, (kept, kept_result), used = fast(x), recorded(fast, x), []
    for _ in range(12):
        graph, result = recorded(fast, x)
        graph.replay()
        torch.testing.assert_close(result, want)
        del graph, result
        gc.collect()
        used.append(torch.cuda.memory_allocated())
    # CUDA says that a graph has gone a moment afterwards, so one or two may linger.
    assert used[-1] - used[0] < 8 * x.nbytes
    kept.replay()
    torch.testing.assert_close(kept_result, want)
