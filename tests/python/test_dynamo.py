"""torch.compile(model, backend="trtcore")."""

import copy
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

import trtcore
from support import DEVICE, assert_close
from trtcore._compiler.compilation import Compilation

TARGET = "trtcore._hybrid.parts.dynamo:backend"
pytestmark = pytest.mark.filterwarnings("error:trtcore. a graph stays")


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    """The report of each compile."""
    if "trtcore" not in torch.compiler.list_backends():  # a source tree has no entry points
        torch._dynamo.register_backend(metadata.EntryPoint("trtcore", TARGET, "").load(), "trtcore")
    torch.compiler.reset()
    made, module = [], Compilation.module

    def recording(self):
        fast, settings = module(self)
        made.append(fast.report)
        return fast, settings

    monkeypatch.setattr(Compilation, "module", recording)
    return made


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(0.3)).to(DEVICE).eval()


def images(count=2, size=6):
    return torch.randn(count, 2, size, size, device=DEVICE)


def test_the_package_declares_the_back_end():
    declaration = f'[project.entry-points.torch_dynamo_backends]\ntrtcore = "{TARGET}"'
    assert declaration in (Path(__file__).parents[2] / "pyproject.toml").read_text()


@torch.no_grad()
def test_graph_breaks(reports):
    model = network()

    def function(x):
        y = model(x)
        return y.exp() + 1 if x.sum() > 0 else y.sin() - 1

    fast = torch.compile(function, backend="trtcore")
    for x in (images().abs(), -images().abs(), images().abs()):
        assert_close(fast(x), function(x))
    assert [(len(each.engines), each.fallbacks) for each in reports] == [(1, [])] * 3


@torch.inference_mode()
def test_dynamic_sizes_have_no_upper_bound(reports):
    with torch.inference_mode(False):
        model = network()

    def function(x, offset):
        return model(x).view(x.shape[0], -1) / x.shape[2] + offset, x.shape[0] * 2

    fast = torch.compile(function, backend="trtcore", dynamic=True)
    for count, size in ((3, 6), (4, 9), (8, 5), (3, 40), (4, 70)):
        x = images(count, size)
        assert_close(fast(x, 0.5), function(x, 0.5))
    assert [(len(each.engines), each.fallbacks) for each in reports] == [(1, [])] * 2
    assert_close(fast(x, 2.5), function(x, 2.5))


@torch.no_grad()
def test_weights_are_baked_in_until_they_change(reports):
    model, x = network(), images()
    fast = torch.compile(model, backend="trtcore")
    assert_close(fast(x), model(x))
    assert len(reports[0].engines[0].inputs) == 1
    for tensor in (model[0].weight, model[1].running_mean, model[0].bias):
        tensor.data.add_(1)
        assert_close(fast(x), model(x))
    assert len(reports) == 2


@torch.no_grad()
def test_buffers_and_inputs_change_in_place():
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mul_(2)
            return self.total * 3

    model = Summing().to(DEVICE)
    twin = copy.deepcopy(model)
    fast = torch.compile(model, backend="trtcore")
    for x in torch.tensor([[0.0] * 3, [1.0] * 3, [2.0] * 3], device=DEVICE):
        first, second = x.clone(), x.clone()
        assert_close((fast(first), first, model.total), (twin(second), second, twin.total))


def test_with_gradients_on_it_runs_but_does_not_train(reports):
    model, x = network(), images()

    def function(x):
        with torch.no_grad():
            y = x + 1
        return model(y)

    result = torch.compile(function, backend="trtcore")(x)
    assert_close(result, function(x))
    assert reports and torch.is_grad_enabled()
    with pytest.raises(trtcore.UnsupportedError, match="inference only"):
        result.sum().backward()


@torch.no_grad()
def test_options(reports):
    model, x = network(), images()
    assert_close(torch.compile(model, backend="trtcore", options={"run_in_torch": "aten.leaky_relu"})(x), model(x))
    assert [each.op for each in reports[0].fallbacks] == ["aten.leaky_relu"]
    with pytest.raises(Exception, match="Did you mean 'verify'"):
        torch.compile(lambda x: x + 1, backend="trtcore", options={"verfy": False})(x)


@torch.no_grad()
def test_a_graph_that_returns_a_view_of_its_input_stays_in_torch():
    x = images()
    with pytest.warns(UserWarning, match="a view"):
        view, _ = torch.compile(lambda x: (x[0], x + 1), backend="trtcore")(x)
    assert view.data_ptr() == x.data_ptr()
