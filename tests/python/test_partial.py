"""Models that do not export: engines for the submodules that do, and Python for the rest."""

import copy
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import trtcore
from support import DEVICE, assert_close, on_device, ranged


class Branching(nn.Module):
    def __init__(self, first=None):
        super().__init__()
        self.first = first or nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.positive, self.negative = nn.Linear(4, 2), nn.Linear(4, 3)

    def forward(self, x):
        hidden = self.first(x)
        if x.sum() > 0:
            return self.positive(hidden)
        return self.negative(hidden)


def compiled(model, inputs=None, **options):
    return trtcore.compile(model.eval(), inputs or (torch.ones(2, 4),), cache=False, **options)


def in_engines(fast):
    return [engine.module for engine in fast.report.engines]


def in_python(fast):
    return {each.module: each.reason for each in fast.report.fallbacks}


@torch.no_grad()
def follows(fast, model, *calls):
    for x in calls or (torch.ones(2, 4), torch.rand(2, 4), torch.rand(2, 4) * 2):
        assert_close(fast(on_device(x)), model(x.clone()))


def test_the_submodules_that_export_become_engines_and_the_model_is_untouched(capfd):
    model = Branching()
    attributes = [set(vars(each)) for each in model.modules()]
    fast = compiled(model)
    assert isinstance(fast, trtcore.CompiledModule) and "def forward" not in capfd.readouterr().err
    assert in_engines(fast) == ["first", "positive"] and "0 first" in str(fast.report)
    (fallback,) = fast.report.fallbacks
    assert fallback.op == "Branching.forward" and "data-dependent" in fallback.reason and __file__ in fallback.source
    assert attributes == [set(vars(each)) for each in model.modules()]
    follows(fast.warmup(), model, torch.rand(2, 4), -torch.rand(2, 4), -torch.rand(2, 4))
    assert in_engines(fast) == ["first", "positive", "negative"]

    before = copy.deepcopy(model)
    nn.init.zeros_(model.first[0].weight)
    follows(fast, before)


def test_explain_lists_the_parts_and_fallback_false_refuses():
    report = trtcore.explain(Branching().eval(), (torch.ones(2, 4),))
    assert [(each.module, each.size_bytes) for each in report.engines] == [("first", None), ("positive", None)]
    with pytest.raises(trtcore.UnsupportedError, match="cannot capture"):
        compiled(Branching(), fallback=False)


def test_errors_of_the_model_itself_are_reported():
    with pytest.raises(trtcore.InputError, match=r"model itself fails.*\(2, 5\).*cannot be multiplied"):
        compiled(Branching(), (torch.ones(2, 5),))
    with pytest.raises(trtcore.InputError, match=r"'first'.*\.eval\(\)"):
        trtcore.compile(Branching(nn.Dropout()), (torch.ones(2, 4),))


def test_new_sizes_widen_the_range():
    model = Branching()
    fast = compiled(model)
    follows(fast, model, *(torch.rand(rows, 4) for rows in (5, 5, 1, 10, 0)))
    assert in_engines(fast) == ["first", "positive"] * 2


def test_a_stated_range_is_compiled_at_once():
    model = Branching()
    fast = compiled(model, (ranged((1, 4), (2, 4), (40, 4), example=torch.ones(2, 4)),))
    follows(fast, model, *(torch.rand(rows, 4) for rows in (1, 7, 40)))
    assert in_engines(fast) == ["first", "positive"]


def test_a_batch_that_depends_on_data_has_a_range(monkeypatch):
    # With a GPU to time it on, a shortcut could add engines of its own.
    monkeypatch.setattr("trtcore._compiler.timing.timed_gpu", lambda builder: None)

    class Filtering(Branching):
        def forward(self, x):
            return super().forward(x[x[:, 0] > 0])

    model, x = Filtering(), torch.ones(8, 4)
    fast = compiled(model, (x,))
    follows(fast, model, *(x.index_fill(0, torch.arange(dropped), 0) for dropped in (0, 3, 7)))
    assert in_engines(fast) == ["first", "positive"]


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), 1.0

    def forward(self, x):
        return self.linear(x) * self.scale


class Counting(Inner):
    def forward(self, x):
        self.scale += 1
        return super().forward(x)


class Accumulating(Inner):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        return self.linear(self.total.add_(x))


class Remembering(Inner):
    def __init__(self):
        super().__init__()
        self.memory = types.SimpleNamespace(inputs=[])

    def forward(self, x):
        self.memory.inputs.append(x)
        return self.linear(sum(self.memory.inputs))


@pytest.mark.parametrize("kind", [Counting, Accumulating, Remembering])
def test_a_submodule_with_state_stays_in_python(kind):
    model = Branching(kind())
    twin = copy.deepcopy(model)
    fast = compiled(model)
    assert in_engines(fast) == ["positive", "first.linear"] and "changes its attributes" in in_python(fast)["first"]
    follows(fast, twin)
    follows(compiled(model), model)


@pytest.mark.parametrize("write", [lambda bias, x: bias.data.add_(x), lambda bias, x: setattr(bias, "data", bias + x)])
def test_a_weight_that_the_parent_writes_is_not_baked_in(write):
    class Adapting(Branching):
        def forward(self, x):
            if x.sum() > 0:
                write(self.first[0].bias, x[0])
            return super().forward(x)

    model = Adapting()
    follows(compiled(model), model)


def test_an_attribute_that_the_parent_sets_is_not_baked_in():
    class Setting(Branching):
        def forward(self, x):
            self.first.scale = float(x.sum())
            return super().forward(x)

    model = Setting(Inner())
    fast = compiled(model)
    follows(fast, model)
    assert "between calls" in in_python(fast)["first"] and "first.linear" in in_engines(fast)


def test_hooks_still_run_and_write_to_the_copy():
    class Hooked(Branching):
        def __init__(self):
            super().__init__()
            self.seen = {}
            self.first[0].register_forward_hook(lambda module, args, result: self.seen.update(linear=result))

        def forward(self, x):
            return super().forward(x), self.seen["linear"]

    model = Hooked()
    fast = compiled(model)
    assert "first.0" in in_engines(fast) and "hook" in in_python(fast)["first"]
    follows(fast, model)


def test_views_layouts_and_writes_reach_the_caller():
    class Viewing(Inner):
        def forward(self, x):
            return x[:1]

    class Transposing(Inner):
        def forward(self, x):
            return self.linear(x.mul_(2)).T

    class Appending(Inner):
        def forward(self, x, results):
            results.append(self.linear(x))

    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.viewing, self.transposing, self.appending = Viewing(), Transposing(), Appending()

        def forward(self, x):
            x, results = x * (1 if x.sum() > 0 else -1), []
            self.viewing(x).add_(1)
            flat = self.transposing(x).T.view(-1)
            self.appending(x, results)
            return x, flat, results

    model = Caller()
    fast = compiled(model)
    assert in_engines(fast) == ["transposing", "appending.linear"]
    follows(fast, model)


def test_run_in_torch_names_modules_of_the_whole_model():
    fast = compiled(Branching(), run_in_torch=["positive", "first.1"])
    assert in_engines(fast) == ["first"]
    assert all("run_in_torch" in in_python(fast)[path] for path in ("positive", "first.1"))


def test_threads_inference_mode_and_casting():
    model = Branching()
    fast = compiled(model, cast_inputs=True)
    calls = [torch.randn(rows, 4) for rows in (2, 3, 2, 5, 3, 2)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(torch.inference_mode()(lambda x: fast(x.to(DEVICE).double())), calls))
    assert_close(results, [model(x) for x in calls])


def test_it_cannot_be_pickled_or_exported(tmp_path):
    fast, x = compiled(Branching()), torch.ones(2, 4, device=DEVICE)
    for ship in (
        pickle.dumps,
        torch.jit.script,
        lambda module: torch.jit.trace(module, x),
        lambda module: torch.export.export(module, (x,)),
        lambda module: trtcore.save_engine(module, tmp_path / "model.engine"),
    ):
        with pytest.raises(trtcore.UnsupportedError, match="the model's own Python"):
            ship(fast)


def test_a_function_is_divided_at_its_graph_breaks():
    def function(x):
        y = x.exp() - 2
        return y.sin() * 2 if y.sum() > 0 else y.cos() * 3

    fast = trtcore.compile(function, (torch.ones(2, 4),), cache=False)
    assert len(fast.report.engines) == 2
    follows(fast, function, torch.ones(2, 4), -torch.ones(2, 4))


def test_a_function_that_dynamo_cannot_trace_either_is_refused():
    @torch.library.custom_op("partial_test::untraceable", mutates_args=())
    def untraceable(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    @untraceable.register_fake
    def _(x):
        raise RuntimeError("it needs real tensors")

    with pytest.raises(trtcore.UnsupportedError, match=r"neither torch\.export nor torch\.compile"):
        trtcore.compile(lambda x: untraceable(x) if x.sum() > 0 else x, torch.ones(3))
