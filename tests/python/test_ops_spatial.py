"""Pooling, resizing, grid sampling and padding."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from support import INF, NAN, agree, agree_over, ranged

BOTH = (False, True)


def over_image_sizes(function, sizes=((7, 9), (12, 12), (26, 23)), high=30):
    spec = ranged((2, 2, 7, 7), (2, 2, 12, 14), (2, 2, high, high))
    agree_over(function, (spec,), [(torch.randn(2, 2, *size),) for size in sizes])


def test_max_pooling():
    def pools(x, volume):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.max_pool2d(x[0], (2, 3)),
            F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
            F.max_pool2d(x, 3, 3, ceil_mode=True),
            F.max_pool2d(x, 2, 1, 1, dilation=(2, 3)),
            F.max_pool1d(x[0], 3, 2, 1),
            F.max_pool1d(x[0, 0], 2, ceil_mode=True),
            F.max_pool3d(volume, 2, (1, 2, 2), 1, ceil_mode=True),
            F.max_pool2d(x.half(), 2),
            F.max_pool2d(x.bfloat16(), 2),
        )

    agree(pools, torch.randn(2, 3, 7, 8), torch.randn(1, 2, 4, 5, 6))


def test_max_pooling_gives_the_first_of_equal_values_and_the_last_nan():
    def pools(x, whole):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, 2, 2, 1, 2, ceil_mode=True, return_indices=True),
            F.max_pool1d(x[0], 3, return_indices=True),
            F.max_pool3d(x, 2, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
            F.max_pool2d(whole, 3, 2, 1, return_indices=True),
            F.max_pool2d(whole.to(torch.uint8), 2),
        )

    x = torch.randint(3, (2, 3, 7, 8)).float()
    x[0, 0, :2, :2], x[0, 1] = NAN, -INF
    agree(pools, x, torch.randint(-5, 0, (1, 2, 5, 5)) * (2**40 + 1))


def test_max_pooling_keeps_nan_and_makes_none():
    x = torch.randn(1, 2, 6, 6)
    x[0, 0, 1, 1], x[0, 1, 2, 2], x[0, 1, 2, 3] = NAN, INF, -INF
    agree(lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x.relu(), 2), F.adaptive_max_pool2d(x, 1)), x)


def test_max_pooling_of_nothing_but_negative_infinity():
    agree(lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x.half(), 2)), torch.full((1, 2, 4, 4), -INF))


def test_average_pooling():
    def pools(x, volume, whole):
        return (
            [F.avg_pool2d(x, 3, 2, pad, ceil, count) for pad, ceil, count in itertools.product((0, 1), BOTH, BOTH)],
            F.avg_pool2d(x, 2, 2, 1, ceil_mode=True, divisor_override=3),
            F.avg_pool1d(x[0, 0], 3, 2, 1, ceil_mode=True),
            F.avg_pool3d(volume, (2, 3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x.half(), 2),
            F.avg_pool2d(whole, 3, 2, 1, ceil_mode=True),
        )

    agree(pools, torch.randn(2, 3, 7, 8), torch.randn(2, 4, 5, 6), torch.randint(-99, 99, (2, 6, 6)))


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_adaptive_pooling(kind):
    line, plane, space = (getattr(F, f"adaptive_{kind}_pool{axes}d") for axes in (1, 2, 3))

    def pools(x):
        planes = [plane(x, size) for size in (1, (3, 4), (4, 3), (None, 1), (9, 11))]
        return planes, line(x[0], 3), line(x[0, 0], 1), space(x, (2, 4, 5)), plane(x.half(), 5)

    agree(pools, torch.randn(2, 3, 6, 8))


def test_pooling_at_every_size():
    over_image_sizes(
        lambda x: (
            F.max_pool2d(x, 3, 2, ceil_mode=True),
            F.max_pool2d(x, 2, 2, dilation=2, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (3, 6)),
            F.adaptive_max_pool2d(x, (2, 5)),
        )
    )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing(mode):
    def resized(x, pixels):
        return (
            [F.interpolate(x, scale_factor=factor, mode=mode) for factor in (2, 3, (7, 1), 1.7, 0.6, 1.01)],
            [F.interpolate(x, size, mode=mode) for size in ((46, 22), (1, 82), (7, 13))],
            F.interpolate(x[0], scale_factor=41, mode=mode),
            F.interpolate(x[0], scale_factor=2, mode=mode),
            F.interpolate(x[None], scale_factor=2, mode=mode),
            F.interpolate(pixels, scale_factor=2, mode=mode),
        )

    agree(resized, torch.randn(1, 2, 14, 26), torch.randint(256, (1, 3, 4, 5), dtype=torch.uint8))


@pytest.mark.parametrize("mode", ["linear", "bilinear", "trilinear", "bicubic"])
def test_interpolation(mode):
    targets = [{"size": 1}, {"size": 4}, {"size": 11}, *({"scale_factor": factor} for factor in (2, 1.7, 0.6))]

    def resized(x):
        return [F.interpolate(x, **to, mode=mode, align_corners=corners) for to in targets for corners in BOTH]

    agree(resized, torch.randn(2, 2, *{"linear": (7,), "trilinear": (5, 6, 7)}.get(mode, (6, 7))))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_interpolation(mode):
    targets = [{"size": (3, 20)}, {"size": (11, 2)}, {"scale_factor": 0.37}]

    def resized(x):
        return [F.interpolate(x, **to, mode=mode, align_corners=c, antialias=True) for to in targets for c in BOTH]

    agree(resized, torch.randn(1, 2, 11, 14))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_uint8_images_are_interpolated_to_the_last_bit(mode):
    targets = [{"size": (3, 20)}, {"size": (17, 2)}, {"size": (11, 9)}, {"scale_factor": 0.37}, {"scale_factor": 1.7}]
    cases = list(itertools.product(targets, BOTH, BOTH))

    def resized(x):
        return [F.interpolate(x, **to, mode=mode, align_corners=c, antialias=a) for to, c, a in cases]

    agree(resized, torch.randint(256, (1, 3, 11, 14), dtype=torch.uint8))


def test_resizing_at_every_size():
    over_image_sizes(
        lambda x: (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (46, 22)),
            F.interpolate(x[..., ::2, ::2], x.shape[2:]),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
            F.interpolate(x, (10, 10), mode="bilinear", align_corners=True),
            F.interpolate(x, (5, 8), mode="bilinear", antialias=True),
        ),
        sizes=((7, 9), (14, 26), (26, 23)),
    )


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("axes", [2, 3])
def test_grid_sampling(mode, axes):
    if (mode, axes) == ("bicubic", 3):
        pytest.skip("PyTorch has no tricubic sampling")

    def sampled(x, grid):
        return [F.grid_sample(x, grid, mode, pad, c) for pad in ("zeros", "border", "reflection") for c in BOTH]

    agree(sampled, torch.randn(2, 3, *(4, 5, 6)[:axes]), torch.randn(2, *(3, 4, 2)[:axes], axes))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding(mode):
    def padded(x, whole):
        return (
            [F.pad(x, amounts, mode) for amounts in ((1, 2, 3, 0), (-1, 2, 2, -1), (-1, 0, 0, -2), (1, 1, 0, 2, 2, 1))],
            F.pad(x[0, 0], (2, 3), mode),
            F.pad(whole, (2, 1), mode),
        )

    agree(padded, torch.randn(2, 3, 4, 5), torch.randint(2**40, (2, 3, 4)))
    over_image_sizes(lambda x: F.pad(x, (1, 2, 0, -x.shape[2] % 4), mode))


def test_padding_with_a_value():
    def padded(x):
        return (
            F.pad(x, (1, 0, 0, 1, 2, 2), value=-INF),
            F.pad(x.half(), (1, 1), value=0.1),
            F.pad(x > 0, (1, 1), value=True),
            F.pad(x.long(), (1, 1), value=-7),
            F.pad(x.abs().to(torch.uint8), (1, 1), value=200),
            F.pad(x[:, :0], (0, 0, 1, 1), value=3),
        )

    agree(padded, torch.randn(2, 3, 4))
