"""Instance norms run as group norms, unless one of a model's is more than that."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from placement_support import placing
from support import DEVICE, agree, agree_over, assert_close, ranged, relative_error

GROUP_NORM = "aten.native_group_norm"
NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}


def norm_for(shape, **options):
    norm = NORMS[len(shape)](shape[1], eps=0.01, **options)
    for each in norm.parameters():
        nn.init.normal_(each)
    return norm


def operators(fast):
    return {each.op for each in fast.report.operations}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("shape", [(2, 12, 700), (3, 8, 29, 27), (1, 16, 300, 260), (2, 8, 15, 16, 5)], ids=str)
def test_results_in_an_engine_and_placed(shape, affine, dtype):
    norm, x = norm_for(shape, affine=affine).to(dtype).eval(), (randn(shape) + 3).to(dtype)
    expected = F.instance_norm(x.double(), None, None, *(each.double() for each in norm.parameters()), eps=0.01)
    with placing("norm"):
        placed = trtcore.compile(norm.to(DEVICE), x.to(DEVICE), cache=False)
    whole = trtcore.compile(norm, x.to(DEVICE), fallback=False)
    assert GROUP_NORM in operators(whole) and [each.op for each in placed.report.placements] == [GROUP_NORM]
    for fast in whole, placed:
        assert relative_error(fast(x.to(DEVICE)).cpu().double(), expected) < max(torch.finfo(dtype).eps, 1e-5)


def test_a_large_mean_does_not_cancel():
    x = (randn(1, 8, 256, 256) + 100).half()
    fast = trtcore.compile(nn.InstanceNorm2d(8).eval(), x.to(DEVICE), fallback=False, verify=False)
    assert relative_error(fast(x.to(DEVICE)).cpu().double(), F.instance_norm(x.double())) < 2e-3


def test_an_image_without_a_batch_and_a_view_of_one_with_its_channels_last():
    norm = norm_for((1, 4, 1, 1), affine=True).eval()
    fast = agree(lambda x: (norm(x[0]), norm(x.permute(0, 3, 1, 2)).view(-1)), randn(2, 4, 6, 4))
    assert GROUP_NORM in operators(fast)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_size_but_the_channels_may_change(dtype):
    spec = ranged((1, 4, 2, 2), (2, 4, 8, 8), (3, 4, 20, 16), dtype=dtype)
    calls = [(randn(shape).to(dtype),) for shape in [(1, 4, 5, 16), (3, 4, 19, 3), (2, 4, 8, 8)]]
    assert GROUP_NORM in operators(agree_over(nn.InstanceNorm2d(4), spec, calls))


def test_channels_that_change():
    agree_over(F.instance_norm, ranged((2, 2, 9), (2, 3, 9), (2, 6, 9)), [(randn(2, 5, 9),)])


def test_running_statistics_beside_a_norm_without_them():
    tracking = norm_for((1, 4, 1), track_running_stats=True)
    tracking(randn(3, 4, 9) + 2)
    agree(nn.Sequential(nn.InstanceNorm1d(4), tracking), randn(2, 4, 9))


def test_running_statistics_that_a_call_updates():
    def norm(x, mean, variance):
        return F.instance_norm(x, mean, variance, use_input_stats=True)

    x, given = randn(2, 4, 9).to(DEVICE), [torch.zeros(4, device=DEVICE), torch.ones(4, device=DEVICE)]
    eager = [each.clone() for each in given]
    assert_close(trtcore.compile(norm, (x, *given))(x, *given), norm(x, *eager))
    assert_close(given, eager)


def test_options_still_name_the_instance_norm():
    norm, x = nn.InstanceNorm2d(4).eval(), randn(2, 4, 6, 5)
    assert [each.op for each in agree(norm, x, whole=False, run_in_torch=["aten.instance_norm"]).report.fallbacks] == [
        "aten.instance_norm"
    ]
    assert trtcore.explain(norm, x, precision=torch.half, keep_fp32=["aten.instance_norm"]).pins
