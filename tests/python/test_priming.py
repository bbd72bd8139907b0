"""The engine that holds all the networks of a placed module, so that their kernels are compiled at once."""

import re

import pytest
import torch
from torch import nn

import trtcore
from placement_support import Block, Mobile, image, placing, tokens
from support import DEVICE, assert_close, compile_unchecked
from trtcore._compiler import placement, priming
from trtcore._compiler.settings import Timing
from trtcore._engines import tensorrt
from trtcore._engines.building import BuildSettings, build_engine
from trtcore._engines.joining import side_by_side
from trtcore._engines.network import deserialize
from trtcore._engines.plan import Plan
from trtcore._engines.release import TensorRT
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.module import contents_of

only_rtx = pytest.mark.skipif(not tensorrt.find().is_rtx, reason="classic TensorRT compiles no kernels when it loads")


def networks_of(model, x, *kinds):
    with placing(*kinds):
        fast = compile_unchecked(model.eval().half().to(DEVICE), x.half())
    plans = [Plan.unpack(plan) for plan, _ in contents_of(fast).engines()]
    return [deserialize(bytes(each.network), bytes(each.weights)) for each in plans]


@pytest.fixture(scope="module")
def networks():
    return networks_of(Block(), tokens(), "attention") + networks_of(Mobile(), image(), "depthwise")


def test_joined_networks_give_the_results_of_each(networks):
    inputs = [[torch.randn(port.smallest).half() for port in each.inputs] for each in networks]
    expected = [x for each, given in zip(networks, inputs, strict=True) for x in run_network(each, given)]
    results = run_network(side_by_side(networks), [x for given in inputs for x in given])
    assert len(networks) > 3
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@only_rtx
def test_the_joined_engine_has_the_kernels_of_each(networks):
    def kernels(network):
        engine = build_engine(tensorrt.find(), network, BuildSettings(), torch.device(DEVICE))
        return set(re.findall(rb"fqn=(\w+)", bytes(engine)))

    expected = set().union(*map(kernels, networks))
    assert expected and kernels(side_by_side(networks)) == expected


def test_like_blocks_are_joined_once():
    four, six = (networks_of(nn.Sequential(*(Block() for _ in range(n))), tokens(), "attention") for n in (4, 6))
    assert len(priming._unlike(six)) == len(priming._unlike(four)) < len(four) < len(six)


@pytest.fixture
def case(monkeypatch):
    """A model whose attention is placed, whatever the times are."""

    def promising(heavy, times, call):
        return [{each.candidate.key: Timing(2, 1) for each in heavy if each.candidate.kind == "attention"}]

    monkeypatch.setattr(placement, "_promising", promising)
    monkeypatch.setattr(placement.timing, "LEAST_GAIN", -100)
    model = nn.Sequential(Block(), Block(activation=nn.SiLU())).eval().half().to(DEVICE).requires_grad_(False)
    return model, torch.randn(7, 72, 64).half().to(DEVICE)


@pytest.mark.gpu
@only_rtx
def test_placed_engines_find_all_their_kernels_compiled(case, monkeypatch):
    compiled, create = [], TensorRT.create_context

    def create_and_look(self, engine, settings, store):
        before, made = store.serialize().nbytes, create(self, engine, settings, store)
        compiled.append(store.serialize().nbytes > before)
        return made

    monkeypatch.setattr(TensorRT, "create_context", create_and_look)
    fast = trtcore.compile(*case, cache=False)
    assert len(fast.report.engines) == 3 and compiled[-4:] == [True, False, False, False]


@pytest.mark.gpu
@only_rtx
def test_a_joined_engine_that_fails_costs_only_time(case, monkeypatch):
    def fail(networks):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(priming, "side_by_side", fail)
    fast = trtcore.compile(*case, cache=False)
    assert len(fast.report.engines) == 3
    assert_close(fast(case[1]), case[0](case[1]))
