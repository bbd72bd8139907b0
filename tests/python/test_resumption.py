"""Engines that resume after a size that depends on data."""

import copy
import io
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import trtcore
from support import DEVICE, TF32_BOUND, assert_close, compile_unchecked, on_device, ranged, relative_error
from trtcore._engines import plan as plans
from trtcore._hybrid.accelerate import compiling

pytestmark = pytest.mark.filterwarnings("ignore:trtcore. (there is no GPU|.* outside the engines)")


class Speaker(nn.Module):
    """An encoder, a length regulator, and a vocoder that normalises over time."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8)
        self.up, self.out = nn.ConvTranspose1d(8, 8, 4, 2, 1), nn.Conv1d(8, 1, 3, padding=1)

    def forward(self, x, durations):
        ends = durations.cumsum(0)
        frames = ends[-1].item()
        torch._check(frames >= 1)
        time = torch.arange(frames, device=x.device)[:, None]
        path = (time < ends) & (time >= ends - durations)
        y = self.up((path.float() @ self.encoder(x)).T[None])
        y = (y - y.mean(2, keepdim=True)) / (y.square().mean(2, keepdim=True) + 1).sqrt()
        return self.out(F.leaky_relu(y)).tanh()


def speech(duration, tokens=6):
    return torch.randn(tokens, 8), torch.full((tokens,), duration)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, x, choice):
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(choice == number)
            mixed.index_add_(0, tokens, expert(x[tokens]))
        return self.head(mixed)


class Picker(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(x[x[:, 0] > 0]).relu()


def rows(picked, total=1000):
    x = torch.randn(total, 8)
    x[:, 0] = torch.where(torch.arange(total) < picked, 1, -1)
    return x


@torch.no_grad()
def runs_in_engines(fast, model, *inputs):
    """Compares one call with the model, and returns whether PyTorch multiplied nothing in it."""
    with FlopCounterMode(display=False) as counter:
        got = fast(*on_device(inputs))
    assert_agrees(got, model(*inputs))
    return counter.get_total_flops() == 0


def assert_agrees(got, want):
    assert got.shape == want.shape and (torch.equal(got.cpu(), want) or relative_error(got, want) < TF32_BOUND)


@pytest.fixture
def builds(monkeypatch):
    """A list that gets an entry for each engine that is built."""
    made, build = [], plans.build_engine
    monkeypatch.setattr(plans, "build_engine", lambda *given: made.append(None) or build(*given))
    return made


@torch.no_grad()
def test_a_vocoder_runs_in_one_engine_whose_range_grows_and_is_saved(tmp_path, builds):
    model, durations = Speaker().eval(), ranged((2,), (6,), (8,), example=torch.tensor([3]))
    fast = trtcore.compile(model, (ranged((2, 8), (6, 8), (8, 8)), durations), cache=False)
    assert [each.op for each in fast.report.fallbacks] == ["aten._local_scalar_dense"]
    assert len(fast.report.engines) == 2 and fast.report.padding[1].buckets and fast.report.work_share == 1
    assert all(runs_in_engines(fast, model, *speech(*each)) for each in [(1, 2), (3, 6), (8, 8)])

    assert_agrees(fast(*on_device(long := speech(40))), model(*long))
    builds.clear()
    assert all(runs_in_engines(fast, model, *speech(each)) for each in (2, 40, 41, 80)) and not builds
    with pytest.raises(trtcore.InputError, match="assertion failed"):
        fast(*on_device(speech(0)))

    model.out.bias.add_(1)
    fast.update_weights(model.state_dict())
    trtcore.save(fast, tmp_path / "speaker.trtcore")
    loaded = trtcore.load(tmp_path / "speaker.trtcore")
    assert runs_in_engines(loaded, model, *speech(80))
    with pytest.warns(UserWarning, match="past the range of its engine"):
        assert not runs_in_engines(loaded, model, *speech(200))


@torch.no_grad()
def test_each_expert_has_an_engine_and_no_second_copy_of_its_weights():
    model, x = Experts().eval(), torch.randn(20, 8)
    fast = trtcore.compile(model, (x, torch.arange(20) % 2), cache=False)
    assert {each.op for each in fast.report.fallbacks} == {"aten.nonzero"}
    engines = {each.module[:9]: each.engine for each in fast.report.operations if each.op == "aten.linear"}
    assert len({*engines.values()}) == 3
    assert max(each.numel() for each in fast.buffers() if each.is_floating_point()) <= x.numel()
    traced = torch.compile(fast, backend="eager", fullgraph=True)
    for choice in ((torch.arange(20) < second).long() for second in (0, 1, 7, 20)):
        assert runs_in_engines(fast, model, x, choice)
        assert_agrees(traced(*on_device((x, choice))), model(x, choice))


@pytest.fixture(scope="module")
def picker():
    torch.manual_seed(0)
    model = Picker().eval()
    return model, compile_unchecked(model, rows(5))


def scripted(fast):
    torch.jit.save(torch.jit.script(fast), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(fast, example=None):
    example = on_device(rows(5) if example is None else example)
    torch.export.save(torch.export.export(fast, (example,), strict=False), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def pickled(fast):
    torch.save(fast, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:trtcore. a size that depends on data")
@pytest.mark.parametrize("shipped", [scripted, exported, pickled, lambda x: torch.jit.trace(x, on_device(rows(5)))])
def test_every_kind_of_file_takes_every_size(picker, shipped):
    model, fast = picker
    module = shipped(fast)
    for picked in (0, 1, 64, 65, 1000):
        assert_agrees(module(on_device(x := rows(picked))), model(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(on_device(rows(9)))
    assert not {"aten::linear", "aten::addmm"} & {each.name for each in profile.events()}


@torch.no_grad()
def test_other_threads_are_answered_while_a_range_grows(picker, monkeypatch):
    (model, fast), build = copy.deepcopy(picker), plans.build_engine
    answers = []

    def call():
        answers.extend((fast(on_device(x)), model(x)) for x in map(rows, (3, 500, 0)))

    def build_while_another_calls(*given):
        (other := threading.Thread(target=call)).start()
        other.join(60)
        assert not other.is_alive()
        return build(*given)

    monkeypatch.setattr(plans, "build_engine", build_while_another_calls)
    answers.append((fast(on_device(x := rows(400))), model(x)))
    assert len(answers) > 1 and runs_in_engines(fast, model, rows(1000))
    for got, want in answers:
        assert_agrees(got, want)


@torch.no_grad()
def test_a_range_that_cannot_grow_is_tried_once(picker, monkeypatch):
    (model, fast), tries = copy.deepcopy(picker), []

    def fail(*given):
        tries.append(None)
        raise trtcore.BuildError("no memory")

    monkeypatch.setattr(plans, "build_engine", fail)
    with pytest.warns(UserWarning, match="has passed its range.*no memory"):
        assert_agrees(fast(on_device(x := rows(400))), model(x))
    tries.clear()
    assert not runs_in_engines(fast, model, rows(900)) and runs_in_engines(fast, model, rows(9)) and not tries


@torch.no_grad()
def test_an_engine_that_fails_to_build_leaves_its_operators_to_pytorch(monkeypatch):
    build = plans.build_engine

    def fail_on_ranges(tensorrt, network, *others):
        if any(port.smallest != port.largest for port in network.inputs):
            raise trtcore.BuildError("no kernel")
        return build(tensorrt, network, *others)

    monkeypatch.setattr(plans, "build_engine", fail_on_ranges)
    with pytest.warns(UserWarning, match=r"outside the engines.*aten.linear in 'head'.*no kernel"):
        fast = compile_unchecked(model := Picker().eval(), rows(500))
    assert not runs_in_engines(fast, model, rows(7))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:trtcore. a size that depends on data")
@pytest.mark.parametrize("shipped", [pickled, scripted, lambda x: exported(x, torch.tensor(5))])
def test_what_is_true_only_within_a_range_is_still_checked_outside_it(shipped):
    table, weight = torch.randn(100, 8), torch.randn(8, 8)

    def model(count):
        positions = torch.arange(count.item())
        return F.embedding(positions, table) @ weight, table[positions.max()[None]]

    fast = shipped(compile_unchecked(model, torch.tensor(5)))
    for count in (1, 64, 100):
        for got, want in zip(fast(on_device(torch.tensor(count))), model(torch.tensor(count)), strict=True):
            assert_agrees(got, want)
    # torch.export puts its own words in place of an assertion's.
    with pytest.raises((RuntimeError, torch.jit.Error), match=r"index is out of range|Runtime assertion failed"):
        fast(on_device(torch.tensor(101)))


@torch.no_grad()
def test_a_number_added_to_a_long_convolution():
    """TensorRT refused these, which kept a vocoder out of the engines once its range had grown."""
    convolution = nn.Conv1d(4, 64, 3)
    shifts = (lambda y: y + 3 + 2, lambda y: y[0] - 2, lambda y: torch.zeros_like(y) + y)

    def model(x):
        return torch.stack([shift(convolution(x * at)).tanh().reshape(64, -1) for at, shift in enumerate(shifts)])

    fast = compile_unchecked(model, ranged((1, 4, 4), (1, 4, 9), (1, 4, 8192)))
    assert_agrees(fast(on_device(x := torch.randn(1, 4, 7))), model(x))


def in_pairs(x):
    picked = x[x[:, 0] > 0]
    torch._check(picked.shape[0] % 2 == 0)
    return picked.reshape(picked.shape[0] // 2, 16) @ x[:2].reshape(16, 1)


def as_many_of_each(x):
    first, second = x[x[:, 0] > 0], x[x[:, 0] < 0]
    torch._check(first.shape[0] == second.shape[0])
    return (first + second) @ x.T


def unpadded_convolution(x):
    picked = x[x[:, 0] > 0]
    torch._check(picked.shape[0] >= 4)
    return F.conv1d(picked.T[None], x[:3].T[None])


@torch.no_grad()
@pytest.mark.parametrize(
    ("model", "good", "bad"), [(in_pairs, (2, 12), 7), (as_many_of_each, (6,), 5), (unpadded_convolution, (4, 11), 2)]
)
def test_the_models_assertions_about_a_size_come_before_its_engine(model, good, bad):
    fast = compile_unchecked(model, rows(6, 12))
    assert all(runs_in_engines(fast, model, rows(each, 12)) for each in good)
    with pytest.raises(trtcore.InputError, match="assertion failed"):
        fast(on_device(rows(bad, 12)))


@torch.no_grad()
def test_the_smaller_of_two_sizes():
    def model(x):
        first, second = x[x[:, 0] > 0], x[x[:, 0] < 0]
        count = torch.sym_min(first.shape[0], second.shape[0])
        return x.new_ones(count, 8) @ x.T

    fast = compile_unchecked(model, rows(5, 12))
    for x in (rows(each, 12) for each in (0, 2, 9)):
        assert_agrees(fast(on_device(x)), model(x))


@torch.no_grad()
def test_a_squeezed_size_of_one_loses_its_axis():
    fast = compile_unchecked(model := lambda x: x[(x[:, 0] > 0).nonzero().squeeze()] @ x[:8], rows(5, 12))
    for x in (rows(each, 12) for each in (0, 1, 2, 12)):
        assert_agrees(fast(on_device(x)), model(x))


@torch.no_grad()
def test_a_model_that_export_misreads_is_compiled_in_parts():
    class Relative(Picker):
        def forward(self, x):
            picked = x[x[:, 0] > 0]
            return self.head(picked - picked[-1:])

    fast = trtcore.compile(model := Relative().eval(), rows(5), cache=False)
    assert runs_in_engines(fast, model, rows(7))


@torch.no_grad()
def test_small_operators_over_several_sizes_share_an_engine():
    def model(x):
        picked = (x[x[:, at] > 0] for at in range(2))
        return [(each.sin() * 2 + 1).exp() for each in picked]

    fast = compile_unchecked(model, rows(5, 12))
    assert len(fast.report.engines) == 2 and {each.op for each in fast.report.fallbacks} == {"aten.index"}
    for x in (rows(each, 12) for each in (0, 1, 12)):
        assert_close(fast(on_device(x)), model(x))


@torch.no_grad()
def test_a_few_small_operators_get_no_engine():
    fast = compile_unchecked(model := lambda x: x[x > 0].exp().sum(), x := rows(5))
    assert "too little work" in fast.report.fallbacks[-1].reason
    assert_close(fast(on_device(x)), model(x))


@pytest.mark.parametrize("speed_up", [trtcore.compile, lambda model, x: trtcore.accelerate(model, lambda: model(x))])
@torch.no_grad()
def test_a_warning_gives_the_share_that_stays_in_python(speed_up, monkeypatch):
    class Branching(Picker):
        def forward(self, x):
            return self.head(x @ x.T @ x if x.sum() > -1e9 else x)

    monkeypatch.setattr(compiling, "milliseconds", lambda *given: (1, 2))
    with pytest.warns(UserWarning, match=r"9\d% of the model's work runs outside.*Branching.forward"):
        speed_up(Branching().eval().to(DEVICE), on_device(rows(5, 30)))


def test_a_warning_gives_the_share_outside_the_engines_and_its_cause():
    heavy, light = nn.Linear(64, 64).double(), nn.Linear(64, 64)

    def model(x):
        return light(heavy(x.lgamma().double()).float())

    with pytest.warns(UserWarning, match=r"5\d% of the model's work runs outside.*aten._to_copy.*no float64"):
        assert 0.45 < compile_unchecked(model, torch.rand(4, 64)).report.work_share < 0.5
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*outside the engines")
        compile_unchecked(lambda x: light(x.lgamma()), torch.rand(4, 64))
        compile_unchecked(lambda x: light(x).relu(), torch.rand(4, 64), run_in_torch=["aten.linear"])


@torch.no_grad()
def test_an_accelerated_modules_range_grows_only_in_an_update(builds, monkeypatch):
    monkeypatch.setattr(compiling, "milliseconds", lambda *given: (1, 2))
    own = copy.deepcopy(model := Picker().eval()).to(DEVICE)
    handle = trtcore.accelerate(own, lambda: own(on_device(rows(5))), cache=False)
    builds.clear()
    assert runs_in_engines(own, model, rows(9)) and not runs_in_engines(own, model, rows(400)) and not builds
    handle.update()
    assert runs_in_engines(own, model, rows(400))
