"""Each test plants a fault, and expects its place and its cause."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from support import compile_unchecked, on_device, ranged, relative_error
from trtcore._compiler.diagnosis import CutMode, guilty
from trtcore._engines.layers import Replay
from trtcore._runtime.drivers import reference_layers as layers
from trtcore._spec.report import Place


class Squash(nn.Module):
    def forward(self, x):
        return x.tanh() + x


class Swell(nn.Module):
    def forward(self, x):
        return (x * 300).square() / 300


def around(middle):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), middle, *(nn.Linear(8, 8) for _ in range(4)))
    for layer in model[:3] + model[4:]:
        nn.init.orthogonal_(layer.weight)
    return model


def line_of(module):
    return f"{__file__}:{inspect.getsourcelines(module.forward)[1] + 1}"


X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def wrong_tanh(monkeypatch):
    """Both executors then give what a converter that chose the wrong layer would."""
    monkeypatch.setitem(layers._ACTIVATIONS, "TANH", layers._ACTIVATIONS["SIGMOID"])
    plant_in_tensorrt(monkeypatch)


def plant_in_tensorrt(monkeypatch):
    right = Replay.activation
    monkeypatch.setattr(
        Replay, "activation", lambda self, x, function, **rest: right(self, x, function="SIGMOID", **rest)
    )


@pytest.mark.parametrize("options", [{}, {"precision": torch.float16}, {"run_in_torch": "1"}])
def test_verify_names_a_wrong_converter(wrong_tanh, options):
    model = around(Squash())
    with pytest.raises(trtcore.AccuracyError, match=r"aten.tanh in '3' at .*run_in_torch=\['3'\]") as raised:
        trtcore.compile(model, ranged((1, 8), (4, 8), (9, 8)), cache=False, **options)
    found = raised.value.diagnosis
    assert (found.op, found.module, found.source, found.cause) == ("aten.tanh", "3", line_of(Squash), "converter")
    trtcore.compile(model, X, cache=False, **found.options)


def test_a_wrong_converter_in_a_half_model(wrong_tanh):
    model = around(Squash()).half()
    found = trtcore.diagnose(compile_unchecked(model, X.half()), model, X.half())
    assert (found.module, found.cause) == ("3", "converter")


@pytest.mark.gpu
def test_a_fault_in_tensorrt(monkeypatch):
    plant_in_tensorrt(monkeypatch)
    model = around(Squash())
    found = trtcore.diagnose(compile_unchecked(model, X), model, X)
    assert (found.module, found.cause, found.options) == ("3", "tensorrt", {"run_in_torch": ["3"]})


def test_the_reference_executor_clears_the_converter_in_few_builds():
    class Cuts:
        places = tuple(Place("aten.relu", f"block[{index}]", "") for index in range(1000))
        tolerance, on_tensorrt, is_lowered, is_narrow = 0.01, True, True, False
        builds = 0

        def error(self, index, way):
            self.builds += 1
            return float(way is CutMode.AS_ASKED and index >= 613)

    cuts = Cuts()
    found = guilty(cuts, print)
    assert (found.module, found.cause, found.options) == ("block[613]", "tensorrt", {"run_in_torch": ["block[[]613]"]})
    assert cuts.builds <= 11


@pytest.mark.parametrize("through_file", [False, True])
def test_overflow_on_inputs_that_calibration_did_not_see(through_file, tmp_path):
    model = around(Swell())
    for layer in model[:3]:
        layer.bias.data.zero_()
    fast = trtcore.compile(model, X / 20, precision=torch.float16)
    if through_file:
        trtcore.save(fast, tmp_path / "m.trtcore")
        fast = trtcore.load(tmp_path / "m.trtcore")
    assert trtcore.diagnose(fast, model, X / 20) is None
    found = trtcore.diagnose(fast, model, X)
    assert (found.module, found.source, found.cause) == ("3", line_of(Swell), "precision")
    assert "keep_fp32=['3']" in str(found)
    mended = trtcore.compile(model, X / 20, precision=torch.float16, **found.options)
    assert relative_error(mended(on_device(X)), model(X)) < 0.01


def test_a_wrong_decomposition(monkeypatch):
    monkeypatch.setattr("trtcore._frontends.pytorch.capture.decompositions._from_users", {})

    @torch.library.custom_op("diagnosed::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    trtcore.decomposition(double)(lambda x: x * 3)

    class Doubling(nn.Module):
        def forward(self, x):
            return double(x.relu()) + 1

    model = around(Doubling())
    with pytest.raises(trtcore.AccuracyError) as raised:
        trtcore.compile(model, X)
    found = raised.value.diagnosis
    assert (found.op, found.module, found.source, found.cause) == (
        "diagnosed.double",
        "3",
        line_of(Doubling),
        "converter",
    )
    trtcore.compile(model, X, **found.options)


def test_a_fault_in_one_element_of_many(monkeypatch):
    monkeypatch.setattr("trtcore._frontends.pytorch.capture.decompositions._from_users", {})

    @torch.library.custom_op("diagnosed::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    trtcore.decomposition(copy)(lambda x: F.pad(x[1:], (1, 0)))
    with pytest.raises(trtcore.AccuracyError, match="1 of 100000 elements") as raised:
        trtcore.compile(lambda x: copy(x) * 2, torch.rand(100_000) + 1)
    assert raised.value.diagnosis.op == "diagnosed.copy"


def test_a_model_whose_weights_have_changed():
    model = around(Squash())
    fast = trtcore.compile(model, X)
    model[1].bias.data += 1
    with pytest.raises(trtcore.InputError, match=r"'1\.bias' is not what the module was compiled with"):
        trtcore.diagnose(fast, model, X)
    with pytest.raises(trtcore.InputError, match="needs the tensors"):
        trtcore.diagnose(fast, model, trtcore.Input((4, 8)))
