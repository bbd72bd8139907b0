"""The kernels of a placed module's engines are compiled by other processes, before the engines are loaded."""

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
from trtcore._compiler.settings import Timing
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


def test_the_workers_kernels_go_into_a_new_store_and_the_cache_unless_tensorrt_declines_some(monkeypatch, tmp_path):
    class Store(list):
        def deserialize(self, more):
            self.append(more)
            return more != b"foreign"

        def serialize(self):
            return b"".join(self)

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    release = mock.Mock(create_kernel_store=lambda device: Store())
    release.name = "a release"
    own = kernels.Kernels(release, Plan.of(b"{}", b"engine", b"", b""), DEVICE, Cache.of(tmp_path))
    (in_use := own.store).append(b"a")
    own.note("a context")
    own.add([b"ab", b"foreign"])
    assert own.current() == b"a" and own.store is in_use
    own.add([b"ab", b"ac"])
    assert in_use == [b"a"] and own.store == [b"ab", b"ac"]
    (entry,) = tmp_path.glob("*.kernels")
    assert Cache.of(tmp_path).read(entry.name) == b"abac"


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
