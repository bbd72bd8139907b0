"""Ranges whose sizes go in steps, from `Input(multiple_of=)`."""

import itertools
import warnings

import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from support import DEVICE, agree_over, assert_close, compile_unchecked, on_device, ranged
from trtcore._files.pytorch import save_program, save_script

IMAGES = ranged((1, 2, 4, 4), (2, 2, 8, 8), (2, 2, 16, 12), multiple_of=(1, 1, 4, 4))
EVERY_IMAGE = [(randn(n, 2, h, w),) for n, h, w in itertools.product((1, 2), (4, 8, 12, 16), (4, 8, 12))]


class Halving(nn.Module):
    """A U-Net that takes another path at each level for each odd side."""

    def __init__(self, levels):
        super().__init__()
        self.down = nn.Conv2d(2, 2, 3, 2, 1)
        self.inner = Halving(levels - 1) if levels > 1 else nn.Identity()

    def forward(self, x):
        y = F.interpolate(self.inner(self.down(x)), scale_factor=2.0)
        y = y[:, :, :-1] if x.shape[2] % 2 else y
        return x + (y[..., :-1] if x.shape[3] % 2 else y)


@pytest.fixture(scope="module")
def unet():
    model = Halving(2).eval()
    return model, agree_over(model, [IMAGES], EVERY_IMAGE, verify=True)


def test_multiples_need_one_engine(unet):
    assert len(unet[1].report.engines) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    ("save", "load"),
    [
        (trtcore.save, trtcore.load),
        (save_script, torch.jit.load),
        (save_program, lambda path: torch.export.load(path).module()),
    ],
)
def test_a_saved_module_serves_every_multiple(unet, tmp_path, save, load):
    model, fast = unet
    path = tmp_path / ("model.pt2" if save is save_program else "model")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "trtcore: (?!there is no GPU)")
        save(fast, path)
    loaded = load(path)
    for call in EVERY_IMAGE:
        assert_close(loaded(*on_device(call)), model(*call))


def test_a_size_between_the_steps_is_refused(unet):
    with pytest.raises(trtcore.InputError, match="Axis 3 goes in steps of 4; resize it, say to 8"):
        unet[1](randn(1, 2, 8, 9, device=DEVICE))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.view(-1, 3, 2).sum(1), x.shape[0] // 3, x[: x.shape[0] // 3] * x.shape[0]),
        lambda x: x + 1 if x.shape[0] % 2 else x.view(-1, 12),
        lambda x: x.mul_(2) if x.shape[0] > 3 else x.add_(1),
        lambda x: x * len(range(x.shape[0])),
    ],
)
@pytest.mark.parametrize("optimal", [3, 9])
def test_paths_and_sizes_within_the_steps(model, optimal):
    spec = ranged((3, 2), (optimal, 2), (12, 2), multiple_of=3)
    agree_over(model, [spec], [(randn(rows, 2),) for rows in (3, 6, 9, 12)], verify=True)


def test_steps_cross_engine_boundaries():
    def model(x):
        return torch.lgamma(x.view(-1, 4, 2).sum(1).abs() + 1).repeat(x.shape[0] // 4, 1) * 2

    agree_over(model, [ranged((4, 2), (8, 2), (12, 2), multiple_of=4)], [(randn(4, 2),), (randn(12, 2),)], whole=False)


@pytest.mark.parametrize(("other", "names"), [(4, None), (4, ("n",)), (1, None)])
def test_axes_in_steps_may_be_tied(other, names):
    specs = [ranged((4,), (8,), (16,), multiple_of=step, names=names) for step in (4, other)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "trtcore: the model does not work for every size")
        fast = agree_over(lambda a, b: torch.stack([a, b]), specs, [(randn(n), randn(n)) for n in (4, 8, 12, 16)])
    with pytest.raises(trtcore.InputError):
        fast(*on_device([randn(8), randn(12)]))


def test_an_image_and_its_smaller_mask_go_together():
    specs = [ranged((4,), (8,), (16,), multiple_of=4), ranged((1,), (2,), (4,))]
    calls = [(randn(4 * n), randn(n)) for n in (1, 2, 3, 4)]
    agree_over(lambda x, mask: torch.stack([x.view(-1, 4).sum(1), mask]), specs, calls)


def test_calibration_batches_are_filled_up_to_a_multiple():
    spec, model = ranged((2, 8), (4, 8), (8, 8), multiple_of=2), nn.Linear(8, 8).eval()
    fast = compile_unchecked(model, spec, precision=torch.float16, calibration=[randn(11, 8)])
    assert fast(randn(6, 8, device=DEVICE)).shape == (6, 8)


@pytest.mark.parametrize("run_in_torch", [(), "Neg"])
def test_an_onnx_model_takes_multiples(run_in_torch):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        main (float[n, 2] x) => (float[m, 8] y) <int64[2] shape = {-1, 8}> {
            a = Exp(x)  b = Neg(a)  y = Reshape(b, shape)
        }""")
    fast = trtcore.compile(model, ranged((4, 2), (8, 2), (16, 2), multiple_of=4), run_in_torch=run_in_torch)
    for x in (randn(4, 2), randn(12, 2), randn(16, 2)):
        assert_close(fast(x.to(DEVICE)), -x.exp().view(-1, 8))
    with pytest.raises(trtcore.InputError, match="steps of 4"):
        fast(randn(6, 2, device=DEVICE))


@pytest.mark.parametrize(
    ("multiple_of", "message"),
    [
        (8, r"min_shape \(1, 8\) has the size 1 on axis 0"),
        ((1, 16), "such as 16"),
        ((8,), "each of the 2 axes"),
        ((1, 0), "above 0"),
        ((1, 2.5), "whole number"),
    ],
)
def test_multiples_that_do_not_fit_are_explained(multiple_of, message):
    with pytest.raises(trtcore.InputError, match=message):
        ranged((1, 8), (2, 16), (8, 32), multiple_of=multiple_of)


def test_axes_of_one_name_need_the_same_steps():
    specs = [ranged((4,), (8,), (16,), multiple_of=step, names=["n"]) for step in (4, 2)]
    with pytest.raises(trtcore.InputError, match=r"4\.\.16 in steps of 2.*4\.\.16 in steps of 4"):
        trtcore.compile(torch.add, specs)
