"""Models whose code knows their modules or tensors by identity, and so could tell them from trtcore's copies."""

import weakref

import pytest
import torch
from torch import randn, zeros

import trtcore
from state_support import Net, follows
from support import DEVICE, assert_close

# Each gives a table, and the key under which it knows a model.
TABLES = {
    "dict": (dict, lambda model: model.layer),
    "long dict": (lambda: dict.fromkeys(range(100), 1.0), lambda model: model.layer),
    "weak dict": (weakref.WeakKeyDictionary, lambda model: model.layer),
    "id of a module": (dict, lambda model: id(model.layer)),
    "id of a weight": (dict, lambda model: id(model.layer.weight)),
    "id of a buffer": (dict, lambda model: id(model.shift)),
    "tuple": (dict, lambda model: (model.layer, "gain")),
}


def known_by(kind, counts=False):
    make, key = TABLES[kind]
    gains = make()

    def step(self, x):
        self.calls += counts
        return x * gains.get(key(self), 1.0)

    model = Net(step, {"shift": zeros(1)}, calls=0)
    gains[key(model)] = 3.0
    return model


OF_TENSORS = ["id of a weight", "id of a buffer"]


@pytest.mark.parametrize("kind", [each for each in TABLES if each not in OF_TENSORS])
def test_a_table_still_knows_the_model(kind):
    assert not follows(lambda: known_by(kind)).report.fallbacks


@pytest.mark.parametrize("kind", OF_TENSORS)
def test_verification_shows_that_a_trace_has_other_tensors(kind):
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(known_by(kind), zeros(2, 3))


@pytest.mark.parametrize("kind", [list, set, weakref.WeakSet])
def test_a_collection_still_holds_the_model(kind):
    def make():
        model = Net(lambda self, x: -x if self.layer in marked else x)
        marked = kind([model.layer])
        return model

    assert not follows(make).report.fallbacks


@pytest.mark.parametrize("kind", TABLES)
def test_parts_are_refused_where_a_copy_would_differ(kind):
    with pytest.raises(trtcore.UnsupportedError, match="by identity"):
        trtcore.compile(known_by(kind, counts=True), zeros(2, 3))


@pytest.mark.parametrize("kind", [each for each in TABLES if each not in OF_TENSORS])
def test_they_are_refused_too_if_only_a_later_call_reads_the_table(kind):
    make, key = TABLES[kind]
    gains = make()

    def step(self, x):
        self.calls += 1
        return x * gains.get(key(self), 1.0) if self.calls > 20 else x

    gains[key(model := Net(step, calls=0))] = 3.0
    with pytest.raises(trtcore.UnsupportedError, match="through 'gains', or knows them by identity"):
        trtcore.compile(model, zeros(2, 3))


@pytest.mark.usefixtures("untimed_inference")
@pytest.mark.parametrize("kind", TABLES)
def test_accelerate_takes_such_a_model(kind):
    with torch.device(DEVICE):
        model, x = known_by(kind), randn(2, 3)
    want = model.layer(x) * 3
    handle = trtcore.accelerate(model, lambda: model(x))
    assert_close(model(x), want)
    assert handle.report.engine_calls == 1


class Tap:
    def __init__(self, target):
        self.target, self.seen = target, []

    def hook(self, module, inputs, output):
        if module is self.target:
            self.seen.append(output)


def test_a_hook_that_would_pass_over_the_copy_is_refused():
    model = Net(lambda self, x: x)
    model.layer.register_forward_hook(Tap(model.layer).hook)
    with pytest.raises(trtcore.UnsupportedError, match="by identity"):
        trtcore.compile(model, zeros(2, 3))


def test_a_cache_by_module_costs_no_engine():
    def make():
        cache = weakref.WeakKeyDictionary()

        def step(self, x):
            self.calls += 1
            return x * cache.setdefault(self, torch.arange(3.0)).to(x.device) * self.calls

        (model := Net(step, calls=0))(zeros(2, 3))
        return model

    assert [each.module for each in follows(make).report.engines] == ["layer"]
