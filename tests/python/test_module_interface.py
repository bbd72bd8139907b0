"""A compiled module as an `nn.Module`: checkpoints, attributes and gradients work, or raise."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, ones, randn, zeros

import trtcore
from support import DEVICE, assert_close, on_device, ranged


class Summing(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.layer, self.gain, self.branches = nn.Linear(2, 2), 2.0, branches
        self.register_buffer("total", zeros(2))

    def forward(self, x):
        self.total = self.total + x
        return (x if self.branches and x.sum() > 1e9 else self.layer(self.total) * self.gain), self.total * 1


@pytest.mark.parametrize("branches", [False, True], ids=["whole", "parts"])
@torch.no_grad()
def test_checkpoints_go_out_and_in_under_the_models_names(branches):
    model, other, x = Summing(branches), Summing(branches), randn(2)
    parent = nn.ModuleDict({"child": trtcore.compile(model, x)})
    fast = parent["child"]
    assert_close(fast(on_device(x)), model(x))
    assert_close(dict(parent.state_dict()), dict(model.state_dict(prefix="child.")))

    parent.load_state_dict(other.state_dict(prefix="child."))
    assert_close(fast(on_device(x)), other(x))
    outcome = fast.load_state_dict({"layer.bias": ones(2), "spare": ones(1)}, strict=False)
    assert (sorted(outcome.missing_keys), outcome.unexpected_keys) == (["layer.weight", "total"], ["spare"])
    other.layer.bias.fill_(1)
    assert_close(fast(on_device(x)), other(x))

    fast.total = on_device(ones(2))
    fast.total.mul_(3)
    assert fast(on_device(ones(2)))[1].tolist() == [4, 4]


def test_changes_that_would_be_lost_raise():
    fast = trtcore.compile(Summing(), ones(2))
    for name, value in [("gain", 3.0), ("layer", nn.Linear(2, 2)), ("total", zeros(3))]:
        with pytest.raises(trtcore.InputError, match=f"'{name}'"):
            setattr(fast, name, value)
    fast.note = "the user's own"
    loaded = pickle.loads(pickle.dumps(fast))
    for work in (loaded.state_dict, lambda: loaded.load_state_dict(Summing().state_dict(), strict=False)):
        with pytest.raises(trtcore.UnsupportedError, match="state_dict needs"):
            work()
    with pytest.raises(trtcore.InputError, match="'total'"):
        loaded.total = zeros(2)


def test_extra_state_is_kept_and_cannot_change():
    class Scaled(nn.Linear):
        scale = 1.0

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    fast, other = trtcore.compile(Scaled(2, 2), ones(2)), Scaled(2, 2)
    assert fast.state_dict()["_extra_state"] == {"scale": 1.0}
    assert_close(fast.update_weights(other.state_dict())(on_device(ones(2))), other(ones(2)))
    other.scale = 2.0
    with pytest.raises(trtcore.InputError, match="'_extra_state' cannot take effect"):
        fast.update_weights(other.state_dict())


def test_new_weights_lose_no_call_of_other_threads():
    fast, x = trtcore.compile(Summing(), ones(2), verify=False), on_device(ones(2))
    with ThreadPoolExecutor(1) as pool:
        updates, totals = pool.submit(lambda: [fast.update_weights({"layer.bias": randn(2)}) for _ in range(2)]), []
        while not updates.done():
            totals.append(int(fast(x)[1][0]))
        updates.result()
    assert [*totals, int(fast(x)[1][0])] == list(range(1, len(totals) + 2))


def test_a_size_that_is_captured_late_goes_on_with_the_state():
    class Unrolled(Summing):
        def forward(self, x):
            return [super(Unrolled, self).forward(row) for row in x][-1]

    model = Unrolled().requires_grad_(False)
    fast = trtcore.compile(model, ranged((1, 2), (1, 2), (12, 2)), executor="reference")
    for x in (randn(1, 2), randn(12, 2), randn(1, 2)):
        assert_close(fast(on_device(x)), model(x))


def double_in_place(x, y):
    return y.mul_(x).sum() if x.sum() > -1e9 else x


@pytest.mark.parametrize("model", [lambda x, y: y.mul_(x).sum(), double_in_place], ids=["whole", "parts"])
def test_backward_through_the_module_raises(model):
    fast = trtcore.compile(model, on_device((ones(2), ones(2))))
    x, y = ones(2, device=DEVICE, requires_grad=True), ones(2, device=DEVICE)
    result = fast(x, y)
    for computed in (result, y):
        with pytest.raises(trtcore.UnsupportedError, match="inference only"):
            (x + computed).sum().backward()
    head = nn.Linear(1, 1, device=DEVICE)
    head(fast(x.detach(), y.detach())[None]).backward()
    assert head.weight.grad.item() == 2


def through_a_file(fast, x):
    torch.export.save(torch.export.export(fast, (x,)), held := io.BytesIO())
    return torch.export.load(held).module()


def through_dynamo(fast, x):
    torch.compiler.reset()
    return torch.compile(fast, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("traced", [through_a_file, through_dynamo])
@pytest.mark.parametrize("options", [{}, {"run_in_torch": "aten.add"}], ids=["whole", "split"])
def test_backward_through_a_traced_module_raises(traced, options):
    x = ones(2, device=DEVICE)
    module = traced(trtcore.compile(lambda x: (x * 2 + x, x.argmax()), x, **options), x)
    assert not module(x)[0].requires_grad
    result = module(x.requires_grad_())[0]
    assert result.tolist() == [3, 3]
    with pytest.raises(trtcore.UnsupportedError, match="inference only"):
        (x + result).sum().backward()


def test_a_tangent_through_the_module_raises():
    x = ones(2, device=DEVICE)
    fast = trtcore.compile(lambda x: x * 2, x)
    with pytest.raises(trtcore.UnsupportedError, match="inference only"):
        torch.func.jvp(fast, (x,), (x,))
    assert torch.func.jvp(lambda y: fast(x) * y, (x,), (x,))[1].tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("scripted", [lambda fast, x: torch.jit.script(fast), torch.jit.trace], ids=["script", "trace"])
@pytest.mark.parametrize("options", [{}, {"run_in_torch": "aten.add"}], ids=["whole", "split"])
def test_a_tangent_through_a_scripted_module_raises(scripted, options):
    x = ones(2, device=DEVICE)
    script = scripted(trtcore.compile(lambda x: x * 2 + x, x, **options), x)
    with torch.inference_mode():
        frozen = x.clone()
    # TorchScript optimises a function for what its first calls were given.
    for each in (x, x, x, x, frozen):
        assert script(each).tolist() == [3, 3]
    with pytest.raises(torch.jit.Error, match="inference only"):
        torch.func.jvp(script, (x,), (x,))
    assert torch.func.jvp(lambda y: script(x) * y, (x,), (x,))[1].tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_backward_through_a_scripted_module_raises():
    script = torch.jit.script(trtcore.compile(lambda x: (x * 2, x.argmax()), ones(2)))
    x = ones(2, device=DEVICE, requires_grad=True)
    assert script(x)[0].tolist() == [2, 2] and not script(x.detach())[0].requires_grad
    with pytest.raises(RuntimeError, match="derivative"):
        (x + script(x)[0]).sum().backward()
