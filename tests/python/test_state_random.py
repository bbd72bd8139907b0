"""Seeded random programs with state and aliases, each called several times beside eager PyTorch."""

import os
import random

import pytest
import torch
from torch import nn

import trtcore
from support import assert_close, on_device

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. (no part|a graph stays)")

PROGRAMS = int(os.environ.get("TRTCORE_RANDOM_PROGRAMS", "20"))
# Every place holds a 3x3 tensor.
PLACES = ["self.buffer", "self.attribute", "self.pair[0]", "self.pair[1]", "self.table['key']", "given[0]", "a", "b"]
FRESH = ["{0} * 0.5 + {1}", "({0} - {1}).tanh()", "self.layer({0})", "{0}.clone()"]
VIEWS = ["{0}", "{0}.t()", "{0}.contiguous()", "{0}.t().reshape(9).view(3, 3)"]
WRITES = ["{0}.mul_(0.5)", "{0}[1:].add_(1)", "{0}.copy_({1} * 1)", "{0}.t()[0].zero_()"]
PYTHON = ["self.calls += 1; a = a + self.calls", "self.past.append(a * 1); b = sum(self.past)", "self.pair.reverse()"]


def source_of(seed):
    draw = random.Random(seed)

    def filled(forms):
        return draw.choice(forms).format(*draw.choices([*PLACES, "x"], k=2))

    def statement():
        kind = draw.choices(["fresh", "view", "write", "python"], [5, 2, 2, 0.5])[0]
        if kind in ("fresh", "view"):
            return f"{draw.choice(PLACES)} = {filled(FRESH if kind == 'fresh' else VIEWS)}"
        return filled(WRITES if kind == "write" else PYTHON)

    lines = ["a, b = x + 1, x * 2", *(statement() for _ in range(draw.randint(3, 7)))]
    # Results are fresh, since what the caller does to one afterwards is no part of the model.
    return "\n    ".join(["def forward(self, x, given):", *lines, f"return {' + '.join(PLACES)}, {filled(FRESH)}"])


def model_of(source):
    torch.manual_seed(0)
    exec(source, scope := {})
    model = type("Program", (nn.Module,), {"forward": scope["forward"]})()
    model.layer, model.calls, model.past = nn.Linear(3, 3), 0, []
    model.register_buffer("buffer", torch.randn(3, 3))
    model.attribute, *model.pair = torch.randn(3, 3), torch.randn(3, 3), torch.randn(3, 3)
    model.table = {"key": torch.randn(3, 3)}
    return model.eval()


def calls(module, move):
    """The results of four calls, and the arguments after each."""
    torch.manual_seed(1)
    given, history = move([torch.randn(3, 3)]), []
    for _ in range(4):
        x = move(torch.randn(3, 3))
        history.append([each.cpu().clone() for each in (*module(x, given), x, *given)])
    return history


@pytest.mark.parametrize("seed", range(PROGRAMS))
@torch.no_grad()
def test_a_random_program_gives_pytorchs_answers(seed):
    source = source_of(seed)
    print(source)
    model, want = model_of(source), calls(model_of(source), lambda value: value)
    fast = trtcore.compile(model, (torch.zeros(3, 3), [torch.zeros(3, 3)]), verify=False, cache=False)
    assert_close(calls(fast, on_device), want)
    assert_close(calls(model, lambda value: value), want)
