"""What TensorRT-RTX fuses into one kernel, as its builder's log tells with no GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from layer_support import Layers
from support import ranged

FIXED = randn(2, 64, 128).half()
CHANGING = ranged((1, 16, 128), (2, 64, 128), (4, 128, 128), dtype=torch.float16)
EITHER = pytest.mark.parametrize("x", [FIXED, CHANGING], ids=["fixed", "changing"])


def holding(name, kernels):
    return [kernel for kernel in kernels if name in kernel]


class SelfAttention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.projections, self.options = nn.ModuleList(nn.Linear(128, 128) for _ in range(3)), options

    def forward(self, x):
        heads = [each(x).view(*x.shape[:2], 2, 64).transpose(1, 2) for each in self.projections]
        return F.scaled_dot_product_attention(*heads, **self.options)


@EITHER
@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
def test_self_attention_is_one_product_one_move_and_one_kernel(causal, x):
    product, move, attention, _copy_out = Layers(SelfAttention(is_causal=causal).half(), x).kernels()
    assert "matmul" in product and "permute" in move and "attention" in attention


def test_bfloat16_attention_is_one_kernel():
    *kernels, _copy_out = Layers(SelfAttention().bfloat16(), FIXED.bfloat16()).kernels()
    assert len(kernels) == 3 and len(holding("matmul", kernels)) == 1


def test_attention_written_by_hand_is_one_kernel():
    heads = ranged((2, 4, 2, 16), (2, 4, 24, 16), (4, 4, 64, 16), dtype=torch.half, names=["b", None, "n", None])
    kernels = Layers(lambda q, k, v: (q @ k.mT * 0.25).softmax(-1) @ v, heads, heads, heads).kernels()
    assert [each.count("matmul") for each in holding("softmax", kernels)] == [2]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_a_convolution_with_its_norm_and_activation_is_one_kernel(activation):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), activation(), nn.Conv2d(32, 32, 3)).half()
    _copy_in, first, second, _copy_out = Layers(model, randn(2, 32, 16, 16).half()).kernels()
    assert "convolution" in first and "convolution" in second


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_product_with_its_bias_and_gelu_is_one_kernel(approximate):
    product, _copy_out = Layers(nn.Sequential(nn.Linear(128, 256), nn.GELU(approximate)).half(), FIXED).kernels()
    assert {"matmul", "SUM", "TANH" if approximate == "none" else "GELU_TANH"} <= {*product}


def feed_forward():
    return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))


def test_gelu_stays_out_of_a_product_of_changing_shape_after_a_norm():
    """If they were fused, a kernel would be compiled at every new size."""
    first, _ = holding("matmul", Layers(feed_forward().half(), CHANGING).kernels())
    assert {*first} == {"cast", "matmul"}


@EITHER
def test_summing_float16_in_float32_adds_no_kernel(x):
    """Products of bfloat16 are written with no casts."""
    other = FIXED.bfloat16() if x is FIXED else ranged((1, 16, 128), (2, 64, 128), (4, 128, 128), dtype=torch.bfloat16)
    assert len(Layers(feed_forward().half(), x).kernels()) == len(Layers(feed_forward().bfloat16(), other).kernels())


def test_a_transposition_does_not_part_a_product_from_its_activation():
    linear = nn.Linear(128, 256).half().requires_grad_(False)
    (product,) = holding("matmul", Layers(lambda x: linear(x).transpose(0, 1).relu(), FIXED).kernels())
    assert "RELU" in product


def test_a_result_is_written_where_it_is_computed():
    assert len(Layers(nn.Linear(128, 256).half(), FIXED[:1]).kernels()) == 1


def test_a_group_norm_and_its_activation_are_one_kernel():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3)).half()
    (activation,) = holding("SIGMOID", Layers(model, randn(2, 64, 16, 16).half()).kernels())
    assert "group_normalization" in activation


def test_a_norm_of_pixels_between_convolutions_is_one_kernel():
    first, second = (nn.Conv2d(32, 32, 3).half() for _ in range(2))

    def model(x):
        return second(F.layer_norm(first(x).movedim(1, -1), [32]).movedim(-1, 1))

    assert len(holding("normalization", Layers(model, randn(2, 32, 16, 16).half()).kernels())) == 1


def test_the_vectors_of_a_modulated_norm_are_not_all_cut_in_its_kernel():
    modulations, linear = [nn.Linear(128, 6 * 256).half() for _ in range(2)], nn.Linear(256, 256).half()

    def model(x, step):
        for vectors in (each(step)[:, None].chunk(6, -1) for each in modulations):
            for shift, scale, gate in vectors[:3], vectors[3:]:
                x = x + gate * linear(F.layer_norm(x, [256]) * (1 + scale) + shift)
        return x

    kernels = Layers(model, randn(1, 256, 256).half(), randn(1, 128).half()).kernels()
    assert max(each.count("slice") for each in holding("normalization", kernels)) <= 2
