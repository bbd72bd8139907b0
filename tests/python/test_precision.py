import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import trtcore
from support import DEVICE, agree, compile_unchecked, on_device, ranged, relative_error
from trtcore._compiler.precision.search import fewest
from trtcore._engines.network import deserialize
from trtcore._engines.plan import Plan

HALVES = pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])


def dtypes(report):
    return {(each.module, each.op): each.dtype for each in report.operations}


def error(fast, model, *inputs):
    return relative_error(fast(*on_device(inputs)), model(*inputs))


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def swelling(factor):
    """The values between `up` and `norm` are about `factor`."""
    names = ["first", "up", "middle", "norm", "last"]
    layers = [nn.Linear(32, 32), Scale(factor), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 8)]
    model = nn.Sequential()
    for name, layer in zip(names, layers, strict=True):
        model.add_module(name, layer)
    return model.eval()


@HALVES
def test_computes_in_the_narrow_type_with_the_models_types_outside(dtype, bound):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    )
    x = torch.randn(2, 3, 8, 8)
    fast = trtcore.compile(model.eval(), x, precision=dtype)
    assert fast(x.to(DEVICE)).dtype == fast.dtype == torch.float32
    assert 1e-5 < error(fast, model, x) < bound
    assert set(dtypes(fast.report).values()) == {fast.report.precision} == {str(dtype).removeprefix("torch.")}
    assert not fast.report.pins
    assert all(each.dtype == torch.float32 for each in model.parameters())


def test_the_network_is_that_of_the_half_model_but_for_its_two_ends():
    def layers(fast):
        plan = Plan.unpack(fast._contents.only.whole[0])
        return [(each.kind, each.dtype) for each in deserialize(bytes(plan.network), bytes(plan.weights)).layers]

    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, activation="gelu").eval()
    model, x = nn.Sequential(nn.Linear(32, 32), model), torch.randn(2, 8, 32)
    mixed = layers(compile_unchecked(model.eval(), x, precision=torch.float16))
    half = layers(compile_unchecked(copy.deepcopy(model).half(), x.half()))
    assert sorted(mixed) == sorted([*half, ("cast", "float16"), ("cast", "float32")])


@pytest.mark.parametrize("factor", [1e6, 1e-7])
def test_values_out_of_range_stay_in_float32(factor):
    model, x = swelling(factor), torch.randn(4, 32)
    model.middle.bias.data.zero_()
    model.norm.eps = 1e-30
    fast = compile_unchecked(model, x, precision=torch.float16)
    assert error(fast, model, x) < 3e-3
    assert {"middle", "norm"} <= {each.module for each in fast.report.pins} <= {"up", "middle", "norm"}
    assert all(("reaches" if factor > 1 else "stays below") in each.reason for each in fast.report.pins)
    assert dtypes(fast.report)["last", "aten.linear"] == "float16"
    assert "pinned" in str(fast.report)


def test_bfloat16_has_the_range():
    assert not trtcore.explain(swelling(1e6), torch.randn(4, 32), precision=torch.bfloat16).pins


def test_calibration_sees_what_the_examples_do_not():
    model, x = swelling(1000), torch.randn(4, 32)
    assert not trtcore.explain(model, x, precision=torch.float16).pins
    loader = torch.utils.data.DataLoader(torch.cat([torch.randn(9, 32), 300 * torch.randn(2, 32)]), batch_size=6)
    fast = trtcore.compile(model, x, precision=torch.float16, calibration=iter(loader))
    assert error(fast, model, 300 * x) < 3e-3


def test_the_largest_size_of_a_range_is_calibrated():
    def gram(x):
        return ((x * 8).mT @ (x * 8)).sqrt().nan_to_num()

    fast = compile_unchecked(gram, ranged((1, 4), (2, 4), (4096, 4)), precision=torch.float16)
    assert error(fast, gram, torch.rand(4096, 4) + 1) < 3e-3


def test_statistics_and_sums_stay_in_float32():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 4096)

        def forward(self, x):
            x = self.linear(x)
            return (
                x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
                x.abs().cumsum(-1),
                x.relu() / x.relu().clamp(min=1e-12),
            )

    model, x = Model(), torch.randn(2, 16)
    fast = compile_unchecked(model, x, precision=torch.float16)
    wide = {op for (_, op), dtype in dtypes(fast.report).items() if dtype == "float32"}
    assert {"aten.pow", "aten.mean", "aten.rsqrt", "aten.cumsum", "aten.clamp", "aten.div"} <= wide
    assert not fast.report.pins
    assert all(each.isfinite().all() for each in fast(x.to(DEVICE)))


def test_explicit_casts_stay_until_they_are_undone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.router, self.after = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = self.before(x)
            routed = torch.mm(x.float(), self.router.weight.float().t())
            x = x.to(torch.float32).exp().to(x.dtype).tanh()
            return F.linear(x, self.after.weight.to(x.dtype)), routed

    found = dtypes(trtcore.explain(Model(), torch.randn(2, 8), precision=torch.float16))
    assert [found["", f"aten.{op}"] for op in ("mm", "exp", "tanh", "linear")] == ["float32"] * 2 + ["float16"] * 2


def test_a_cast_that_changes_nothing_rounds_nothing():
    def model(x, weight):
        return (x @ weight).type_as(x).float()

    inputs = torch.randn(4, 4), torch.randn(4, 4)
    agree(model, *inputs, precision=torch.float16, keep_fp32="aten.matmul")


def test_positions_keep_their_digits():
    def waves(steps, weight):
        return (steps[:, None].float() * torch.linspace(0.1, 1, 8)).sin() @ weight

    inputs = torch.arange(3000, 3008), torch.randn(8, 8)
    assert error(compile_unchecked(waves, inputs, precision=torch.float16), waves, *inputs) < 3e-3


@HALVES
@pytest.mark.parametrize("blocked", [torch.finfo(torch.float32).min, -1e9, -torch.inf])
def test_an_additive_mask_does_not_pin_attention(dtype, bound, blocked):
    def attend(q, seen):
        return F.scaled_dot_product_attention(q, q * 2, q + 1, torch.where(seen, 0, blocked))

    inputs = torch.randn(1, 2, 8, 16), torch.ones(8, 8).tril().bool()
    fast = compile_unchecked(attend, inputs, precision=dtype)
    assert dtypes(fast.report)["", "aten.scaled_dot_product_attention"] == fast.report.precision
    assert error(fast, attend, *inputs) < bound


@pytest.mark.parametrize("entry", ["middle", "mid*", "aten.linear", torch.ops.aten.linear])
def test_keep_fp32(entry):
    report = trtcore.explain(swelling(1), torch.randn(4, 32), precision=torch.float16, keep_fp32=[entry])
    assert dtypes(report)["middle", "aten.linear"] == "float32"
    assert dtypes(report)["norm", "aten.native_layer_norm"] == "float16"
    assert {each.reason for each in report.pins} == {"keep_fp32 names it"}


class Cancelling(nn.Module):
    """Nothing overflows, but float16 steps by 2 at 3000."""

    def forward(self, x):
        return (x + 3000) - 3000


def test_the_search_finds_the_layer_that_loses_digits():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)), Cancelling(), *(nn.Linear(16, 16) for _ in range(4)))
    x = torch.randn(8, 16)
    model[-1].bias.data.zero_()
    for layer in model[:5] + model[6:]:
        nn.init.orthogonal_(layer.weight)
    assert error(compile_unchecked(model, x, precision=torch.float16), model, x) > 0.05
    fast = trtcore.compile(model, x, precision=torch.float16)
    assert error(fast, model, x) < 0.01
    assert {(each.module, each.reason) for each in fast.report.pins} == {
        ("5", "verify fails unless it keeps its precision")
    }


@pytest.mark.parametrize("needed", [{0}, {499}, {7, 8}, {30, 400}])
def test_the_search_is_exact_for_a_few_places_among_many(needed):
    assert fewest(range(500), needed.issubset) == needed


def test_a_search_that_runs_out_of_trials_still_suffices():
    needed = set(range(0, 500, 7))
    assert needed <= fewest(range(500), needed.issubset)


def test_fallbacks_between_narrow_engines_get_float32():
    model, x = swelling(1), torch.randn(4, 32)
    fast = trtcore.compile(model, x, precision=torch.float16, run_in_torch="middle")
    assert len(fast.report.engines) == 2
    assert error(fast, model, x) < 3e-3


def test_a_saved_module_keeps_its_precision_and_pins(tmp_path):
    model, x = swelling(1e6), torch.randn(4, 32, device=DEVICE)
    fast = trtcore.compile(model, x.cpu(), precision=torch.float16)
    trtcore.save(fast, tmp_path / "m.trtcore")
    loaded = trtcore.load(tmp_path / "m.trtcore")
    assert loaded.report == fast.report
    assert torch.equal(loaded(x), fast(x))


def test_a_model_that_is_compiled_in_parts():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = swelling(1e6)

        def forward(self, x):
            return self.body(x) if x.sum().item() > -1e9 else x

    model, x = Branching(), torch.randn(4, 32)
    fast = trtcore.compile(model, x, precision=torch.float16, keep_fp32="body.last")
    assert {"body.middle", "body.last"} <= {each.module for each in fast.report.pins}
    assert error(fast, model, x) < 3e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "precision must be torch.float16"),
        ({"precision": torch.int8}, "precision must be torch.float16"),
        ({"quantize": "int4"}, "quantize must be"),
        ({"calibration": [torch.ones(4, 32)]}, "no effect without"),
        ({"precision": torch.half, "calibration": torch.ones(4, 32)}, "iterable of inputs"),
        ({"precision": torch.half, "calibration": []}, "empty"),
        ({"precision": torch.half, "calibration": [torch.ones(4, 32), torch.ones(4, 3)]}, r"calibration\[1\]"),
        ({"precision": torch.half, "calibration": [(torch.ones(4, 32), torch.ones(4))]}, r"calibration\[0\]"),
        ({"precision": torch.half, "keep_fp32": "midle"}, "keep_fp32.*Did you mean 'middle'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(trtcore.InputError, match=message):
        trtcore.explain(swelling(1), torch.randn(4, 32), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": torch.bfloat16, "target": "7.5"}, "8.0 or later.*SM75"),
        ({"quantize": "fp8", "target": "8.6"}, "8.9 or later.*SM86"),
    ],
)
def test_a_target_that_lacks_the_type(options, message):
    with pytest.raises(trtcore.UnsupportedError, match=message):
        trtcore.compile(swelling(1), torch.randn(4, 32), **options)


def test_a_t5_whose_residual_stream_overflows():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=3, num_heads=4)
    model = transformers.T5EncoderModel(config).eval()
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data *= 3e5
    inputs = {"input_ids": torch.randint(64, (2, 9)), "attention_mask": torch.ones(2, 9, dtype=torch.long)}
    inputs["attention_mask"][1, 5:] = 0
    want = model(**inputs).last_hidden_state
    assert not relative_error(copy.deepcopy(model).half()(**inputs).last_hidden_state, want) < 0.01
    fast = trtcore.compile(model, kwargs=inputs, precision=torch.float16)
    assert relative_error(fast(**on_device(inputs)).last_hidden_state, want) < 0.01
    assert not any(each.module.startswith("encoder.block.0") for each in fast.report.pins if "linear" in each.op)
