"""Arguments and results whose order, class, layout or shared memory matters to the model."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch import nn, ones, randn, zeros

import trtcore
from support import DEVICE, assert_close, on_device

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. (no part|a graph stays)", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def through_dynamo(model, example):
    return torch.compile(model, backend="trtcore")


def bump_flat(x):
    x.reshape(-1).add_(1)
    return x * 1


def bump_a_result(x):
    y = x * 2
    y.contiguous().add_(1)
    return y


BY_LAYOUT = [lambda x: x.contiguous().mul_(2) + 1, bump_flat, bump_a_result, lambda x: x.as_strided((2,), (1,)) * 1]


@pytest.mark.parametrize("model", BY_LAYOUT)
def test_a_layout_that_changes_the_answer_is_refused(model):
    fast = trtcore.compile(model, randn(3, 3))
    x = randn(3, 3)
    assert_close(fast(on_device(x)), model(x))
    for module in (fast, torch.jit.script(fast)):
        with pytest.raises((trtcore.InputError, torch.jit.Error), match="memory layout"):
            module(on_device(x).t())


@pytest.mark.parametrize("compile_", [trtcore.compile, through_dynamo])
@pytest.mark.parametrize("model", BY_LAYOUT[:2])
def test_an_example_of_such_a_layout_gets_pytorchs_answer(model, compile_):
    fast = compile_(model, on_device(randn(3, 3)).t())
    for theirs in (randn(3, 3).t(), randn(3, 3)):
        ours = on_device(theirs)
        assert_close((fast(ours), ours), (model(theirs), theirs))


def test_a_write_that_no_other_name_shows_takes_any_layout():
    def model(x):
        return (x * 2).reshape(-1).relu_()

    x = randn(3, 3).t()
    assert_close(trtcore.compile(model, randn(3, 3))(on_device(x)), model(x))


@pytest.mark.parametrize("compile_", [trtcore.compile, through_dynamo])
def test_views_stay_views_across_a_graph_break(compile_):
    def model(x):
        whole = x + 1
        left, right = whole.chunk(2)
        if x.sum() > -1e9:
            left.mul_(right)
        return whole

    x = randn(4)
    assert_close(compile_(model, on_device(x))(on_device(x)), model(x))


def test_the_order_of_keys_counts_only_where_the_model_depends_on_it():
    a, b = on_device((zeros(2), ones(2)))
    by_name = trtcore.compile(lambda named: named["a"] - named["b"], ({"a": a, "b": b},))
    assert by_name({"b": b, "a": a}).tolist() == [-1, -1]
    in_order = trtcore.compile(lambda named: torch.stack([*named.values()]), ({"a": a, "b": a},))
    keywords = trtcore.compile(lambda x, **more: torch.stack([*more.values()]) + x, a, {"a": a, "b": a})
    assert in_order({"a": a, "b": b}).tolist() == keywords(a, a=a, b=b).tolist() == [[0, 0], [1, 1]]
    script = torch.jit.script(in_order)
    for call in (lambda: in_order({"b": b, "a": a}), lambda: keywords(a, b=b, a=a), lambda: script({"b": b, "a": a})):
        with pytest.raises((trtcore.InputError, torch.jit.Error), match="order"):
            call()


def test_values_that_look_alike_are_other_calls():
    chosen = {1}
    fast = trtcore.compile(lambda x, k, chosen, **more: x / k + len(chosen), (ones(1), 0.0, chosen))
    x = on_device(ones(1))
    chosen.add(2)
    for args, kwargs in [((x, -0.0, {1}), {}), ((x, 0.0, chosen), {}), ((x, 0.0, {1}), {"flag": None})]:
        with pytest.raises(trtcore.InputError):
            fast(*args, **kwargs)


class Boxed:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def test_results_hold_real_tensors_wherever_they_are():
    x = on_device(ones(2))
    boxed, queue = trtcore.compile(lambda x: (Boxed(x + 1), collections.deque([x * 3], 4)), x)(x)
    assert (boxed.value.tolist(), queue[0].tolist(), queue.maxlen) == ([2, 2], [3, 3], 4)
    later = trtcore.compile(lambda x: (lambda y: lambda: y)(x + 1), x)(x * 2)
    assert later().tolist() == [3, 3]


class Marked(torch.Tensor):
    pass


def test_a_subclass_of_tensor_counts_only_where_the_model_looks_at_it():
    x, layer = on_device(ones(2)).as_subclass(Marked), nn.Linear(2, 2)
    assert not trtcore.compile(layer, x).report.fallbacks
    fast = trtcore.compile(lambda x: x * (2 if isinstance(x, Marked) else 3), x)
    assert fast(x).tolist() == [2, 2]


class Around(nn.Module):
    """A module with one layer, which hands its arguments to a function."""

    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(3, 3)

    def forward(self, *arguments):
        return self.layer(self.function(*arguments))


def compiled(function, *example):
    return function, trtcore.compile(function, example)


def compiled_module(function, *example):
    return compiled(Around(function).to(DEVICE), *example)


def accelerated(function, *example):
    model = Around(function).to(DEVICE).requires_grad_(False)
    twin = copy.deepcopy(model)
    trtcore.accelerate(model, lambda: model(*example))
    return twin, model


def with_gain(x):
    x.gain = 2.0
    return x


# A function of two matrices, and what makes a call that takes its other path.
LOOKALIKES = {
    "same tensor": (lambda a, b: a * 3 if a is b else a + b, lambda a, b: (a, a)),
    "same id": (lambda a, b: a * 3 if id(a) == id(b) else a + b, lambda a, b: (a, a)),
    "layout": (lambda a, b: a + b if (a * 1).is_contiguous() else a - b, lambda a, b: (a.t(), b)),
    "strides": (lambda a, b: a * a.stride(1) + b, lambda a, b: (a.t(), b)),
    "attribute": (lambda a, b: a * getattr(a, "gain", 1.0) + b, lambda a, b: (with_gain(a), b)),
}


@pytest.mark.parametrize("way", [compiled, compiled_module, accelerated])
@pytest.mark.parametrize("kind", LOOKALIKES)
def test_inputs_of_equal_values_that_the_model_tells_apart(kind, way):
    function, disguise = LOOKALIKES[kind]
    model, fast = way(function, *disguise(*on_device((zeros(3, 3), zeros(3, 3)))))
    for change in (disguise, lambda *inputs: inputs):
        inputs = change(*on_device((randn(3, 3), randn(3, 3))))
        assert_close(fast(*inputs), model(*inputs))


@pytest.mark.parametrize("way", [compiled, compiled_module])
def test_a_subclass_that_the_example_was_not(way):
    model, fast = way(lambda x: x * (2 if isinstance(x, Marked) else 3), x := on_device(randn(3)))
    for each in (x, x.as_subclass(Marked)):
        assert_close(fast(each), model(each))


def gain_or_one(x):
    try:
        return x * x.gain
    except AttributeError:
        return x * 1


@pytest.mark.parametrize(
    "function",
    [
        gain_or_one,
        lambda x, word="GAIN": x * getattr(x, word.lower(), 1.0),
        lambda x: x * vars(x).get("gain", 1.0),
        lambda x: x * (2 if "gain" in x.__dict__ else 1),
        lambda x, key="gain": x * vars(x).get(key, 1.0),
    ],
)
def test_an_attribute_that_the_example_lacked(function, tmp_path):
    model, fast = compiled_module(function, x := on_device(randn(3)))
    trtcore.save(fast, tmp_path / "saved")
    for each in (fast, trtcore.load(tmp_path / "saved")):
        assert_close(each(x), model(x))
        with pytest.raises(trtcore.InputError, match="attribute 'gain'"):
            each(with_gain(x.clone()))
    marked = with_gain(x.clone())
    assert_close(trtcore.compile(model, marked, cast_inputs=True)(marked), model(marked))


def test_a_branch_on_whether_an_input_requires_grad():
    model, fast = compiled_module(lambda x: x * (2 if x.requires_grad else 3), on_device(randn(3)))
    for x in (on_device(randn(3)), on_device(randn(3)).requires_grad_()):
        assert_close(fast(x).detach(), model(x).detach())


def test_paths_to_the_same_result_cost_no_engine():
    def function(a, b):
        a = a if a.is_contiguous() else a.contiguous()
        return a * 2 if a is b and not a.requires_grad else a + b

    x = on_device(randn(3, 3))
    model, fast = compiled_module(function, x, x)
    assert not fast.report.fallbacks
    assert_close(fast(x, x), model(x, x))


@pytest.mark.parametrize("way", [compiled, compiled_module])
def test_a_module_among_the_arguments_is_taken_as_it_is_in_each_call(way):
    x, layer = on_device(randn(3)), nn.Linear(3, 3).to(DEVICE)
    model, fast = way(lambda x, layer: layer(x), x, layer)
    layer.bias.data += 1
    assert_close(fast(x, layer), model(x, layer))


GENERATORS = {
    "torch": (
        lambda x, draws: x + torch.rand(3, generator=draws).to(x.device),
        lambda: torch.Generator().manual_seed(1),
    ),
    "NumPy": (lambda x, draws: x + float(draws.random()), lambda: np.random.default_rng(1)),
}


@pytest.mark.parametrize("way", [compiled, compiled_module])
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_among_the_arguments_is_advanced_by_real_calls_only(kind, way):
    function, make = GENERATORS[kind]
    x, ours, theirs = on_device(randn(3)), make(), make()
    model, fast = way(function, x, ours)
    for _ in range(3):
        assert_close(fast(x, ours), model(x, theirs))


def test_accelerating_draws_nothing_from_a_generator_among_the_arguments():
    function, make = GENERATORS["torch"]
    x, ours, theirs = on_device(randn(3)), make(), make()
    model, fast = accelerated(function, x, ours)
    model(x, theirs)
    assert_close(fast(x, ours), model(x, theirs))


def seeded(x):
    torch.manual_seed(7)
    return x + torch.rand_like(x)


def forked(x):
    with torch.random.fork_rng():
        first = torch.rand_like(x)
    return x + first - torch.rand_like(x)


@pytest.mark.parametrize("way", [compiled, compiled_module, accelerated])
@pytest.mark.parametrize("function", [seeded, forked])
def test_a_model_that_sets_the_generator_gets_the_numbers_that_it_asks_for(function, way):
    x = on_device(randn(3))
    model, fast = way(function, x)
    for seed in (1, 2):
        torch.manual_seed(seed)
        assert_close(fast(x), model(x))


def test_parts_call_the_very_method_that_was_given():
    class Model(nn.Sequential):
        @lambda method: lambda *args: method(*args)
        def predict(self, x):
            return -self(x) if x.sum() > -1e9 else x

    model, x = Model(nn.Linear(2, 2)), randn(2)
    fast = trtcore.compile(model.predict, x)
    assert fast.report.engines
    assert_close(fast(on_device(x)), model.predict(x))


def test_torchscript_formats_the_keys_of_a_result():
    unit = torch.jit.CompilationUnit('def f(x):\n    return {"level{}".format(n): x * n for n in range(2)}\n')
    assert list(trtcore.compile(unit.f, ones(1))(on_device(ones(1)))) == ["level0", "level1"]
