"""Float16 products are summed in float32, and so are convolutions that come near overflow."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from layer_support import Layers
from support import DEVICE, agree, agree_over, compile_unchecked, on_device, ranged, relative_error
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan


def plans(fast):
    return [Plan.unpack(plan) for program in fast._contents.programs for plan, _ in program.engines()]


def layers(fast):
    return [layer for plan in plans(fast) for layer in deserialize_structure(bytes(plan.network)).layers]


def convolution_dtypes(fast):
    return [layer.dtype for layer in layers(fast) if layer.kind.endswith("convolution")]


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gru = nn.Linear(16, 16), nn.GRU(16, 16)

    def forward(self, x):
        rows, weight = x[0], self.linear.weight
        return (
            self.linear(x),
            x @ x.mT,
            torch.bmm(x.mT, x),
            torch.addmm(self.linear.bias, rows, weight),
            torch.einsum("bik,bjk->bij", x, x.sin()),
            self.gru(x)[0],
        )


@pytest.mark.parametrize("halved", [True, False], ids=["half model", "precision"])
def test_casts_touch_each_product_on_every_side(halved):
    model, x = Products(), randn(2, 5, 16)
    fast = agree(model.half(), x.half()) if halved else compile_unchecked(model, x, precision=torch.float16)
    found = layers(fast)
    producers = {tensor: layer for layer in found for tensor in layer.outputs}
    products = [layer for layer in found if layer.kind == "matmul"]
    assert len(products) == 7
    for product in products:
        assert product.dtype == "float32"
        assert [producers[each].kind for each in product.inputs] == ["cast", "cast"]
        assert [(each.kind, each.dtype) for each in found if product.outputs[0] in each.inputs] == [("cast", "float16")]


def test_weights_stay_in_float16():
    model = nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512, bias=False)).half()
    (engine,) = compile_unchecked(model, randn(8, 512).half()).report.engines
    assert engine.size_bytes < 1.25 * sum(each.nbytes for each in model.parameters())


THIN = {
    "vector": ((3, 5, 128), (128,)),
    "columns": ((3, 5, 128), (3, 128, 1)),
    "few terms": ((6, 4), (4, 8)),
    "short row": ((1, 64), (64, 1024)),
    "few columns": ((1, 128), (128, 512)),
    "stack of rows": ((2, 1, 128), (2, 128, 600)),
}


@pytest.mark.parametrize(("left", "right"), THIN.values(), ids=THIN)
def test_thin_products_with_terms_beyond_the_type(left, right):
    a, b = torch.zeros(left).half(), torch.full(right, 400).half()
    a[..., :4] = torch.tensor([300, -300, 1, 2])
    assert (compile_unchecked(torch.matmul, (a, b))(*on_device((a, b))) == 1200).all()
    assert "matmul" not in Layers(torch.matmul, a, b).names


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [lambda n: ((n, 16), (16, 8)), lambda n: ((6, n + 3), (n + 3, 8)), lambda n: ((6, 16), (16, n))],
    ids=["rows", "terms", "columns"],
)
def test_products_that_are_thin_at_their_optimum(shapes, specialize):
    specs = [ranged(low, low, high, dtype=torch.half) for low, high in zip(shapes(1), shapes(12), strict=True)]
    fast = compile_unchecked(torch.matmul, specs, specialize=specialize)
    for first, second in map(shapes, (1, 2, 12)):
        a, b = torch.zeros(first).half(), torch.full(second, 400).half()
        a[..., :4] = torch.tensor([300, -300, 1, 2])
        assert (fast(*on_device((a, b))) == 1200).all()
    assert not specialize or Layers(torch.matmul, *specs, specialize=True).all("concat")


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_partial_sums_beyond_the_type(dtype, rows):
    signs = torch.cat([torch.ones(64, 1024), -torch.ones(64, 1024)], 1).to(dtype)
    x = (torch.rand(rows, 2048) * 400).to(dtype)
    got = compile_unchecked(F.linear, (x, signs))(*on_device((x, signs)))
    assert relative_error(got, F.linear(x.double(), signs.double())) < torch.finfo(dtype).eps


def test_a_product_that_overflows_until_it_is_scaled():
    x = torch.full((2, 4, 64), 60).half()
    agree(lambda x: torch.baddbmm(x[..., :4], x, x.mT, alpha=1 / 64), x)


ATTENTIONS = {
    "plain": lambda q, k, seen: F.scaled_dot_product_attention(q, k, -k),
    "causal": lambda q, k, seen: F.scaled_dot_product_attention(q, k, -k, is_causal=True),
    "masked": lambda q, k, seen: F.scaled_dot_product_attention(q, k, -k, seen[:, None, None]),
    "grouped": lambda q, k, seen: F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True),
    "by hand": lambda q, k, seen: (q @ k.mT * 0.25).softmax(-1) @ -k,
}


@pytest.mark.parametrize("changing", [False, True], ids=["fixed", "changing"])
@pytest.mark.parametrize("attend", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_is_one_kernel_that_sums_in_float32(attend, changing):
    def call(batch, length):
        return *(randn(2, batch, 4, length, 16).half() / 2), (torch.arange(length) % 3 != 1).repeat(batch, 1)

    calls = [call(2, 24), call(3, 16)][: 1 + changing]
    heads = ranged((2, 4, 2, 16), (2, 4, 24, 16), (4, 4, 64, 16), dtype=torch.half, names=["b", None, "n", None])
    seen = ranged((2, 2), (2, 24), (4, 64), example=calls[0][2], names=["b", "n"])
    (plan,) = plans(agree_over(attend, (heads, heads, seen) if changing else calls[0], calls))
    # An engine of TensorRT-RTX holds the source of its fused kernels, which names the type of their sums.
    if "RTX" in plan.facts["builder"]:
        assert set(re.findall(rb"hmma_(\w+)_traits", bytes(plan.engine))) == {b"fp32"}


@pytest.mark.parametrize("head", [8, 64])
def test_attention_over_many_large_values(head):
    q, k = (randn(2, 1, 2, 2048, head) / 8).half()
    v = (randn(1, 2, 2048, head) + 200).half()
    got = compile_unchecked(F.scaled_dot_product_attention, (q, k, v))(*on_device((q, k, v)))
    assert relative_error(got, F.scaled_dot_product_attention(q.float(), k.float(), v.float())) < 1e-3


@pytest.mark.parametrize(("length", "dtype"), [(60_000, "float16"), (100_000, "float32")])
def test_a_softmax_over_more_elements_than_float16_can_count(length, dtype):
    x = (randn(2, length) / 50).half()
    fast = compile_unchecked(lambda x: x.softmax(1), x)
    assert [each.dtype for each in layers(fast) if each.kind == "softmax"] == [dtype]
    assert relative_error(fast(x.to(DEVICE)), x.float().softmax(1)) < 4e-3


def cancelling(kind, gain=1, **options):
    """Half of each filter adds and half subtracts, so the result is far smaller than the partial sums."""
    layer = kind(64, 64, 3, bias=False, **options)
    signs = torch.ones(64).index_fill(0, torch.arange(32), -1)
    with torch.no_grad():
        layer.weight.transpose(0 if layer.transposed else 1, -1).copy_(gain * signs)
    return layer


KINDS = {nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3, nn.ConvTranspose1d: 1, nn.ConvTranspose2d: 2, nn.ConvTranspose3d: 3}


@pytest.mark.parametrize(("kind", "axes"), KINDS.items())
@torch.no_grad()
def test_only_a_convolution_near_overflow_is_wide(kind, axes):
    model = nn.Sequential(cancelling(kind), nn.Softsign(), kind(64, 8, 1))
    x = (torch.rand(2, 64, *[5] * axes) * 10 + 100).half()
    want = model.half().float()(x.float())
    # On a GPU, placement could otherwise take the wide convolution out of the engine.
    fast = compile_unchecked(model.half(), x, fallback=False)
    assert convolution_dtypes(fast) == ["float32", "float16"]
    # A transposed convolution does not load with the cast fused into it, so a sum lies between them.
    assert any(each.kind == "reduce" for each in layers(fast)) == model[0].transposed
    assert [(each.module, "magnitudes" in each.reason) for each in fast.report.pins] == [("0", True)]
    assert relative_error(fast(x.to(DEVICE)), want) < 4e-3


@pytest.mark.parametrize(("total", "dtype"), [(4000, "float16"), (4200, "float32")])
@pytest.mark.parametrize("precision", [None, torch.float16], ids=["half model", "precision"])
def test_the_limit_is_a_sixteenth_of_the_largest_half(total, dtype, precision):
    model, x = cancelling(nn.Conv1d), torch.full((1, 64, 8), total / 192)
    # One large element would pass the limit if it stood for all.
    x[0, 0, 0] += 60
    model, x = (model, x) if precision else (model.half(), x.half())
    assert convolution_dtypes(compile_unchecked(model, x, precision=precision)) == [dtype]


def test_a_folded_batch_norm_counts():
    model = nn.Sequential(cancelling(nn.Conv2d), nn.BatchNorm2d(64)).eval().half()
    x = randn(1, 64, 4, 4).half()
    assert convolution_dtypes(compile_unchecked(model, x)) == ["float16"]
    model[1].running_var.fill_(1e-3)
    assert convolution_dtypes(compile_unchecked(model, x)) == ["float32"]


def test_two_wide_convolutions_that_are_added():
    def both(x, first, second):
        return F.conv2d(x, first, padding=1) + F.conv2d(x, second)

    inputs = (randn(2, 64, 16, 16) * 50).half(), randn(64, 64, 3, 3).half(), (randn(64, 64, 1, 1) * 3).half()
    fast = compile_unchecked(both, inputs)
    assert convolution_dtypes(fast) == ["float32"] * 2
    assert relative_error(fast(*on_device(inputs)), both(*(each.float() for each in inputs))) < 1e-3


def test_keep_fp32_widens_a_half_convolution():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)).half()
    assert convolution_dtypes(agree(model, randn(1, 8, 4, 4).half(), keep_fp32="1")) == ["float16", "float32"]


def test_new_weights_are_measured_again():
    model = cancelling(nn.Conv2d).half()
    fast = trtcore.compile(copy.deepcopy(model), randn(1, 64, 4, 4).half(), cache=False)
    assert convolution_dtypes(fast) == ["float16"]
    fast.update_weights(cancelling(nn.Conv2d, gain=20).half().state_dict())
    assert convolution_dtypes(fast) == ["float32"]


def test_a_size_that_is_captured_late_is_measured():
    def unrolled(x, kernel):
        return F.conv1d(x * len(range(x.shape[2])), kernel)

    kernel = torch.ones(1, 64, 1).half()
    spec = ranged((1, 64, 2), (1, 64, 2), (1, 64, 500), example=torch.ones(1, 64, 2).half())
    fast = compile_unchecked(unrolled, (spec, kernel))
    before = convolution_dtypes(fast)
    fast(*on_device((torch.ones(1, 64, 123).half(), kernel)))
    assert before[0] == "float16"
    assert convolution_dtypes(fast) == [*before, "float32"]
