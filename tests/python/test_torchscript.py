import collections
import dataclasses
import io
import types

import pytest
import torch
from torch import nn

import trtcore
from shipping import KINDS, Counting, assert_like_model, compiled, finish, start_python
from support import DEVICE, assert_close, compile_unchecked, on_device, ranged

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

Pair = collections.namedtuple("Pair", "low high")


def reloaded(module, map_location=None):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()), map_location)


def to_torchscript(module, how, x):
    return torch.jit.script(module) if how == "script" else torch.jit.trace(module, on_device(x))


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, how):
    _, fast, inputs = compiled(kind)
    module = reloaded(to_torchscript(fast, how, inputs[0]))
    # TorchScript optimises a graph after it has run a few times.
    for _ in range(3):
        assert_like_model(module, kind)
    with pytest.raises(RuntimeError, match="input 'x' must have shape"):
        module(torch.zeros(9, 4, device=DEVICE))
    with pytest.raises(RuntimeError, match="input 'x' must be float32"):
        module(on_device(inputs[0]).double())


def test_new_process(tmp_path):
    for kind in KINDS:
        model, fast, inputs = compiled(kind)
        torch.save([(x, model(x)) for x in inputs], tmp_path / f"{kind}.pt")
        for how in ("script", "trace"):
            torch.jit.save(to_torchscript(fast, how, inputs[0]), tmp_path / f"{kind}.{how}")
        torch.export.save(torch.export.export(fast, (on_device(inputs[0]),)), tmp_path / f"{kind}.pt2")
        trtcore.save(fast, tmp_path / f"{kind}.trtcore")
    code = """
        import pathlib, sys, torch, trtcore
        from support import assert_close, on_device
        for path in pathlib.Path(sys.argv[1]).glob("*.pt"):
            cases = torch.load(path)
            modules = [torch.jit.load(path.with_suffix(how)) for how in (".script", ".trace")]
            for module in [*modules, trtcore.load(path.with_suffix(".trtcore"))]:
                for x, want in cases:
                    assert_close(module(on_device(x)), want)
            assert_close(torch.export.load(path.with_suffix(".pt2")).module()(on_device(cases[0][0])), cases[0][1])
            print(path.stem)
    """
    assert sorted(finish(start_python(code, tmp_path)).split()) == sorted(KINDS)


class Parent(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.first(x * 2) + self.second(x)[0]


@pytest.mark.parametrize("how", ["script", "trace"])
def test_child_of_a_larger_module(how):
    (first, fast_first, inputs), (second, fast_second, _) = compiled("branching"), compiled("dynamic-split")
    parent = Parent(fast_first, fast_second)
    module = reloaded(to_torchscript(parent, how, inputs[0]))
    for x in inputs:
        assert_close(module(on_device(x)), Parent(first, second)(x))
        assert_close(parent(on_device(x)), Parent(first, second)(x))


@pytest.mark.filterwarnings("ignore:trtcore")
@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_map_location(how, device):
    model, fast, inputs = compiled("dynamic-split")
    on_cpu = compile_unchecked(model, inputs[1], device="cpu", executor="reference")
    for source, x in ((fast, on_device(inputs[1])), (on_cpu, inputs[1])):
        module = reloaded(torch.jit.script(source) if how == "script" else torch.jit.trace(source, x), device)
        results = module(x.to(device))
        assert {each.device for each in results} == {torch.device(device)}
        assert_close(results, model(inputs[1]))


def test_operators_in_pytorch_keep_their_types():
    def model(x, index):
        positive = x > 0
        return (
            torch.full((x.shape[0], 2), True, device=x.device) & positive[:, :2],
            positive + True,
            positive.long() / 2,
            torch.div(index, -2, rounding_mode="floor"),
            x[:, index],
            x.masked_fill(positive, float("-inf")).clamp(min=-5),
            torch.arange(x.shape[0], device=x.device) * 0.5,
            torch.cat([x, x.flip(0)]).sum(),
            x.half().amax(dim=(0, 1)),
            x[positive].sum(),
            torch.nn.functional.interpolate(x[None], scale_factor=2),
            torch.where(positive, x, 0.0).sort(dim=1).values,
            torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,)),
        )

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = type("Inner", (nn.Module,), {"forward": lambda self, x, index: model(x, index)})()

        def forward(self, x, index):
            return self.inner(x, index)

    index = torch.tensor([3, 1])
    fast = compile_unchecked(Wrapper(), (ranged((2, 4), (3, 4), (6, 4)), index), run_in_torch="inner")
    module = reloaded(torch.jit.script(fast))
    for x in (torch.randn(2, 4) + 1, torch.randn(5, 4) - 1):
        assert_close(module(*on_device((x, index))), model(x, index))


def test_arguments_and_results_keep_their_names_and_nesting():
    def model(len, pair, unused=None, named=None, scale=2.0, mode="it's\n{a}"):
        total = len[0] + len[1] + pair[0] * pair[1] + named["a 'b'"] * scale
        return {"sum": total, "parts": Pair(total - 1, [total + 1]), "count": 3}

    x = torch.randn(2)
    args, kwargs = ([x, x + 1], (x * 2, 3)), {"named": {"a 'b'": x * 3}}
    module = reloaded(torch.jit.script(compile_unchecked(model, args, kwargs)))
    got, want = module(*on_device(args), **on_device(kwargs)), model(*args, **kwargs)
    assert_close(
        [got["sum"], got["parts"].low, got["parts"].high, got["count"]], [want["sum"], *want["parts"], want["count"]]
    )
    with pytest.raises(torch.jit.Error, match=r"'scale' was 2\.0 when compiling"):
        module(*on_device(args), **on_device(kwargs), scale=3.0)
    with pytest.raises(torch.jit.Error, match="'named' is missing"):
        module(*on_device(args))


def test_a_dataclass_becomes_a_named_tuple():
    Scores = dataclasses.make_dataclass("Scores", ["logits", "extra"])
    x = torch.randn(2)
    result = reloaded(torch.jit.script(compile_unchecked(lambda x: Scores(x + 1, None), x)))(on_device(x))
    assert_close([result.logits, result.extra], [x + 1, None])


def test_while_loop():
    def model(x):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return torch.while_loop(lambda n, y: y.sum() < 20, lambda n, y: (n + 1, y * 2), (start, x.exp()))

    module = reloaded(torch.jit.script(compile_unchecked(model, torch.ones(2))))
    assert_close(module(torch.zeros(2, device=DEVICE)), (torch.tensor(4), torch.full((2,), 16.0)))


def test_state_goes_on_changing():
    model, x = Counting().eval(), torch.randn(2, 4)
    module = reloaded(torch.jit.script(compile_unchecked(model, x)))
    for _ in range(4):
        assert_close(module(on_device(x)), model(x))


def test_what_cannot_be_scripted_is_refused():
    x = torch.randn(2)
    with pytest.raises(trtcore.UnsupportedError, match="'output' is a SimpleNamespace"):
        torch.jit.script(compile_unchecked(lambda x: types.SimpleNamespace(y=x + 1), x))
    with pytest.raises(trtcore.UnsupportedError, match="argument 'box' is a SimpleNamespace"):
        torch.jit.script(compile_unchecked(lambda box: box.x + 1, (types.SimpleNamespace(x=x),)))
    with pytest.raises(trtcore.UnsupportedError, match="returns a number"):
        torch.jit.trace(compile_unchecked(lambda x: (x + 1, x.sum().item()), x), on_device(x))
