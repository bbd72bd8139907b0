"""How the operators to place are chosen. But for the last tests, the times are made up."""

import types

import pytest
import torch
from torch import nn

import trtcore
from placement_support import Block, Mobile, placing
from support import DEVICE, assert_close, compile_unchecked, ranged, relative_error
from trtcore._compiler import operator_times, placement, timing
from trtcore._compiler.stages import constant_of
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.profiling import Kernel

ATTENTION, LINEAR = "aten.scaled_dot_product_attention", "aten.linear"


@pytest.fixture
def case():
    return Block().eval().half().to(DEVICE).requires_grad_(False), torch.randn(8, 64, 64).half().to(DEVICE)


@pytest.fixture
def gpu(monkeypatch):
    """In TensorRT each heavy layer takes 0.1 ms. `outside` has times by kind, and `calls` by the operators placed."""
    made_up = types.SimpleNamespace(outside={}, calls={}, timed=[], tried=[])

    def kernels(plan, text):
        layers = deserialize_structure(bytes(Plan.unpack(plan).network)).layers
        return [
            Kernel("", 0.102, [f"{x.kind}_{at}"]) for at, x in enumerate(layers) if x.kind in ("matmul", "attention")
        ]

    def outside(heavy, fused, device):
        made_up.timed.append(heavy.candidate.key)
        return made_up.outside.get(heavy.candidate.kind, 0.1)

    def calls(modules, space):
        placed = {name: frozenset(x.op for x in fast.report.placements) for name, fast in modules.items()}
        made_up.tried += filter(None, list(placed.values())[-1:])
        return {name: made_up.calls.get(each, 1) for name, each in placed.items()}

    monkeypatch.setattr(timing, "timed_gpu", lambda builder: "a GPU")
    monkeypatch.setattr(timing, "milliseconds", calls)
    monkeypatch.setattr(operator_times, "timed_kernels", kernels)
    monkeypatch.setattr(operator_times, "_outside", outside)
    return made_up


def placed(fast):
    return {each.op for each in fast.report.placements}


def test_only_operators_that_are_faster_outside_are_placed_and_the_choice_is_cached(case, gpu, tmp_path):
    gpu.outside["attention"], gpu.calls[frozenset({ATTENTION})] = 0.02, 0.9
    fast = trtcore.compile(*case, cache=tmp_path)
    (entry,) = fast.report.placements
    assert (entry.op, entry.kernel, entry.milliseconds) == (ATTENTION, "PyTorch", 0.02)
    assert entry.tensorrt_milliseconds == pytest.approx(0.1) and not fast.report.fallbacks
    assert sum(each.operators for each in fast.report.engines) == sum(each.count for each in fast.report.operations)
    assert_close(fast(case[1]), case[0](case[1]))

    gpu.timed.clear()
    assert placed(compile_unchecked(*case, cache=tmp_path)) == {ATTENTION} and len(gpu.tried) == 1
    # Another model with the same operators needs only its whole calls timed.
    assert placed(compile_unchecked(nn.Sequential(case[0], nn.Tanh()), case[1], cache=tmp_path)) == {ATTENTION}
    assert not gpu.timed and len(gpu.tried) == 2


@pytest.mark.usefixtures("quantized_whatever_it_costs")
def test_an_8_bit_layer_pays_its_share_of_the_kernel_that_rounds_its_rows(gpu, monkeypatch):
    def kernels(plan, text):
        layers = deserialize_structure(bytes(Plan.unpack(plan).network)).layers
        labels = [f"{x.kind}_{at}" for at, x in enumerate(layers)]
        product = next(each for each in labels if each.startswith("matmul"))
        return [Kernel("", 0.102, [each for each in labels if each != product]), Kernel("", 0.102, [product])]

    monkeypatch.setattr(operator_times, "timed_kernels", kernels)
    gpu.calls[frozenset({LINEAR})] = 0.9
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256)).half().to(DEVICE)
    (entry,) = compile_unchecked(model, torch.randn(256, 256).half(), quantize="int8").report.placements
    assert 0.15 < entry.tensorrt_milliseconds < 0.2


@pytest.mark.parametrize(("fused", "kernel"), [(0.02, "trtcore"), (0.08, "PyTorch")])
def test_of_two_kernels_for_an_operator_the_faster_is_taken(gpu, fused, kernel):
    gpu.outside.update(product=0.05, fused=fused)
    gpu.calls[frozenset({LINEAR})] = 0.9
    fast = compile_unchecked(
        nn.Sequential(nn.Linear(256, 256), nn.GELU()).half().to(DEVICE), torch.randn(256, 256).half()
    )
    assert [(each.kernel, each.milliseconds) for each in fast.report.placements] == [(kernel, min(fused, 0.05))]


def test_a_choice_that_the_whole_module_does_not_confirm_gives_way(case, gpu):
    gpu.outside.update(attention=0.01, product=0.08)
    assert not placed(compile_unchecked(*case)) and gpu.tried == [{ATTENTION, LINEAR}, {ATTENTION}]
    gpu.calls[frozenset({ATTENTION})] = 0.9
    assert placed(compile_unchecked(*case)) == {ATTENTION}


def test_only_tuning_goes_on_after_the_first_gain(case, gpu):
    gpu.outside.update(attention=0.01, product=0.08)
    gpu.calls.update({frozenset({ATTENTION, LINEAR}): 0.9, frozenset({ATTENTION}): 0.8})
    assert placed(compile_unchecked(*case)) == {ATTENTION, LINEAR}
    assert placed(compile_unchecked(*case, tune=True)) == {ATTENTION}


def test_nothing_is_timed_with_no_fallback_for_a_range_or_for_little_work(case, gpu):
    model, x = case
    compile_unchecked(model, x, fallback=False)
    compile_unchecked(model.mlp, ranged((2, 64, 64), x.shape, x.shape, dtype=torch.half))
    compile_unchecked(model, x[:1, :8])
    assert not gpu.timed


def test_running_out_of_memory_while_timing_keeps_one_engine(case, gpu, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(placement, "operator_times", fail)
    assert len(compile_unchecked(*case).report.engines) == 1


@pytest.mark.gpu
def test_an_operator_for_which_pytorch_finds_no_kernel_stays_in_tensorrt(case, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("unable to find an engine")

    monkeypatch.setattr(operator_times, "launcher", fail)
    assert not placed(trtcore.compile(*case, cache=False))


def test_a_placed_kernel_that_is_wrong_is_not_used(case, monkeypatch):
    monkeypatch.setattr("trtcore._frontends.pytorch.assembly.constant_of", lambda *given: -constant_of(*given))
    with placing("product"):
        fast = trtcore.compile(*case, cache=False)
    assert not placed(fast)
    assert_close(fast(case[1]), case[0](case[1]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "shape"), [(Block(), (2, 4096, 64)), (Mobile(128), (16, 128, 56, 56))], ids=["block", "mobile"]
)
def test_real_times_are_positive_and_any_choice_is_right(model, shape, monkeypatch):
    measured, real = {}, placement.operator_times
    monkeypatch.setattr(placement, "operator_times", lambda *given: measured.update(real(*given)) or measured)
    model, x = model.eval().half().to(DEVICE).requires_grad_(False), torch.randn(shape).half().to(DEVICE)
    fast = trtcore.compile(model, x, cache=False)
    assert measured and all(each.inside > 0 and each.outside > 0 for each in measured.values())
    assert all(relative_error(fast(x), model(x)) < 4e-3 for _ in range(3))
