"""verify=True catches real faults, and only those."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from support import DEVICE, ranged
from trtcore._runtime.module import CompiledModule


@pytest.fixture
def plant(monkeypatch):
    """Passes the compiled module's result through a fault."""
    forward = CompiledModule.forward
    return lambda fault: monkeypatch.setattr(CompiledModule, "forward", lambda *args: fault(forward(*args)))


@pytest.mark.parametrize(
    ("dtype", "fault", "fragment"),
    [
        (torch.float32, lambda y: y * 1.01, "where 0.005 is allowed"),
        (torch.float16, lambda y: y * 1.05, "relative L2"),
        (torch.bfloat16, lambda y: y * 1.2, "relative L2"),
        (torch.float32, lambda y: y.index_fill(1, torch.tensor([0], device=DEVICE), torch.nan), "NaN"),
        (torch.float32, lambda y: y[:1], "shape"),
        (torch.float32, lambda y: y.half(), "float16"),
    ],
)
def test_a_wrong_result_raises(plant, dtype, fault, fragment):
    plant(fault)
    with pytest.raises(trtcore.AccuracyError, match=fragment):
        trtcore.compile(nn.Linear(16, 16, dtype=dtype), randn(4, 16, dtype=dtype))


def test_a_tiny_result_is_held_to_a_relative_error(plant):
    plant(lambda y: y * 2)
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(lambda x: x * 1e-9, randn(8))


@pytest.mark.parametrize("model", [lambda x: x.argmax(1), lambda x: x.long() * 3], ids=["argmax", "arithmetic"])
def test_a_wrong_integer_raises(plant, model):
    plant(lambda y: y + 1)
    with pytest.raises(trtcore.AccuracyError, match="elements differ"):
        trtcore.compile(model, torch.tensor([[0.5, 9.5, 3.5]]))


@pytest.mark.parametrize("pick", [lambda x: x.argmax(1), lambda x: x.topk(1).indices], ids=["argmax", "topk"])
@pytest.mark.parametrize("runner_up", [4.9999, 5.0])
def test_a_near_tie_may_fall_either_way(monkeypatch, pick, runner_up):
    x = torch.tensor([[5.0, runner_up, 0.0]])
    other, forward = 1 - pick(x * 2), CompiledModule.forward
    monkeypatch.setattr(
        CompiledModule, "forward", lambda fast, at: other.to(DEVICE) if at.cpu().equal(x) else forward(fast, at)
    )
    assert torch.equal(trtcore.compile(lambda x: pick(x * 2), x)(x.to(DEVICE)).cpu(), other)


def test_cancellation_is_not_a_fault(plant):
    plant(lambda y: y + 1e-5)
    assert trtcore.compile(lambda x: (x - x.mean()).sum(), randn(100)).report.engines


def test_random_results_pass_and_the_rest_is_still_checked(plant):
    def model(x):
        return x + torch.randn_like(x), F.dropout(x, 0.5), torch.randint(9, (3,), device=x.device), x * 2

    fast, x = trtcore.compile(model, randn(64)), torch.ones(64, device=DEVICE)
    assert not torch.equal(fast(x)[0], fast(x)[0])
    assert all("random" in each.reason for each in fast.report.fallbacks)
    plant(lambda results: (*results[:3], -results[3]))
    with pytest.raises(trtcore.AccuracyError, match=r"output\[3\]"):
        trtcore.compile(model, randn(64))


@pytest.mark.parametrize(
    "faulty", [lambda n: n == 1, lambda n: n == 32, lambda n: n > 1 and n % 2 == 1], ids=["smallest", "largest", "odd"]
)
def test_the_smallest_the_largest_and_an_odd_size_are_tried(plant, faulty):
    plant(lambda y: -y if faulty(len(y)) else y)
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(torch.exp, ranged((1,), (8,), (32,)))
