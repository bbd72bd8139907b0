"""Scripts whose hooks and helpers reach a model from outside it, while its copy runs in parts."""

import pytest
import torch
from torch import randn, zeros

import trtcore
from support import assert_close, on_device, ranged
from trtcore._frontends.pytorch.isolation import private_copy

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. .* of the model's work")

# A hook's term counts only from the sixth call on, so no trial call can show a fault.
MODEL = """
import functools, types, weakref, torch

class Inner(torch.nn.Linear):
    pass

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.head, self.calls, self.size, self.seen = Inner(3, 3), torch.nn.Linear(3, 3), 0, 2, {"n": 0}
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("late", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen["n"] += 1
        self.total.add_(1)
        if self.calls > 5:
            self.late.add_(1)
        setattr(self, "steps", self.calls)
        return self.model(x)

    steps, position = 0, property(lambda self: self.calls)

def tapped(term, **attributes):
    class Tap:
        def hook(self, module, inputs, y):
            return y + term(self, module, y) if clock.now > 5 else y
    vars(tap := Tap()).update(attributes)
    return tap.hook

def holding(module):
    (holder := torch.nn.Identity()).held = module
    return holder

def hooked(term):
    return lambda module, inputs, y: y + term(module) if clock.now > 5 else y

net, clock, gain, count, hook = Net().eval(), types.SimpleNamespace(now=0), 1, 0, None
"""


def script(text):
    torch.manual_seed(1)
    exec(compile(MODEL + text, __file__, "exec"), scope := {"__name__": "script"})
    if scope["hook"]:
        scope["net"].model.register_forward_hook(scope["hook"])
    return scope


def follows(text):
    ours, twin = script(text), script(text)
    fast = trtcore.compile(ours["net"], zeros(2, 3), cache=False)
    for now in range(9):
        for scope in (ours, twin):
            scope["clock"].now, scope["gain"] = now, 1 + now // 3
        with torch.no_grad():
            assert_close(fast(on_device(x := randn(2, 3))), twin["net"](x))
    assert ours["count"] == twin["count"] and ours["net"].calls == 0
    return fast


@pytest.mark.parametrize(
    "text",
    [
        "hook = hooked(lambda _: net.calls * gain)",
        "def helper(): return net.calls\nhook = hooked(lambda _: helper())",
        "hook = hooked(lambda _, owner=net: owner.calls)",
        "hook = hooked(lambda _, *, owner=net: owner.calls)",
        "hook = hooked(functools.partial(lambda _, owner: owner.calls, owner=net))",
        "hook = functools.partial(lambda owner, module, inputs, y: y + owner.calls // 6, net)",
        "class Tap:\n def hook(self, module, inputs, y): return y + net.calls // 6\nhook = Tap().hook",
        "marked = (net.model,)\nhook = hooked(lambda module: module in marked)",
        "marked = weakref.ref(net.model)\nhook = hooked(lambda module: module is marked())",
        "net.get = net.seen.get\nhook = hooked(lambda _: net.get('n'))",
        "net.get = functools.partial(lambda get: get('n'), net.seen.get)\nhook = hooked(lambda _: net.get())",
        "net.pair = (1, weakref.ref(net))\nhook = hooked(lambda _: net.pair[1]().calls)",
        "old = net.forward\nnet.forward = lambda x: old(x) + net.calls // 6",
        "old = net.forward\nnet.forward = types.MethodType(lambda self, x: old(x) + self.calls // 6, net)",
        "old = net.forward\nnet.forward = torch.no_grad()(functools.wraps(old)(lambda x: old(x) + net.calls // 6))",
    ],
)
def test_functions_lead_to_the_copy(text):
    follows(text)


@pytest.mark.parametrize(
    "text",
    [
        "hook = tapped(lambda tap, *_: tap.owner.head.in_features, owner=net)",
        "hook = tapped(lambda *_: 1, model=net, head=net.head)",
        "net.options = options = {'shift': 2}\nhook = tapped(lambda tap, *_: tap.options['shift'], options=options)",
        "def hook(module, inputs, y):\n global count\n count += net.size",
    ],
)
def test_settings_may_be_read_from_the_original(text):
    follows(text)


@pytest.mark.parametrize(
    ("term", "held"),
    [
        ("module is tap.held", "net.model"),
        ("tap.held == module", "net.model"),
        ("module in tap.held", "[net.model]"),
        ("module is tap.held['a']", "{'a': net.model}"),
        ("module is tap.held()", "weakref.ref(net.model)"),
        ("any(module is each for each, _ in tap.held)", "[(net.model, 3)]"),
        ("id(module) == tap.held", "id(net.model)"),
        ("module.weight is tap.held", "net.model.weight"),
        ("tap.held.get(module.weight, 0)", "{net.model.weight: 3}"),
        ("tap.held.get(id(module.weight), 0)", "{id(net.model.weight): 3}"),
        ("tap.held.setdefault(module, 0)", "{net.model: 3}"),
        ("tap.held(module, 0)", "{net.model: 3}.get"),
        ("module in tap.held", "torch.nn.ModuleList([net.model])"),
        ("module is tap.held.held", "holding(net.model)"),
        ("tap.held.calls", "net"),
        ("tap.held.position", "net"),
        ("tap.held.steps", "net"),
        ("tap.held[0].calls", "[net]"),
        ("tap.held.total.item()", "net"),
        ("tap.held.item()", "net.total"),
        ("tap.held.item()", "net.late"),
        ("tap.held['n']", "net.seen"),
    ],
)
def test_other_routes_to_the_original_are_refused(term, held):
    net = script(f"hook = tapped(lambda tap, module, y: {term}, held={held})")["net"]
    with pytest.raises(trtcore.UnsupportedError, match="through 'held'"):
        trtcore.compile(net, zeros(2, 3))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("hook = hooked(lambda module, gains={net.model: 3}: gains.get(module, 0))", "<lambda>"),
        ("def hook(module, inputs, y):\n global count\n count += net.calls // 6", "net"),
        ("Inner.forward = lambda self, x: x + net.calls // 6", "net"),
    ],
)
def test_so_are_functions_that_cannot_be_redirected(text, name):
    with pytest.raises(trtcore.UnsupportedError, match=f"through '{name}'"):
        trtcore.compile(script(text)["net"], zeros(2, 3))


def test_twins_share_the_variable_that_their_functions_share():
    follows("""
def hooks(last):
    def before(module, inputs):
        nonlocal last
        last = inputs[0]
    return before, lambda module, inputs, y: y + last
before, hook = hooks(net.late)
net.model.register_forward_pre_hook(before)
""")


def test_what_an_object_copies_by_itself_is_left_as_it_is():
    class Record:
        def __init__(self):
            self.pair = [], 1

        def __deepcopy__(self, memo):
            return Record()

    (model := torch.nn.Identity()).record = Record()
    assert private_copy(model).record.pair[0] is not model.record.pair[0]


def test_what_is_read_from_the_original_cannot_be_changed_in_the_copy():
    fast = follows("hook = tapped(lambda tap, _, y: tap.owner.head(y.cpu()).to(y.device) * tap.owner.size, owner=net)")
    with pytest.raises(trtcore.UnsupportedError, match=r"'size' would not take effect.*through 'owner'"):
        fast.size = 3
    with pytest.raises(trtcore.UnsupportedError, match=r"'state_dict' would not take effect"):
        fast.load_state_dict(fast.state_dict())
    fast.calls = 0
    assert fast.calls == 0


@pytest.mark.parametrize(
    ("change", "term"),
    [
        ("self.spare[k] = 3", "tap.owner.spare[0]"),
        ("(lambda row: row.insert(0, 3))(self.spare)", "tap.owner.spare[0]"),
        ("setattr(self, 'size', 3)", "tap.owner.size"),
        ("torch.neg(self.head.bias, out=self.head.bias.data)", "tap.owner.head.bias.sum().item()"),
        ("self.spare[k] = 3; x = self.model(x); self.spare[k] = 0", "tap.owner.spare[0]"),
    ],
)
def test_a_late_change_to_what_is_read_from_the_original_is_refused(change, term):
    with pytest.raises(trtcore.UnsupportedError, match="through 'owner'"):
        follows(f"""
def forward(self, x, k=0):
    self.calls += 1
    if self.calls > 6:
        {change}
    return self.model(x)
Net.forward, net.spare, hook = forward, [0], tapped(lambda tap, *_: {term}, owner=net)
""")


READS_WEIGHTS = "hook = tapped(lambda tap, _, y: tap.owner.head.bias.to(y.device), owner=net)\nclock.now = 9\n"
# Each length needs a capture of its own.
LATE = "Net.forward = lambda self, x: self.model(x) + sum(self.head(x[n]) for n in range(len(x)))"


@pytest.mark.parametrize("text", ["", LATE])
def test_old_and_new_weights_are_never_mixed(text):
    net = script(READS_WEIGHTS + text)["net"]
    fast = trtcore.compile(net, ranged((1, 3), (2, 3), (30, 3)), cache=False)
    with pytest.raises(trtcore.UnsupportedError, match="would not take effect"):
        fast.load_state_dict(net.state_dict())
    net.head.bias.data += 1
    with pytest.raises(trtcore.UnsupportedError, match="has changed"):
        fast(on_device(randn(29, 3)))
    net.head.bias.data = fast.state_dict()["head.bias"].cpu().clone()
    assert_close(fast(on_device(x := randn(29, 3))), net(x).detach())


def test_a_layer_that_is_read_from_the_original_cannot_be_changed_through_the_copy():
    fast = follows("hook = tapped(lambda tap, _, y: tap.owner.head(y.cpu()).to(y.device), owner=net)")
    fast.head.bias.data += 1
    with pytest.raises(trtcore.UnsupportedError, match="has changed"):
        fast(on_device(randn(2, 3)))
