"""Runs a model for each fault that TensorRT is known to have, to see that trtcore's workaround holds here."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, randn

from trtcore._cli.checks.support import agree, by_name, ranged, require_type


class Shortcut(nn.Module):
    """The block of a ResNet that adds the results of two convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.long = nn.Sequential(nn.Conv2d(256, 128, 3, 2, 1), nn.ReLU(), nn.Conv2d(128, 512, 1))
        self.short = nn.Conv2d(256, 512, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.long(x) + self.short(x)).relu()


def square_of_a_matrix() -> None:
    agree(lambda x, y: (x @ x, y @ (y * 2)), randn(64, 64), randn(64, 64).half())


def sum_of_convolutions() -> None:
    x = randn(2, 256, 56, 56)
    agree(Shortcut(), x, calls=[(x,)] * 10, fallback=False)


def grouped_convolutions_that_look_alike() -> None:
    windows = [nn.Conv2d(96, 96, size, stride, size // 2, groups=96) for stride in (1, 2) for size in (3, 5)]
    model = nn.Sequential(*(x for each in windows for x in (nn.Conv2d(8, 96, 1), each, nn.Conv2d(96, 8, 1))))
    calls = [(randn(count, 8, height, width),) for count, height, width in ((2, 6, 6), (1, 4, 4), (3, 5, 7))]
    agree(model, ranged((1, 8, 4, 4), (2, 8, 6, 6), (4, 8, 10, 10)), calls=calls, specialize=True)


def products_whose_shapes_hash_alike() -> None:
    first, second = nn.Linear(64, 128, bias=False), nn.Linear(64, 192, bias=False)
    calls = [(randn(rows, 64),) for rows in (8, 81, 122)]
    spec = ranged((2, 64), (8, 64), (128, 64))
    agree(lambda x: second(first(x)[:, -64:])[:, -64:], spec, calls=calls, specialize=True)


def float16_sums_that_pass_its_range() -> None:
    x, signs = torch.full((8, 4096), 32.0), torch.ones(64, 4096)
    signs[:, 2100:] = -1
    agree(lambda x, w: (F.linear(x, w), F.linear(x, w[:1])), x.half(), (2 * signs).half())


def nan_in_a_maximum() -> None:
    x = randn(1, 2, 6, 6)
    x[0, 0, 1, 1] = math.nan
    agree(lambda x: (x.amax(-1), x.minimum(x * 2), F.max_pool2d(x, 2), x.topk(2).values), x)


def rounding_near_a_tie() -> None:
    steps = torch.rand(64, 1) + 0.5
    agree(lambda x, step: (x / step).round(), steps * (torch.arange(-128, 128) + 0.5), steps, tolerance=0)


def narrowed_deconvolution() -> None:
    agree(lambda x, w: F.conv_transpose3d(x, w, stride=2).half(), randn(2, 4, 3, 6, 7), randn(4, 2, 2, 3, 3))


def input_that_only_gives_a_size() -> None:
    calls = [(randn(count), randn(4)) for count in (3, 9, 1, 3)]
    spec = ranged((1,), (3,), (9,))
    agree(lambda sized, x: x.expand(2 * len(sized), 4) + 1, spec, randn(4), calls=calls, specialize=True)


def gelu_and_averages() -> None:
    def both(x: Tensor, image: Tensor) -> Any:
        return F.gelu(x), F.avg_pool2d(image, 3, 2, 1), F.avg_pool2d(image, 3, 2, 1, count_include_pad=False)

    agree(both, torch.tensor([6e4, -6e4, -2.5]).half(), randn(2, 3, 7, 8))


def large_group_norm() -> None:
    agree(nn.GroupNorm(32, 128).half(), randn(2, 128, 128, 128).half(), fallback=False)


def layout_of_an_output() -> None:
    agree(lambda x, a: (F.avg_pool2d(x, 2).squeeze(-1), F.linear(a, a.sin())), randn(2, 3, 8, 2), randn(4, 4))


def transposed_lookup_that_is_read_twice() -> None:
    def biases(table: Tensor, places: Tensor) -> Any:
        bias = table[places].permute(2, 0, 1)[None]
        return bias, bias * 2

    agree(biases, randn(32, 6), torch.randint(32, (32, 32)))


def masked_and_shared_attention() -> None:
    def attend(query: Tensor, a: Tensor, b: Tensor, seen: Tensor) -> Any:
        return [F.scaled_dot_product_attention(*each) for each in ((query, a, a), (query, b, b), (a, b, b, seen))]

    for dtype in torch.float16, torch.bfloat16:
        require_type(dtype)
        agree(attend, *randn(3, 2, 4, 13, 32).to(dtype), randn(2, 1, 13, 13) > -0.5)


def attention_with_a_single_query() -> None:
    shapes = (1, 16), (16, 24), (16, 24)
    agree(lambda q, k, v: (q @ k / 4).softmax(-1) @ v.mT, *(randn(2, 2, *each).half() for each in shapes))


def strided_and_dilated_convolution() -> None:
    agree(nn.Conv2d(8, 8, 3, 2, 1, 2).half(), randn(2, 8, 15, 16).half())


def float32_without_tf32() -> None:
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Linear(30, 64))
    agree(model, randn(2, 32, 32, 32), tf32=False, tolerance=1e-5)


CHECKS = by_name(
    square_of_a_matrix,
    sum_of_convolutions,
    grouped_convolutions_that_look_alike,
    products_whose_shapes_hash_alike,
    float16_sums_that_pass_its_range,
    nan_in_a_maximum,
    rounding_near_a_tie,
    narrowed_deconvolution,
    input_that_only_gives_a_size,
    gelu_and_averages,
    large_group_norm,
    layout_of_an_output,
    transposed_lookup_that_is_read_twice,
    masked_and_shared_attention,
    attention_with_a_single_query,
    strided_and_dilated_convolution,
    float32_without_tf32,
)
