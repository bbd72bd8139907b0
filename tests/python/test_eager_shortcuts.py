"""Engines follow the ways that eager PyTorch takes and that tracing does not show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from support import DEVICE, NAN, agree_over, assert_close, compile_unchecked, on_device, ranged

RESIZES = {
    1: ["nearest", "nearest-exact", "linear"],
    2: ["nearest", "nearest-exact", "bilinear", "bicubic"],
    3: ["nearest", "nearest-exact", "trilinear"],
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("axes", RESIZES)
def test_a_factor_that_keeps_or_just_doubles_a_size(axes, device):
    def resized(x):
        plain = [F.interpolate(x, scale_factor=f, mode=mode) for mode in RESIZES[axes] for f in (1.1, 2.2)]
        return plain + [
            F.interpolate(x, scale_factor=1.1, mode=each, antialias=True) for each in RESIZES[axes][2:] if axes == 2
        ]

    rest = [4] * (axes - 1)
    inputs = [randn(1, 2, length, *rest, device=device) for length in (4, 8, 20, 130)]
    spec = ranged((1, 2, 2, *rest), (1, 2, 20, *rest), (1, 2, 130, *rest), example=inputs[2])
    for example, calls in ((spec, inputs), (inputs[0], inputs[:1])):
        fast = compile_unchecked(resized, example)
        assert not fast.report.fallbacks
        for x in calls:
            assert_close(fast(x.to(DEVICE)), resized(x))


PADDINGS = [
    [[0, 0, 0, 0], [0, 0, 0, 0]],
    [[0, 0, 0, 1], [0, 0, 1, 1]],
    [[0, 0, 0, 0], [1, 1, 1, 1]],
    [[0, 1, 0, 0], [0, 0, 1, 1]],
    [[0, 0, 1], [0, 1, 1], [0, 0, 0]],
]


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize(
    "options", [{}, {"norm": nn.LayerNorm(8)}, {"mask_check": False}, {"enable_nested_tensor": False}], ids=str
)
def test_a_transformer_encoder_gives_zeros_for_padding(options):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, **options)
    if model.norm is not None:
        nn.init.normal_(model.norm.bias)
    paddings = [torch.tensor(each).bool() for each in PADDINGS]
    # Without nested tensors, PyTorch's own ways disagree on a sequence that is all padding.
    calls = [(randn(*x.shape, 8), None, x) for x in paddings if model.use_nested_tensor or not x.all(1).any()]
    if model.use_nested_tensor:
        calls[1][0][0, -1] = NAN
    specs = (
        ranged((2, 2, 8), (2, 4, 8), (3, 4, 8), names=["batch", "length", None]),
        None,
        ranged((2, 2), (2, 4), (3, 4), example=paddings[0], names=["batch", "length"]),
    )
    agree_over(model, specs, calls)


@pytest.mark.filterwarnings("ignore:.*nested")
@torch.no_grad()
def test_an_encoder_in_a_model_that_is_compiled_in_parts():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)

        def forward(self, x, padding):
            y = self.encoder(x, src_key_padding_mask=padding)
            return y if y.sum().item() > -1e9 else x

    model, x, padding = Branching().eval().to(DEVICE), *on_device((randn(2, 4, 8), torch.tensor(PADDINGS[1]).bool()))
    fast = compile_unchecked(model, (x, padding & False))
    assert fast.report.engines
    assert_close(fast(x, padding), model(x, padding))


class Quantizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.tensor([0.5, 0.125, 0.25]))
        self.register_buffer("zeros", torch.tensor([0, 3, -2], dtype=torch.int32))

    def forward(self, x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.25, 2, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, self.scales[1:2], self.zeros[1:2], quant_min=0, quant_max=15),
            torch.fake_quantize_per_channel_affine(x, self.scales, self.zeros, 1, -8, 7),
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", ["module", "traced", "scripted"])
def test_fake_quantisation_of_a_changing_shape(form):
    model, x = Quantizing(), randn(4, 3, 5) * 2
    given = {
        "module": lambda: model,
        "traced": lambda: torch.jit.trace(model, x),
        "scripted": lambda: torch.jit.script(model),
    }[form]()
    fast = compile_unchecked(given, ranged((1, 3, 5), (2, 3, 5), (4, 3, 5)))
    assert fast.report.engines and not fast.report.fallbacks
    assert_close(fast(*on_device([x])), model(x))
