"""Seeded random graphs, split at random between engines and PyTorch, over random ranges of shapes.

Every value is a small whole number, so results are exact in every dtype and no comparison is a near tie.
Set TRTCORE_TEST_SEEDS to try more seeds.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from op_support import assign, describe
from support import assert_close, compile_unchecked, on_device, ranged

SEEDS = range(int(os.environ.get("TRTCORE_TEST_SEEDS", "8")))
DTYPES = [torch.float32, torch.float16, torch.int64, torch.int32, torch.bool]
STEPS = 10
# Each takes two earlier tensors, an axis of the first, and a small positive number.
OPERATORS = [
    lambda a, b, d, k: a + b,
    lambda a, b, d, k: a * b - k,
    lambda a, b, d, k: a % (k + 1),
    lambda a, b, d, k: a // -k,
    lambda a, b, d, k: a + a.shape[d],
    lambda a, b, d, k: a & b,
    lambda a, b, d, k: a >= b,
    lambda a, b, d, k: torch.maximum(a, b),
    lambda a, b, d, k: torch.where(b > 0, a, k),
    lambda a, b, d, k: a.to(DTYPES[k]),
    lambda a, b, d, k: a.sum(d, keepdim=k > 1),
    lambda a, b, d, k: a.amin(d, keepdim=k > 1),
    lambda a, b, d, k: a.any(d),
    lambda a, b, d, k: a.argmax(d, keepdim=True),
    lambda a, b, d, k: a.cumsum(d),
    lambda a, b, d, k: a.cummax(d).indices,
    lambda a, b, d, k: a.argsort(dim=d, stable=True, descending=k > 1),
    lambda a, b, d, k: a.float() @ b.float().mT,
    lambda a, b, d, k: a.transpose(d, 0),
    lambda a, b, d, k: a.flatten(d),
    lambda a, b, d, k: a.unsqueeze(d),
    lambda a, b, d, k: a.flip(d),
    lambda a, b, d, k: a.select(d, -1),
    lambda a, b, d, k: a[..., ::k],
    lambda a, b, d, k: a[-k:],
    lambda a, b, d, k: a.expand_as(b),
    lambda a, b, d, k: a.repeat_interleave(2, d),
    lambda a, b, d, k: a.tril(1 - k),
    lambda a, b, d, k: torch.cat([a, b], d),
    lambda a, b, d, k: F.pad(a, (k, 1), value=1),
    lambda a, b, d, k: a * torch.arange(a.shape[-1], device=a.device),
    lambda a, b, d, k: a.gather(d, b.long() % a.shape[d]),
    lambda a, b, d, k: a[b.long().flatten() % a.shape[0]],
    lambda a, b, d, k: a.scatter_add(d, b.long() % a.shape[d], a),
    lambda a, b, d, k: assign(a, torch.atleast_1d(b > 0), 1),
    lambda a, b, d, k: assign(a, (..., slice(0, None, k)), a[..., :1]),
    lambda a, b, d, k: a.clone().mul_(b),
]


class Step(nn.Module):
    def __init__(self, rng, earlier):
        super().__init__()
        self.operator = rng.choice(OPERATORS)
        self.sources = max(rng.choices(range(len(earlier)), k=2)), rng.randrange(len(earlier))
        self.axis = rng.randrange(max(earlier[self.sources[0]].dim(), 1))
        self.number = rng.randint(1, 3)

    def forward(self, earlier):
        return self.operator(*(earlier[each] for each in self.sources), self.axis, self.number)

    def extra_repr(self):
        return f"{describe(self.operator)} of {self.sources}, d={self.axis}, k={self.number}"


class Program(nn.Module):
    """Steps that eager PyTorch runs on every one of the calls, with small results."""

    def __init__(self, rng, calls):
        super().__init__()
        self.steps = nn.ModuleList()
        runs = [list(call) for call in calls]
        while len(self.steps) < STEPS:
            step = Step(rng, runs[0])
            try:
                results = [step(run) for run in runs]
            except (RuntimeError, IndexError):
                continue
            if all(0 < each.numel() < 2000 and each.dim() < 6 and each.float().abs().max() < 500 for each in results):
                self.steps.append(step)
                for run, result in zip(runs, results, strict=True):
                    run.append(result)

    def forward(self, *inputs):
        tensors = list(inputs)
        for step in self.steps:
            tensors.append(step(tensors))
        read = {each for step in self.steps for each in step.sources}
        return [tensor for index, tensor in enumerate(tensors) if index not in read]


def random_calls(rng, dynamic):
    """Specs for three inputs that broadcast, and a call for every size in their range."""
    fixed = rng.randint(1, 4)
    low = rng.randint(1, 3)
    sizes = range(low, low + (rng.randint(2, 4) if dynamic else 1))
    layout = rng.sample(["n", fixed, 3], 3)
    layouts, dtypes = [layout, layout, layout[rng.randint(1, 3) :]], rng.choices(DTYPES, k=3)

    def shape(axes, size):
        return [size if axis == "n" else axis for axis in axes]

    calls = [
        tuple(torch.randint(-3, 4, shape(axes, size)).to(dtype) for axes, dtype in zip(layouts, dtypes, strict=True))
        for size in sizes
    ]
    specs = tuple(
        ranged(low.shape, high.shape, high.shape, example=high, names=[axis if axis == "n" else None for axis in axes])
        for low, high, axes in zip(calls[0], calls[-1], layouts, strict=True)
    )
    return specs, calls


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_a_random_program_agrees_with_eager(seed):
    rng = random.Random(seed)
    dynamic, split = seed % 2, seed // 2 % 2
    specs, calls = random_calls(rng, dynamic)
    program = Program(rng, calls).eval()
    kept = [f"steps.{index}" for index in rng.sample(range(STEPS), 3 if split else 0)]
    print(program, kept, specs)
    fast = compile_unchecked(program, specs, run_in_torch=kept, fallback=False)
    for call in calls:
        assert_close(fast(*on_device(call)), program(*call))
