"""`accelerate`: engines in place, inside any object."""

import copy
import gc
import inspect
import pickle
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import trtcore
from accelerating import Pipeline, accelerated, calls_of, in_engines, in_python, no_capture, rows
from support import DEVICE, assert_close
from trtcore._hybrid.accelerate import compiling

pytestmark = pytest.mark.usefixtures("untimed_inference")
MISSES = "ignore:trtcore. calls of"


def test_the_object_is_sped_up_in_place_and_restored():
    pipe, x, seen = Pipeline(), rows(2), []
    twin, signature = copy.deepcopy(pipe), inspect.signature(pipe.body.forward)
    pipe.body.register_forward_hook(lambda module, args, result: seen.append(result))
    attributes = [dict(vars(each)) for each in pipe.body.modules()]
    call_module = nn.Module._call_impl
    handle = accelerated(pipe, lambda: pipe(x))
    assert in_engines(handle) == ["body", "heads.last"] and nn.Module._call_impl is call_module
    assert type(pipe.body) is type(twin.body) and inspect.signature(pipe.body.forward) == signature
    assert_close(pipe.body.state_dict(), twin.body.state_dict())

    seen.clear()
    assert_close(pipe(x + 1), twin(x + 1))
    report = handle.report
    assert (report.engine_calls, report.missed_calls, len(seen)) == (4, 0, 3)
    assert report.work_share == 1 and report.added_bytes > 0 and "4 calls in engines and 0 missed" in str(report)

    # A copy has weights of its own, and no engines.
    for other in (copy.deepcopy(pipe.heads["last"]), pickle.loads(pickle.dumps(pipe.heads["last"]))):
        other.weight.zero_()
        assert_close(other(x), other.bias.expand(2, 2))
    assert b"trtcore" not in pickle.dumps(pipe.heads["last"])
    assert_close(trtcore.compile(pipe.heads["last"], x, cache=False)(x), twin.heads["last"](x))

    handle.restore()
    assert attributes == [vars(each) for each in pipe.body.modules()]
    assert calls_of(handle, lambda: assert_close(pipe(x), twin(x))) == (0, 0)
    with pytest.raises(trtcore.InputError, match="restored"):
        handle.update()


def test_a_call_that_no_engine_covers_gets_the_original_at_once():
    body, x = Pipeline().body, rows(2)
    twin = copy.deepcopy(body)
    handle = accelerated(body, lambda: body(x))
    for call in (lambda f: f(x, gain=1.0), lambda f: f(x=x), lambda f: f(x.T.contiguous().T, 1.0)):
        assert calls_of(handle, lambda call=call: assert_close(call(body), call(twin))) == (1, 0)

    others = [lambda f: f(rows(3) * 0 + 1), lambda f: f(x, gain=2.0), lambda f: f(x[:0]), lambda f: f(x[:, None])]
    with no_capture(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in others * 2:
            assert calls_of(handle, lambda call=call: assert_close(call(body), call(twin))) == (0, 1)
        with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
            assert_close(body(x), twin(x))
        assert_close(torch.vmap(body)(x.expand(3, 2, 4)), torch.vmap(twin)(x.expand(3, 2, 4)))
        with pytest.raises(RuntimeError, match="same dtype"):
            body(x.double())
    assert ["handle.update()" in str(each.message) for each in caught] == [True]

    handle.update()
    for call in (*others[:2], others[3], lambda f: f(rows(6) * 0)):
        assert calls_of(handle, lambda call=call: assert_close(call(body), call(twin))) == (1, 0)


def test_gradients_come_from_the_original():
    body, x = Pipeline().body, rows(2)
    twin = copy.deepcopy(body)
    handle = accelerated(body, lambda: body(x))
    with torch.enable_grad():
        for model in (body, twin):
            model(x).sum().backward()
    assert_close(body.linear.weight.grad, twin.linear.weight.grad)
    assert handle.report.missed_calls == 1


def test_a_bad_index_raises_what_the_original_raises():
    table, ids = nn.Embedding(4, 2).to(DEVICE), torch.tensor([1, 3], device=DEVICE)
    accelerated(table, lambda: table(ids))
    with pytest.raises(IndexError):
        table(ids + 1)
    assert_close(table(ids), table.weight[ids])


class Lazy:
    def __init__(self):
        self.model = None

    def __call__(self, x):
        self.model = self.model or Pipeline().body
        return self.model(x)


def test_modules_that_are_made_later_are_found():
    lazy, x = Lazy(), rows(2)
    assert in_engines(accelerated(lazy, lambda: lazy(x))) == ["model"]

    lazy, stranger = Lazy(), nn.Linear(4, 4).to(DEVICE)
    handle = accelerated(lazy)
    expected = lazy(x), stranger(x)
    assert in_engines(handle) == [] and in_engines(handle.update()) == ["model"] and "forward" not in vars(stranger)
    assert calls_of(handle, lambda: assert_close(lazy(x), expected[0])) == (1, 0)

    # An object that waits for its first calls leaves nothing behind.
    call_module = nn.Module._call_impl
    accelerated(Lazy())
    gc.collect()
    assert nn.Module._call_impl is call_module


def test_sizes_that_vary_become_a_range_and_images_keep_their_steps():
    conv = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.Upsample(scale_factor=2)).to(DEVICE)
    images = {side: torch.randn(1, 1, side, side, device=DEVICE) for side in (8, 12, 16, 24, 32)}
    handle = accelerated(conv, lambda: [conv(images[side]) for side in (8, 16, 32)])
    assert len(handle.report.engines) == 1
    assert [calls_of(handle, lambda side=side: conv(images[side])) for side in (24, 12)] == [(1, 0), (0, 1)]


def test_a_number_that_counts_up_leaves_the_module_to_those_inside():
    body, x = Pipeline().body, rows(2)
    handle = accelerated(body, lambda: [body(x, gain=float(step)) for step in range(9)])
    assert in_engines(handle) == ["linear"] and "differ from call to call" in in_python(handle)[""]
    assert 0.3 < handle.report.work_share < 1


class Gridded(nn.Linear):
    shape = grid = None

    def forward(self, x):
        if self.shape != x.shape:
            self.shape, self.grid = x.shape, torch.arange(x.shape[0], device=x.device)[:, None]
        return super().forward(x) + self.grid


@pytest.mark.filterwarnings(MISSES)
def test_a_cache_that_a_miss_refills_does_not_cost_the_engine():
    model, x = Gridded(4, 4).to(DEVICE), rows(2)
    twin, handle = copy.deepcopy(model), accelerated(model, lambda: model(x))
    counts = [calls_of(handle, lambda y=y: assert_close(model(y), twin(y)))[0] for y in (x, rows(3), x, x, rows(5), x)]
    assert counts == [1, 0, 1, 1, 0, 1]


class Conditioned(nn.Linear):
    first = None

    def forward(self, x):
        if self.first is None:
            self.first = x.sum(0)
        return super().forward(x) + self.first


@pytest.mark.filterwarnings(MISSES)
def test_what_a_module_keeps_of_its_inputs_is_no_cache(tmp_path):
    model, x = Conditioned(4, 4).to(DEVICE), rows(2)
    twin, new = copy.deepcopy(model), copy.deepcopy(model)
    handle = accelerated(model, lambda: model(x))
    trtcore.save(handle, tmp_path / "model.trtcore")
    trtcore.load(tmp_path / "model.trtcore", into=new)
    assert new.first is None
    for first in (x, x, rows(2), rows(2), x):
        model.first = twin.first = None
        assert_close([model(first), model(x)], [twin(first), twin(x)])


def test_what_a_module_leaves_for_others_to_read_is_still_written():
    class Noting(nn.Sequential):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last + 1

    model = Noting(nn.Linear(4, 4)).to(DEVICE)
    handle = accelerated(model, lambda: model(rows(2)))
    assert_close(model(rows(2)) - 1, model.last)
    assert in_engines(handle) == ["0"]


def test_a_call_that_does_not_compile_leaves_the_other_engines():
    class Sometimes(nn.Sequential):
        def forward(self, x, checked=False):
            return super().forward(x if not checked or x.sum() > 0 else -x)

    model, x = Sometimes(nn.Linear(4, 4)).to(DEVICE), rows(2)
    handle = accelerated(model, lambda: model(x)).update(lambda: model(x, checked=True))
    assert in_engines(handle) == ["", "0"] and "data-dependent" in in_python(handle)[""]
    assert calls_of(handle, lambda: (model(x), model(x, checked=True))) == (2, 0)


def test_other_compilers_see_the_original():
    body, x = Pipeline().body, rows(2)
    expected, handle = body(x), accelerated(body, lambda: body(x))
    assert_close(torch.compile(body, backend="eager", fullgraph=True)(x), expected)
    assert_close(torch.export.export(body, (x,)).module()(x), expected)
    assert handle.report.engine_calls == 0


def test_options_name_modules_from_the_object_down():
    pipe, x = Pipeline(), rows(2)
    handle = accelerated(pipe, lambda: pipe(x), precision=torch.float16, keep_fp32="heads.last")
    dtypes = {each.module: each.dtype for each in handle.report.operations if each.op == "aten.linear"}
    assert dtypes == {"body.linear": "float16", "heads.last": "float32"}


@pytest.mark.filterwarnings(MISSES)
def test_a_module_that_its_caller_keeps_changing_is_left_to_those_inside():
    body, x = Pipeline().body, rows(2)

    def sweep():
        for scale in range(12):
            body.scaling["default"] = scale + 0.5
            assert_close(body(x), (x @ body.linear.weight.T + body.linear.bias).mul(scale + 0.5).add(1).tanh())

    handle = accelerated(body, sweep)
    assert in_engines(handle.update(sweep).update(sweep)) == ["linear"] and calls_of(handle, sweep) == (12, 0)


def test_a_patched_method_is_noticed_in_a_recurrent_model(monkeypatch):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return self.finish(super().forward(x)[0])

        def finish(self, y):
            return y * 2

    model, x = Recurrent(4, 4).to(DEVICE), rows(2)
    expected, handle = model(x), accelerated(model, lambda: model(x))
    assert calls_of(handle, lambda: assert_close(model(x), expected)) == (1, 0)
    monkeypatch.setattr(Recurrent, "finish", lambda self, y: y * 4)
    assert_close(model(x), expected * 2)


def test_a_slower_part_is_left_to_the_original(monkeypatch):
    pipe, x = Pipeline(), rows(2)
    monkeypatch.setattr(compiling, "milliseconds", lambda engine, forward, _: (2.0, 1.0 + 2 * (len(forward(x).T) == 2)))
    handle = accelerated(pipe, lambda: pipe(x))
    assert in_engines(handle) == ["heads.last"] and "slower on this GPU: 2.000 ms" in in_python(handle)["body"]
    assert calls_of(handle, lambda: pipe(x)) == (1, 0) and handle.report.work_share < 0.2


@pytest.mark.filterwarnings(MISSES)
def test_threads_call_while_it_is_updated():
    body, inputs = Pipeline().body, [rows(2), rows(3)]
    expected = [body(each) for each in inputs]
    handle = accelerated(body, lambda: body(inputs[0]))
    with ThreadPoolExecutor(1) as pool:
        body(inputs[1])
        updating = pool.submit(handle.update)
        while not updating.done():
            assert_close([body(each) for each in inputs], expected)
            time.sleep(0.002)
        assert updating.result() is handle
    assert calls_of(handle, lambda: body(inputs[1])) == (1, 0)


def test_mistakes_are_named_and_leave_the_object_alone():
    pipe, x = Pipeline(), rows(2)
    with pytest.raises(trtcore.InputError, match=r"lambda: model\(x\)"):
        accelerated(pipe, x)
    with pytest.raises(ZeroDivisionError):
        accelerated(pipe, lambda: 1 / 0)
    with pytest.raises(trtcore.InputError, match="Did you mean 'body'"):
        accelerated(pipe, lambda: pipe(x), run_in_torch="bodi")
    pipe.heads["last"] = nn.Sequential(nn.BatchNorm1d(4)).to(DEVICE)
    with pytest.raises(trtcore.InputError, match=r"'heads.last.0' is in training mode"):
        accelerated(pipe, lambda: pipe(x), run_in_torch="body")
    assert "forward" not in vars(pipe.body)
    with pytest.warns(UserWarning, match="none of the object's modules"):
        accelerated(types.SimpleNamespace(), lambda: None)
