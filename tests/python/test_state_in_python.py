"""State that no engine can carry, wherever a model keeps it, and which so stays in Python around the engines."""

import array
import collections
import contextvars
import ctypes
import functools
import io
import itertools
import mmap
import multiprocessing
import os
import queue
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn, zeros

import trtcore
from state_support import Net, follows
from support import assert_close, on_device
from trtcore._frontends.pytorch.isolation import require_movable

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. no part", "ignore:.*torch.jit", "ignore:.*weight_norm")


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


def count_in_a_table(self, x):
    self.counts[Tally] = self.counts.get(Tally, 0) + 1
    return x * self.counts[Tally]


def bump_value(self, x):
    self.gain.value += 1
    return x * self.gain.value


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
    "ctypes number": lambda: Net(bump_value, gain=ctypes.c_int()),
    "ctypes array": lambda: Net(bump_array, gain=(ctypes.c_float * 2)()),
    "weak dict": lambda: Net(count_in_a_table, counts=weakref.WeakKeyDictionary()),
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


def count_in_the_environment(self, x):
    os.environ[self.place] = str(int(os.getenv(self.place)) + 1)
    return x * int(os.environ[self.place])


@pytest.mark.parametrize("kind", ["thread", "context", "weak reference", "weak proxy", "file", "queue", "environment"])
def test_state_that_is_not_the_models_own_is_advanced_by_real_calls_only(kind, tmp_path, monkeypatch):
    tally, line, x = Tally(), queue.SimpleQueue(), randn(2, 3)
    for count in (1, 2, 3):
        line.put(count)
    monkeypatch.setenv("CALLS_SO_FAR", "0")
    (tmp_path / "gains").write_bytes(bytes([1, 2, 3]))
    with open(tmp_path / "gains", "rb") as file:
        step, place = {
            "thread": (count_in_an_object, in_thread()),
            "context": (count_in_a_variable, contextvars.ContextVar("calls", default=0)),
            "weak reference": (count_in_an_object, weakref.ref(tally)),
            "weak proxy": (count_in_an_object, weakref.proxy(tally)),
            "file": (lambda self, x: x * self.place.read(1)[0], file),
            "queue": (lambda self, x: x * self.place.get_nowait(), line),
            "environment": (count_in_the_environment, "CALLS_SO_FAR"),
        }[kind]
        model = Net(step, place=place)
        fast = trtcore.compile(model, x, verify=False)
        for count in (1, 2, 3):
            assert_close(fast(on_device(x)), model.layer(x) * count)


UNCOPIED = {
    "memoryview": lambda: Net(bump_array, gain=memoryview(bytearray(1))),
    "mapped memory": lambda: Net(bump_array, gain=mmap.mmap(-1, 1)),
    "shared number": lambda: Net(bump_value, gain=multiprocessing.Value("i")),
}


@pytest.mark.parametrize("kind", UNCOPIED)
def test_state_that_cannot_be_copied_is_refused(kind):
    with pytest.raises(trtcore.UnsupportedError, match="needs a copy of this model"):
        trtcore.compile(UNCOPIED[kind](), zeros(2, 3), verify=False)


def test_what_a_model_merely_holds_costs_it_no_engine(tmp_path):
    with open(tmp_path / "log", "w") as log:
        held = {"log": log, "local": in_thread(), "gone": weakref.ref(Tally()), "buffer": io.BytesIO(b"1")}
        held |= {"line": queue.SimpleQueue(), "memory": mmap.mmap(-1, 1), "view": memoryview(b"1")}
        assert not follows(lambda: Net(lambda self, x: print("called", file=self.log) or x, **held)).report.fallbacks


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(0)])
def test_a_change_to_the_shape_of_an_input_reaches_the_caller(change):
    class Reshaping(nn.Module):
        def forward(self, x):
            return change(x) * 2

    fast, ours, theirs = trtcore.compile(Reshaping(), zeros(2, 3)), on_device(x := randn(2, 3)).clone(), x
    assert_close([fast(ours), ours], [Reshaping()(theirs), theirs])
