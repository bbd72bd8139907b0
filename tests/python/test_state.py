"""Models that keep something between calls, or that do more in Python than compute their result."""

import collections
import copy
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, zeros

import trtcore
from state_support import Net, follows
from support import DEVICE, assert_close, on_device, ranged

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. no part", "ignore:.*torch.jit", "ignore:.*weight_norm")


@dataclasses.dataclass(slots=True)
class Memory:
    hidden: torch.Tensor


def smooth(self, x):
    self.h = 0.5 * self.h + x
    return self.h


def previous(self, x):
    old, self.h = self.h, x
    return old


def pair(self, x):
    h, c = self.hidden
    self.hidden = (h + x, c * 0.5 + h)
    return h * c + x


def window(self, x):
    self.frames.append(x)
    return self.frames[0] - self.frames[-1]


def exchange(self, x):
    self.both["a"], self.both["b"] = self.both["b"] + x, self.both["a"]
    return self.both["a"] * 2


def remember(self, x):
    self.memory.hidden = torch.cat([self.memory.hidden, x], 1)[:, 3:]
    return self.memory.hidden.sum(1)


def count_in_a_tensor(self, x):
    self.h += 1
    return x * self.h


def adapt(self, x):
    self.layer.bias.data.add_(x[0])
    return x


def drift(self, x):
    self.h = self.h * (1 + 4e-7)
    return x * (self.h > 1 + 1e-6)


CARRIED = {
    "buffer": lambda: Net(smooth, {"h": zeros(2, 3)}),
    "old value returned": lambda: Net(previous, {"h": zeros(2, 3)}),
    "attribute": lambda: Net(smooth, h=zeros(2, 3)),
    "one tensor twice in a tuple": lambda: Net(pair, hidden=(zeros(2, 3),) * 2),
    "full deque": lambda: Net(window, frames=collections.deque([randn(2, 3), randn(2, 3)], 2)),
    "dict": lambda: Net(exchange, both={"a": randn(2, 3), "b": randn(2, 3)}),
    "object with slots": lambda: Net(remember, memory=Memory(zeros(2, 6))),
    "attribute in place": lambda: Net(count_in_a_tensor, h=zeros(())),
    "parameter in place": lambda: Net(adapt),
    "drift in the last bits": lambda: Net(drift, h=torch.ones(())),
}


@pytest.mark.parametrize("kind", CARRIED)
def test_engines_carry_tensors_from_call_to_call(kind):
    assert not follows(CARRIED[kind]).report.fallbacks


def test_carried_state_is_saved(tmp_path):
    twin = (torch.manual_seed(1) and CARRIED["attribute"]()).requires_grad_(False)
    fast, x = trtcore.compile(twin, zeros(2, 3)), randn(2, 3)
    assert_close(fast(on_device(x)), twin(x))
    trtcore.save(fast, tmp_path / "model.trtcore")
    want = twin(x)
    for module in (trtcore.load(tmp_path / "model.trtcore"), copy.deepcopy(fast), fast):
        assert_close(module(on_device(x)), want)


def test_a_function_carries_the_state_of_the_module_that_it_calls():
    def make():
        model = CARRIED["buffer"]()
        return lambda x: model(x) + 1

    assert not follows(make).report.fallbacks


def cache_by_shape(self, x):
    if self.shape != x.shape:
        self.shape, self.grid = x.shape, x.new_ones(x.shape[0], 1).cumsum(0)
    return x + self.grid


def cache_the_longest(self, x):
    if self.table is None or len(self.table) < x.shape[0]:
        self.table = torch.arange(x.shape[0], device=x.device)[:, None].cos()
    return x * self.table[: x.shape[0]]


def keep_for_inspection(self, x):
    self.attention = x.softmax(1)
    return self.attention * x


def memoized():
    grid = functools.cache(lambda: torch.arange(3.0))
    return Net(lambda self, x: x + grid())


def normed():
    model = Net(lambda self, x: x)
    nn.utils.weight_norm(model.layer)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(cache_by_shape, shape=None),
        lambda: Net(cache_the_longest, table=None),
        lambda: Net(keep_for_inspection),
        memoized,
        normed,
    ],
)
def test_caches_and_values_that_no_call_reads_leave_plain_engines(make):
    fast = follows(make, ranged((2, 3), (3, 3), (4, 3)), (3, 4, 2))
    assert not fast.report.fallbacks and all(each.whole for each in fast._contents.programs)


def test_a_cache_that_depends_on_earlier_sizes_stays_in_python():
    def stretch(self, x):
        self.longest = max(self.longest, x.shape[0])
        return x / self.longest

    fast = follows(lambda: Net(stretch, longest=0), ranged((2, 3), (3, 3), (6, 3)), (3, 6, 2))
    assert fast.report.engines[0].module == "layer"


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.h, self.calls = zeros(2, 3), 0

    def forward(self, x):
        self.h = self.h + x
        return self.h * 2


class ScriptedCounter(Scripted):
    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("cls", [Scripted, ScriptedCounter])
def test_torchscript_keeps_its_attributes(cls):
    follows(lambda: torch.jit.script(cls()))


def test_a_generator_that_compiling_would_use_up_is_refused():
    gains = (each for each in range(9))
    with pytest.raises(trtcore.UnsupportedError, match=r"iterator '.*gains'"):
        trtcore.compile(lambda x: x * next(gains), zeros(2))
    assert next(gains) == 0


def test_a_hook_on_all_modules_sees_real_calls_only():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fast = trtcore.compile(Net(lambda self, x: x), zeros(2, 3))
        assert nn.Linear not in seen
        fast(on_device(zeros(2, 3)))
    assert seen.count(nn.Linear) == 1


def test_hooks_write_to_the_users_objects_in_real_calls_only():
    class Recorder:
        def __init__(self):
            self.seen = []

        def hook(self, module, inputs, output):
            self.seen.append(output)

    model, recorder, latest, x = Net(lambda self, x: x.relu()), Recorder(), {}, randn(2, 3)
    model.layer.register_forward_hook(recorder.hook)
    model.register_forward_hook(lambda module, inputs, output: latest.update(output=output))
    fast = trtcore.compile(model, zeros(2, 3))
    assert fast.report.engines and not recorder.seen and not latest
    got = fast(on_device(x))
    assert_close(recorder.seen, [F.linear(x, model.layer.weight, model.layer.bias)])
    assert latest["output"] is got


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_pythons_random_numbers_are_drawn_in_every_call(draw):
    fast = trtcore.compile(Net(lambda self, x: x + draw()), zeros(2, 3), verify=False)
    x = on_device(zeros(2, 3))
    assert not torch.equal(fast(x), fast(x))


def test_an_except_clause_does_not_hide_a_branch_on_data():
    def step(self, x):
        try:
            return x * (x.numpy(force=True).max() > 5)
        except Exception:
            return x

    model = Net(step)
    fast, x = trtcore.compile(model, torch.full((2, 3), 100.0), verify=False), zeros(2, 3)
    assert_close(fast(on_device(x)), model(x))


def test_assignments_to_arguments_reach_the_caller(tmp_path):
    def step(x, state, batch):
        state.frames.append(x * 2)
        state.order[:] = state.order[::-1]
        batch["sum"] = sum(state.frames) + batch.pop("shift")
        return batch

    def arguments(device):
        frames, order = collections.deque([zeros(2, device=device)] * 2, 2), [randn(1).to(device), randn(1).to(device)]
        return types.SimpleNamespace(frames=frames, order=order)

    fast = trtcore.compile(step, (randn(2), arguments("cpu"), {"shift": randn(2)}))
    assert not fast.report.fallbacks
    trtcore.save(fast, tmp_path / "step.trtcore")
    ours, theirs = arguments(DEVICE), arguments("cpu")
    for module in (fast, fast, fast):
        x, shift, before = randn(2), randn(2), list(ours.order)
        batch = {"shift": on_device(shift)}
        assert module(on_device(x), ours, batch) is batch
        assert_close(batch, step(x, theirs, {"shift": shift}))
        assert_close(list(ours.frames), list(theirs.frames))
        assert ours.order[0] is before[1]
    with pytest.raises(trtcore.UnsupportedError, match="assigns to the items of an argument"):
        torch.jit.script(fast)


def test_a_loaded_module_makes_assignments_too(tmp_path):
    def step(x, state):
        state["h"] = state["h"] + x

    trtcore.save(trtcore.compile(step, (randn(2), {"h": randn(2)})), tmp_path / "step.trtcore")
    loaded, state = trtcore.load(tmp_path / "step.trtcore"), on_device({"h": zeros(2)})
    for _ in range(2):
        assert loaded(on_device(torch.ones(2)), state) is None
    assert state["h"].tolist() == [2, 2]
