"""Rotary embeddings in float64 or complex numbers stay in one engine, and other such work keeps its precision."""

import pytest
import torch
from torch import nn, randn

import trtcore
from support import DEVICE, INF, NAN, agree, agree_over, compile_unchecked, ranged

RATES = 1e4 ** -(torch.arange(4, dtype=torch.float64) / 4)
TABLE = torch.polar(torch.ones(9, 4, dtype=torch.float64), torch.outer(torch.arange(9), RATES))


def as_pairs(x):
    return torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))


def rotated(x, turns):
    return torch.view_as_real(as_pairs(x) * turns).flatten(-2)


def real_table(x, ids):
    angles = torch.outer(ids.float(), RATES)
    cos, sin = (each.repeat_interleave(2, dim=1).float() for each in (angles.cos(), angles.sin()))
    return x * cos + x.flip(-1) * sin


def matrices(x, ids):
    angles = torch.einsum("n,d->nd", ids.double(), RATES)
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).view(-1, 4, 2, 2).float()
    return (table * x.view(-1, 4, 1, 2)).sum(-1).flatten(1)


def counted(x, ids):
    angles = torch.arange(x.shape[0], dtype=torch.float64)[:, None] / (1 / RATES)
    return x * torch.cat([angles, -angles], -1).sin().type_as(x)


def polar_of(dtype):
    def embed(x, ids):
        angles = torch.outer(ids, RATES.to(dtype))
        return rotated(x, torch.polar(torch.ones_like(angles), angles)).type_as(x)

    return embed


EMBEDDINGS = {
    "a float64 table": real_table,
    "rotation matrices": matrices,
    "counted positions": counted,
    "a slice of a complex table": lambda x, ids: rotated(x, TABLE.cfloat()[: x.shape[0]]),
    "a lookup in a complex128 table": lambda x, ids: rotated(x.double(), TABLE[ids]).float(),
    "pieces of a table": lambda x, ids: rotated(x, torch.cat(TABLE.cfloat()[ids].split([1, 3], 1)[::-1], 1).conj()),
    "polar": polar_of(torch.float32),
    "polar in float64": polar_of(torch.float64),
    "an exponential": lambda x, ids: rotated(x, torch.exp(1j * ids[:, None] * RATES.float())),
    "sums": lambda x, ids: x * (torch.complex(x, -x) * (2 - 1j) + x - as_pairs(x).repeat(1, 2)).imag,
}


class Block(nn.Module):
    def __init__(self, embed):
        super().__init__()
        self.before, self.after, self.embed = nn.Linear(8, 8), nn.Linear(8, 8), embed

    def forward(self, x, ids):
        return self.after(self.embed(self.before(x), ids + 1))


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_rotary_embedding_stays_in_the_engine(name):
    specs = [ranged((2, 8), (5, 8), (8, 8)), ranged((2,), (5,), (8,), example=torch.arange(5))]
    calls = [(randn(count, 8), torch.randperm(count)) for count in (2, 8)]
    assert len(agree_over(Block(EMBEDDINGS[name]), specs, calls, verify=True).report.engines) == 1


@pytest.mark.parametrize("precision", [None, torch.float16])
@pytest.mark.parametrize(
    "positions",
    [
        torch.tensor([0, 1, -3, 4095, 100_003, 2**24 + 1, -(2**28) - 1]),
        torch.tensor([0.3, -1e-9, 4095.7, -65537.25, 3e7, NAN, INF]),
        torch.tensor([0.3, -7.5, 4096, 60000], dtype=torch.float16),
    ],
)
def test_large_angles_keep_the_accuracy_of_float64(positions, precision):
    rates = torch.cat([RATES, torch.tensor([-0.7, torch.pi, 2.5], dtype=torch.float64)])

    def table(x):
        angles = x[:, None] * rates
        return torch.stack([angles.cos(), angles.sin()]).float()

    fast = compile_unchecked(table, torch.ones_like(positions), precision=precision)
    assert not fast.report.fallbacks
    torch.testing.assert_close(fast(positions.to(DEVICE)).cpu(), table(positions), rtol=0, atol=1e-6, equal_nan=True)


def test_a_complex_input_is_taken_apart_before_the_one_engine():
    model, x = Block(lambda x, turns: x), randn(9, 8)
    fast = agree(lambda x, turns: model.after(rotated(model.before(x), turns)), x, TABLE.cfloat(), whole=False)
    assert len(fast.report.engines) == 1
    turns = TABLE.cfloat().to(DEVICE)
    assert torch.equal(fast(x.to(DEVICE), turns.conj()), fast(x.to(DEVICE), turns.conj_physical()))


def test_new_weights_reach_a_narrowed_table():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", RATES.clone())

        def forward(self, x):
            return (x[:, None] * self.rates).sin().float()

    model, x = Model(), randn(3) * 1000
    fast = agree(model, x)
    model.rates.mul_(0.37)
    fast.update_weights(model.state_dict())
    torch.testing.assert_close(fast(x.to(DEVICE)).cpu(), model(x), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: ((x.double() + 1e9) - 1e9).float(),
        lambda x: (x.double() * 1e300 * 1e-300).float(),
        lambda x: (x.double() * 1e6 + 0.5).sin().float(),
        lambda x: (x.double() * 1e6).float(),
        lambda x: (x.double() * 1e6).sin(),
        lambda x: (x.double() * (x * 1e6).double()).sin().float(),
        lambda x: torch.view_as_real(as_pairs(x).cdouble() * 1e30 * 1e30 * 1e-60).float(),
        lambda x: torch.view_as_real(as_pairs(x).cdouble() + 1e9 - 1e9).float(),
    ],
)
def test_other_wide_work_keeps_its_precision_in_pytorch(model):
    agree(model, randn(3, 8), whole=False)


def test_run_in_torch_keeps_a_complex_operator_whole():
    report = trtcore.explain(Block(polar_of(torch.float32)), (randn(5, 8), torch.arange(5)), run_in_torch="aten.polar")
    assert "aten.polar" in [each.op for each in report.fallbacks]
