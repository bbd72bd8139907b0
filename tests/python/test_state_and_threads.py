"""Compiling while other threads write to objects that the model can reach."""

import collections
import contextlib
import queue
import threading
import time
import types

import pytest
import torch
from torch import randn

import trtcore
from state_support import Net
from support import assert_close, on_device

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. no part", "ignore:.*outside the engines")
total = 0


@contextlib.contextmanager
def meanwhile(write):
    """Calls `write` with 1, 2, 3 and so on in another thread. Yields a list that ends up with those numbers."""
    written, stop = [], threading.Event()

    def keep_writing():
        while not stop.wait(0.0005):
            write(len(written) + 1)
            written.append(len(written) + 1)

    thread = threading.Thread(target=keep_writing, daemon=True)
    thread.start()
    try:
        yield written
    finally:
        stop.set()
        thread.join()


def slowly(step):
    """Returns a step that is sure to meet the other thread."""
    return lambda self, x: time.sleep(0.01) or step(self, x)


def compile_and_compare(model):
    x = randn(2, 3)
    assert_close(trtcore.compile(model, x, verify=False)(on_device(x)), model(x))


def drained(line):
    return [line.get() for _ in range(line.qsize())]


def add_to_total(_):
    global total
    total += 1


@pytest.mark.parametrize("kind", [list, collections.deque, set, dict])
@pytest.mark.parametrize("held", [False, True])
def test_a_container_that_the_model_reads_keeps_another_threads_items(kind, held):
    items = kind()
    add = {set: lambda n: items.add(n), dict: lambda n: items.setdefault(n)}.get(kind, lambda n: items.append(n))
    step = (lambda self, x: x * (self.books.items is not None)) if held else (lambda self, x: x * (items is not None))
    with meanwhile(add) as written:
        compile_and_compare(Net(slowly(step), books=types.SimpleNamespace(items=items) if held else None))
    assert sorted(items) == written


def test_a_global_and_a_helpers_attribute_keep_another_threads_count():
    first, settings = total, types.SimpleNamespace(requests=0)

    def count(number):
        add_to_total(number)
        settings.requests += 1

    with meanwhile(count) as written:
        compile_and_compare(Net(slowly(lambda self, x: x * (total + self.settings.requests >= 0)), settings=settings))
    assert total - first == settings.requests == len(written)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_queue_that_both_put_into_keeps_its_order_and_holds_nothing_of_the_tracers(kind):
    line = kind()
    with meanwhile(line.put) as written:
        compile_and_compare(Net(slowly(lambda self, x: self.line.put(x) or x), line=line))
    assert getattr(line, "unfinished_tasks", line.qsize()) == line.qsize()
    items = drained(line)
    assert [each for each in items if isinstance(each, int)] == written
    assert {type(each) for each in items} == {int, torch.Tensor}


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue, queue.SimpleQueue])
def test_a_compiled_module_uses_the_models_own_queue_and_event(kind):
    line, loud, x = kind(), threading.Event(), randn(2, 3)
    model = Net(lambda self, x: self.line.put(1) or x * (1 + self.loud.is_set()), line=line, loud=loud)
    fast = trtcore.compile(model, x, verify=False)
    assert line.empty()
    loud.set()
    assert_close(fast(on_device(x)), model.layer(x) * 2)
    assert drained(line) == [1]


def test_a_list_that_both_append_to_holds_nothing_of_the_tracers():
    log = []
    with meanwhile(log.append) as written:
        compile_and_compare(Net(slowly(lambda self, x: log.append([x]) or x)))
    assert [each for each in log if isinstance(each, int)] == written
    assert {type(each[0]) for each in log if isinstance(each, list)} == {torch.Tensor}


def test_an_item_that_another_thread_took_does_not_come_back():
    line, taken = queue.SimpleQueue(), []
    for number in range(100_000):
        line.put(number)
    with meanwhile(lambda _: taken.append(line.get())):
        compile_and_compare(Net(slowly(lambda self, x: x * (not line.empty()))))
    assert taken + drained(line) == list(range(100_000))


def take_through_a_variable(self, x):
    source = self.line
    self.done.put(gain := source.get())
    return x * gain


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
@pytest.mark.parametrize("step", [lambda self, x: x * self.line.get(), take_through_a_variable])
def test_a_model_that_takes_from_a_queue_is_refused_beside_other_threads(kind, step):
    line = kind()
    with meanwhile(line.put) as written, pytest.raises(trtcore.UnsupportedError, match="takes items from 'line'"):
        trtcore.compile(Net(step, line=line, done=kind()), randn(2, 3))
    assert drained(line) == written


def test_a_model_that_takes_from_a_deque_that_it_does_not_own_is_refused_beside_other_threads():
    line = collections.deque()
    with meanwhile(line.append) as written, pytest.raises(trtcore.UnsupportedError, match="takes items from"):
        trtcore.compile(Net(lambda self, x: x * line.popleft()), randn(2, 3))
    assert list(line) == written


def test_a_model_that_takes_only_from_a_dict_is_not_refused():
    gains = [2]

    def step(self, x):
        options = {"gain": gains[0]}
        self.line.put(options.get("gain"))
        return x * options.pop("gain")

    with meanwhile(lambda _: None):
        compile_and_compare(Net(step, line=queue.SimpleQueue()))


def count_in_a_helper(self, x):
    self.helper.calls += 1
    return x * self.helper.calls


def remember_in_a_helper(self, x):
    self.helper.past.append(x)
    return sum(self.helper.past)


def add_up_in_a_helper(self, x):
    return self.helper.sums.add_(x) * 1


def delay_in_a_queue(self, x):
    self.line.put(x)
    return self.line.get() if self.line.qsize() > 1 else x * 0


@pytest.mark.parametrize("step", [count_in_a_helper, remember_in_a_helper, add_up_in_a_helper, delay_in_a_queue])
def test_the_models_own_state_is_not_advanced_beside_other_threads(step):
    helper, x = types.SimpleNamespace(calls=0, past=[], sums=torch.zeros(2, 3)), randn(2, 3)
    model = Net(slowly(step), helper=helper, line=queue.Queue())
    with meanwhile(lambda _: None):
        fast = trtcore.compile(model, x, verify=False)
    assert (helper.calls, helper.past, helper.sums.any(), model.line.qsize()) == (0, [], False, 0)
    for _ in range(3):
        assert_close(fast(on_device(x)), model(x))


def test_a_thread_that_only_waits_does_not_stop_trial_calls_from_being_undone():
    log, stop = [], threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    time.sleep(0.1)
    try:
        trtcore.compile(Net(lambda self, x: log.append(1) or x), randn(2, 3), verify=False)
    finally:
        stop.set()
        thread.join()
    assert not log
