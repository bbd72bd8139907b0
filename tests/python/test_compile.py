"""The arguments of compile, its failures, and what it prints."""

import copy
import inspect
import io
import logging
import sys
import warnings

import pytest
import torch
from torch import nn, randn

import trtcore
from support import DEVICE, agree, assert_close, compile_unchecked
from trtcore import Input
from trtcore._engines.layers import Replay

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about machines without a GPU")


def test_an_unknown_option_suggests_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'cuda_graphs'"):
        trtcore.compile(torch.relu, randn(2), cuda_graph=False)


@pytest.mark.parametrize(
    "option",
    [{"executor": "gpu"}, {"device": "cuda:99"}, {"device": "gpu"}, {"target": "fast"}, {"target": 61},
     {"optimization_level": 9}, {"workspace_bytes": "1GB"}, {"verify": "no"}],
    ids=str,
)  # fmt: skip
def test_a_bad_value_names_its_option(option):
    with pytest.raises(trtcore.InputError, match=next(iter(option))):
        trtcore.compile(torch.relu, randn(2), **option)


@no_gpu
@pytest.mark.parametrize("target", [89, "8.9", (8, 9), ["sm_86", 12.0]], ids=str)
def test_builder_options_are_taken_as_people_type_them(target):
    agree(nn.Linear(3, 3), randn(2, 3), target=target, optimization_level=1, workspace_bytes=1 << 28)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ((nn.Linear(2, 2),), "example inputs"),
        ((nn.Linear, randn(2)), "must be a module"),
        (({"weight": randn(2)}, randn(2)), "must be a module"),
        (("missing.pt2", randn(2)), "missing.pt2"),
        ((nn.Linear(2, 2), [randn(2), randn(2)]), r"\(\[a, b\],\)"),
        ((nn.Linear(2, 2, device="meta"), randn(2)), "meta"),
        ((nn.Linear(2, 2), randn(2).to_sparse()), "dense"),
        ((torch.clone, randn(2).to(torch.float8_e5m2fnuz)), "float8_e5m2fnuz"),
    ],
)
def test_bad_arguments_are_explained(arguments, fragment):
    with pytest.raises(trtcore.InputError, match=fragment):
        trtcore.compile(*arguments)


@pytest.mark.parametrize(
    ("keywords", "fragment"),
    [
        ({}, "needs shape"),
        ({"shape": (-1, 3)}, "negative"),
        ({"shape": 3}, "sequence of integers"),
        ({"shape": (3,), "dtype": torch.int64}, "example="),
        ({"shape": (3,), "dtype": "half"}, "torch.dtype"),
        ({"shape": (3,), "max_shape": (4,)}, "not both"),
        ({"min_shape": (4,), "opt_shape": (2,), "max_shape": (8,)}, "order"),
        ({"min_shape": (1,), "opt_shape": (2, 2), "max_shape": (8,)}, "number of axes"),
        ({"shape": (3, 3), "names": ["batch"]}, "each of the 2 axes"),
    ],
)
def test_a_bad_input_description_is_explained(keywords, fragment):
    with pytest.raises(trtcore.InputError, match=fragment):
        Input(**keywords)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 8)], ids=type)
def test_active_dropout_or_batch_norm_is_refused(layer):
    with pytest.raises(trtcore.InputError, match=r"call `\.eval\(\)`"):
        trtcore.compile(nn.Sequential(layer), randn(3, 4))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(self.layer(x.mul_(2))) + 0


def test_the_model_its_examples_and_the_random_state_are_never_changed():
    model, x = Counter(), randn(2)
    weights, example, random_state = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    fast = trtcore.compile(model, x)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert_close([fast(x.to(DEVICE, copy=True)) for _ in range(2)][1], 2 * model.layer(2 * x))
    assert_close((model.state_dict(), x), (weights, example))


@pytest.mark.parametrize("split", [(), "aten.linear"])
def test_the_module_keeps_the_weights_it_was_compiled_with(split):
    model, x = nn.Linear(2, 2).to(DEVICE), randn(2, device=DEVICE)
    with torch.inference_mode():
        fast, expected = compile_unchecked(model, x, run_in_torch=split), model(x)
    nn.init.zeros_(model.weight)
    assert_close(fast.half().cpu()(x), expected)


def two_steps(x):
    y = x.exp()
    return y.tanh() + y


@pytest.mark.parametrize("when", ["a setter is rejected", "the build fails"])
def test_any_error_that_tensorrt_logs_is_a_build_error_with_the_op_and_source_line(monkeypatch, when):
    def faulty(self, x, **attributes):
        if when == "the build fails":
            return self._net.add_cast(self._net.add_cast(x, self._api.DataType.FP8).get_output(0), x.dtype)
        layer = self._net.add_softmax(x)
        layer.axes = 0  # TensorRT logs this, and goes on to return a plan
        return layer

    monkeypatch.setattr(Replay, "activation", faulty)
    with pytest.raises(trtcore.BuildError, match=r"aten\.tanh") as error:
        compile_unchecked(two_steps, randn(2, 3))
    assert f"{__file__}:{inspect.getsourcelines(two_steps)[1] + 2}" in str(error.value)


def test_a_missing_tensorrt_says_what_to_install(monkeypatch):
    monkeypatch.setenv("TRTCORE_TENSORRT", "tensorrt_that_is_not_installed")
    with pytest.raises(trtcore.BuildError, match=r"TRTCORE_TENSORRT.*pip install 'tensorrt-rtx"):
        trtcore.compile(torch.relu, randn(2))


@pytest.mark.gpu
def test_an_engine_that_tensorrt_refuses_on_this_gpu_says_what_to_install(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trtcore._engines.building._attempt", lambda *arguments: torch.zeros(999).byte().numpy())
        with pytest.raises(trtcore.LoadError, match=r"(?s)refuses.*compute capability.*pip install"):
            trtcore.compile(nn.Linear(2, 2), randn(2), cache=False)
    agree(nn.Linear(2, 2), randn(2))


@no_gpu
def test_without_a_gpu_one_warning_says_so_and_tensorrt_can_be_demanded():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fast = trtcore.compile(torch.relu, randn(2))
        fast(randn(2))
    assert [("reference executor" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert fast.report.executor == "reference" and fast.report.engines[0].size_bytes > 0
    with pytest.raises(trtcore.BuildError, match="needs a GPU"):
        trtcore.compile(torch.relu, randn(2), executor="tensorrt")


@pytest.mark.gpu
def test_with_a_gpu_the_reference_executor_runs_only_when_asked_for():
    assert agree(torch.relu, randn(2)).report.executor == "tensorrt"
    fast = agree(torch.relu, randn(2), executor="reference")
    assert fast.report.executor == "reference" and fast(randn(2, device=DEVICE)).is_cuda


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "wanted", "shown"), [(Terminal, True, True), (Terminal, False, False), (io.StringIO, True, False)]
)
def test_progress_shows_on_a_terminal_only_and_always_goes_to_logging(monkeypatch, caplog, stream, wanted, shown):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream())
    with caplog.at_level(logging.INFO, "trtcore"):
        compile_unchecked(torch.relu, randn(2), progress=wanted)
    assert "Building 1 engine" in caplog.text
    assert ("Building 1 engine" in sys.stderr.getvalue()) if shown else sys.stderr.getvalue() == ""
