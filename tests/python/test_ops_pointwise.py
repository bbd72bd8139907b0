"""Element-wise operators at the values and dtypes where TensorRT's meaning differs from PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from op_support import FLOATS, INTEGERS, agree_on_each, extremes, pairs
from support import INF, NAN, agree

FUNCTIONS = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isinf isnan log
    log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt square tanh trunc"""
COMPARISONS = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge, torch.logical_and, torch.logical_xor]
CHOICES = [torch.minimum, torch.maximum, torch.fmin, torch.fmax]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
def test_functions_of_extremes(dtype):
    x = extremes(dtype) if dtype.is_floating_point else torch.arange(-3, 9, dtype=dtype)
    agree_on_each([getattr(torch, name) for name in FUNCTIONS.split()], x)


def test_small_results_keep_their_digits():
    small = tensor([1e-10, -1e-6, 1e-3, -0.2, 0.24, 0.26])
    agree(lambda x, y: (x.log1p() / x, x.expm1() / x, y.erfc().log()), small, tensor([0.5, 1.4, 1.6, 3.0, 8.0]))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_activations_of_large_values_and_nan(dtype):
    cases = [
        lambda x: F.relu6(x),
        lambda x: F.hardtanh(x, -2, 0.25),
        lambda x: F.hardsigmoid(x),
        lambda x: F.hardswish(x),
        lambda x: F.leaky_relu(x, 3.0),
        lambda x: F.elu(x, 0.5),
        lambda x: F.celu(x, 2.0),
        lambda x: F.selu(x),
        lambda x: F.gelu(x),
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.silu(x),
        lambda x: F.mish(x),
        lambda x: F.softplus(x),
        lambda x: F.softplus(x, 0.5, 1),
        lambda x: F.logsigmoid(x),
        lambda x: F.threshold(x, 0.5, -4),
        lambda x: F.prelu(x, x[3:4]),
        lambda x: x.clamp(min=0),
        lambda x: x.clamp(2, -2),
        lambda x: x.clamp(x.flip(0), x.roll(1)),
        lambda x: x.nan_to_num(4),
        lambda x: x.round(decimals=1),
        lambda x: x.round(decimals=-1),
    ]
    agree_on_each(cases, tensor([NAN, 0, 1, -1, 0.5, -0.5, 2.5, -3, 7.25, -20, 100, -100, 600], dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_pairs_of_extreme_floats(dtype):
    cases = [
        lambda a, b: (a + b, a - b, a * b, a / b),
        lambda a, b: (a * 0, a - a, a / a, a != a, a % 2, a % -0.75, 5 % a),
        lambda a, b: torch.add(a, b, alpha=2),
        lambda a, b: torch.rsub(a, b, alpha=0.5),
        lambda a, b: torch.atan2(a, b),
        lambda a, b: torch.hypot(a, b),
        lambda a, b: torch.copysign(a, b),
        lambda a, b: torch.logaddexp(a, b),
        lambda a, b: torch.fmod(a, b),
        lambda a, b: torch.remainder(a, b),
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: torch.where(a > 0, a, b),
        lambda a, b: (a**2, a**3, a**0, a**-1, a**-2, 2**a),
        lambda a, b: a.abs() ** 1.5,
    ]
    if dtype == torch.float32:
        cases += [torch.floor_divide, torch.pow]
    agree_on_each(cases + COMPARISONS + CHOICES, *pairs(dtype))


def test_remainders_of_large_quotients():
    agree(
        lambda a, b: (a % b, a.fmod(b), a // 0.1), tensor([1e9, -123456.79, 1.0, 6.0]), tensor([[3.0], [-0.7], [0.1]])
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_pairs_of_extreme_integers(dtype):
    def nonzero(b):
        return b.masked_fill(b == 0, 3)

    cases = [
        lambda a, b: (a + b, a - b, a * b, -a, a.abs(), a.sign()),
        lambda a, b: (a // nonzero(b), a % nonzero(b), a.fmod(nonzero(b))),
        lambda a, b: a.div(nonzero(b), rounding_mode="trunc"),
        lambda a, b: a / b,
        lambda a, b: (a & b, a | b, a ^ b, ~a),
        lambda a, b: (a & 15, a & 1, a & 0, a & 90, 3 | a, a ^ 127),
        lambda a, b: (a << b, a >> b),
        lambda a, b: (a << 3, a >> 3, 1 << a),
        lambda a, b: (a**3, a**0),
        lambda a, b: a.clamp(1, 100),
        lambda a, b: torch.where(b > 0, torch.ones_like(b), torch.ones_like(b)),
        lambda a, b: (a + b > a, (a * 2).float()),
        lambda a, b: (a < 300, a == -1, a > 2.5),
        lambda a, b: [a.to(each) for each in (*INTEGERS, torch.bool, torch.float32)],
    ]
    agree_on_each(cases + COMPARISONS + CHOICES, *pairs(dtype))


def test_integer_powers_are_exact():
    base, exponent = tensor([[3], [-7], [2], [1], [-1], [0]]), tensor([0, 1, 2, 19, 39, 64, 1001, -1, -2])
    agree(lambda a, b: (a.int() ** b.int(), a**39), base, exponent)


def test_pairs_of_booleans():
    cases = [
        lambda a, b: (a & b, a | b, a ^ b, ~a, a & True, False | a),
        lambda a, b: (a & False, a | True, a ^ True, torch.where(a, False, False), torch.where(a, True, True)),
        lambda a, b: (a + b, a * b, a + 1, a * 0.5, a / b),
        lambda a, b: torch.where(a, b, ~b),
        lambda a, b: a.masked_fill(a, False),
        lambda a, b: [a.to(each) for each in (*INTEGERS, *FLOATS)],
    ]
    agree_on_each(cases + COMPARISONS + CHOICES, *pairs(torch.bool))


def test_promotion():
    cases = [
        lambda h, b, i, u, s: (i * 0.1, 0.1 - i, i / 3, i**0.5, 2.0**i, i.clamp(0.5, 2.5)),
        lambda h, b, i, u, s: (h + b, h * i, b - u, u + i, u * s, torch.maximum(h, i)),
        lambda h, b, i, u, s: (h * s, s - b, torch.where(i > 1, s, h)),
        lambda h, b, i, u, s: (i + s.long(), u + s.long(), i == s, u > h),
        lambda h, b, i, u, s: torch.cat([i, u, h]),
        lambda h, b, i, u, s: torch.stack([h, b]),
        lambda h, b, i, u, s: (torch.where(i > 1, 1, 0.5), torch.where(i > 1, u, 7)),
        lambda h, b, i, u, s: (torch.full_like(i, 2.7), torch.ones_like(h, dtype=torch.bool), i.new_full((2,), True)),
        lambda h, b, i, u, s: (h * 1e-3 * 1e5, h / 1e5),
        lambda h, b, i, u, s: i.long() + 2**53 + 1,
        lambda h, b, i, u, s: ((-h).int(), (h * 9).abs().to(torch.uint8), h.bool()),
        lambda h, b, i, u, s: h.masked_fill(i > 1, -INF),
    ]
    inputs = randn(4).half(), randn(4).bfloat16(), torch.arange(4).int(), tensor([0, 1, 200, 255]).byte(), tensor(2.5)
    agree_on_each(cases, *inputs)


def test_an_image_of_bytes():
    cases = [
        lambda x: (x.permute(2, 0, 1) / 255 - 0.5) / 0.25,
        lambda x: (x.flip(-1)[1:], 255 - x, x + x),
        lambda x: (x.float() * 1.5).clamp(0, 255).round().byte(),
        lambda x: (x.sum(), x.amax((0, 1)), x.argmin(-1)),
    ]
    agree_on_each(cases, torch.randint(0, 256, (4, 5, 3), dtype=torch.uint8))


def test_the_bytes_of_integers_as_other_integers():
    cases = [
        lambda x: [x.view(each) for each in INTEGERS],
        lambda x: [x.int().view(each) for each in INTEGERS],
        lambda x: [x.byte().view(each) for each in INTEGERS],
        lambda x: (x > 0).view(torch.uint8),
    ]
    agree_on_each(cases, torch.randint(-(2**63), 2**63 - 1, (2, 8)))


def test_the_bytes_of_floats_are_read_in_pytorch():
    fast = agree(lambda x: (x.t() * 2).contiguous().view(torch.int32) >> 23, randn(3, 4), whole=False)
    assert "cannot reinterpret float32 as int32" in fast.report.fallbacks[0].reason
