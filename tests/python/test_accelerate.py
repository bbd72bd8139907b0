"""`accelerate`: engines in place, inside any object."""

import array
import collections
import copy
import gc
import inspect
import pickle
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import trtcore
from accelerating import Pipeline, accelerated, calls_of, in_engines, in_python, no_capture, rows
from support import DEVICE, assert_close
from trtcore._hybrid.accelerate import compiling
from trtcore._hybrid.accelerate.recording import bypassing
from trtcore._hybrid.accelerate.seals import Sealed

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


VALUES = {
    "data": lambda body: body.linear.weight.data[1, 2].add_(1),
    "assigned data": lambda body: setattr(body.linear.weight, "data", body.linear.weight.data.T),
    "state_dict": lambda body: body.load_state_dict({key: x + 1 for key, x in body.state_dict().items()}),
    "parameter": lambda body: setattr(body.linear, "bias", nn.Parameter(body.linear.bias + 1)),
    "buffer": lambda body: body.shift.data.add_(1),
}
OTHERS = {
    "number": lambda body: body.scaling.update(default=3.0),
    "text": lambda body: setattr(body.config, "activation", "relu"),
    "module": lambda body: setattr(body, "linear", nn.Sequential(body.linear, nn.Tanh())),
    "new number": lambda body: setattr(body, "offset", 1e-3),
    "class": lambda body: setattr(body.linear[1], "__class__", nn.Sigmoid),
    "wrapper": lambda body: setattr(body.linear[0], "forward", lambda x, inner=body.linear[0].forward: inner(x) * 2),
    "note that matters": lambda body: setattr(body.config, "sign", "minus"),
}


@pytest.mark.filterwarnings(MISSES)
def test_every_change_is_noticed_by_the_next_call():
    body, x = Pipeline().body, rows(2)
    twin, early = copy.deepcopy(body), body.linear.bias.data
    handle = accelerated(body, lambda: body(x))

    def follows():
        return calls_of(handle, lambda: assert_close(body(x), twin(x)))

    for each in (early, twin.linear.bias):
        each.add_(1)
    assert follows() == (0, 1)
    for name, change in (VALUES | OTHERS).items():
        change(body), change(twin)
        assert follows() == (0, 1), name
        with no_capture(name in VALUES):
            handle.update(lambda: [body(x) for _ in range(3)])
        assert follows() == (1, 0), name
    assert in_engines(handle) == [""]

    # These leave the model as it was, or change nothing that a call reads.
    body.load_state_dict(copy.deepcopy(body.state_dict()))
    body.double().float().to("cpu").to(DEVICE)
    body.config.folder, body.times_saved = "/models/new", 1
    assert [follows(), follows()] == [(1, 0), (1, 0)]

    seen = []
    hook = body.linear.register_forward_hook(lambda *_: seen.append(1))
    assert follows() == (0, 1) and seen == [1]
    hook.remove()
    assert follows() == (1, 0)

    body.half(), twin.half()
    assert calls_of(handle, lambda: assert_close(body(x.half()), twin(x.half()))) == (0, 1)
    with pytest.raises(RuntimeError, match="same dtype"):
        body(x)


class Particular(nn.Module):
    """A module that depends on what `==` does not compare, and on what it holds only indirectly."""

    def __init__(self):
        super().__init__()
        self.layers, self.marked = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(1)
        self.gains, self.shifts = {"a": 1.0, "b": 2.0}, collections.OrderedDict(a=1.0, b=2.0)
        self.one, self.zero, self.ones = 1, 0.0, (1,)
        self.scaled = lambda x, gain=1.0: x * gain
        self.local, self.outer = threading.local(), weakref.ref(Particular.settings)
        self.local.gain = self.marked.gain = 1.0
        self.steps, self.shown = array.array("f", [1.0]), types.MappingProxyType(Particular.settings.table)

    def forward(self, x):
        y = self.scaled(self.layers(x)) * next(iter(self.gains.values())) + next(iter(self.shifts.values()))
        y = y * self.steps[0] * self.marked.gain * self.shown["gain"]
        numbers = [torch.full((1,), each, device=x.device) for each in (self.one, *self.ones)]
        return y.copysign(torch.full_like(y, self.zero)) * self.local.gain * self.outer().gain, numbers


class Settings:
    def __init__(self):
        self.gain, self.table = 1.0, {"gain": 1.0}


def to_the_end(mapping, key):
    mapping[key] = mapping.pop(key)


SUBTLE = {
    "order of submodules": lambda model: to_the_end(model.layers._modules, "0"),
    "order of a dict": lambda model: to_the_end(model.gains, "a"),
    "order of an OrderedDict": lambda model: model.shifts.move_to_end("a"),
    "type of a number": lambda model: setattr(model, "one", 1.0),
    "type of a number in a tuple": lambda model: setattr(model, "ones", (True,)),
    "sign of zero": lambda model: setattr(model, "zero", -0.0),
    "default of a function": lambda model: setattr(model.scaled, "__defaults__", (2.0,)),
    "code of a function": lambda model: setattr(model.scaled, "__code__", (lambda x, gain: x - gain).__code__),
    "thread's own value": lambda model: setattr(model.local, "gain", 3.0),
    "array of the standard library": lambda model: model.steps.__setitem__(0, 2.0),
    "attribute of a tensor": lambda model: setattr(model.marked, "gain", 2.0),
    "dict behind a view": lambda model: model.settings.table.update(gain=2.0),
    "weakly held object": lambda model: setattr(model.outer(), "gain", 3.0),
}


@pytest.mark.filterwarnings(MISSES)
def test_subtle_changes_are_noticed_too(monkeypatch):
    monkeypatch.setattr(Particular, "settings", Settings(), raising=False)
    model, x = Particular().to(DEVICE), torch.randn(2, 4, device=DEVICE)
    handle = accelerated(model, lambda: model(x))

    def follows():
        with bypassing():
            want = model(x)
        return calls_of(handle, lambda: assert_close(model(x), want))

    # Equal values of the same types are no change.
    model.zero, model.ones, model.gains = float("0"), tuple(range(1, 2)), dict(model.gains)
    assert follows() == (1, 0)
    for name, change in SUBTLE.items():
        change(model)
        assert follows() == (0, 1), name
        handle.update()
        assert follows() == (1, 0) and in_engines(handle) == [""], name
    with ThreadPoolExecutor(1) as pool:
        pool.submit(setattr, model.local, "gain", 5.0).result()
        assert pool.submit(torch.no_grad()(follows)).result() == (0, 1)


@pytest.mark.filterwarnings(MISSES)
def test_an_added_text_that_the_code_reads_counts_even_if_the_next_call_agrees():
    body, x = Pipeline().body, rows(2)
    handle = accelerated(body, lambda: body(x))
    body.config.sign = "plus"
    assert calls_of(handle, lambda: body(x)) == (0, 1)


@pytest.mark.filterwarnings(MISSES)
def test_a_hook_on_all_modules_is_noticed():
    body, x = Pipeline().body, rows(2)
    twin, handle = copy.deepcopy(body), accelerated(body, lambda: body(x))
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output * 2):
        assert_close(body(x), twin(x))
    assert calls_of(handle, lambda: assert_close(body(x), twin(x))) == (1, 0)


@pytest.mark.parametrize("copy_of", [copy.copy, lambda module: module._replicate_for_data_parallel()])
def test_a_shallow_copy_computes_with_its_own_attributes(copy_of):
    body, x = Pipeline().body, rows(2)
    twin, handle = copy.deepcopy(body), accelerated(body, lambda: body(x))
    shallow = copy_of(body)
    shallow.offset = twin.offset = 5.0
    assert_close(shallow(x), twin(x))
    assert calls_of(handle, lambda: body(x)) == (1, 0)


@pytest.mark.filterwarnings(MISSES)
def test_tangents_come_from_the_original():
    body, x = Pipeline().body, rows(2)
    twin, _ = copy.deepcopy(body), accelerated(body, lambda: body(x))
    with forward_ad.dual_level():
        assert_close(*(forward_ad.unpack_dual(each(forward_ad.make_dual(x, x))).tangent for each in (body, twin)))


class Moody(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.is_grad_enabled() + 2 * torch.is_inference_mode_enabled()


@pytest.mark.filterwarnings(MISSES)
def test_a_model_that_asks_for_the_mode_gets_the_callers():
    model, x = Moody(4, 4).to(DEVICE).requires_grad_(False), rows(2)
    twin, handle = copy.deepcopy(model), accelerated(model, lambda: model(x))
    for mode, counts in ((torch.enable_grad, (0, 1)), (torch.inference_mode, (0, 1)), (torch.no_grad, (1, 0))):
        with mode():
            assert calls_of(handle, lambda: assert_close(model(x), twin(x))) == counts


def test_a_seal_shows_each_write_to_each_watcher():
    with torch.inference_mode():
        made_there = torch.ones(3, device=DEVICE)
    weight, array = torch.ones(3, 5, device=DEVICE, dtype=torch.float16), np.ones(3)
    tensors = [weight, made_there, torch.from_numpy(array), torch.eye(2).to_sparse()]
    writes = [
        lambda: weight.data[2, 4].neg_(),
        torch.inference_mode()(lambda: made_there.add_(1)),
        lambda: array.fill(2),
        lambda: tensors[3].values().mul_(2),
    ]
    for at, write in enumerate(writes):
        first, second = Sealed(tensors), Sealed(tensors)
        assert (weight @ weight.T).any() and first.is_intact()
        write()
        assert not first.is_intact()
        again = Sealed(tensors)
        assert again.is_intact() and not second.is_intact()
        assert [a != b for a, b in zip(first.checksums, again.checksums, strict=True)] == [at == x for x in range(4)]
    assert Sealed([weight.cpu().T.contiguous().T]).checksums == again.checksums[:1]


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
