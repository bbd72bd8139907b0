"""Shortcuts for models whose Python branches on the values in a tensor."""

import copy

import pytest
import torch
import transformers
from torch import nn

import trtcore
from support import DEVICE, on_device, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the engines")
QUIET, LOUD = torch.linspace(-1, 1, 8).view(2, 4), torch.linspace(-900, 900, 8).view(2, 4)


class Guarded(nn.Module):
    def __init__(self, guard, depth=8):
        super().__init__()
        self.guard, self.layers = guard, nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))
        self.eval()

    def forward(self, x):
        for layer in self.layers:
            x = self.guard(x + layer(x) / 8)
        return x


def halve_until_small(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


GUARDS = {
    "false": lambda x: x.clamp(-9, 9) if (x.abs() > 50).any() else x,
    "true": lambda x: x if (x.abs() < 50).all() else x.clamp(-9, 9),
    "negated": lambda x: x.clamp(-9, 9) if not (x.abs() < 50).all() else x,
    "two tests": lambda x: x.clamp(-9, 9) if (x > 50).any() or (x < -50).any() else x,
    "a number": lambda x: x.clamp(-9, 9) if (x.abs() > 50).sum() else x,
    "a float": lambda x: x if (50 - x.abs().max()).relu().view(1, 1) else x.clamp(-9, 9),
}


@pytest.fixture
def takes_shortcut(shortcut_answers):
    def compare(fast, model, x):
        shortcut_answers.clear()
        got = fast(on_device(x))
        torch.testing.assert_close(got, model(x), rtol=0.01, atol=0.01, check_device=False)
        return any(shortcut_answers)

    with torch.no_grad():
        yield compare


@pytest.mark.parametrize("guard", GUARDS)
def test_calls_that_branch_as_the_example_did_run_as_one_engine(guard, takes_shortcut):
    fast = trtcore.compile(model := Guarded(GUARDS[guard]), QUIET, cache=False)
    assert [each.module for each in fast.report.engines].count("") == 1
    assert [takes_shortcut(fast, model, x) for x in (QUIET, LOUD, -QUIET, -LOUD)] == [True, False, True, False]


def test_an_example_may_take_the_rare_branch(takes_shortcut):
    fast = trtcore.compile(model := Guarded(lambda x: x * 1.1 if (x.abs() > 50).any() else -x), LOUD, cache=False)
    assert [takes_shortcut(fast, model, x) for x in (LOUD, QUIET)] == [True, False]


@pytest.mark.parametrize(("guard", "depth"), [(halve_until_small, 8), (GUARDS["false"], 2)])
def test_a_loop_on_values_or_a_model_of_few_parts_gets_no_shortcut(guard, depth, takes_shortcut):
    fast = trtcore.compile(model := Guarded(guard, depth), 3 * QUIET, cache=False)
    assert not any(takes_shortcut(fast, model, x) for x in (3 * QUIET, LOUD))


def test_a_model_that_keeps_count_on_its_branch_gets_no_shortcut(takes_shortcut):
    class Counting(Guarded):
        calls = 0

        def forward(self, x):
            self.calls += 1 if x.isfinite().all() else 0
            return super().forward(x) * self.calls

    fast = trtcore.compile(model := Counting(GUARDS["false"]), QUIET, cache=False)
    assert not any(takes_shortcut(fast, model, QUIET) for _ in range(3))


def test_the_shortcut_of_an_accelerated_model_is_saved(takes_shortcut, tmp_path):
    own = copy.deepcopy(model := Guarded(GUARDS["false"])).to(DEVICE)
    handle = trtcore.accelerate(own, lambda: own(on_device(QUIET)), cache=False)
    trtcore.save(handle, tmp_path / "guarded.trtcore")
    handle.restore()
    trtcore.load(tmp_path / "guarded.trtcore", into=own)
    assert [takes_shortcut(own, model, x) for x in (QUIET, LOUD)] == [True, False]


@torch.no_grad()
def test_a_half_bart_is_one_engine(shortcut_answers):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.BartModel(transformers.BartConfig(vocab_size=99, d_model=32, use_cache=False, **both))
    model, (example, ids) = model.to(DEVICE).half().eval(), torch.randint(3, 99, (2, 2, 8), device=DEVICE)
    fast = trtcore.compile(model, example, cache=False)
    assert relative_error(fast(ids).last_hidden_state, model(ids).last_hidden_state) < 0.01
    assert shortcut_answers[-1] and [each.module for each in fast.report.engines].count("") == 1
    with pytest.raises(trtcore.InputError):
        fast(ids + 99)
