"""Reductions, scans, sorting, searching, products and normalisations."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

from op_support import FLOATS, agree_on_each
from support import INF, NAN, agree, agree_over, assert_close, compile_unchecked, on_device, ranged

ORDER = [
    lambda x: (x.amax(1), x.amin((0, 1)), x.max(), x.min()),
    lambda x: (*x.max(1), *x.min(0, keepdim=True)),
    lambda x: (*x.cummax(1), *x.cummin(0)),
    lambda x: (*x.sort(stable=True), *x.sort(dim=0, descending=True, stable=True)),
]
SUMS = [
    lambda x: (x.sum(), x.sum(1, keepdim=True), x.sum((-1, 0)), x.sum(0, dtype=torch.float32)),
    lambda x: (x.prod(0), x.cumsum(1), x.cumprod(0)),
    lambda x: (x.any(), x.all(1), x.any((0, 1), keepdim=True), x.count_nonzero(0)),
]
RANKS = [
    lambda x: (x.argmax(), x.argmin(1), x.argmax(0, keepdim=True)),
    lambda x: (x.topk(2).values, x.topk(1, 0, largest=False).values),
    lambda x: (x.median(), x.median(1).values, x.nanmedian(1).values, x.kthvalue(2).values),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nan_infinity_and_ties(dtype):
    large = torch.finfo(dtype).max
    rows = [[1, NAN, 3, NAN, INF], [2, 2, -1, 2, -1], [-INF, INF, 0, -INF, INF], [-INF] * 5, [NAN] * 5]
    x = tensor(rows, dtype=dtype)
    agree_on_each([*ORDER, *SUMS, *RANKS, lambda x: (x.nansum(1), x.logsumexp(1), x.logcumsumexp(1))], x)
    agree_on_each(ORDER, tensor([[INF, large, NAN, -large, -INF, large]], dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool], ids=str)
def test_integers_are_exact(dtype):
    x = tensor([[2**60 + 1, 2**60, 2**24 + 1, -3], [1, -1, 0, 1], [-(2**63), 2**63 - 1, 255, 256]]).to(dtype)
    agree_on_each(ORDER + SUMS + (RANKS if dtype != torch.bool else []), x)


def test_dynamic_sizes():
    cases = [*ORDER, *SUMS, *RANKS, lambda x: (x.var(1), x.mean(0), x.logcumsumexp(1), x.log_softmax(1))]
    agree_on_each(cases, ranged((2, 3), (3, 5), (5, 19)), calls=[(randn(2, 3),), (randn(5, 19),), (randn(3, 8),)])


def test_scalars_and_empty_tensors():
    cases = [
        lambda s, e: (s.sum(0), s.mean(), s.prod(-1), s.amax(0), s.argmax(), s.any(0), s.norm(), *s.max(0)),
        lambda s, e: (s.cumsum(0), s.cumprod(0), *s.cummax(0), *s.sort(), *s.topk(1), s.median()),
        lambda s, e: (s.softmax(0), s.log_softmax(-1)),
        lambda s, e: (e.sum(), e.sum(0), e.sum(1), e.prod(0), e.mean(0), e.any(), e.all(0), e.amax(1)),
        lambda s, e: (e.cumsum(0), *e.sort(), e.softmax(1), e.t() @ e, e.norm()),
    ]
    agree_on_each(cases, tensor(-1.5), randn(0, 3))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_statistics_of_large_values(dtype):
    cases = [
        lambda x, w: (x.mean(), x.std(), x.std(1, correction=0), *torch.std_mean(x, 2, correction=2)),
        lambda x, w: (x.norm(dim=2), x.norm(3, dim=1), x.norm(INF), x.norm(-INF, dim=0), x.norm(0, dim=2)),
        lambda x, w: (x.softmax(1), x.log_softmax(-1), x.softmax(0, dtype=torch.float32), x.logsumexp(2)),
        lambda x, w: F.normalize(x, dim=2),
        lambda x, w: F.layer_norm(x, (64,), w, w),
        lambda x, w: F.layer_norm(x, (4, 64)),
        lambda x, w: F.rms_norm(x, (64,), w),
        lambda x, w: F.rms_norm(x, (4, 64), eps=1e4),
        lambda x, w: F.group_norm(x, 2, w[:4], w[4:8]),
        lambda x, w: F.instance_norm(x, weight=w[:4]),
        lambda x, w: F.batch_norm(x, w[:4], w[4:8].abs() + 1, eps=0.1),
    ]
    agree_on_each(cases, (randn(2, 4, 64) * 300 + 100).to(dtype), randn(64).to(dtype))


def test_long_half_sums_do_not_stall():
    agree(lambda x: (x.sum(), x.mean(), x.cumsum(0)), torch.ones(5000).half())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_long_sorts_are_stable(dtype):
    x = randint(-40, 40, (2, 8001)).to(dtype)
    for value in (NAN, INF, -INF) if dtype.is_floating_point else (2**63 - 1, -(2**63)):
        x[:, randint(0, 8001, (30,))] = value
    cases = [
        lambda x: tuple(x.sort(stable=True)),
        lambda x: tuple(x[0, :3841].sort(stable=True, descending=True)),
        lambda x: x.topk(50).values,
        lambda x: x.t()[:5000].topk(4000, 0, largest=False).values,
    ]
    agree_on_each(cases, x)


def test_a_sort_whose_length_crosses_the_limit_of_top_k():
    calls = [(randint(0, 9, (length,)).float(),) for length in (2, 3840, 4097, 9000)]
    agree_over(lambda x: tuple(x.sort(stable=True)), (ranged((2,), (100,), (9000,)),), calls)


def test_top_k_points_at_its_values():
    agree(lambda x: (*x.topk(3), *x.topk(2, 0, largest=False), *x.median(1), *x.kthvalue(2, 0)), randn(4, 9))


def test_searching():
    cases = [
        lambda edges, x: torch.bucketize(x, edges[0]),
        lambda edges, x: torch.bucketize(x, edges[1], right=True, out_int32=True),
        lambda edges, x: torch.searchsorted(edges, x, side="right"),
        lambda edges, x: torch.searchsorted(edges.flip(1), x, sorter=edges.flip(1).argsort(stable=True)),
        lambda edges, x: torch.searchsorted(edges[0].long(), 1.5),
        lambda edges, x: torch.bucketize(x, edges[0, :0]),
        lambda edges, x: x.repeat_interleave(edges[0].long(), dim=1, output_size=9),
    ]
    edges = tensor([[0.0, 1, 1, 3, 4], [-INF, -2, 0, 0, INF]])
    agree_on_each(cases, edges, tensor([[1, 0.5, NAN, 4, 9], [0, -INF, INF, -3, 1]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_products(dtype):
    cases = [
        lambda a, b, v: (a @ b, a[0] @ b, a @ v, v @ b, v @ v, a[:, None] @ b),
        lambda a, b, v: torch.addmm(v[:3], a[0], b[0], beta=2, alpha=3),
        lambda a, b, v: torch.baddbmm(v[:3], a, b, beta=0),
        lambda a, b, v: torch.addbmm(v[:3], a, b, alpha=2),
        lambda a, b, v: torch.addmv(v[:3], a[0], v),
        lambda a, b, v: (F.linear(a, a[0], v[:3]), F.linear(v, a[1])),
        lambda a, b, v: torch.einsum("bij,bji->bi", a, b),
    ]
    scale = 2**25 + 1 if dtype == torch.int64 else 1
    agree_on_each(cases, *(randint(-4, 5, shape).to(dtype) * scale for shape in [(2, 3, 4), (2, 4, 3), (4,)]))


def test_distances():
    cases = [
        lambda a, b: [torch.cdist(a, b, p) for p in (0, 1, 2, 2.5, INF)],
        lambda a, b: [F.pdist(b, p) for p in (1, 2, INF)],
        lambda a, b: (a.dist(b[0]), F.cosine_similarity(a, b[:3], -1), F.pairwise_distance(a, b[:3])),
    ]
    agree_on_each(cases, randn(2, 3, 4), randn(6, 4))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_convolutions(dtype):
    cases = [
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (0, 2), (1, 2), 2),
        lambda x, w, b: F.conv2d(x, w[..., :2], padding="same", groups=2),
        lambda x, w, b: F.conv1d(x[0, :2, 0], w[:, :, 0], b, 2, 1),
        lambda x, w, b: F.conv3d(x[:, :2, None], w[:, :, None], b, padding=1),
        lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2),
        lambda x, w, b: F.conv_transpose2d(x, w, b[:2], (3, 2), (0, 2), (2, 1), 1, (2, 3)),
        lambda x, w, b: F.conv_transpose1d(x[:, :, 0], w[:, :, 0], None, 1, 0, 1, 1, 2),
        lambda x, w, b: F.conv_transpose3d(x[:, :, None], w[:, :, None], b[:2], 2),
    ]
    agree_on_each(cases, *(randint(-3, 4, shape).to(dtype) for shape in [(2, 4, 6, 7), (4, 2, 3, 3), (4,)]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_convolutions_of_an_image(dtype):
    """Constant kernels over few channels have forms of their own."""
    layers = torch.nn.ModuleList(
        torch.nn.Conv2d(3, 8, *settings)
        for settings in [(7, 2, 3), ((2, 6), (1, 3), (1, 0), (3, 2)), ((1, 10), 1, 4), (4, 4), ((3, 8), (3, 8))]
    )
    for each in layers.parameters():
        each.data = randint(-2, 3, each.shape).to(dtype)
    x = randint(-2, 3, (2, 3, 19, 21)).to(dtype)
    x[1, 2, 9, 7], x[1, 0, 18, 20] = torch.nan, torch.nan
    layers.forward = lambda x: [layer(x) for layer in layers]
    got = compile_unchecked(layers, x)(on_device(x))
    # In bfloat16, PyTorch's CPU kernels spread a NaN beyond its windows.
    assert_close(got, [each.to(dtype) for each in layers.float()(x.float())])


def test_pooling_along_one_axis_beside_a_product():
    agree(
        lambda x, w: (F.avg_pool1d(x, 3), F.avg_pool1d(x, 2), F.linear(w, w + 1)),
        randn(2, 2, 4),
        randint(4, (3, 4)).float(),
    )
