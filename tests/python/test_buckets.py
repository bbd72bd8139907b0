"""Which buckets a range gets, and what becomes of them in reports, files and updates."""

import itertools

import pytest
import tensorrt_rtx
import torch
from torch import nn

import trtcore
from layer_support import Layers
from support import DEVICE, assert_close, compile_unchecked, ranged
from test_fusion import SelfAttention, holding
from trtcore._engines import building, plan
from trtcore._spec.signature import parsed

RANGE = ranged((1, 2, 8), (2, 4, 8), (4, 9, 8))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8), requires_grad=False)

    def forward(self, x):
        return (x * self.scale).mean(1)


def buckets_of(model, spec, **options):
    (padding,) = trtcore.explain(model.eval(), spec, **options).padding
    return [tuple(*bucket.values()) for bucket in padding.buckets]


def assert_agrees(fast, model):
    for x in torch.randn(1, 3, 8), torch.randn(3, 5, 8):
        assert_close(fast(x.to(DEVICE)), model(x))


@pytest.fixture
def built(monkeypatch):
    """The inputs and the number of profiles of each model's network that TensorRT is given to build."""
    networks, configure = [], building._config

    def noting(tensorrt, builder, network, settings):
        config = configure(tensorrt, builder, network, settings)
        networks.append(([port.name for port in network.inputs], config.num_optimization_profiles))
        return config

    monkeypatch.setattr(building, "_config", noting)
    return networks


def test_a_light_model_gets_only_its_optimal_and_its_largest_shape():
    assert buckets_of(Pooled(), RANGE) == [(2, 4, 8), (4, 9, 8)]


def test_a_heavy_model_gets_buckets_that_waste_little():
    spec = ranged((1, 64, 56, 56), (8, 64, 56, 56), (32, 64, 56, 56))
    batches = [shape[0] for shape in buckets_of(nn.Conv2d(64, 64, 7, padding=3), spec)]
    assert {8, 32} < {*batches} and len(batches) <= 8
    assert all(smaller < larger <= 3 * smaller for smaller, larger in itertools.pairwise(batches))


def test_every_optimal_shape_is_a_bucket():
    optimal = [(1, length, 8) for length in range(2, 9)]
    assert {*optimal} <= {*buckets_of(Pooled(), ranged((1, 2, 8), optimal, (4, 9, 8)))}


def test_no_bucket_holds_memory_for_a_loose_upper_bound(built):
    fast = compile_unchecked(Pooled().eval(), ranged((1, 2, 8), (2, 4, 8), (2**12, 2**13, 8)))
    buckets = [bucket["x"] for bucket in fast.report.padding[0].buckets]
    assert max(batch * length * 8 * 4 for batch, length, _ in buckets) <= 2**28
    assert built == [(["x", "%sizes"], len(buckets) + 1)]


def test_no_bucket_makes_a_float16_product_thin():
    """For one row of fixed size, TensorRT would round each term to float16."""
    assert buckets_of(nn.Linear(16, 16).half(), ranged((1, 16), (1, 16), (8, 16), dtype=torch.half))[0] == (2, 16)


def test_rows_that_never_meet_need_no_mask():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8))
    layers = Layers(model, ranged((1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 8, 8)), padded=True)
    assert layers.network.true_sizes and not {"select", "gather"} & {*layers.names}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True], ids=["plain", "causal"])
def test_the_masks_of_attention_add_at_most_one_kernel_to_each_profile(causal, dtype):
    spec = ranged((1, 16, 128), (2, 64, 128), (4, 128, 128), dtype=dtype)
    model = SelfAttention(is_causal=causal).to(dtype)
    layers = Layers(model, spec, padded=True)
    kernels, profiles = layers.kernels(), len(layers.network.true_sizes[0].optimal)
    assert len(holding("matmul", kernels)) == profiles
    assert len(kernels) <= profiles * (len(Layers(model, spec).kernels()) + (not causal))


def test_masked_attention_written_by_hand_is_still_one_kernel():
    heads = ranged((2, 4, 2, 16), (2, 4, 24, 16), (4, 4, 64, 16), dtype=torch.half, names=["b", None, "n", None])
    kernels = Layers(lambda q, k, v: (q @ k.mT * 0.25).softmax(-1) @ v, heads, heads, heads, padded=True).kernels()
    assert [each.count("matmul") for each in holding("softmax", kernels)] == [2, 2]


def test_the_report_lists_the_buckets_or_the_reason():
    report = trtcore.explain(Pooled().eval(), RANGE)
    assert "2x4x8, 4x9x8" in str(report) and "2x4x8, 4x9x8" in report._repr_html_()
    assert "none: specialize=True" in str(trtcore.explain(Pooled().eval(), RANGE, specialize=True))
    assert "in place" in trtcore.explain(lambda x: x.add_(1) * 2, RANGE).padding[0].reason
    assert not trtcore.explain(Pooled().eval(), torch.randn(2, 4, 8)).padding


def test_buckets_outlive_new_weights_a_file_and_a_rebuild(tmp_path, monkeypatch, built):
    model = Pooled().eval()
    fast = trtcore.compile(model, RANGE, cache=False)
    model.scale.mul_(2)
    assert_agrees(fast.update_weights(model.state_dict()), model)
    trtcore.save(fast, tmp_path / "saved.trtcore")
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.6.99")
    with pytest.warns(UserWarning, match="rebuilding"):
        loaded = trtcore.load(tmp_path / "saved.trtcore")
    assert_agrees(loaded.warmup(), model)
    assert built == 3 * [(["x", "%sizes"], 2)] and loaded.report.padding == fast.report.padding


def test_a_plain_plan_takes_only_the_inputs_of_the_model(tmp_path, built):
    trtcore.save_engine(compile_unchecked(Pooled().eval(), RANGE), tmp_path / "plain.engine")
    assert built == [(["x", "%sizes"], 2), (["x"], 1)]


def test_an_engine_whose_buckets_do_not_build_keeps_the_general_profile(monkeypatch):
    def refusing(tensorrt, network, *rest, build=plan.build_engine):
        if network.true_sizes:
            raise trtcore.BuildError("no kernel")
        return build(tensorrt, network, *rest)

    monkeypatch.setattr(plan, "build_engine", refusing)
    fast = compile_unchecked(model := Pooled().eval(), RANGE)
    assert_agrees(fast, model)
    assert [(each.buckets, each.reason) for each in fast.report.padding] == [([], "no kernel")]


def test_a_call_that_no_bucket_holds_runs_in_the_general_profile():
    fast = compile_unchecked(model := Pooled().eval(), ranged((2, 2, 8), (2, 4, 8), (2**18, 2**18, 8)))
    ((_, text),) = fast._contents.engines()
    batch, length = (each.name for each in parsed(text).symbols)
    assert parsed(text).profile_for({batch: 2, length: 2**18}) == 0
    x = torch.randn(2, 2**18, 8)
    assert_close(fast(x.to(DEVICE)), model(x))
