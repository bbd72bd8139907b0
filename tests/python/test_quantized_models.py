"""Models that come quantised, by PyTorch's own operators, Model Optimizer or torchao, keep their types and scales."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from layer_support import Layers
from placement_support import Block
from support import agree, on_device, ranged, relative_error

decomposed = torch.ops.quantized_decomposed
pytestmark = pytest.mark.usefixtures("untimed_inference")
# Far below the error of quantising again, and above that of a few roundings that fall the other way.
SAME = 2e-3


def kinds(report):
    return [each.dtype.partition(" with ")[2] for each in report.operations if each.quantized]


def keeps(model, x, expected, bound=SAME):
    """Compiles with default options, and tries an input on which the model's own quantisers saturate too."""
    fast = trtcore.compile(model, x, fallback=False, cache=False)
    assert (len(fast.report.engines), kinds(fast.report)) == (1, expected)
    for each in x, 3 * torch.randn_like(x):
        assert relative_error(fast(on_device(each)), model(each)) < bound
    return fast


def two_layers():
    return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32)).eval()


def by_channel(weight, high=127):
    scales, zeros = weight.flatten(1).abs().amax(1) / high, torch.zeros(len(weight), dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -high - 1, high)


@pytest.mark.parametrize(
    ("low", "high", "zero", "dtype"),
    [(-128, 127, 0, torch.int8), (0, 255, 131, torch.uint8), (-127, 127, -3, torch.int8)],
)
def test_each_operator_gives_pytorchs_values(low, high, zero, dtype):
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


@pytest.mark.parametrize(("zero", "low", "high"), [(0, -128, 127), (0, 0, 255), (140, 0, 255), (-128, -128, 127)])
def test_fake_quantisation_with_any_zero_point(zero, low, high):
    layer = nn.Linear(64, 32)

    def model(x):
        rounded = torch.fake_quantize_per_tensor_affine(x, 0.02, zero, low, high)
        return F.linear(rounded.relu().flatten(1), by_channel(layer.weight), layer.bias)

    keeps(model, randn(8, 4, 16), ["int8 operands"], 1e-5)


def test_an_input_with_more_than_eight_bits_or_another_sum_stays_float():
    weight = by_channel(randn(32, 64))

    def model(x):
        fine, coarse = (torch.fake_quantize_per_tensor_affine(x, 0.01, 0, -high, high) for high in (500, 127))
        rounded = by_channel(weight)
        return F.linear(fine, rounded) + F.linear(coarse + 0.5, rounded) + F.linear(coarse * x, rounded + 0.001)

    keeps(model, randn(8, 64), ["int8 weights"], 1e-5)


def test_a_relu_that_leaves_the_range_of_the_integers():
    weight = torch.randint(-127, 128, (32, 64), dtype=torch.int8)
    agree(lambda x: F.linear((x.float() - 300).relu(), weight.float()), torch.randint(100, (8, 64), dtype=torch.int8))


def test_a_convolution_keeps_its_int8_weights_before_a_batch_norm():
    convolution, norm = nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16).eval()
    norm.weight.data.normal_()

    def model(x):
        rounded = torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127)
        return norm(F.conv2d(rounded, by_channel(convolution.weight), padding=1))

    keeps(model, randn(2, 16, 6, 6), ["int8 weights"], 1e-5)


@pytest.mark.parametrize(
    ("dtype", "high", "kind"), [(torch.int8, 127, "int8 operands"), (torch.float8_e4m3fn, 448, "float8 operands")]
)
def test_quantize_and_dequantize_pairs_over_a_range(dtype, high, kind):
    limits = -high, high, dtype
    weight = (randn(64, 32) * high / 5).clamp(-high, high).to(dtype)

    def model(x):
        rows = decomposed.dequantize_per_tensor(
            decomposed.quantize_per_tensor(x, 3 / high, 0, *limits), 3 / high, 0, *limits
        )
        return rows @ decomposed.dequantize_per_tensor(weight, 0.01, 0, *limits)

    fast, x = trtcore.compile(model, ranged((1, 64), (4, 64), (8, 64)), fallback=False), randn(5, 64) * 2
    assert kinds(fast.report) == [kind]
    assert relative_error(fast(on_device(x)), model(x)) < SAME


def test_float8_arithmetic_rounds_every_value_as_pytorch_does():
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().sort().values
    ties = (numbers[1:] + numbers[:-1]) / 2
    agree(lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).float() * 512, torch.cat([numbers, ties, ties * 1.001]))


def test_a_gpu_without_float8_gets_the_same_values_in_floats():
    weight = randn(32, 64).to(torch.float8_e4m3fn)
    assert not kinds(trtcore.explain(lambda x: F.linear(x, weight.float() * 0.1), randn(4, 64), target="8.6"))


def with_model_optimizer(model, name, x):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    return mtq.quantize(model.eval(), getattr(mtq, name), lambda each: each(x))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("INT8_DEFAULT_CFG", "int8 operands"),
        ("INT8_SMOOTHQUANT_CFG", "int8 operands"),
        ("FP8_DEFAULT_CFG", "float8 operands"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "int4 weights"),
    ],
)
def test_model_optimizer(name, kind):
    x = randn(8, 128)
    keeps(with_model_optimizer(two_layers(), name, x), x, [kind] * 2)


def test_model_optimizers_float8_convolution_and_half_attention():
    x = randn(2, 16, 8, 8)
    keeps(with_model_optimizer(nn.Sequential(nn.Conv2d(16, 16, 3)), "FP8_DEFAULT_CFG", x), x, ["float8 operands"])
    x = randn(2, 8, 64).half()
    keeps(with_model_optimizer(Block().half(), "INT8_DEFAULT_CFG", x), x, ["int8 operands"] * 6, 1e-2)


def with_torchao(model, config):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(model.eval(), config(ao))
    return model


TORCHAO = {
    "int8 weights": lambda ao: ao.Int8WeightOnlyConfig(),
    "int8 operands": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "float8 weights": lambda ao: ao.Float8WeightOnlyConfig(),
    "int4 weights": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}


@pytest.mark.parametrize("kind", TORCHAO)
def test_torchao(kind, tmp_path):
    x = randn(8, 128)
    fast = keeps(with_torchao(two_layers(), TORCHAO[kind]), x, [kind] * 2)
    trtcore.save(fast, tmp_path / "m.trtcore")
    assert torch.equal(trtcore.load(tmp_path / "m.trtcore")(on_device(x)), fast(on_device(x)))


@pytest.mark.parametrize("kind", ["int8 operands", "int4 weights"])
def test_torchao_in_bfloat16(kind):
    keeps(with_torchao(Block().bfloat16(), TORCHAO[kind]), randn(2, 16, 64).bfloat16(), [kind] * 6, 2e-2)


def test_torchaos_sums_of_integers_do_not_become_float16():
    model, x = with_torchao(two_layers(), TORCHAO["int8 operands"]), randn(8, 128)
    model[0].weight.qdata.fill_(127)
    fast = trtcore.compile(model, x.abs(), precision=torch.float16, verify=False)
    assert kinds(fast.report) == ["int8 operands"] * 2
    assert relative_error(fast(on_device(x.abs())), model(x.abs())) < 0.02


@pytest.mark.parametrize("vnni", [False, True])
@pytest.mark.parametrize("mapping", ["SYMMETRIC", "ASYMMETRIC"])
def test_torchaos_product_for_each_kind_of_cpu(vnni, mapping, monkeypatch):
    kernels = pytest.importorskip("torchao.kernel.intmm")
    monkeypatch.setattr(kernels, "_cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(kernels, "_cpu_is_vnni_supported", lambda: vnni)
    model = with_torchao(
        two_layers(), lambda ao: ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ao.MappingType[mapping])
    )
    fast = trtcore.compile(model, ranged((2, 128), (8, 128), (32, 128)), fallback=False)
    assert kinds(fast.report) == ["int8 operands"] * 2
    for x in randn(3, 128), randn(20, 128):
        # A negative peak is scaled to exactly -127.5, and a CPU and a GPU round that tie differently.
        x[:, 0] = x.abs().amax(1) * 1.1
        assert relative_error(fast(on_device(x)), model(x)) < SAME


@pytest.mark.skipif(torch.cuda.is_available() or torch.__version__ < "2.12", reason="there is no product of uint8")
@pytest.mark.parametrize(
    "finish",
    [
        lambda product, sums: product - sums * 128,
        lambda product, sums: product - sums * 127,
        lambda product, sums: product - sums * 128.0,
        lambda product, sums: product - sums.flip(1) * 128,
        lambda product, sums: product + sums * 128,
        lambda product, sums: sums * 128 - product,
        lambda product, sums: product.sub(sums * 128, alpha=2),
        lambda product, sums: (product - sums * 128) * product,
    ],
)
def test_a_product_of_shifted_integers_keeps_its_values(finish):
    def model(a, b):
        return finish(torch._int_mm((a.int() + 128).byte(), b), b.sum(0, keepdim=True, dtype=torch.int32))

    a, b = torch.randint(-128, 128, (2, 24, 24), dtype=torch.int8)
    torch.testing.assert_close(trtcore.compile(model, (a, b), verify=False)(a, b), model(a, b), rtol=0, atol=0)


def test_torchaos_weights_can_be_compared_but_not_updated():
    (model, other), x = (with_torchao(two_layers(), TORCHAO["int8 weights"]) for _ in range(2)), randn(8, 128)
    fast = trtcore.compile(model, x)
    assert trtcore.diagnose(fast, model, x) is None
    with pytest.raises(trtcore.InputError, match="weight' cannot take effect"):
        fast.update_weights(other.state_dict())


def test_a_scaled_product_of_float8_as_torchao_writes_it_on_a_gpu():
    weight, scales = (randn(32, 64) * 100).clamp(-448, 448).to(torch.float8_e4m3fn), torch.rand(1, 32) / 100

    def model(x):
        steps = x.abs().amax(1, keepdim=True).float() / 448
        rows = (x / steps).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(rows, weight.t(), steps, scales, out_dtype=torch.bfloat16)

    # Quotients of bfloat16 often lie midway between two elements, where the last bit of the step decides.
    weight, scales, x = on_device((weight, scales, randn(16, 64)))
    keeps(model, x, ["float8 operands"], 1e-2)


def test_the_engine_holds_the_models_own_elements():
    elements = torch.randint(-100, 100, (32, 64), dtype=torch.int8)
    scales = torch.rand(32, 1) + 0.1
    net = Layers(lambda x: F.linear(x, elements.float() * scales), randn(1, 64))
    stored = net.network.weights[net.only("dequantized_constant").attributes["weights"]]
    assert stored.view("int8").tolist() == elements.flatten().tolist()


@pytest.mark.parametrize(
    ("kind", "zero", "label"), [("uint8", 120, "int8"), ("int8", 0, "int8"), ("float8e4m3fn", 0, "float8")]
)
def test_onnx_pairs(kind, zero, label):
    import onnx

    text = """<ir_version: 10, opset_import: ["": 21]> g (float[8, 64] x) => (float[8, 32] y) <float s = {0.02}> {
        q = QuantizeLinear(x, s, zero) rows = DequantizeLinear(q, s, zero)
        weight = DequantizeLinear<axis=1>(elements, scales) y = MatMul(rows, weight) }"""
    model, x, scales = onnx.parser.parse_model(text), randn(8, 64), torch.rand(32) + 0.1
    dtype, elements = getattr(onnx.TensorProto, kind.upper()), torch.randint(-16, 17, (64, 32))
    model.graph.initializer.extend(
        [
            onnx.helper.make_tensor("zero", dtype, [], [zero]),
            onnx.helper.make_tensor(
                "elements", onnx.TensorProto.INT8 if zero else dtype, [64, 32], elements.flatten().tolist()
            ),
            onnx.numpy_helper.from_array(scales.numpy(), "scales"),
        ]
    )
    low = -zero if zero else -128
    steps = (
        (x / 0.02).to(torch.float8_e4m3fn).float() if label == "float8" else (x / 0.02).round().clamp(low, low + 255)
    )
    fast = trtcore.compile(model, fallback=False)
    assert kinds(fast.report) == [f"{label} operands"]
    assert relative_error(fast(on_device(x)), steps * 0.02 @ (elements * scales)) < SAME
