import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_support
import trtcore
from support import DEVICE, assert_close, ranged
from trtcore._compiler import timing
from trtcore._engines.plan import Plan

IN_TORCH = "run_in_torch='aten.scaled_dot_product_attention'"


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = self.project(x)
        return F.scaled_dot_product_attention(y, x, x) * self.calls


@pytest.fixture
def case():
    return Attending().eval().to(DEVICE).requires_grad_(False), torch.randn(2, 2, 5, 16, device=DEVICE)


@pytest.fixture
def times(monkeypatch):
    """By name; any other alternative takes a millisecond."""
    given = {}
    monkeypatch.setattr(timing, "timed_gpu", lambda builder: "a GPU")
    monkeypatch.setattr(timing, "milliseconds", lambda modules, space: {name: given.get(name, 1) for name in modules})
    return given


def chosen(fast):
    (name,) = (each.options for each in fast.report.tuning if each.chosen)
    return name


def test_the_choice_is_reported_cached_saved_and_outlives_new_weights(case, times, tmp_path):
    model, x = case
    times[IN_TORCH] = 0.5
    lengths = ranged((2, 2, 2, 16), x.shape, (2, 2, 9, 16))
    fast = trtcore.compile(model, lengths, tune=True)
    assert chosen(fast) == IN_TORCH and len(fast.report.tuning) == 8 and IN_TORCH in str(fast.report)
    assert [each.op for each in fast.report.fallbacks] == ["aten.scaled_dot_product_attention"]

    times.clear()
    assert chosen(trtcore.compile(model, lengths, tune=True)) == IN_TORCH
    trtcore.save(fast, tmp_path / "tuned.trtcore")
    assert trtcore.load(tmp_path / "tuned.trtcore").report.tuning == fast.report.tuning
    model.project.weight.mul_(2)
    fast.update_weights(model.state_dict())
    assert chosen(fast) == IN_TORCH and fast.report.fallbacks
    assert_close(fast(x), model(x))


def test_a_gain_within_the_noise_and_a_forbidden_fallback_are_not_taken(case, times):
    times.update({"cuda_graphs=False": 0.99, IN_TORCH: 0.1})
    assert chosen(trtcore.compile(*case, tune=True, fallback=False)) == "as given"


def test_a_range_is_also_tried_specialized(case, times):
    model, x = case
    times["specialize=True"] = 0.5
    fast = trtcore.compile(model, ranged((2, 2, 2, 16), x.shape, (2, 2, 9, 16)), tune=True, fallback=False)
    assert chosen(fast) == "specialize=True" and len(fast.report.tuning) == 4
    fast.update_weights(model.state_dict())
    ((plan, text),) = fast._contents.programs[0].engines()
    assert Plan.unpack(plan).facts["settings"]["specialize"] and "specialized 1" in text
    for each in (x, x[:, :, :3]):
        assert_close(fast(each), model(each))


def test_an_onnx_model(times):
    times["cuda_graphs=False"] = 0.5
    fast = onnx_support.agree(onnx_support.from_tensorflow(), torch.randn(1, 5, 7, 3), tune=True)
    assert chosen(fast) == "cuda_graphs=False"


def test_the_reference_executor_is_not_timed(case):
    with pytest.warns(UserWarning, match="tune=True has no effect"):
        assert not trtcore.compile(*case, tune=True, executor="reference").report.tuning


@pytest.mark.gpu
def test_timing_leaves_the_state_as_it_was(case):
    model, x = case
    fast = trtcore.compile(model, x, tune=True)
    assert len(fast.report.tuning) == 2 and all(each.milliseconds > 0 for each in fast.report.tuning)
    assert_close(fast(x), model(x))
