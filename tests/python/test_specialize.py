"""`specialize=True` gives each optimal shape a profile of its own."""

import pytest
import tensorrt_rtx
import torch
from torch import nn

import trtcore
from support import DEVICE, agree_over, assert_close, ranged
from trtcore._base import _C

OPTIMAL = [(1, 8, 4, 4), (2, 8, 6, 6)]
OTHERS = [(3, 8, 5, 7), (1, 8, 6, 6), (2, 8, 4, 4), (4, 8, 10, 10)]
SPEC = ranged((1, 8, 4, 4), OPTIMAL, (4, 8, 10, 10))


def grouped():
    return nn.Sequential(nn.Conv2d(8, 96, 1), nn.SiLU(), nn.Conv2d(96, 96, 5, 2, 2, groups=96), nn.Conv2d(96, 8, 1))


def calls(shapes):
    return [(torch.randn(shape),) for shape in shapes]


@pytest.fixture
def built_ranges(monkeypatch):
    """The smallest and largest shape of each profile that TensorRT is given."""
    ranges, set_shape = [], tensorrt_rtx.IOptimizationProfile.set_shape

    def noting(profile, name, smallest, optimal, largest):
        ranges.append((tuple(smallest), tuple(largest)))
        set_shape(profile, name, smallest, optimal, largest)

    monkeypatch.setattr(tensorrt_rtx.IOptimizationProfile, "set_shape", noting)
    return ranges


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": False}, {"run_in_torch": "1", "whole": False}])
def test_optimal_shapes_and_others_in_turn(options, built_ranges):
    rounds = _C.CALLS_BEFORE_GRAPH + 2 if DEVICE.type == "cuda" else 1
    fast = agree_over(grouped(), SPEC, calls((OPTIMAL + OTHERS) * rounds), specialize=True, **options)
    # A GPU's engines are built side by side.
    first = [each for each in built_ranges if each[0][1] == 8]
    assert first[:3] == [((1, 8, 4, 4), (4, 8, 10, 10)), *((shape, shape) for shape in OPTIMAL)]
    assert all("\nspecialized 1\n" in text for _, text in fast._contents.programs[0].engines())


@torch.no_grad()
def test_it_outlives_new_weights_and_a_rebuild(tmp_path, monkeypatch, built_ranges):
    model = grouped().eval()
    fast = trtcore.compile(model, SPEC, specialize=True, cache=False)
    first = list(built_ranges)
    model[0].weight.mul_(2)
    trtcore.save(fast.update_weights(model.state_dict()), tmp_path / "saved.trtcore")
    monkeypatch.setattr(tensorrt_rtx, "__version__", "1.6.99")
    with pytest.warns(UserWarning, match="rebuilding"):
        loaded = trtcore.load(tmp_path / "saved.trtcore")
    assert built_ranges == 3 * first
    for (x,) in calls(OPTIMAL + OTHERS):
        assert_close(loaded(x.to(DEVICE)), model(x))


@pytest.mark.parametrize("specialize", [False, True])
def test_an_engine_that_does_not_read_the_input_that_changes(specialize):
    specs = torch.randn(4), ranged((2,), [(3,), (7,)], (9,))
    inputs = [(torch.randn(4), torch.randn(length)) for length in (2, 3, 7, 9)]
    agree_over(lambda x, unused: x.sin(), specs, inputs, specialize=specialize)


def test_an_onnx_model(built_ranges):
    model = nn.Linear(8, 4).eval().requires_grad_(False)
    source = torch.onnx.export(model, (torch.randn(3, 8),), dynamic_shapes=({0: "rows"},), verbose=False).model_proto
    fast = trtcore.compile(source, dims={"rows": (1, 3, 9)}, specialize=True, cache=False)
    assert built_ranges[-2:] == [((1, 8), (9, 8)), ((3, 8), (3, 8))]
    for (x,) in calls([(3, 8), (5, 8), (3, 8), (3, 8)]):
        assert_close(fast(x.to(DEVICE)), model(x))
