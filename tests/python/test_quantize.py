"""The option `quantize`."""

import pytest
import torch
from torch import nn

import trtcore
from layer_support import Layers
from placement_support import Block
from support import INF, NAN, compile_unchecked, on_device, ranged, relative_error

pytestmark = pytest.mark.usefixtures("quantized_whatever_it_costs")
BOTH_SIDES = pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.03), ("fp8", 0.07)])


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4096, 512)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("quantize", ["int8_weights", "int8"])
def test_each_channel_has_its_own_scale(quantize, dtype):
    model, x = nn.Linear(128, 64, bias=False).to(dtype), torch.randn(16, 128).to(dtype)
    model.weight.data *= torch.logspace(-6, 6, 64)[:, None]
    model.weight.data[3] = 0
    got, want = compile_unchecked(model, x, quantize=quantize)(on_device(x)).cpu(), model(x)
    assert ((got - want).norm(dim=0) <= 0.02 * want.norm(dim=0)).all()


@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("quantize", "bound"), [("int8_weights", 0.03), ("int4_weights", 0.2), ("int8", 0.04), ("fp8", 0.1)]
)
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


def two_layers():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))


@pytest.mark.parametrize("rows", [1, 200])
def test_each_block_of_int4_has_its_own_scale(rows):
    model, x = nn.Linear(1024, 1024, bias=False), torch.randn(rows, 1024)
    loudness = torch.logspace(-3, 3, 16).repeat_interleave(64)
    model.weight.data *= loudness
    fast = compile_unchecked(model, x, quantize="int4_weights", precision=torch.bfloat16)
    assert [each.dtype for each in fast.report.operations] == ["bfloat16 with int4 weights"]
    assert fast.report.engines[0].size_bytes < 0.25 * model.weight.nbytes
    assert 0.01 < relative_error(fast(on_device(x / loudness)), model(x / loudness)) < 0.08


@BOTH_SIDES
@pytest.mark.parametrize("example", [torch.zeros, torch.randn])
def test_rows_far_from_the_example_are_as_exact(quantize, bound, example):
    model, x = two_layers(), torch.randn(5, 64) * torch.tensor([1e-4, 1, 10, 1e4, 0])[:, None]
    fast = trtcore.compile(model, example(5, 64), quantize=quantize)
    assert quantized(fast.report) == ["0", "2"]
    assert max(map(relative_error, fast(on_device(x)), model(x))) < bound


def test_float8_images_far_from_the_example_are_as_exact():
    model, x = convolutional(), torch.randn(2, 3, 9, 9) * torch.tensor([1, 100]).view(2, 1, 1, 1)
    fast = trtcore.compile(model, ranged((1, 3, 8, 8), (2, 3, 8, 8), (2, 3, 12, 12)), quantize="fp8")
    assert quantized(fast.report) == ["2"]
    assert max(map(relative_error, fast(on_device(x)), model(x))) < 0.06


@pytest.mark.parametrize("quantize", ["int8", "fp8", "int8_weights", "int4_weights"])
def test_sums_overflow_float16_no_sooner_than_the_results(quantize):
    model, x = nn.Linear(1024, 64, bias=False).half(), torch.full((4, 1024), 5000).half()
    model.weight.data.fill_(0.01)
    assert relative_error(compile_unchecked(model, x, quantize=quantize)(on_device(x)), model(x)) < 0.01


@BOTH_SIDES
def test_nan_and_infinity_stay_in_their_rows(quantize, bound):
    model, x = nn.Linear(64, 64), torch.randn(3, 64)
    fast = compile_unchecked(model, x, quantize=quantize)
    x[0, 5], x[1, 9] = NAN, INF
    got = fast(on_device(x))
    assert not got[:2].isfinite().any() and relative_error(got[2], model(x)[2]) < bound


@pytest.mark.parametrize(("quantize", "gain"), [("int8", 3), ("int4_weights", 2)])
def test_outliers_that_calibration_shows_are_moved_into_the_weights(quantize, gain):
    model, loudness = nn.Linear(256, 64, bias=False), torch.ones(256).index_fill(0, torch.tensor([3, 70]), 200)
    model.weight.data /= loudness if quantize == "int8" else loudness.clamp(max=10)
    seen, x = torch.randn(2, 32, 256) * loudness
    blind, told = (compile_unchecked(model, x * 0, quantize=quantize, calibration=each) for each in (None, [seen]))
    assert relative_error(blind(on_device(x)), model(x)) > gain * relative_error(told(on_device(x)), model(x))


def test_int4_leaves_a_vocabulary_and_odd_widths_to_int8():
    model = nn.Sequential(nn.Linear(96, 64), nn.Linear(64, 64), nn.Linear(64, 30000))
    report = trtcore.explain(model, torch.randn(1, 96), quantize="int4_weights")
    assert [each.dtype.split()[2] for each in report.operations] == ["int8", "int4", "int8"]


def test_the_report_says_why_a_layer_has_no_such_form():
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(128, 100), nn.Linear(100, 128))
    report = trtcore.explain(model, torch.randn(2, 32, 4, 4), quantize="int8", precision=torch.float16)
    assert [each.module for each in report.pins] == ["0", "2", "3"]
    assert "no int8 convolution" in report.pins[0].reason and "128 and 100" in report.pins[1].reason
    assert {each.dtype for each in report.operations} == {"float16"}


@pytest.mark.parametrize("precision", [None, torch.float16])
def test_a_sensitive_layer_is_left_out_and_keeps_the_lower_precision(precision):
    model, x = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))), torch.randn(8, 64)
    # One huge column, for a feature that is always zero, takes all of each row's range.
    model[1].weight.data[0] = 0
    model[2].weight.data[:, 0] = 100
    fast = trtcore.compile(model, x, quantize="int8_weights", precision=precision)
    assert [each.module for each in fast.report.pins] == ["2"]
    assert quantized(fast.report) == ["0", "1", "3"]
    assert fast.report.operations[2].dtype == ("float16" if precision else "float32")
    assert relative_error(fast(on_device(x)), model(x)) < 0.02


def test_float8_weights_are_rounded_as_pytorch_does():
    weight = torch.randn(64, 64) * torch.logspace(-4, 2, 64)
    weight[:, :7] = torch.tensor([448.0, -448, 0, 2**-10, 3 * 2**-10, 17, 19])
    net = Layers(lambda x: x @ weight.T, torch.randn(4, 64), quantize="fp8")
    stored = net.network.weights[net.only("dequantized_constant").attributes["weights"]]
    assert stored.tolist() == weight.to(torch.float8_e4m3fn).view(torch.uint8).flatten().tolist()


def test_new_weights_are_quantised_again():
    model, other, x = two_layers(), two_layers(), torch.randn(4, 64)
    fast = trtcore.compile(model, x, quantize="int8")
    fast.update_weights(other.state_dict())
    assert quantized(fast.report) == ["0", "2"] and relative_error(fast(on_device(x)), other(x)) < 0.03


@pytest.mark.parametrize(("quantize", "bound"), [("int8_weights", 0.03), ("int4_weights", 0.3)])
def test_a_generator_takes_the_formats_of_weights(quantize, bound):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=64, pad_token_id=0, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 64, (1, 6))
    generator = trtcore.compile_generator(model, 16, quantize=quantize)
    made = generator.generate(on_device(ids), max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    assert sum(quantize[:4] in each.dtype for each in generator.report.operations) == 8
    assert 1e-3 < relative_error(made.logits[-1], model(made.sequences[:, :-1].cpu()).logits[:, -1]) < bound


# What TensorRT-RTX fuses, which decides the speed.


def wide_block(key_heads=2):
    block = Block(key_heads, nn.GELU())
    block.query, block.out, block.norm = nn.Linear(1024, 1024), nn.Linear(1024, 1024), nn.LayerNorm(1024)
    block.key, block.value = nn.Linear(1024, 16 * key_heads), nn.Linear(1024, 16 * key_heads)
    block.mlp = nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024))
    return block.half()


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_each_input_is_rounded_in_the_kernel_that_computes_it(quantize):
    net = Layers(wide_block(64), torch.randn(2, 64, 1024).half(), quantize=quantize)
    kernels = net.kernels()
    assert ["dequantized_constant" in each for each in kernels if "matmul" in each] == [True] * 4
    rounding = [set(each) for each in kernels if "ABS" in each]
    assert len(rounding) == 4 and all(each & {"normalization", "permute", "SUM"} for each in rounding)
    assert {each.dtype for each in net.all("matmul")} == {"bfloat16"}


@pytest.mark.parametrize("quantize", ["int8_weights", "int4_weights"])
def test_no_float32_product_reads_the_weights_itself(quantize):
    kernels = Layers(nn.Linear(1024, 1024), torch.randn(16, 1024), quantize=quantize).kernels()
    assert ["matmul" in each for each in kernels if "dequantized_constant" in each] == [False]


@pytest.mark.parametrize("quantize", ["int8_weights", "int4_weights"])
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (4, 128)])
def test_only_many_rows_have_their_weights_written_out(quantize, shape):
    kernels = Layers(wide_block(), torch.randn(*shape, 1024).half(), quantize=quantize).kernels()
    assert ["matmul" in each for each in kernels if "dequantized_constant" in each] == [shape[1] == 1] * 4
