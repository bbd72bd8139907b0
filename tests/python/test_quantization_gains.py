"""How the layers that gain nothing from 8 bits are found. But for the last test, the times are made up."""

import types

import pytest
import torch
from torch import nn

import trtcore
from placement_support import Block
from support import DEVICE, ranged, relative_error
from trtcore._compiler import operator_times, timing
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.module import contents_of
from trtcore._runtime.profiling import Kernel


@pytest.fixture
def gpu(monkeypatch):
    """A product takes 0.1 ms, half that in 8 bits, or twice that if its module is `slow`. A call takes their sum."""
    made_up = types.SimpleNamespace(slow=(), overhead=0, timed=0)

    def kernels(plan, text):
        layers = deserialize_structure(bytes(Plan.unpack(plan).network)).layers
        narrow = {x.origin for x in layers if x.kind == "round_to_int8"}
        factors = {origin: 2 if origin.split("'")[1] in made_up.slow else 0.5 for origin in narrow}
        products = [(at, x) for at, x in enumerate(layers) if x.kind == "matmul"]
        return [Kernel("", 0.002 + 0.1 * factors.get(x.origin, 1), [f"matmul_{at}"]) for at, x in products]

    def calls(modules, space):
        made_up.timed += 1
        return {
            name: sum(x.milliseconds for each in contents_of(fast).engines() for x in kernels(*each))
            + made_up.overhead * bool(quantized(fast))
            for name, fast in modules.items()
        }

    monkeypatch.setattr(timing, "timed_gpu", lambda builder: "a GPU")
    monkeypatch.setattr(timing, "milliseconds", calls)
    monkeypatch.setattr(operator_times, "timed_kernels", kernels)
    return made_up


def quantized(fast):
    return [each.module for each in fast.report.operations if each.quantized]


def compiled(x=None, **options):
    x = torch.randn(2, 8, 64) if x is None else x
    return trtcore.compile(Block(), x, quantize="int8", precision=torch.float16, **options)


@pytest.mark.parametrize("x", [None, ranged((1, 4, 64), (2, 8, 64), (2, 16, 64))], ids=["fixed", "changing"])
def test_a_layer_that_gains_nothing_stays_in_16_bits_and_the_choice_is_cached(gpu, x, tmp_path):
    gpu.slow = ("query", "mlp.2")
    fast = compiled(x, cache=tmp_path)
    assert quantized(fast) == ["out", "mlp.0"]
    assert [each.module for each in fast.report.pins] == ["query", "key", "value", "mlp.2"]
    assert "0.200 ms with int8, and 0.100 ms without" in str(fast.report)
    assert {each.dtype for each in fast.report.operations if each.module == "mlp.2"} == {"float16"}
    assert compiled(x, cache=tmp_path).report.pins == fast.report.pins and gpu.timed == 1


def test_layers_that_gain_alone_are_left_if_whole_calls_do_not(gpu):
    assert len(quantized(compiled(cache=False))) == 6
    gpu.overhead = 1
    fast = compiled(cache=False)
    assert not quantized(fast) and "whole calls are no faster with int8" in fast.report.pins[0].reason


def test_formats_that_save_memory_are_not_timed(gpu):
    fast = trtcore.compile(Block(), torch.randn(2, 8, 64), quantize="int8_weights")
    assert len(quantized(fast)) == 6 and not gpu.timed


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_each_layer_is_accounted_for_on_a_gpu(quantize):
    model = nn.Sequential(nn.Linear(2048, 4096), nn.GELU(), nn.Linear(4096, 2048), nn.Linear(2048, 16))
    model, x = model.half().to(DEVICE), torch.randn(4096, 2048, device=DEVICE).half()
    fast = trtcore.compile(model, x, quantize=quantize, cache=False)
    report = fast.report
    assert {*quantized(fast), *(each.module for each in (*report.pins, *report.placements))} == {"0", "2", "3"}
    assert relative_error(fast(x), model(x)) < 0.07
