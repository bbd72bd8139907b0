"""Operators that users add with trtcore.decomposition."""

import pytest
import torch
from torch import Tensor, randn

import trtcore
from support import agree, agree_over, ranged
from trtcore._frontends.pytorch.capture import decompositions


@pytest.fixture(autouse=True)
def _no_rule_outlives_its_test(monkeypatch):
    monkeypatch.setattr(decompositions, "_from_users", {})


@torch.library.custom_op("trtcore_tests::soft_clip", mutates_args=())
def soft_clip(x: Tensor, limit: float = 2.0) -> Tensor:
    return (x / limit).tanh() * limit


@soft_clip.register_fake
def _(x, limit=2.0):
    return torch.empty_like(x)


@torch.library.custom_op("trtcore_tests::ends", mutates_args=())
def ends(x: Tensor) -> tuple[Tensor, Tensor]:
    return soft_clip(x[1:]), x[:-1].clone()


@ends.register_fake
def _(x):
    return torch.empty_like(x[1:]), torch.empty_like(x[1:])


@torch.library.custom_op("trtcore_tests::double_", mutates_args=["x"])
def double_(x: Tensor) -> None:
    x.mul_(2)


def in_pytorch(x, limit=2.0):
    return limit * torch.tanh(x / limit)


def model(x):
    return soft_clip(x + 1) * soft_clip(x, limit=0.5)


def test_without_a_rule_the_operator_runs_in_pytorch():
    fast = agree(model, randn(5), whole=False)
    assert {each.op for each in fast.report.fallbacks} == {"trtcore_tests.soft_clip"}


@pytest.mark.parametrize(
    "operator",
    [soft_clip, torch.ops.trtcore_tests.soft_clip, torch.ops.trtcore_tests.soft_clip.default],
    ids=["definition", "packet", "overload"],
)
def test_a_rule_puts_it_in_the_engine(operator):
    assert trtcore.decomposition(operator)(in_pytorch) is in_pytorch
    agree(model, randn(5), fallback=False)


def test_rules_nest_and_take_dynamic_sizes():
    trtcore.decomposition(soft_clip)(in_pytorch)
    trtcore.decomposition(ends)(lambda x: (soft_clip(x[1:]), x[: x.shape[0] - 1]))
    agree_over(lambda x: ends(x), (ranged((3,), (4,), (9,)),), [(randn(3),), (randn(9),)])


def test_a_rule_may_decline_a_call():
    trtcore.decomposition(soft_clip)(lambda x, limit=2.0: in_pytorch(x, limit) if limit > 1 else NotImplemented)
    assert len(agree(model, randn(5), whole=False).report.fallbacks) == 1


def test_run_in_torch_wins_over_a_rule():
    trtcore.decomposition(soft_clip)(in_pytorch)
    agree(model, randn(5), whole=False, run_in_torch=["trtcore_tests.soft_clip"])


def test_a_rule_serves_an_operator_of_pytorch():
    trtcore.decomposition(torch.ops.aten.linalg_det)(lambda m: m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0])
    agree(lambda m: torch.linalg.det(m), randn(2, 2))


def test_verification_finds_a_wrong_rule():
    trtcore.decomposition(soft_clip)(lambda x, limit=2.0: x.clamp(-limit, limit))
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(model, (randn(50),), cache=False)


@pytest.mark.parametrize(("given", "cause"), [(in_pytorch, "takes an operator"), (double_, "in place")])
def test_what_cannot_have_a_rule_is_refused(given, cause):
    with pytest.raises(trtcore.InputError, match=cause):
        trtcore.decomposition(given)


def test_a_composite_operator_converts_although_it_is_defined_after_a_compile():
    agree(torch.sin, randn(3))
    library = torch.library.Library("trtcore_late", "DEF")
    library.define("wave(Tensor x) -> Tensor")
    library.impl("wave", lambda x: 2 * x.sin(), "CompositeImplicitAutograd")
    assert not trtcore.compile(lambda x: torch.ops.trtcore_late.wave(x), randn(3)).report.fallbacks
