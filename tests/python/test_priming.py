"""The kernels of a placed module's engines are compiled by other processes, before the engines are loaded."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch import nn

import trtcore
from placement_support import Block, placing, tokens
from support import DEVICE, assert_close, compile_unchecked
from trtcore._base.cache import Cache
from trtcore._compiler import placement, priming
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._compiler.settings import Settings, Timing
from trtcore._engines import kernel_workers, tensorrt
from trtcore._engines.plan import Plan
from trtcore._engines.release import TensorRT
from trtcore._runtime.drivers import kernels
from trtcore._runtime.module import contents_of
from trtcore._runtime.profiling import timed_kernels

only_rtx = pytest.mark.skipif(not tensorrt.find().is_rtx, reason="classic TensorRT compiles no kernels when it loads")
GIB = 1 << 30


def sent_for(blocks):
    """Returns the sizes of the engines that workers would get for so many blocks, and the number of all engines."""
    sent, model = [], nn.Sequential(*(Block() for _ in range(blocks))).eval().to(DEVICE)
    listener, build = priming._sending_unlike(sent.append), PlanBuilder.plan
    with (
        placing("attention"),
        mock.patch.object(PlanBuilder, "plan", lambda self, network: build(self.telling(listener), network)),
    ):
        engines = compile_unchecked(model, tokens()).report.engines
    return sorted(map(len, sent)), len(engines)


def test_like_blocks_are_compiled_once_and_large_engines_stay_at_home(monkeypatch):
    (four, engines), (six, more) = sent_for(4), sent_for(6)
    assert 1 < len(six) == len(four) < engines < more
    monkeypatch.setattr(priming, "_MOST_ENGINE_BYTES", (four[0] + four[1]) // 2)
    assert len(sent_for(4)[0]) == 1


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


@pytest.mark.parametrize(("stores", "is_merged"), [([b"ab", b"ac"], True), ([b"ab", b"foreign"], False), ([], False)])
def test_the_workers_kernels_go_into_a_new_store_unless_tensorrt_declines_some(monkeypatch, stores, is_merged):
    class Store(list):
        def deserialize(self, more):
            self.append(more)
            return more != b"foreign"

        def serialize(self):
            return b"".join(self)

    @contextlib.contextmanager
    def compiling(known, receive):
        assert known == b"a"
        yield None
        receive(iter(stores))

    whole = compile_unchecked(nn.Linear(4, 4), torch.ones(4))
    builder = mock.Mock(cache=Cache.of(False), location=mock.Mock(device=DEVICE))
    builder.tensorrt.configure_mock(name="a release", create_kernel_store=lambda device: Store(), api=torch)
    monkeypatch.setattr(torch, "cuda", mock.MagicMock(get_device_name=lambda device: "a GPU"))
    monkeypatch.setattr(priming, "_worker_count", lambda *given: 2)
    monkeypatch.setattr(priming, "KernelWorkers", lambda *given: mock.Mock(compiling=compiling))
    own = kernels.Kernels(builder.tensorrt, Plan.unpack(contents_of(whole).engines()[0][0]), DEVICE, builder.cache)
    (in_use := own.store).append(b"a")
    own.note("a context")
    with priming.priming(mock.Mock(), builder, whole, 2) as build:
        build(Settings(None, builder))
    assert in_use == [b"a"] and own.store == (stores if is_merged else in_use)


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
