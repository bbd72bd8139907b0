import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn

import trtcore
from support import agree, compile_unchecked, on_device, ranged, relative_error
from trtcore._base import _C
from trtcore._base.dtypes import raw_bytes

decomposed = torch.ops.quantized_decomposed


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2048, 512)
        self.body = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512))
        self.table = nn.Parameter(torch.randn(512, 512) / 20)

    def forward(self, ids):
        return self.body(self.embedding(ids)) @ self.table


def convolutional():
    layers = (
        nn.Conv2d(3, 256, 3),
        nn.ReLU(),
        nn.Conv2d(256, 512, 3),
        nn.BatchNorm2d(512),
        nn.Conv2d(512, 512, 3, groups=512),
    )
    return nn.Sequential(*layers).eval()


def quantized(report):
    return [each.module for each in report.operations if " with " in each.dtype]


@pytest.mark.parametrize(
    ("make", "x", "modules"),
    [
        (Language, torch.arange(16).view(2, 8), ["embedding", "body.0", "body.2", ""]),
        (convolutional, torch.randn(1, 3, 9, 9), ["2"]),
    ],
)
def test_int8_weights_take_a_third_of_the_room(make, x, modules):
    model = make()
    fast = trtcore.compile(model, x, quantize="int8_weights", fallback=False)
    wide = compile_unchecked(model, x, fallback=False)
    assert quantized(fast.report) == modules
    assert fast.report.engines[0].size_bytes < 0.35 * wide.report.engines[0].size_bytes
    assert 1e-3 < relative_error(fast(on_device(x)), model(x)) < 0.02


def test_each_channel_has_its_own_scale():
    model, x = nn.Linear(128, 64, bias=False), torch.randn(16, 128)
    model.weight.data *= torch.logspace(-6, 6, 64)[:, None]
    model.weight.data[3] = 0
    got, want = compile_unchecked(model, x, quantize="int8_weights")(on_device(x)).cpu(), model(x)
    assert ((got - want).norm(dim=0) <= 0.02 * want.norm(dim=0)).all()


@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("quantize", "bound"), [("int8_weights", 0.03), ("fp8", 0.1)])
def test_with_each_precision_and_a_range(precision, quantize, bound, tmp_path):
    model, ids = Language(), torch.randint(2048, (3, 5))
    spec = ranged((1, 1), (2, 4), (4, 8), example=ids)
    fast = trtcore.compile(model, spec, precision=precision, quantize=quantize)
    assert "body.0" in quantized(fast.report)
    assert 1e-3 < relative_error(fast(on_device(ids)), model(ids)) < bound
    trtcore.save(fast, tmp_path / "m.trtcore")
    assert torch.equal(trtcore.load(tmp_path / "m.trtcore")(on_device(ids)), fast(on_device(ids)))


@pytest.mark.parametrize(("quantize", "bound"), [("int8_weights", 0.02), ("fp8", 0.06)])
def test_a_half_model(quantize, bound):
    model, x = convolutional().half(), torch.randn(1, 3, 9, 9).half()
    fast = trtcore.compile(model, x, quantize=quantize)
    assert quantized(fast.report) == ["2"]
    assert relative_error(fast(on_device(x)), model(x)) < bound


def test_fp8_takes_its_scales_from_calibration():
    model, x = convolutional(), torch.randn(1, 3, 9, 9)
    blind = compile_unchecked(model, x, quantize="fp8")
    calibrated = trtcore.compile(model, x, quantize="fp8", calibration=[100 * x])
    assert relative_error(blind(on_device(100 * x)), model(100 * x)) > 0.3
    assert relative_error(calibrated(on_device(100 * x)), model(100 * x)) < 0.06


def test_a_sensitive_layer_is_left_out():
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), torch.randn(8, 64)
    # One huge column, for a feature that is always zero, takes all of each row's range.
    model[1].weight.data[0] = 0
    model[2].weight.data[:, 0] = 100
    fast = trtcore.compile(model, x, quantize="int8_weights")
    assert [each.module for each in fast.report.pins] == ["2"]
    assert quantized(fast.report) == ["0", "1", "3"]
    assert relative_error(fast(on_device(x)), model(x)) < 0.02


def test_float8_rounds_as_pytorch_does():
    values = torch.cat(
        [torch.tensor([448.0, -448, 0, 2**-10, 3 * 2**-10, 17, 19]), torch.randn(999) * torch.logspace(-4, 2, 999)]
    )
    core = _C.Graph()
    constant = core.add_constant("float32", [1, len(values)], raw_bytes(values))
    elements, scales = _C.quantize(core, constant, 0, "float8_e4m3fn", "float32")
    assert scales.view("float32").tolist() == [1]
    assert elements.tolist() == values.to(torch.float8_e4m3fn).view(torch.uint8).tolist()


@pytest.mark.parametrize(
    ("low", "high", "zero", "dtype"),
    [(-128, 127, 0, torch.int8), (0, 255, 131, torch.uint8), (-127, 127, -3, torch.int8)],
)
def test_models_with_their_own_quantize_nodes(low, high, zero, dtype):
    scales, zeros = torch.rand(6) / 50 + 0.01, torch.full((6,), zero)
    weight = decomposed.quantize_per_channel(torch.randn(6, 6), scales, zeros, 0, low, high, dtype)

    def model(x):
        stored = decomposed.quantize_per_tensor(x, 1 / 64, zero, low, high, dtype)
        restored = decomposed.dequantize_per_tensor(stored, 1 / 64, zero, low, high, dtype)
        by_channel = decomposed.quantize_per_channel(x, scales, zeros, 1, low, high, dtype)
        step, offset = torch.tensor(1 / 32), torch.tensor(zero)
        by_tensors = decomposed.quantize_per_tensor.tensor(x, step, offset, low, high, dtype)
        return (
            stored,
            restored @ decomposed.dequantize_per_channel(weight, scales, zeros, 0, low, high, dtype).t(),
            decomposed.dequantize_per_channel(by_channel, scales, zeros, 1, low, high, dtype),
            decomposed.dequantize_per_tensor.tensor(by_tensors, step, offset, low, high, dtype),
            torch.fake_quantize_per_tensor_affine(x, 1 / 64, zero, low, high),
            torch.fake_quantize_per_tensor_affine(x, step, offset.int(), low, high),
            torch.fake_quantize_per_channel_affine(x, scales, zeros.int(), 1, low, high),
        )

    agree(model, torch.randn(5, 6) * 2)
