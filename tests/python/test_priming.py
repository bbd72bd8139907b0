"""The kernels of a placed module's engines are compiled by other processes, before the engines are loaded."""

import types

import pytest
import torch
from torch import nn

import trtcore
from placement_support import Block, placing, tokens
from support import DEVICE, assert_close, compile_unchecked
from trtcore._compiler import placement, priming
from trtcore._compiler.settings import Timing
from trtcore._engines import kernel_workers, tensorrt
from trtcore._engines.release import TensorRT
from trtcore._runtime.drivers import kernels
from trtcore._runtime.module import contents_of
from trtcore._runtime.profiling import timed_kernels

only_rtx = pytest.mark.skipif(not tensorrt.find().is_rtx, reason="classic TensorRT compiles no kernels when it loads")
GIB = 1 << 30


def placed_blocks(count):
    with placing("attention"):
        return compile_unchecked(nn.Sequential(*(Block() for _ in range(count))).eval().to(DEVICE), tokens())


def test_like_blocks_are_compiled_once_and_large_engines_stay_at_home(monkeypatch):
    four, six = placed_blocks(4), placed_blocks(6)
    assert len(priming._unlike(six)) == len(priming._unlike(four)) < len(four.report.engines) < len(six.report.engines)
    sizes = sorted(len(each.engine) for each in priming._unlike(four))
    monkeypatch.setattr(priming, "_MOST_ENGINE_BYTES", sizes[0])
    assert [len(each.engine) for each in priming._unlike(four)] == sizes[:1]


@pytest.mark.parametrize(
    ("free", "weights", "cores", "operators", "expected"),
    [(80, 1, 16, 9, 4), (12, 1, 16, 9, 2), (24, 7, 16, 9, 0), (80, 1, 1, 9, 1), (80, 1, 16, 3, 3)],
)
def test_workers_leave_most_of_the_free_memory_alone(monkeypatch, free, weights, cores, operators, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GIB, 80 * GIB))
    monkeypatch.setattr(priming.os, "sched_getaffinity", lambda process: range(cores))
    of = types.SimpleNamespace
    builder = of(tensorrt=of(is_rtx=True), location=of(executor="tensorrt", device=None))
    whole = of(report=of(engines=[of(size_bytes=weights * GIB)]))
    assert priming._worker_count(builder, whole, operators) == expected


@pytest.fixture
def model(monkeypatch):
    """A model whose attention is placed, whatever the times are."""

    def promising(heavy, times, call):
        return [{each.candidate.key: Timing(2, 1) for each in heavy if each.candidate.kind == "attention"}]

    monkeypatch.setattr(placement, "_promising", promising)
    monkeypatch.setattr(placement.timing, "LEAST_GAIN", -100)
    monkeypatch.setattr(priming, "_worker_count", lambda *given: 2)
    return nn.Sequential(Block(), Block(activation=nn.SiLU())).eval().half().to(DEVICE).requires_grad_(False)


@pytest.fixture
def compiled_here(monkeypatch):
    """Lists, for each context that this process creates, whether that compiled kernels."""
    compiled, create = [], TensorRT.create_context

    def create_and_look(self, engine, settings, store):
        before, made = store.serialize().nbytes, create(self, engine, settings, store)
        compiled.append(store.serialize().nbytes > before)
        return made

    monkeypatch.setattr(TensorRT, "create_context", create_and_look)
    return compiled


@pytest.mark.gpu
@only_rtx
def test_placed_engines_find_all_their_kernels_compiled_and_cached(model, compiled_here, tmp_path):
    fast = trtcore.compile(model, x := torch.randn(7, 72, 64).half().to(DEVICE), cache=tmp_path)
    assert len(fast.report.engines) == 3 and compiled_here[0] and not any(compiled_here[1:])
    assert_close(fast(x), model(x))
    # A later process has only what the cache holds.
    kernels._compiled.cache_clear()
    del compiled_here[:]
    for plan, text in contents_of(fast).engines():
        timed_kernels(plan, text)
    assert compiled_here == [False] * 3


@pytest.mark.gpu
@only_rtx
def test_workers_that_fail_cost_only_time(model, compiled_here, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_workers, "_PROGRAM", tmp_path / "missing.py")
    fast = trtcore.compile(model, x := torch.randn(5, 88, 64).half().to(DEVICE), cache=False)
    assert len(fast.report.engines) == 3 and any(compiled_here[1:])
    assert_close(fast(x), model(x))
