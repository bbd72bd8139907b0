"""Models that keep something between calls, or that do more in Python than compute their result."""

import array
import collections
import contextvars
import copy
import dataclasses
import functools
import io
import itertools
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, zeros

import trtcore
from support import DEVICE, assert_close, on_device, ranged
from trtcore._frontends.pytorch.isolation import require_movable

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. no part", "ignore:.*torch.jit", "ignore:.*weight_norm")


class Net(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step, self.layer = step, nn.Linear(3, 3)
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        vars(self).update(attributes)
        self.eval()

    def forward(self, x):
        return self.step(self, self.layer(x))


@dataclasses.dataclass(slots=True)
class Memory:
    hidden: torch.Tensor


def follows(make, inputs=None, sizes=(2, 2, 2, 2), **options):
    """Compiles one model, and calls it beside a twin. The model must end as it began."""
    model, twin, untouched = (torch.manual_seed(1) and make() for _ in range(3))
    fast = trtcore.compile(model, zeros(2, 3) if inputs is None else inputs, cache=False, **options)
    calls = [randn(size, 3) for size in sizes]
    with torch.no_grad():
        for x in calls:
            assert_close(fast(on_device(x)), twin(x))
        assert_close(model(calls[0]), untouched(calls[0]))
    return fast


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


def start_empty(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h * 2


def grow(self, x):
    self.past = [*self.past, x]
    return torch.stack(self.past).mean(0)


def late_counter(self, x):
    self.calls += 1
    return x if self.calls < 4 else -x


def first_call_differs(self, x):
    first, self.first = self.first, False
    return x * 2 if first else x


def write_through_a_view(self, x):
    self.h.add_(x)
    return self.row * 1


def viewed():
    h = zeros(2, 3)
    return Net(write_through_a_view, {"h": h}, row=h[0])


def rebind_data(self, x):
    self.h.data = self.h + x
    return self.h * 1


def bump_array(self, x):
    self.gain[0] += 1
    return x * float(self.gain[0])


def take_turns(self, x):
    self.gains[key] = gain = self.gains.pop(key := next(iter(self.gains)))
    return x * gain


def change_type(self, x):
    self.one = 1.0 if type(self.one) is int else 1
    return x * (type(self.one) is int)


def delay(self, x):
    self.line.put(x)
    return self.line.get() if self.line.qsize() > 3 else x


def tensor_over_array(step, buffer=False):
    memory = np.zeros((2, 3), np.float32)
    shared = {"h": torch.from_numpy(memory)}
    return Net(step, shared, memory=memory) if buffer else Net(step, memory=memory, **shared)


def write_tensor_read_array(self, x):
    self.h.add_(x.to(self.h.device))
    return x + float(self.memory[0, 0])


def write_array_read_tensor(self, x):
    self.memory += 1
    return x + self.h.to(x.device)


def array_with_a_view():
    history = np.zeros(8)
    return Net(lambda self, x: bump_array(self, x) * float(self.history[5]), history=history, gain=history[5::-1])


class Child(nn.Module):
    def forward(self, x):
        parent = self.parent() if isinstance(self.parent, weakref.ref) else self.parent
        parent.calls += 1
        return x


def weakly_linked(link):
    model = Net(lambda self, x: self.child(x) * self.calls, calls=0)
    model.child = Child()
    vars(model.child)["parent"] = link(model)
    return model


def counting_class():
    class Counting(Net):
        calls = 0

    def step(self, x):
        Counting.calls += 1
        return x * Counting.calls

    return Counting(step)


def counting_global():
    scope = {"calls": 0}
    exec("def bump():\n global calls\n calls += 1\n return calls\ndef step(self, x):\n return x * bump()", scope)
    return Net(scope["step"])


def counting_in(find, make):
    """Returns a model that counts in the object which `find` reaches from what `make` wraps around it."""

    def step(self, x):
        find(self.held).calls += 1
        return x * find(self.held).calls

    return lambda: Net(step, held=make(with_calls(Tally())))


def with_calls(holder):
    holder.calls = 0
    return holder


class Tally:
    calls = 0


class Stream(io.BytesIO):
    pass


def first(items):
    return next(iter(items))


def counting_on(make):
    return counting_in(lambda held: held, lambda _: with_calls(make()))


IN_PYTHON = {
    "starts as None": lambda: Net(start_empty, h=None),
    "growing list": lambda: Net(grow, past=[]),
    "counter that shows late": lambda: Net(late_counter, calls=0),
    "long list": lambda: Net(lambda self, x: self.seen.append(1) or x * (len(self.seen) > 102), seen=[0] * 100),
    "iterator": lambda: Net(lambda self, x: x * next(self.gains), gains=itertools.cycle([1, 1, 1, 2])),
    "flag": lambda: Net(first_call_differs, first=True),
    "view of a buffer": viewed,
    "data": lambda: Net(rebind_data, {"h": zeros(2, 3)}),
    "array": lambda: Net(bump_array, gain=np.zeros(1)),
    "own generator": lambda: Net(lambda self, x: x * self.draws.random(), draws=random.Random(0)),
    "order of a dict": lambda: Net(take_turns, gains={"a": 1.0, "b": 1.0, "c": 2.0}),
    "order of an OrderedDict": lambda: Net(take_turns, gains=collections.OrderedDict(a=1.0, b=1.0, c=2.0)),
    "type of a number": lambda: Net(change_type, one=1),
    "array of the standard library": lambda: Net(bump_array, gain=array.array("i", [0])),
    "stream": lambda: Net(lambda self, x: x * self.gains.read(1)[0], gains=io.BytesIO(bytes([1, 1, 1, 2, 3]))),
    "queue": lambda: Net(delay, line=queue.Queue()),
    "UserDict": counting_in(lambda held: held["a"], lambda tally: collections.UserDict(a=tally)),
    "ChainMap": counting_in(lambda held: held["a"], lambda tally: collections.ChainMap({"a": tally})),
    "frozenset": counting_in(first, lambda tally: frozenset([tally])),
    "key of a dict": counting_in(first, lambda tally: {tally: None}),
    "array of objects": counting_in(first, lambda tally: np.array([tally])),
    "attribute of a tensor": counting_on(lambda: zeros(1)),
    "attribute of a parameter": counting_on(lambda: nn.Parameter(zeros(1))),
    "attribute of an OrderedDict": counting_on(collections.OrderedDict),
    "attribute of a partial": counting_on(lambda: functools.partial(print)),
    "attribute of a stream": counting_on(Stream),
    "view of an array": array_with_a_view,
    "weak reference to the parent": lambda: weakly_linked(weakref.ref),
    "weak proxy of the parent": lambda: weakly_linked(weakref.proxy),
}


@pytest.mark.parametrize("kind", IN_PYTHON)
def test_other_state_stays_in_python_around_engines(kind):
    fast = follows(IN_PYTHON[kind], verify=False)
    assert [each.module for each in fast.report.engines] == ["layer"]


@pytest.mark.parametrize("make", [counting_class, counting_global])
def test_state_outside_the_model_is_advanced_by_real_calls_only(make):
    model, x = make(), randn(2, 3)
    fast = trtcore.compile(model, x, verify=False)
    for count in (1, 2, 3):
        assert_close(fast(on_device(x)), model.layer(x) * count)


@pytest.mark.parametrize("buffer", [False, True])
@pytest.mark.parametrize("step", [write_tensor_read_array, write_array_read_tensor])
def test_a_tensor_and_an_array_go_on_sharing_their_memory(step, buffer):
    make = functools.partial(tensor_over_array, step, buffer)
    follows(make, verify=False, executor="reference", device="cpu")
    with pytest.raises(trtcore.UnsupportedError, match="'h' shares its memory with a NumPy array"):
        require_movable(make(), torch.device("meta"))


def in_thread():
    local = threading.local()
    local.calls = 0
    return local


def count_in_a_variable(self, x):
    self.place.set(self.place.get() + 1)
    return x * self.place.get()


def count_in_an_object(self, x):
    place = self.place() if isinstance(self.place, weakref.ref) else self.place
    place.calls += 1
    return x * place.calls


@pytest.mark.parametrize("kind", ["thread", "context", "weak reference", "weak proxy", "file"])
def test_state_that_is_not_the_models_own_is_advanced_by_real_calls_only(kind, tmp_path):
    tally, x = Tally(), randn(2, 3)
    (tmp_path / "gains").write_bytes(bytes([1, 2, 3]))
    with open(tmp_path / "gains", "rb") as file:
        step, place = {
            "thread": (count_in_an_object, in_thread()),
            "context": (count_in_a_variable, contextvars.ContextVar("calls", default=0)),
            "weak reference": (count_in_an_object, weakref.ref(tally)),
            "weak proxy": (count_in_an_object, weakref.proxy(tally)),
            "file": (lambda self, x: x * self.place.read(1)[0], file),
        }[kind]
        model = Net(step, place=place)
        fast = trtcore.compile(model, x, verify=False)
        for count in (1, 2, 3):
            assert_close(fast(on_device(x)), model.layer(x) * count)


def test_what_a_model_merely_holds_costs_it_no_engine(tmp_path):
    with open(tmp_path / "log", "w") as log:
        held = {"log": log, "local": in_thread(), "gone": weakref.ref(Tally()), "buffer": io.BytesIO(b"1")}
        assert not follows(lambda: Net(lambda self, x: print("called", file=self.log) or x, **held)).report.fallbacks


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(0)])
def test_a_change_to_the_shape_of_an_input_reaches_the_caller(change):
    class Reshaping(nn.Module):
        def forward(self, x):
            return change(x) * 2

    fast, ours, theirs = trtcore.compile(Reshaping(), zeros(2, 3)), on_device(x := randn(2, 3)).clone(), x
    assert_close([fast(ours), ours], [Reshaping()(theirs), theirs])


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
