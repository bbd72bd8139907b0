"""Faults that must be impossible: operands in the wrong form, and values of the wrong type."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from support import DEVICE, agree, assert_close, compile_unchecked, on_device, relative_error
from trtcore._base import _C
from trtcore._engines import tensorrt as _tensorrt

WEIGHTED = {
    "conv_bn_relu": (
        lambda x, w, b, mean, var, g, h: F.batch_norm(F.conv2d(x, w, b), mean, var.abs() + 1, g, h).relu(),
        [(2, 3, 6, 6), (4, 3, 3, 3), (4,), (4,), (4,), (4,), (4,)],
    ),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, groups=2), [(2, 4, 9), (6, 2, 3), (6,)]),
    "deconv": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2), [(1, 3, 4, 4), (3, 2, 3, 3), (2,)]),
    "linear": (F.linear, [(2, 5, 8), (3, 8), (3,)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), [(2, 8), (8,), (8,)]),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), [(2, 4, 5), (4,), (4,)]),
    "prelu": (F.prelu, [(2, 3, 4), (3,)]),
    "clamp": (torch.clamp, [(2, 3), (3,), ()]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 4, 8), (1, 2, 5, 8), (1, 2, 5, 8), (4, 5)]),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_every_operand_may_be_a_constant_or_computed(name):
    function, shapes = WEIGHTED[name]
    constants = [randn(shape) for shape in shapes]
    count = len(shapes)
    choices = [
        [True] * count,
        *([(i == one) != flip for i in range(count)] for one in range(count) for flip in (False, True)),
    ]

    def mixes(*inputs):
        operands = (
            [x + 0.5 if computed else c for computed, x, c in zip(each, inputs, constants, strict=True)]
            for each in choices
        )
        return [function(*each) for each in operands]

    agree(mixes, *(randn(shape) for shape in shapes))


def test_weights_computed_from_parameters():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    agree(nn.Sequential(convolution, nn.BatchNorm2d(4), nn.ReLU()), randn(1, 3, 8, 8))


def test_int64_stays_exact():
    constant = torch.tensor([2**62 + 1, -(2**53) - 1, 3])
    agree(
        lambda x, h: (x + constant, x * (2**33 + 1), (x - constant) // 7, x == constant, h * 2),
        constant - torch.tensor([1, 0, 1]),
        randn(3).half(),
    )


def test_float64_runs_in_pytorch_and_is_not_narrowed():
    fast = agree(lambda x: ((x.relu().double() + 1e-9) - x.relu().double(), x * 2), randn(5), whole=False)
    assert {each.reason for each in fast.report.fallbacks} == {"TensorRT has no float64"}
    assert fast.report.engines


def test_a_layer_that_tensorrt_lacks_is_a_fallback_with_that_reason(monkeypatch):
    monkeypatch.setattr(_tensorrt.TensorRT, "limits", lambda *_: _C.Limits("TensorRT 10.3", {"cumulative"}, set()))
    fast = agree(lambda x: x.exp().cumsum(0) * 2, randn(5), whole=False)
    assert [(each.op, each.reason) for each in fast.report.fallbacks] == [
        ("aten.cumsum", "TensorRT 10.3 has no cumulative layer")
    ]


def test_a_type_that_the_target_lacks_is_a_fallback_with_that_reason():
    (fallback,) = trtcore.explain(torch.relu, randn(3).bfloat16(), target="7.5").fallbacks
    assert "SM75 has no bfloat16" in fallback.reason


DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_promotion_follows_pytorch(first):
    values = torch.tensor([1.0, 2, 3, 100])

    def mixes(x, *others):
        operands = [*others, *(each[2] for each in others), 3, 2.5, True]
        return [
            function(x, y) for function, y in itertools.product((torch.add, torch.mul, torch.div, torch.lt), operands)
        ]

    agree(mixes, values.to(first), *(values.flip(0).to(dtype) for dtype in DTYPES))


class Interpolator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.PReLU(8))
        self.decode = nn.ConvTranspose2d(8, 2, 4, 2, 1)

    def forward(self, first, second, timestep):
        frames = torch.cat([first, second], 1)
        flow = self.decode(self.encode(frames - frames.mean((2, 3), keepdim=True))).tanh()
        warped = F.grid_sample(first.float(), flow.permute(0, 2, 3, 1).float(), align_corners=True)
        return warped.to(first.dtype) * 0.5 + second * 0.5


@pytest.mark.parametrize(
    "split",
    [
        (),
        "encode.0",
        "encode.1",
        "decode",
        "aten.mean",
        "aten.grid_sampler_2d",
        "aten._to_copy",
        "aten.mul",
        "aten.cat",
    ],
)
def test_types_at_every_boundary_are_the_captured_graphs(split):
    model = Interpolator().half().eval().to(DEVICE)
    inputs = (torch.rand(1, 3, 16, 16).half(), torch.rand(1, 3, 16, 16).half(), torch.tensor(0.5))
    fast = trtcore.compile(model, inputs, run_in_torch=split)
    assert bool(fast.report.fallbacks) == bool(split)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = fast(*inputs)
    assert (got.dtype, got.device) == (torch.float16, DEVICE)
    assert relative_error(got, model(*on_device(inputs))) < 4e-3


def test_autocast_inside_the_model_is_kept():
    layer = nn.Linear(8, 8).to(DEVICE)

    def model(x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return layer(x)

    x = randn(2, 8, device=DEVICE)
    assert_close(compile_unchecked(model, x)(x), model(x))
