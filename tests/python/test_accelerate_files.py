"""Saving a handle or a module compiled in parts, and loading its engines into a new object."""

import copy
import decimal
import enum
import os
import tracemalloc
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from accelerating import Pipeline, accelerated, calls_of, in_engines, no_capture, rows
from support import DEVICE, assert_close, relative_error
from trtcore._hybrid.accelerate import fingerprint

pytestmark = pytest.mark.usefixtures("untimed_inference")


def test_engines_reach_a_new_object_with_the_same_weights(tmp_path):
    pipe, x, path = Pipeline(), rows(64), tmp_path / "pipe.trtcore"
    pipe.body.config.folder = "/here"
    expected, handle = pipe(x), accelerated(pipe, lambda: pipe(x))
    trtcore.save(handle, path)
    assert x[0].cpu().numpy().tobytes() not in path.read_bytes()

    new = Pipeline()
    new.body.config.folder = "/there"
    with no_capture():
        loaded = trtcore.load(path, into=new)
        assert calls_of(loaded, lambda: assert_close(new(x), expected)) == (4, 0)
    assert in_engines(loaded) == in_engines(handle) and loaded.report.work_share == 1
    trtcore.save(loaded, tmp_path / "again.trtcore", portable=False)

    new.heads["last"].bias.data += 1
    assert calls_of(loaded, lambda: assert_close(new(x), expected + 1)) == (3, 1)
    with pytest.raises(trtcore.UnsupportedError, match=r"'heads.last.bias' has changed.*update"):
        trtcore.save(loaded, path)
    assert calls_of(loaded.update(), lambda: assert_close(new(x), expected + 1)) == (4, 0)

    other = Pipeline()
    other.body.linear.weight[0, 0] += 1e-6
    with pytest.raises(trtcore.LoadError, match=r"'body.linear.weight' differs"):
        trtcore.load(path, into=other)
    assert "forward" not in vars(other.body)
    with pytest.raises(trtcore.LoadError, match="module 'body', which this Linear lacks"):
        trtcore.load(path, into=nn.Linear(2, 2))
    with pytest.raises(trtcore.LoadError, match="into=model"):
        trtcore.load(path)

    # Other settings are not ignored either.
    for change in (
        lambda body: body.scaling.update(default=2.001),
        lambda body: vars(body.config).update(sign="minus"),
    ):
        change((other := Pipeline()).body)
        twin = copy.deepcopy(other)
        with pytest.warns(UserWarning, match=r"handle\.update\(\)"):
            loaded = trtcore.load(path, into=other)
            assert calls_of(loaded, lambda: [assert_close(other(x), twin(x)) for _ in range(2)]) == (2, 6)  # noqa: B023


class Limited(nn.Module):
    """A layer whose `limit`, given its `setting`, changes nothing for small inputs."""

    def __init__(self, limit, setting):
        super().__init__()
        torch.manual_seed(1)
        self.limit, self.setting, self.layer = limit, setting, nn.Linear(4, 4).to(DEVICE)

    def forward(self, x):
        return self.limit(self.layer(x), self.setting)


def of_a_library(function):
    function.__code__ = function.__code__.replace(co_filename=pytest.__file__)
    return function


Mode = enum.Enum("Mode", ["FREE", "CLIPPED"])
# A limit, a setting for which it does nothing, and one for which it clips large values.
SETTINGS = {
    "text": (lambda y, mode: y.clamp(max=6) if mode == "clip" else y, "free", "clip"),
    "text in place of None": (lambda y, mode: y.clamp(max=6) if mode else y, None, "clip"),
    "text in a configuration": (
        lambda y, config: y.clamp(max=6) if config.clips == "yes" else y,
        types.SimpleNamespace(clips="no"),
        types.SimpleNamespace(clips="yes"),
    ),
    "text in a dict that is walked": (
        lambda y, steps: y.clamp(max=6) if "clip" in steps.values() else y,
        {"only_step": "free"},
        {"only_step": "clip"},
    ),
    "text in an object that is listed": (
        lambda y, steps: y.clamp(max=6) if "clip" in vars(steps).values() else y,
        types.SimpleNamespace(only_step="free"),
        types.SimpleNamespace(only_step="clip"),
    ),
    "text under a computed name": (
        lambda y, config: y.clamp(max=6) if getattr(config, f"mode_{y.dim()}") == "clip" else y,
        types.SimpleNamespace(mode_2="free"),
        types.SimpleNamespace(mode_2="clip"),
    ),
    "text under one of several names": (
        lambda y, config: y.clamp(max=6) if "clip" in [getattr(config, each) for each in ("early", "late")] else y,
        types.SimpleNamespace(early="free", late="free"),
        types.SimpleNamespace(early="free", late="clip"),
    ),
    "text under a name that a library computes": (
        of_a_library(lambda y, config: y.clamp(max=6) if getattr(config, f"mode_{y.dim()}") == "clip" else y),
        types.SimpleNamespace(mode_2="free"),
        types.SimpleNamespace(mode_2="clip"),
    ),
    "version in a dict that is walked": (
        lambda y, steps: y.clamp(max=6) if "2" in steps.values() else y,
        {"step_version": "1"},
        {"step_version": "2"},
    ),
    "version that the model reads": (
        lambda y, config: y.clamp(max=6) if config.version == "2" else y,
        types.SimpleNamespace(version="1"),
        types.SimpleNamespace(version="2"),
    ),
    "enum": (lambda y, mode: y.clamp(max=6) if mode is Mode.CLIPPED else y, Mode.FREE, Mode.CLIPPED),
    "library's function": (lambda y, activation: activation(y), F.relu, F.relu6),
    "own function": (lambda y, activation: activation(y), lambda y: y * 1, lambda y: y.clamp(max=6)),
    "decimal": (lambda y, most: y.clamp(max=float(most)), decimal.Decimal(9999), decimal.Decimal(6)),
    "set": (lambda y, limits: y.clamp(max=min(limits)), {9999}, {6}),
}


@pytest.mark.filterwarnings("ignore:trtcore. (calls of|.* differs from)")
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_that_differs_counts_even_if_the_first_calls_agree(kind, tmp_path):
    limit, free, clipped = SETTINGS[kind]
    model, x, path = Limited(limit, free), rows(8), tmp_path / "model.trtcore"
    trtcore.save(accelerated(model, lambda: model(x)), path)
    for setting, counts in ((free, (3, 0)), (clipped, (0, 3))):
        new, twin = Limited(limit, setting), Limited(limit, setting)
        handle = trtcore.load(path, into=new)
        assert calls_of(handle, lambda: [assert_close(new(y), twin(y)) for y in (x, x, x * 30)]) == counts  # noqa: B023


@pytest.mark.filterwarnings("ignore:trtcore. (calls of|.* differs from)")
def test_so_does_an_environment_variable(tmp_path, monkeypatch):
    def make():
        return Limited(lambda y, side: y.clamp(max=float(os.getenv(f"{side.upper()}_LIMIT", "9999"))), "top")

    model, x, path = make(), rows(8), tmp_path / "model.trtcore"
    trtcore.save(accelerated(model, lambda: model(x)), path)
    for name, counts in (("OTHER_LIMIT", (3, 0)), ("TOP_LIMIT", (0, 3))):
        monkeypatch.setenv(name, "6")
        handle, twin = trtcore.load(path, into=(new := make())), make()
        assert calls_of(handle, lambda: [assert_close(new(y), twin(y)) for y in (x, x, x * 30)]) == counts  # noqa: B023


class Configured(nn.Module):
    def __init__(self, setting):
        super().__init__()
        torch.manual_seed(1)
        self.setting, self.layer = setting, nn.Linear(4, 4).to(DEVICE)

    def forward(self, x):
        return self.layer(x) * self.setting["gain"] + self.setting.get("shift", 0) * getattr(self.layer, "sign", 1)


def test_a_text_beside_those_that_are_looked_up_costs_no_engine(tmp_path):
    model, new = (Configured({"gain": 2, "run_name": name}) for name in ("first", "second"))
    x, path = rows(8), tmp_path / "model.trtcore"
    trtcore.save(accelerated(model, lambda: model(x)), path)
    assert calls_of(trtcore.load(path, into=new), lambda: assert_close(new(x), model(x))) == (1, 0)


@pytest.mark.filterwarnings("ignore:trtcore. calls of")
@pytest.mark.parametrize(
    "limits",
    [
        lambda: [x for name, x in os.environ.items() if name.startswith("LIMIT_")],
        lambda: [os.getenv(name, "9999") for name in ("LIMIT_OF_ROOM", "LIMIT_OF_HOUSE")],
    ],
)
def test_a_variable_that_is_searched_for_counts(limits, monkeypatch):
    model, x = Limited(lambda y, _: y.clamp(max=min([9999, *map(int, limits())])), None), rows(8) * 30
    want, handle = model(x), accelerated(model, lambda: model(x))
    monkeypatch.setenv("LIMIT_OF_HOUSE", "6")
    assert calls_of(handle, lambda: assert_close(model(x), want.clamp(max=6))) == (0, 1)


def test_a_configuration_that_went_through_a_file_is_the_same(tmp_path):
    @of_a_library
    def limit(y, config):
        return y * config.gains[1] + len(config.library_version[:0])

    model, x, path = Limited(limit, types.SimpleNamespace(gains=(1, 2), library_version="1")), rows(8), tmp_path / "m"
    trtcore.save(accelerated(model, lambda: model(x)), path)
    new = Limited(limit, types.SimpleNamespace(gains=[1, 2], library_version="2"))
    assert calls_of(trtcore.load(path, into=new), lambda: assert_close(new(x), model(x))) == (1, 0)


@pytest.mark.parametrize(("error", "counts"), [(2**-11, (1, 0)), (0.1, (0, 1))])
def test_the_first_call_allows_for_rounding_that_the_model_magnifies(error, counts, tmp_path):
    def limited(folder):
        return Limited(lambda y, _: (100 * y).sin(), types.SimpleNamespace(folder=folder))

    model, x, path, new = limited("/here"), rows(64), tmp_path / "model.trtcore", limited("/there")
    trtcore.save(accelerated(model, lambda: model(x)), path)
    handle, expected = trtcore.load(path, into=new), limited("")(x)
    # The original stands in for TF32, which an engine has only on a GPU.
    with mock.patch.object(F, "linear", lambda *given, linear=F.linear: linear(*given) * (1 + error)):
        assert calls_of(handle, lambda: new(x)) == counts
    assert relative_error(new(x), expected) < 1e-3


def test_engines_serve_under_another_release_of_python(tmp_path, monkeypatch):
    model, x, path = Limited(lambda y, _: y * 2, None), rows(8), tmp_path / "model.trtcore"
    trtcore.save(accelerated(model, lambda: model(x)), path)
    # Other bytecode for the same result stands for what another release would make of the source.
    new = Limited(lambda y, _: y + y, None)
    monkeypatch.setattr(
        fingerprint, "sys", types.SimpleNamespace(implementation=types.SimpleNamespace(cache_tag="next"))
    )
    assert calls_of(trtcore.load(path, into=new), lambda: assert_close(new(x), model(x))) == (1, 0)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        return self.inner(x) if x.sum() > 0 else x


def test_a_module_compiled_in_parts_is_saved(tmp_path):
    model, x, path = Branching().to(DEVICE), rows(2).abs(), tmp_path / "model.trtcore"
    trtcore.save(trtcore.compile(Branching(), x.cpu(), cache=False), path)
    expected = model(x)
    with no_capture():
        assert calls_of(trtcore.load(path, into=model), lambda: assert_close(model(x), expected)) == (1, 0)


def test_saving_copies_no_weights(tmp_path):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))).to(DEVICE)
    handle = accelerated(model, lambda: model(torch.randn(1, 1024, device=DEVICE)))
    tracemalloc.start()
    try:
        trtcore.save(handle, tmp_path / "model.trtcore")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(trtcore.LoadError, match="Leave out into"):
        trtcore.save(trtcore.compile(torch.relu, torch.ones(2), cache=False), tmp_path / "whole.trtcore")
        trtcore.load(tmp_path / "whole.trtcore", into=model)
