"""Fast forms, by the layers that they emit. test_fast_forms.py has those whose results need checking too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from layer_support import Layers
from support import ranged

STEMS = {
    "rows of a wide window": (nn.Conv2d(3, 8, 7, 2, 3), torch.float16, 32, [7, 1]),
    "patches": (nn.Conv2d(3, 8, 4, 4), torch.float16, 48, [1, 1]),
    "patches of bfloat16": (nn.Conv2d(3, 8, 4, 4), torch.bfloat16, 48, [1, 1]),
    "not a narrow window": (nn.Conv2d(3, 8, 3), torch.float16, 3, [3, 3]),
    "not float32": (nn.Conv2d(3, 8, 7, 2, 3), torch.float32, 3, [7, 7]),
}


@pytest.mark.parametrize(("stem", "dtype", "channels", "window"), STEMS.values(), ids=STEMS)
def test_an_image_s_first_convolution_has_its_window_in_the_channels(stem, dtype, channels, window):
    (layer,) = Layers(stem.to(dtype), randn(1, 3, 16, 16).to(dtype)).in_tensorrt("Convolution")
    assert (layer.get_input(0).shape[1], list(layer.kernel_size_nd)) == (channels, window)


def test_a_batch_norm_is_folded_into_its_convolution():
    net = Layers(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), randn(1, 8, 4, 4))
    assert net.readers(net.only("convolution")) == ["RELU"]


def test_a_constant_kernel_reaches_tensorrt_as_weights():
    assert [each.num_inputs for each in Layers(nn.Conv2d(8, 8, 3), randn(1, 8, 4, 4)).in_tensorrt("Convolution")] == [1]


@pytest.mark.parametrize(
    ("dtype", "function"), [(torch.float16, "TANH"), (torch.bfloat16, "TANH"), (torch.float32, "GELU_ERF")], ids=str
)
def test_gelu_of_a_half_type_is_a_fitted_tanh(dtype, function):
    assert {"TANH", "GELU_ERF"} & {*Layers(F.gelu, randn(4).to(dtype)).names} == {function}


def test_half_arithmetic_with_exact_operands_has_no_casts():
    assert "cast" not in Layers(lambda x: x * 0.5 + x, randn(4).half()).names


def test_an_exact_scale_of_attention_has_no_casts():
    assert "cast" not in Layers(lambda x: F.scaled_dot_product_attention(x, x, x), randn(1, 2, 4, 16).half()).names


def test_causal_attention_is_a_flag_and_bfloat16_keeps_its_groups():
    query, key = randn(1, 4, 5, 16).bfloat16(), randn(1, 2, 5, 16).bfloat16()
    net = Layers(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True), query, key)
    assert net.only("attention").attributes["causal"] and net.sources(net.only("attention"))[1:] == ["input"] * 2


def test_float16_operands_of_changing_shape_state_their_sizes():
    """TensorRT then knows which sizes are equal, and fuses as it does for fixed ones."""
    heads = ranged((1, 2, 4, 16), (2, 2, 4, 16), (4, 2, 4, 16), dtype=torch.half, names=["b", None, None, None])
    net = Layers(lambda q, k: (F.scaled_dot_product_attention(q, k, k), q @ k.mT), heads, heads)
    assert net.sources(net.only("attention")) == ["reshape"] * 3
    assert [net.sources(net.source(net.only("matmul"), side)) for side in (0, 1)] == [["reshape"]] * 2


def test_a_layer_norm_is_one_layer():
    net = Layers(nn.LayerNorm(8), randn(2, 8))
    assert net.sources(net.only("normalization")) == ["input", "constant", "constant"]


def test_max_pooling_after_a_relu_needs_no_second_one():
    assert Layers(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), randn(1, 2, 4, 4)).names.count("RELU") == 1


def test_a_bound_that_is_a_number_needs_no_check_for_nan():
    assert Layers(lambda x: x.clamp(min=1), randn(3)).names.count("ISNAN") == 1


def test_a_recurrent_network_multiplies_all_its_inputs_before_the_loop():
    names = Layers(nn.GRU(4, 5), randn(6, 3, 4)).names
    assert [each for each in names if each in ("matmul", "loop")] == ["matmul", "loop", "matmul"]


BEFORE_TRANSPOSITION = {
    "a norm": lambda x, w: F.layer_norm(x.transpose(0, 1), [8]),
    "a product": lambda x, w: x.transpose(0, 1) @ w,
    "a pointwise layer after a product": lambda x, w: (x @ w).transpose(0, 1).relu(),
    "nothing": lambda x, w: x.transpose(0, 1),
}


@pytest.mark.parametrize("work", BEFORE_TRANSPOSITION.values(), ids=BEFORE_TRANSPOSITION)
def test_transpositions_cancel_around(work):
    assert "permute" not in Layers(lambda x, w: work(x, w).transpose(0, 1) + 1, randn(3, 5, 8), randn(8, 8)).names


def test_a_reshape_and_its_inverse_cancel():
    assert "reshape" not in Layers(lambda x: x.flatten().view(2, 3).relu(), randn(2, 3)).names


def test_checks_of_one_shape_share_a_reduction():
    table = randn(9, 4)
    net = Layers(lambda ids: [F.embedding(each, table) for each in ids.unbind(1)], torch.ones(8, 5).long())
    assert net.names.count("MAX") == 1
