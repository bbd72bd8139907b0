"""An accelerated module notices each change to itself, and to the way that it is called."""

import array
import collections
import copy
import ctypes
import os
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from accelerating import Pipeline, accelerated, calls_of, in_engines, no_capture, rows
from support import DEVICE, assert_close
from trtcore import UnsupportedError
from trtcore._frontends.pytorch.state.seals import Sealed
from trtcore._hybrid.accelerate.recording import bypassing

pytestmark = pytest.mark.usefixtures("untimed_inference")
MISSES = "ignore:trtcore. calls of"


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
        self.number, self.window = ctypes.c_float(1.0), memoryview(bytearray([1]))
        self.table = weakref.WeakKeyDictionary({Particular: 1.0})

    def forward(self, x):
        y = self.scaled(self.layers(x)) * next(iter(self.gains.values())) + next(iter(self.shifts.values()))
        y = y * self.steps[0] * self.marked.gain * self.shown["gain"]
        y = y * self.number.value * self.window[0] * self.table[Particular] * float(os.getenv("PARTICULAR_GAIN", "1"))
        y = y + sum(float(os.getenv(f"PARTICULAR_{key.upper()}_SHIFT", "0")) for key in sorted(self.gains))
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
    "ctypes number": lambda model: setattr(model.number, "value", 2.0),
    "memory behind a view": lambda model: model.window.__setitem__(0, 2),
    "weak dict": lambda model: model.table.update({Particular: 2.0}),
    "environment": lambda model: os.environ.update(PARTICULAR_GAIN="0.5"),
    "new variable with a computed name": lambda model: os.environ.update(PARTICULAR_B_SHIFT="2"),
    "attribute of a tensor": lambda model: setattr(model.marked, "gain", 2.0),
    "dict behind a view": lambda model: model.settings.table.update(gain=2.0),
    "weakly held object": lambda model: setattr(model.outer(), "gain", 3.0),
}


@pytest.mark.filterwarnings(MISSES)
def test_subtle_changes_are_noticed_too(monkeypatch):
    monkeypatch.setattr(Particular, "settings", Settings(), raising=False)
    monkeypatch.setenv("PARTICULAR_GAIN", "1")
    # Setting it first makes the fixture remove it afterwards.
    monkeypatch.setenv("PARTICULAR_B_SHIFT", "0")
    monkeypatch.delenv("PARTICULAR_B_SHIFT")
    model, x = Particular().to(DEVICE), torch.randn(2, 4, device=DEVICE)
    handle = accelerated(model, lambda: model(x))

    def follows():
        with bypassing():
            want = model(x)
        return calls_of(handle, lambda: assert_close(model(x), want))

    # Equal values of the same types are no change.
    model.zero, model.ones, model.gains = float("0"), tuple(range(1, 2)), dict(model.gains)
    monkeypatch.setenv("PARTICULAR_BUT_UNREAD", "1")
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


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_is_refused_with_a_way_out():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE).eval(), torch.randn(2, 4, device=DEVICE)
    handle = accelerated(model, lambda: model(x))
    for each in (model, nn.Sequential(model)):
        with pytest.raises(UnsupportedError, match="deepcopy"):
            torch.jit.script(each)
    assert_close(torch.jit.script(copy.deepcopy(model))(x), model(x))
    handle.restore()
    assert_close(torch.jit.script(model)(x), model(x))


class Gained(nn.Linear):
    def forward(self, x):
        return super().forward(x) * getattr(x, "gain", 1.0)


@pytest.mark.filterwarnings(MISSES)
def test_an_input_with_an_attribute_that_the_model_looks_for_goes_to_the_original():
    model, x = Gained(4, 4).to(DEVICE), torch.randn(2, 4, device=DEVICE)
    handle, plain = accelerated(model, lambda: model(x)), model(x)
    x.gain = 3.0
    assert calls_of(handle, lambda: assert_close(model(x), plain * 3)) == (0, 1)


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
