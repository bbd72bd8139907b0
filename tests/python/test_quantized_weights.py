"""The operator for a linear layer whose weights alone are int8 or int4, and its placement."""

import pytest
import torch
import transformers
from torch import nn

import trtcore
from placement_support import placing
from support import DEVICE, on_device, ranged, relative_error
from trtcore._base import _C
from trtcore._compiler import operator_times, placement, timing

pytestmark = pytest.mark.usefixtures("untimed_inference")
# One rounding of each weight, and one of the result.
BOUNDS = {torch.float16: 1e-3, torch.bfloat16: 8e-3}
linear = torch.ops.trtcore.linear_of_quantized_weights


def stored(elements, bits):
    return elements.to(torch.int8) if bits == 8 else (elements[:, ::2] & 15 | elements[:, 1::2] << 4).to(torch.uint8)


@pytest.mark.parametrize(("bits", "dtype"), [(4, torch.bfloat16), (4, torch.float16), (8, torch.bfloat16)])
@pytest.mark.parametrize(
    ("rows", "terms", "channels", "blocks", "has_bias"),
    [
        ((), 128, 1, 1, False),
        ((1, 1), 2048, 64, 32, True),
        ((3, 3), 1408, 37, 44, True),
        ((32,), 8832, 16, 1, False),
        ((33,), 384, 50, 3, True),
        ((0, 2), 128, 8, 2, False),
    ],
)
def test_the_product_is_that_of_the_scaled_elements(bits, dtype, rows, terms, channels, blocks, has_bias):
    with DEVICE:
        elements = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (channels, terms))
        x, scale = torch.randn(*rows, 2 * terms).to(dtype)[..., ::2], (torch.rand(channels, blocks) + 0.5) / 2**bits
        bias = torch.randn(channels).to(dtype) if has_bias else None
    got = linear(x, stored(elements, bits), scale, bias)
    weight = elements.double() * scale.repeat_interleave(terms // blocks, 1)
    want = x.double() @ weight.T + (bias if has_bias else 0)
    assert (got.dtype, got.shape) == (dtype, want.shape)
    largest = float(want.abs().max()) if want.numel() else 0
    torch.testing.assert_close(got.double(), want, rtol=0, atol=2 * BOUNDS[dtype] * max(largest, terms**0.5 / 4))


def test_rows_do_not_affect_each_other():
    x, weight = torch.ones(3, 128, device=DEVICE).half(), torch.ones(4, 128, dtype=torch.int8)
    x[1, 77] = torch.nan
    got = linear(x, weight, torch.ones(4, 1), None)
    assert got[1].isnan().all() and got[::2].tolist() == [[128] * 4] * 2


@pytest.mark.parametrize(("terms", "width", "scales"), [(64, 64, (8, 1)), (128, 64, (8, 1)), (128, 128, (8, 8))])
def test_the_operator_refuses_what_it_cannot_run(terms, width, scales):
    x, weight = torch.ones(2, terms, device=DEVICE).half(), torch.ones(8, width, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="does not take"):
        linear(x, weight, torch.ones(scales), None)


def perceptron():
    return nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 384), nn.SiLU(), nn.Linear(384, 128, bias=False)).half()


@pytest.mark.parametrize("quantize", ["int8_weights", "int4_weights"])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (1, 4, 40)], ids=["fixed", "range"])
def test_placed_layers_give_what_an_engine_gives(quantize, sizes, tmp_path):
    model, example = perceptron(), torch.randn(2, 4, 256).half()
    spec = ranged(*((2, size, 256) for size in sizes), example=example)
    whole = trtcore.compile(model, spec, quantize=quantize, fallback=False)
    with placing("quantized"):
        fast = trtcore.compile(model, spec, quantize=quantize)
    assert [each.kernel for each in fast.report.placements] == ["trtcore"] * 2
    trtcore.save(fast, tmp_path / "m.trtcore")
    loaded = trtcore.load(tmp_path / "m.trtcore")
    for x in (on_device(torch.randn(2, size, 256).half()) for size in sizes):
        assert relative_error(fast(x), whole(x)) < 3e-3 and torch.equal(loaded(x), fast(x))


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, pad_token_id=0, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).half().eval()


def test_a_generator_places_the_layers_that_gain_for_one_token(monkeypatch):
    def alone(heavy, builder, machine):
        for each in heavy:
            operator_times.engine_launcher(_C.trial(each.graph, each.candidate), builder)
        # Only the smallest layers are made to lose.
        return {x.candidate.key: placement.Timing(1, 1 if x.candidate.work <= 128 * 128 else 0.5) for x in heavy}

    monkeypatch.setattr(timing, "timed_gpu", lambda builder: "a GPU")
    monkeypatch.setattr(placement, "times_alone", alone)
    monkeypatch.setattr(placement, "_LEAST_WORK", 0)
    model, ids = llama(), torch.randint(1, 64, (2, 20), device=DEVICE)
    settings = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    whole, fast = (trtcore.compile_generator(model, 32, 2, quantize="int4_weights", tf32=x) for x in (False, True))
    assert not whole.report.placements
    assert [x.module.rpartition(".")[2] for x in fast.report.placements] == ["q_proj", "gate_proj", "down_proj"] * 2
    for prompt in ids, ids[:1, :1]:
        got, want = (each.generate(prompt, **settings).logits[0] for each in (fast, whole))
        assert relative_error(got, want) < 5e-3
