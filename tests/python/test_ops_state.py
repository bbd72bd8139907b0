"""Changes in place, and constants."""

import copy

import pytest
import torch
from torch import nn, randn, tensor

import trtcore
from support import agree, assert_close, compile_unchecked, on_device


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("cache", randn(4, 3))
        self.register_buffer("count", tensor(0))

    def forward(self, x):
        return self.step(self, x)


def ring_buffer(self, x):
    self.cache.index_copy_(0, self.count[None] % 4, x[:1])
    self.count += 1
    return self.cache.sum(0)


def old_and_new(self, x):
    old = self.cache.clone()
    self.cache[1:].mul_(0.5).add_(x[0])
    return old, self.cache * 1


def exchange(self, x):
    old = self.cache.clone()
    self.cache.copy_(x)
    x.copy_(old)
    return x.sum()


def reset(self, x):
    result = x + self.cache
    self.cache.zero_()
    self.count.fill_(7)
    return result


def through_views_of_the_input(self, x):
    row = x[1]
    x.t()[0].relu_()
    x[x < -0.5] = 2
    x[::2].index_add_(0, tensor([0, 0], device=x.device), self.cache[:2])
    return row + 1


def scratch_made_from_constants(self, x):
    scratch = torch.zeros(4, 3, device=x.device)
    scratch[1:] += x[1:]
    table = tensor([1.0, 2.0, 3.0], device=x.device)
    table *= x[0]
    return scratch, table


@pytest.mark.parametrize(
    "step", [ring_buffer, old_and_new, exchange, reset, through_views_of_the_input, scratch_made_from_constants]
)
@torch.no_grad()
def test_calls_change_buffers_and_inputs_as_in_pytorch(step):
    model = Stateful(step).eval()
    eager = copy.deepcopy(model)
    fast = compile_unchecked(model, (randn(4, 3),))
    assert not fast.report.fallbacks
    history = []
    for x in randn(6, 4, 3):
        given, own = on_device(x), x.clone()
        history.append(((fast(given), given), (eager(own), own)))
    # Only now, so that a later call's writing into an earlier result shows.
    for got, want in history:
        assert_close(got, want)


@pytest.mark.parametrize("kept", [[], ["aten.clone", "aten.slice"]], ids=["engine", "pytorch"])
@torch.no_grad()
def test_a_caller_may_change_constant_results(kept):
    model = Stateful(lambda self, x: (torch.arange(3), self.cache, self.cache[1:], self.cache * 2, x + 1)).eval()
    x = randn(3)
    fast = compile_unchecked(model, (x,), run_in_torch=kept)
    for result in fast(on_device(x)):
        result.zero_()
    assert_close(fast(on_device(x)), model(x))


def test_folding_makes_no_large_constant():
    row = randn(2048)

    def grown(x):
        steps = torch.arange(2048)
        return [
            (x * (steps[:, None] > steps)).sum(),
            (x + row.expand(2048, -1)).amax(),
            (x * row.repeat(2048, 1)).amin(),
            (x + torch.ones(2048, 2048).triu()).amax(),
        ]

    fast = agree(grown, tensor(2.0))
    assert sum(engine.size_bytes for engine in fast.report.engines) < 2048 * 2048


def test_random_numbers_are_not_folded():
    fast = compile_unchecked(lambda x: x + torch.rand(8, device=x.device), (torch.zeros(8),))
    x = on_device(torch.zeros(8))
    assert not torch.equal(fast(x), fast(x))


def test_work_on_weights_is_folded_even_without_a_converter():
    matrix = randn(3, 3) + 4 * torch.eye(3)
    agree(lambda x: x * torch.linalg.inv(matrix)[0] + matrix.lgamma()[1], randn(3))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="export in PyTorch 2.11 drops the check")
def test_an_operator_that_checks_for_errors_still_raises():
    fast = agree(lambda x: torch.linalg.inv(x * 2) + 1, torch.eye(3), whole=False)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(on_device(torch.zeros(3, 3)))


def test_an_assertion_on_values_does_not_split_an_engine():
    def checked(x):
        torch._assert_async(x.isfinite().all())
        return x + 1

    assert not trtcore.explain(checked, (randn(3),)).fallbacks
