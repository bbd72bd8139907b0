"""Calls of several threads run side by side, and padded calls are copied in and out whole.

tests/cpp/streams checks the same on a simulated GPU. These tests need CUDA's own streams, graphs and kernels.
"""

import gc
import itertools
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchvision
from torch import nn

import trtcore
from support import DEVICE, assert_close, compile_unchecked, ranged, relative_error
from trtcore._base import _C
from trtcore._runtime.drivers.tensorrt import TensorRTDriver

pytestmark = pytest.mark.gpu
THREADS = 6
WIDTH = 1024
PATIENCE_SECONDS = 20
seeds = itertools.count()


class Contexts(list):
    """The profile of each TensorRT context that has been made, and the contexts that are still in use."""

    def __init__(self):
        self.alive = weakref.WeakSet()

    def clear(self):
        super().clear()
        self.alive.clear()


@pytest.fixture
def contexts(monkeypatch):
    made, create = Contexts(), TensorRTDriver.create_context

    def noting(driver, profile, *rest):
        made.append(profile)
        made.alive.add(context := create(driver, profile, *rest))
        return context

    monkeypatch.setattr(TensorRTDriver, "create_context", noting)
    return made


def lookup():
    """A model with a value check, and slow enough that calls meet."""
    # With the weights of an earlier test's model, it could share that one's engine and lanes.
    torch.manual_seed(next(seeds))
    layers = [nn.Embedding(50, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)]
    return nn.Sequential(*layers).to(DEVICE).eval().requires_grad_(False)


def ids():
    return torch.randint(50, (2048,), device=DEVICE)


def contend(fast, model, is_enough, own_streams=False, wait=lambda: None):
    """Calls from several threads, with bad calls among them, and compares every result."""
    table, deadline = model(torch.arange(50, device=DEVICE)), time.monotonic() + PATIENCE_SECONDS
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            rounds = 0
            while (rounds := rounds + 1) < 5 or (not is_enough() and time.monotonic() < deadline):
                inputs = [ids() for _ in range(8)]
                results = [fast(x) for x in inputs]
                wait()
                with pytest.raises(trtcore.InputError, match="range"):
                    fast(inputs[0] + 50)
                assert_close(torch.stack(results), table[torch.stack(inputs)])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("options", [{}, {"run_in_torch": "3"}, {"cuda_graphs": False}])
def test_threads_get_lanes_and_their_own_results(options, own_streams, contexts):
    model = lookup()
    fast = compile_unchecked(model, ids(), **options).warmup()
    contexts.clear()
    for _ in range(50):
        fast(ids())
    assert not contexts
    engines = len(fast.report.engines)
    contend(fast, model, lambda: len(contexts) > engines, own_streams)
    # A bad call that was to record a lane makes contexts and drops them.
    gc.collect()
    assert engines < len(contexts) and len(contexts.alive) <= engines * (_C.MOST_LANES - 1)


def test_callers_may_wait_for_the_whole_device_while_lanes_are_added(contexts):
    model = lookup()
    fast = compile_unchecked(model, ids()).warmup()
    contexts.clear()
    contend(fast, model, lambda: len(contexts) > 1, wait=torch.cuda.synchronize)
    assert len(contexts) > 1


@pytest.mark.parametrize("options", [{}, {"run_in_torch": "3"}])
def test_a_lane_that_finds_no_memory_fails_no_call(options, monkeypatch):
    model, refused = lookup(), []
    fast = compile_unchecked(model, ids(), **options).warmup()

    def refuse(*arguments):
        refused.append(arguments)
        raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(TensorRTDriver, "create_context", refuse)
    contend(fast, model, lambda: refused)
    assert refused


@pytest.mark.parametrize(
    "options", [{"fallback": False}, {"fallback": False, "cuda_graphs": False}, {"run_in_torch": "aten.max_pool2d"}, {}]
)
@torch.no_grad()
def test_a_deep_network_answers_as_it_does_to_one_thread(options, contexts):
    torch.manual_seed(next(seeds))
    model = torchvision.models.resnet50().to(DEVICE).eval().half()
    images = [torch.randn(1, 3, 224, 224, device=DEVICE).half() * 0.1 * scale for scale in range(1, 9)]
    fast = compile_unchecked(model, images[0], **options).warmup()
    alone = [fast(x).cpu() for x in images]
    contexts.clear()

    def worst_error(_):
        return max(relative_error(fast(images[call % 8]), alone[call % 8]) for call in range(1500))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(worst_error, range(4))) < 2e-3
    assert contexts


def test_other_work_on_the_default_stream_goes_on_while_lanes_are_added():
    layers = [nn.Conv2d(3, 64, 7, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 256, 1), nn.Tanh()]
    model = nn.Sequential(*layers).to(DEVICE).eval().half().requires_grad_(False)
    x, stop = torch.randn(8, 3, 224, 224, device=DEVICE).half(), threading.Event()
    fast = compile_unchecked(model, x, run_in_torch="aten.convolution").warmup()

    def other_work():
        while not stop.is_set():
            x.sum().item()

    with ThreadPoolExecutor(5) as pool:
        other = pool.submit(other_work)
        try:
            sums = list(pool.map(lambda _: fast(x).float().abs().mean().item(), range(2000)))
        finally:
            stop.set()
        other.result()
    assert sums == pytest.approx([model(x).float().abs().mean().item()] * len(sums), rel=4e-3)


def test_a_module_with_state_keeps_to_one_lane(contexts):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1 << 22))

        def forward(self, x):
            return self.total.add_(x)[:1] + 0

    x = torch.ones(1 << 22, device=DEVICE)
    fast = compile_unchecked(Summing().to(DEVICE), x)
    fast(x)
    contexts.clear()
    with ThreadPoolExecutor(THREADS) as pool:
        totals = torch.cat(list(pool.map(fast, [x] * 300)))
    assert sorted(totals.tolist()) == list(range(2, 302)) and not contexts


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_corners_of_any_width_and_alignment_are_copied(cuda_graphs):
    dtypes = torch.bool, torch.float16, torch.float32, torch.int64

    def model(*tensors):
        return [~x if x.dtype == torch.bool else x + x for x in tensors]

    def tensor(dtype, n, h, w, offset=0):
        return torch.randint(0, 9, (offset + n * 3 * h * w,), device=DEVICE).to(dtype)[offset:].view(n, 3, h, w)

    shapes, names = [(2, 3, 2, 2), (4, 3, 8, 32), (5, 3, 9, 40)], ("n", None, "h", "w")
    specs = [ranged(*shapes, example=tensor(dtype, 4, 8, 32), names=names) for dtype in dtypes]
    fast = compile_unchecked(model, specs, cuda_graphs=cuda_graphs).warmup()
    sizes = [(2 + w % 4, 2 + w % 8, w, w % 3) for w in range(2, 41)] + [(4, 8, 32), (3, 8, 32), (4, 7, 32)]
    inputs = [[tensor(dtype, *each) for dtype in dtypes] for each in sizes]
    assert_close([fast(*each) for each in inputs], [model(*each) for each in inputs])


class Branches(nn.Module):
    """Convolutions that TensorRT runs on several streams."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, 64, size, padding=size // 2), nn.ReLU(), nn.Conv2d(64, 64, 1))
            for size in (1, 3, 5)
        )

    def forward(self, x):
        for _ in range(4):
            x = sum(branch(x) for branch in self.branches)
        return x.cumsum(1)


@pytest.mark.parametrize("options", [{}, {"run_in_torch": "aten.cumsum"}])
def test_another_thread_uses_the_default_stream_while_graphs_are_recorded(options):
    model, x = Branches().to(DEVICE).eval().requires_grad_(False), torch.randn(1, 64, 8, 8, device=DEVICE)
    fast, want = compile_unchecked(model, x, **options), model(x)

    def call():
        return [fast(x) for _ in range(100)][-1]

    with ThreadPoolExecutor(THREADS) as pool:
        calls = [pool.submit(call) for _ in range(THREADS)]
        while not all(each.done() for each in calls):
            torch.cuda.default_stream().synchronize()
    assert all(relative_error(each.result(), want) < 0.005 for each in calls)
