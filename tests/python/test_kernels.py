"""The operators for trtcore's own kernels, against PyTorch. On a device with no such kernel, they test its stand-in."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import DEVICE, assert_close, relative_error

HALVES = torch.float16, torch.bfloat16
# A few roundings to each type.
BOUNDS = {torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
ACTIVATIONS = {"": lambda x: x, "relu": F.relu, "relu6": F.relu6, "silu": F.silu, "hardswish": F.hardswish}
GELUS = {"gelu": lambda x: F.gelu(x, approximate="tanh"), "exact_gelu": F.gelu}


def on_gpu(*cases):
    return [pytest.param(*each, marks=pytest.mark.gpu) for each in cases]


def assert_rounded(got, want, dtype):
    """The same NaNs, and no element further off than rounding explains."""
    assert got.dtype == dtype and got.shape == want.shape and torch.equal(got.isnan().cpu(), want.isnan().cpu())
    got, want = got.double().nan_to_num().cpu(), want.nan_to_num().cpu()
    assert relative_error(got, want) < BOUNDS[dtype] and (got - want).abs().max() < 2 * BOUNDS[dtype] * want.abs().max()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "terms", "columns", "has_residual", "activation"),
    [
        (2, 8, 8, True, ""),
        (333, 200, 72, True, "relu"),
        (130, 96, 200, False, "exact_gelu"),
        (70, 1032, 136, False, "hardswish"),
        # Several tiles of each kind for a block, with edges that cut them.
        *on_gpu(
            (70000, 72, 56, True, "silu"),
            (30100, 136, 248, True, "relu6"),
            (6300, 776, 3064, False, "exact_gelu"),
            (4096, 1152, 4608, False, "gelu"),
            (4200, 2056, 760, True, ""),
        ),
    ],
)
def test_the_fused_product_is_pytorchs(dtype, rows, terms, columns, has_residual, activation):
    x, weight, residual = (
        torch.randn(each, device=DEVICE).to(dtype) for each in ((rows, terms), (columns, terms), (rows, columns))
    )
    weight, bias = weight * 2 / terms**0.5, torch.randn(columns, device=DEVICE)
    x[1, 3] = torch.nan
    got = torch.ops.trtcore.fused_linear(x, weight, bias, residual if has_residual else None, activation)
    sums = F.linear(x.double(), weight.double(), bias.double()) + residual * has_residual
    assert_rounded(got, (ACTIVATIONS | GELUS)[activation](sums), dtype)


def test_the_fused_product_sums_in_float32_and_its_gelu_keeps_small_results():
    x = torch.tensor([200.0, -200], device=DEVICE).half().repeat_interleave(512).expand(8, -1)
    assert not torch.ops.trtcore.fused_linear(x, x.abs(), None, None, "").any()
    x = torch.linspace(-4, 4, 4096, device=DEVICE).half().view(-1, 8)
    got = torch.ops.trtcore.fused_linear(x, torch.eye(8), None, None, "exact_gelu")
    torch.testing.assert_close(got.double(), F.gelu(x.double()), rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding", "activation"),
    [
        ((2, 3, 70, 45), (64, 3, 7, 7), [2, 2], [3, 3], "relu"),
        ((3, 1, 9, 100), (8, 1, 3, 5), [1, 3], [0, 2], ""),
        ((1, 3, 70, 66), (96, 3, 4, 4), [4, 4], [0, 0], "hardswish"),
        ((1, 8, 17, 17), (128, 8, 3, 3), [1, 1], [1, 1], "relu6"),
        *on_gpu(((9, 3, 320, 300), (40, 3, 3, 3), [2, 2], [1, 1], "silu")),
    ],
)
def test_the_first_convolution_is_pytorchs(dtype, image, kernel, stride, padding, activation):
    x, weight, bias = torch.randn(image).to(dtype), (torch.randn(kernel) / 4).to(dtype), torch.randn(kernel[0])
    x[0, 0, 4, 4] = torch.nan
    bias = bias if activation else None
    got = torch.ops.trtcore.first_convolution(x.to(DEVICE), weight, bias, stride, padding, activation)
    want = F.conv2d(x.double(), weight.double(), bias.double() if activation else None, stride, padding)
    assert_rounded(got, ACTIVATIONS[activation](want).movedim(1, -1), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("image", "kernel", "padding", "has_bias"),
    [
        ((2, 64, 21, 45), (3, 64, 3, 3), [1, 1], True),
        ((3, 8, 9, 16), (1, 8, 1, 1), [0, 0], False),
        ((1, 40, 12, 17), (7, 40, 9, 7), [2, 9], True),
        ((1, 104, 30, 5), (2, 104, 2, 5), [0, 0], True),
        # Strips of 4, 1 and 2 rows, with edges that cut them.
        *on_gpu(
            ((2, 72, 403, 330), (3, 72, 3, 3), [1, 1], True),
            ((1, 32, 401, 330), (4, 32, 9, 9), [4, 4], True),
            ((5, 16, 101, 130), (6, 16, 3, 4), [0, 3], False),
        ),
    ],
)
def test_the_last_convolution_is_pytorchs(dtype, image, kernel, padding, has_bias):
    x, weight, bias = torch.randn(image).to(dtype), (torch.randn(kernel) / 4).to(dtype), torch.randn(kernel[0])
    x[0, 0, 4, 4] = torch.nan
    pixels, bias = x.to(DEVICE).movedim(1, -1), bias if has_bias else None
    got = torch.ops.trtcore.last_convolution(pixels, weight.movedim(1, -1), bias, padding)
    assert got.is_contiguous()
    assert_rounded(got, F.conv2d(x.float(), weight.float(), bias, 1, padding).double(), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("image", "sides"),
    [((2, 24, 7, 9), (28, 20)), ((5, 1, 13, 11), (40, 64)), ((1, 6, 31, 17), (9, 34)), ((2, 3, 1, 5), (3, 1))],
)
def test_the_resize_kernel_is_pytorchs(image, sides, aligned, dtype):
    x = torch.randn(image).to(dtype)
    got = torch.ops.trtcore.bilinear_resize(x.to(DEVICE).movedim(1, -1), sides, aligned)
    assert_close(got.movedim(-1, 1), F.interpolate(x.double(), sides, mode="bilinear", align_corners=aligned).to(dtype))


WHOLE_IMAGES = [(1, 8, 1, 1), (3, 72, 90, 101), (16, 672, 7, 7), (70, 24, 5, 30), (17, 1160, 14, 14)]
CHUNKED_IMAGES = [(1, 8, 129, 128), (1, 64, 511, 513), (3, 264, 130, 131)]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", WHOLE_IMAGES + CHUNKED_IMAGES)
def test_the_mean_of_pixels_is_pytorchs_where_their_sum_overflows(shape, dtype):
    x = (1000 * (torch.randn(shape) + torch.randn(*shape[:2], 1, 1))).to(dtype)
    x[-1, -1, -1, -1] = torch.nan
    assert_rounded(torch.ops.trtcore.pixel_mean(x.to(DEVICE).movedim(1, -1)), x.double().mean((2, 3)), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", WHOLE_IMAGES + CHUNKED_IMAGES)
def test_the_maximum_of_pixels_is_pytorchs(shape, dtype):
    x = (torch.randn(shape) - 9).to(dtype)
    x[-1, -1, -1, -1], x[0, 0, 0, 0], x[0, 1], x[0, 2, -1, 0] = torch.nan, torch.nan, -torch.inf, torch.inf
    got = torch.ops.trtcore.pixel_max(x.to(DEVICE).movedim(1, -1))
    torch.testing.assert_close(got.cpu(), x.amax((2, 3)), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", GELUS)
def test_the_kernels_for_half_images_apply_a_gelu(name, dtype):
    x, weight, own = (3 * torch.randn(2, 8, 20, 21)).to(dtype), torch.randn(8, 8, 3, 3).to(dtype) / 8, torch.ops.trtcore
    pixels, exact, ones = x.to(DEVICE).movedim(1, -1), x.double(), [1, 1]
    for got, want in (
        (
            own.first_convolution(x.to(DEVICE), weight, None, ones, ones, name),
            F.conv2d(exact, weight.double(), None, 1, 1),
        ),
        (
            own.depthwise_convolution(pixels, weight[:, :1].movedim(0, -1), None, ones, ones, name),
            F.conv2d(exact, weight[:, :1].double(), None, 1, 1, groups=8),
        ),
        (own.group_norm(pixels, None, None, 2, 1e-5, name), F.group_norm(exact, 2)),
    ):
        assert_rounded(got.movedim(-1, 1), GELUS[name](want), dtype)


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("kind", "units", "sides", "options"),
    [
        (nn.LSTM, 64, (1, 1), {}),
        (nn.LSTM, 192, (11, 30), {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.GRU, 128, (25, 9), {"num_layers": 3, "bias": False}),
        *on_gpu((nn.LSTM, 512, (200, 150), {}), (nn.GRU, 448, (40, 33), {"bidirectional": True})),
    ],
)
def test_the_recurrence_is_pytorchs(dtype, kind, units, sides, options):
    layer = kind(24, units, **options).to(dtype).requires_grad_(False)
    count, sequences = layer.num_layers * (1 + layer.bidirectional), sides[not layer.batch_first]
    x, (states, cells) = 3 * torch.randn(*sides, 24).to(dtype), torch.randn(2, count, sequences, units).to(dtype)
    x[-1, -1, 0] = torch.nan if x.numel() > 24 else 0
    is_lstm, parameters = kind is nn.LSTM, [each.to(DEVICE) for each in layer._flat_weights]
    first = [states.to(DEVICE), cells.to(DEVICE)] if is_lstm else states.to(DEVICE)
    operator = torch.ops.trtcore.lstm if is_lstm else torch.ops.trtcore.gru
    got = operator(
        x.to(DEVICE), first, parameters, layer.bias, layer.num_layers, layer.bidirectional, layer.batch_first
    )
    output, last = layer.double()(x.double(), (states.double(), cells.double()) if is_lstm else states.double())
    for each, want in zip(got, (output, *(last if is_lstm else [last])), strict=True):
        assert each.is_contiguous()
        assert_rounded(each, want, dtype)


@pytest.mark.parametrize(
    ("name", "shapes", "others"),
    [
        ("fused_linear", [(4, 12), (8, 12)], (None, None, "")),
        ("fused_linear", [(4, 8), (8, 8), (8,), (3, 8)], ("",)),
        ("first_convolution", [(1, 3, 9, 9), (12, 3, 3, 3)], (None, [1, 1], [0, 0], "")),
        ("first_convolution", [(1, 3, 2, 9), (8, 3, 3, 3)], (None, [1, 1], [0, 0], "")),
        ("first_convolution", [(1, 3, 64, 64), (128, 3, 16, 16)], (None, [16, 16], [0, 0], "")),
        ("last_convolution", [(1, 9, 9, 12), (3, 3, 3, 12)], (None, [1, 1])),
        ("last_convolution", [(1, 9, 9, 16), (8, 3, 3, 16)], (None, [1, 1])),
        ("last_convolution", [(1, 9, 9, 16), (3, 3, 3, 16), (4,)], ([1, 1],)),
        ("pixel_mean", [(1, 9, 9, 12)], ()),
        ("bilinear_resize", [(1, 9, 9, 8)], ([4, 0], False)),
        ("max_pool", [(1, 16, 16, 8)], ([3, 3], [0, 1], [0, 0], [1, 1])),
        ("max_pool", [(1, 16, 16, 8)], ([11, 3], [1, 1], [0, 0], [1, 1])),
        ("max_pool", [(1, 16, 16, 8)], ([3], [1, 1], [0, 0], [1, 1])),
    ],
)
def test_the_kernels_refuse_what_they_cannot_run(name, shapes, others):
    with pytest.raises(RuntimeError, match="does not take"):
        getattr(torch.ops.trtcore, name)(*(torch.ones(each, device=DEVICE).half() for each in shapes), *others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_window_kernel_is_pytorchs_convolution_and_pooling(dtype):
    choose = random.Random(0)
    for name, activation in ACTIVATIONS.items():
        channels, sides = choose.choice([3, 6, 40, 256]), [choose.randint(9, 56) for _ in range(2)]
        size, stride = [choose.choice([2, 3, 5, 7]) for _ in range(2)], [choose.randint(1, 3) for _ in range(2)]
        padding, x = [choose.randint(0, each // 2) for each in size], (4 * torch.randn(3, channels, *sides)).to(dtype)
        x[0, 0, 4, 4], x[1, 1, 0, 0], x[2, 2] = torch.nan, torch.inf, -torch.inf
        weight, bias = torch.randn(channels, 1, *size), torch.randn(channels) if name else None
        pixels = x.to(DEVICE).movedim(1, -1)
        summed = torch.ops.trtcore.depthwise_convolution(pixels, weight.movedim(0, -1), bias, stride, padding, name)
        with torch.backends.mkldnn.flags(enabled=False):
            want = F.conv2d(x.float(), weight, bias, stride, padding, groups=channels)
        assert_close(summed.movedim(-1, 1), activation(want).to(dtype))
        want = F.max_pool2d(x, size, stride, padding, ceil_mode=not name)
        assert_close(torch.ops.trtcore.max_pool(pixels, size, stride, padding, want.shape[2:]).movedim(-1, 1), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 320, 17, 19), 32), ((3, 12, 1, 2), 1), ((1, 64, 150, 151), 64), ((2, 2048, 3, 5), 2)]
)
def test_the_group_norm_kernel_is_pytorchs(shape, groups, dtype):
    # The mean of the first image is far above its deviation, and the squares of the last overflow float16.
    x, (weight, bias) = torch.randn(shape), torch.randn(2, shape[1])
    x[0] += 50
    x[-1] *= 1000
    x[0, 0, 0, 0] = torch.nan if groups > 1 else 0
    pixels, exact = x.to(DEVICE, dtype).movedim(1, -1), x.to(dtype).double()
    got = torch.ops.trtcore.group_norm(pixels, weight, bias, groups, 1e-5, "silu").movedim(-1, 1)
    assert_close(got, F.silu(F.group_norm(exact, groups, weight.double(), bias.double())).to(dtype))
    got = torch.ops.trtcore.group_norm(pixels, None, None, groups, 0.5, "").movedim(-1, 1)
    assert_close(got, F.group_norm(exact, groups, eps=0.5).to(dtype))
