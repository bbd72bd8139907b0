"""Lower precision holds for values that the examples did not show."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn

import trtcore
from support import compile_unchecked, on_device, relative_error

LOWEST = torch.finfo(torch.float32).min

MASKINGS = {
    "filled": lambda x, hide: x.masked_fill(hide, LOWEST).view(3, 2, 4).softmax(-1).flatten(1),
    "filled with an integer": lambda x, hide: x.masked_fill(hide, 1 - 2**32).clone().softmax(-1),
    "chosen": lambda x, hide: torch.where(hide, torch.full_like(x, -1e9), x).mT.softmax(0).mT,
    "multiplied": lambda x, hide: (x + hide.float() * LOWEST).mT.softmax(0).mT,
    "multiplied as integers": lambda x, hide: (x + hide.long() * -(10**10)).mT.softmax(0).mT,
    "added twice": lambda x, hide: ((x + hide * -6e4) + hide * -6e4).tanh(),
    "clamped": lambda x, hide: (x + hide * -1e30).clamp(min=-1e20).mT.softmax(0).mT,
    "looked up": lambda x, hide: (x + torch.tensor([0, -1e10], device=x.device)[hide.long()]).mT.softmax(0).mT,
    "pooled": lambda x, hide: x.masked_fill(hide, -1e9).amax(-1, keepdim=True) + x,
}


@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_a_large_constant_on_a_path_that_the_example_does_not_take(masking):
    def model(x, hide, weight):
        return masking(x @ weight, hide).mm(weight)

    x, weight, hide = randn(3, 8), randn(8, 8) / 3, torch.arange(8) >= torch.tensor([[8], [3], [0]])
    fast = compile_unchecked(model, (x, hide & False, weight), precision=torch.float16)
    for got, want in zip(fast(*on_device((x, hide, weight))), model(x, hide, weight), strict=True):
        assert relative_error(got, want) < 5e-3
    products = [each.dtype for each in fast.report.operations if each.op in ("aten.matmul", "aten.mm")]
    assert products == ["float16", "float32" if masking is MASKINGS["pooled"] else "float16"]


def test_bfloat16_ends_below_the_lowest_float():
    def model(x, hide):
        return MASKINGS["filled"](x @ x.mT @ x, hide)

    x, hide = randn(3, 8) / 3, torch.ones(3, 8).bool()
    fast = compile_unchecked(model, (x, ~hide), precision=torch.bfloat16)
    assert relative_error(fast(*on_device((x, hide))), model(x, hide)) < 1e-2


HARMLESS = {
    "limits": lambda x: x.clamp(-1e9, 1e9),
    "infinities replaced": torch.nan_to_num,
    "a divisor": lambda x: x * 1e3 / 1e5,
    "places": lambda x: x.gather(1, x.masked_fill(x > 9, -1e9).argsort(1)),
    "clamped again": lambda x: x.masked_fill(x > 9, -1e9).clamp(-5, 5),
}


@pytest.mark.parametrize("between", HARMLESS.values(), ids=HARMLESS)
def test_a_large_constant_that_cannot_arrive_pins_no_product(between):
    report = trtcore.explain(lambda x, w: between(x @ w).mm(w), (randn(3, 8), randn(8, 8) / 3), precision=torch.float16)
    assert [each.dtype for each in report.operations if each.op in ("aten.matmul", "aten.mm")] == ["float16"] * 2


@pytest.mark.parametrize("hidden", [LOWEST, -1e5, -torch.inf])
def test_an_additive_mask_that_is_an_input(hidden):
    def model(q, mask):
        by_hand = (q @ q.mT + mask.clamp(min=LOWEST)).softmax(-1)
        return by_hand, F.scaled_dot_product_attention(q, q.sin(), q.cos(), mask)

    q, mask = randn(3, 2, 6, 16) / 2, torch.zeros(3, 1, 1, 6)
    fast = compile_unchecked(model, (q, mask), precision=torch.float16)
    mask[1, ..., 3:] = mask[2] = hidden
    for got, want in zip(fast(*on_device((q, mask))), model(q, mask), strict=True):
        assert relative_error(got, want) < 5e-3


@torch.no_grad()
def test_deberta_with_padding_that_the_example_lacks():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.DebertaV2Config(vocab_size=64, relative_attention=True, pos_att_type=["p2c", "c2p"], **sizes)
    model, ids, seen = transformers.DebertaV2Model(config).eval(), torch.randint(64, (2, 7)), torch.ones(2, 7).long()
    fast = compile_unchecked(model, (ids, seen), precision=torch.float16)
    seen[1, 4:] = 0
    assert relative_error(fast(*on_device((ids, seen)))[0], model(ids, seen)[0]) < 5e-3
    assert {each.dtype for each in fast.report.operations if each.op == "aten.linear"} == {"float16"}


def test_calibration_names_a_call_that_the_model_refuses():
    with pytest.raises(trtcore.InputError, match="the model itself fails"):
        trtcore.explain(nn.Embedding(4, 2), torch.tensor([1]), precision=torch.float16, calibration=[torch.tensor([9])])
