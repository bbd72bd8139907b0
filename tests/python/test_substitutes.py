"""The layers that stand in for those that a TensorRT lacks. With no GPU, the reference executor runs the stand-ins."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from support import DEVICE, INF, NAN, agree, agree_over, assert_close, compile_unchecked, on_device, ranged
from support import relative_error as error_of
from trtcore._engines import building
from trtcore._engines.release import FLOAT32_PRODUCT, INTEGER_NEGATION, STRIDED_DILATION
from trtcore._runtime.drivers import reference, reference_layers

LATER = {"attention", "cumulative", "grid_sample_3d", "group_normalization", "rotary_embedding"}


@pytest.fixture
def replayed(monkeypatch):
    """Notes the `kinds` of the layers that TensorRT is given, which then run. `lacks` adds to what it lacks."""

    class Noting(building.Replay):
        lacks = frozenset()

        def __init__(self, release, definition, network, lacks, *more):
            super().__init__(release, definition, network, lacks | self.lacks, *more)
            self.network = dataclasses.replace(network, layers=[], weights=self.weights)
            if network.inputs:
                Noting.network, Noting.kinds = self.network, set()

        def _add(self, layer):
            self.network.layers.append(layer)
            self.kinds.add(layer.kind)
            return super()._add(layer)

    monkeypatch.setattr(building, "Replay", Noting)
    monkeypatch.setattr(reference, "deserialize", lambda *_: Noting.network)
    return Noting


def rotated(x, angles):
    cos, sin = (torch.cat([each, each], -1)[:, None] for each in (angles.cos(), angles.sin()))
    return x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin


def later_layers(x, angles, weight):
    attend, shared = F.scaled_dot_product_attention, x[:, :2] * 0.5
    return (
        attend(x, shared, shared, is_causal=True, enable_gqa=True),
        attend(x, x, x, angles[:, None, None, :, 0], scale=0.5),
        rotated(x, angles),
        F.group_norm(x, 2, weight, weight * 2),
        [(x > 0).cumsum(2), x.cumsum(-1), weight.cumsum(0)],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_layers_of_later_releases(dtype, replayed):
    def inputs(length):
        return [each.to(dtype) / 4 for each in (randn(2, 4, length, 16), randn(2, length, 8), randn(4))]

    compile_unchecked(later_layers, tuple(inputs(5)))
    assert replayed.kinds >= LATER - {"grid_sample_3d"}
    replayed.lacks = LATER
    agree(later_layers, *inputs(5))
    assert replayed.kinds & LATER == ({"attention"} if dtype == torch.float16 else set())
    shapes = [[(2, 4, n, 16) for n in (2, 5, 9)], [(2, n, 8) for n in (2, 5, 9)]]
    agree_over(later_layers, (*(ranged(*each, dtype=dtype) for each in shapes), inputs(2)[2]), [inputs(3), inputs(9)])


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("mode", "outside"),
    [("bilinear", "zeros"), ("bilinear", "reflection"), ("nearest", "border"), ("nearest", "zeros")],
)
def test_sampling_a_volume(mode, outside, align_corners, replayed):
    def samples(x, grid):
        return F.grid_sample(x, grid, mode, outside, align_corners)

    replayed.lacks = LATER
    agree(samples, randn(2, 3, 1, 4, 5), randn(2, 3, 4, 2, 3) * 2)
    assert "gather_elements" in replayed.kinds and "grid_sample_3d" not in replayed.kinds


@pytest.mark.parametrize("scale", [None, 1.0])
def test_two_attentions_that_share_their_queries(scale, replayed):
    def adapted(x, text, image):
        attend = functools.partial(F.scaled_dot_product_attention, scale=scale)
        return attend(x.sin(), text, text) + attend(x.sin(), image, image), attend(text, image, image)

    agree(adapted, *randn(3, 2, 4, 5, 16).bfloat16() / 2)
    assert [x.kind for x in replayed.network.layers].count("attention") == 1


def test_negating_integers(replayed):
    replayed.lacks = {INTEGER_NEGATION}
    agree(lambda x: (-x, -x.int()), torch.tensor([3, 0, -(2**31), 7]))
    assert "unary" not in replayed.kinds


def test_a_convolution_is_never_both_strided_and_dilated(replayed):
    replayed.lacks = {STRIDED_DILATION}
    model, calls = nn.Conv2d(4, 6, 3, (2, 3), 1, (2, 1), 2), [(randn(2, 4, n, n + 1),) for n in (5, 6, 7, 12)]
    agree_over(model, ranged((2, 4, 5, 5), (2, 4, 8, 8), (2, 4, 12, 13)), calls)
    assert [x.attributes["stride"] for x in replayed.network.layers if x.kind == "convolution"] == [[1, 1]]


def test_a_float32_product_that_must_stay_in_an_engine_for_turing(replayed):
    replayed.lacks = {FLOAT32_PRODUCT}
    agree(lambda a, b, c: (a @ b, F.linear(a, c)), randn(2, 3, 8), randn(2, 8, 5), randn(6, 8))
    assert "matmul" not in replayed.kinds
    agree(lambda a, b: a.float() @ b.float(), randn(2, 3, 8).half(), randn(2, 8, 5).half())
    assert "matmul" not in replayed.kinds
    agree(F.linear, randn(8, 16).half(), randn(8, 16).half())
    assert "matmul" in replayed.kinds


@pytest.fixture
def rounding_to_tf32(monkeypatch):
    """Makes the reference executor round the operands of products, as a GPU does."""

    def rounded(x):
        return (x.contiguous().view(torch.int32) + 0x1000 & -0x2000).view(torch.float32).where(x.isfinite(), x)

    def rounding(compute):
        return lambda a, b, *more, **attributes: compute(rounded(a), rounded(b), *more, **attributes)

    for kind in ("matmul", "convolution", "deconvolution"):
        monkeypatch.setattr(reference_layers, kind, rounding(getattr(reference_layers, kind)))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        convolutions = [kind(32, 64, 3, groups=n) for kind in (nn.Conv2d, nn.ConvTranspose2d) for n in (1, 2, 32)]
        self.layers = nn.ModuleList([*convolutions, nn.Conv2d(32, 32, 3, 2, 0, 2), nn.Linear(16, 64)])

    def forward(self, x):
        return [*(layer(x) for layer in self.layers), x @ x.mT.sin()]


@pytest.mark.tf32
@torch.no_grad()
def test_without_tf32_products_have_the_precision_of_float32(replayed, rounding_to_tf32):
    model, x = Products().eval(), randn(2, 32, 12, 16)
    rough = compile_unchecked(model, x)(x.to(DEVICE))
    assert max(map(error_of, rough, model(x))) > 1e-4
    for spec in x, ranged((1, 32, 8, 16), x.shape, (4, 32, 16, 16)):
        errors = list(map(error_of, compile_unchecked(model, spec, tf32=False)(x.to(DEVICE)), model(x)))
        assert max(errors) < 5e-6, errors


@pytest.mark.tf32
def test_without_tf32_an_infinity_stays_one(replayed, rounding_to_tf32):
    a, b = randn(16, 32), randn(32, 24)
    a[0, 0], a[1, 1], a[2, 2], a[3, 3], b[4, 4], b[0, 5], b[1, 6] = INF, -INF, NAN, INF, INF, 1, 0
    assert_close(compile_unchecked(torch.matmul, (a, b), tf32=False)(*on_device((a, b))), a @ b)


def test_without_tf32_half_products_are_as_before(replayed):
    trtcore.compile(nn.Linear(64, 64).eval(), randn(8, 64), precision=torch.float16, tf32=False, cache=False)
    assert "matmul" in replayed.kinds and "concat" not in replayed.kinds
