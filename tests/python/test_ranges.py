"""Large ranges, many open axes, sizes that come through floats, and ranges that reach past a table."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn

import trtcore
from support import DEVICE, agree_over, assert_close, compile_unchecked, on_device, ranged, relative_error
from trtcore._base import _C
from trtcore._base.sizes import evaluate, is_equal, is_less
from trtcore._frontends.pytorch.capture.solver import Solver, opposite


def test_the_solver_agrees_with_trying_every_point(monkeypatch):
    monkeypatch.setattr("trtcore._frontends.pytorch.capture.solver._MOST_TRIED_AT_ONCE", 64)
    choose, names = random.Random(0), ["a", "b", "c"]
    symbols = [_C.Symbol(name, low, 20, [5]) for low, name in enumerate(names)]
    grid = dict(zip(names, np.meshgrid(*(np.arange(each.low, 21) for each in symbols)), strict=True))

    def size(depth):
        if not depth:
            return choose.choice([*names, choose.randrange(30)])
        function = choose.choice(["add", "mul", "min", "max", "div", "mod"])
        return f"{function}({size(depth - 1)},{choose.randrange(2, 6) if function in ('div', 'mod') else size(0)})"

    for _ in range(60):
        conditions = [_C.canonical_size(choose.choice([is_equal, is_less])(size(2), size(1))) for _ in range(3)]
        conditions[0] = opposite(conditions[0])
        met = np.all([np.broadcast_to(evaluate(each, grid), grid["a"].shape) for each in conditions], 0)
        solver = Solver(symbols)
        point = solver.nearest(conditions, dict.fromkeys(names, 5))
        assert (point is not None) == met.any(), conditions
        if point is not None:
            assert all(evaluate(each, point) for each in conditions)
            assert solver.extents(conditions) == {name: (x[met].min(), x[met].max()) for name, x in grid.items()}


def test_one_special_shape_among_billions_is_captured_when_compiling():
    def model(x):
        return -x if (x.shape[1] * 3 + x.shape[2], x.shape[0], x.shape[1] - x.shape[2]) == (1003, 3, 21) else x * 2

    spec = ranged((2, 2, 2), (2, 16, 16), (64, 4096, 4096))
    fast = agree_over(model, [spec], [(randn(3, 256, 235),), (randn(3, 256, 236),)])
    assert not fast._contents.captures_late


def test_a_size_that_fails_does_not_hide_those_beyond_it():
    def model(x):
        return x * 2 if x.shape[0] > 5 else x.view(-1, 3)

    with pytest.warns(UserWarning, match="does not work for every size"):
        agree_over(model, [ranged((2,), (7,), (9,))], [(randn(3),), (randn(6),)])


def test_many_inputs_that_the_model_ties_share_one_size():
    fast = compile_unchecked(lambda *xs: torch.stack(xs) * 2, [ranged((2,), (3,), (9,))] * 24)
    xs = randn(24, 7, device=DEVICE)
    assert_close(fast(*xs), xs * 2)
    assert len(fast.report.engines) == 1 and not fast._contents.captures_late


def test_many_independent_axes_are_proved_to_be_covered():
    fast = compile_unchecked(lambda *xs: torch.cat(xs) * 2, [ranged((2,), (3,), (50_000,))] * 24)
    xs = [randn(size, device=DEVICE) for size in range(2, 26)]
    assert_close(fast(*xs), torch.cat(xs) * 2)
    assert len(fast.report.engines) == 1 and not fast._contents.captures_late


def test_a_size_may_nest_deeper_than_python_parses():
    assert evaluate("add(a," * 500 + "-1" + ")" * 500, {"a": 2}) == 999


THROUGH_FLOATS = [
    lambda n: int(n * 0.29),
    lambda n: int(n * 0.1 * 3),
    lambda n: math.ceil(n * 0.07),
    lambda n: round(n * 0.3),
    lambda n: int(n * 0.35 + 0.5),
    lambda n: int(n**0.5),
    lambda n: int(n / 1.1),
    lambda n: int(n) // 2,
    lambda n: math.floor(float(n) * 0.7),
    lambda n: math.ceil(math.sqrt(n)),
]


def test_sizes_through_floats_are_pythons_in_one_engine():
    def model(x):
        assert isinstance(3, int)
        return [x[: size(x.shape[0])] * 2 for size in THROUGH_FLOATS]

    fast = compile_unchecked(model, [ranged((30,), (64,), (400,))])
    assert len(fast.report.engines) == 1 and not fast._contents.captures_late and not fast.report.fallbacks
    assert not {"int", "float"} & globals().keys()
    for size in (*range(30, 400, 5), 399):
        assert_close(fast(x := randn(size, device=DEVICE)), model(x))


def test_an_image_resized_by_a_float():
    def model(x):
        return F.interpolate(x, (int(x.shape[2] * 0.7), math.floor(x.shape[3] * 0.29)), mode="bilinear")

    calls = [(randn(1, 1, height, width),) for height, width in ((10, 300), (90, 100), (170, 200), (300, 11))]
    fast = agree_over(model, [ranged((1, 1, 10, 10), (1, 1, 20, 24), (1, 1, 300, 300))], calls)
    assert len(fast.report.engines) == 1


def test_code_that_notices_the_stand_in_for_int_is_captured_without_it():
    def model(x):
        kept = x[: int(x.shape[0] * 0.5)]
        return kept.cos() if type(1) is int else kept.sin()  # noqa: UP003

    agree_over(model, [ranged((4,), (6,), (7,))], [(randn(4),), (randn(7),)])


def test_a_size_that_falls_as_an_axis_grows_may_enter_an_engine():
    def model(x):
        return torch.special.i0(x.new_ones(40 // x.shape[0]) * x.mean()).cos()

    agree_over(model, [ranged((2,), (5,), (10,))], [(randn(size),) for size in (2, 7, 10)], whole=False)


TABLE = randn(8, 3)
PLACES = torch.arange(64)[None]


def count(x, *more):
    return torch.arange(*more, x.shape[0] + sum(more), device=x.device)


# Each model, and the longest input that its table allows.
LOOKUPS = {
    "embedding": (lambda x, table: F.embedding(count(x), table), 8),
    "offset": (lambda x, table: table.index_select(0, count(x) + 2), 6),
    "later start": (lambda x, table: table.gather(0, count(x, 3)[:, None].expand(-1, 3)), 5),
    "from the end": (lambda x, table: table[-1 - 2 * count(x)], 4),
    "relative": (lambda x, table: F.embedding(count(x)[:, None] - count(x) + 3, table), 4),
    "sum of ones": (lambda x, table: F.embedding((torch.ones_like(x).cumsum(0) * 1.0).long(), table), 7),
    "buffer of places": (lambda x, table: F.embedding(PLACES[:, 1 : 1 + x.shape[0]].to(x.device), table), 7),
    "write": (lambda x, table: table.index_copy(0, count(x), x[:, None].expand(-1, 3)), 8),
    "one row": (lambda x, table: table[x.shape[0]] * x[0], 7),
    "slice": (lambda x, table: table[: x.shape[0]] + x[:, None], 8),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_range_ends_where_its_table_does(name):
    model, longest = LOOKUPS[name]
    with pytest.warns(UserWarning, match="does not work for every size"):
        fast = agree_over(model, [ranged((2,), (3,), (20,)), TABLE], [(randn(longest), TABLE)], verify=True)
    assert not fast._contents.captures_late
    with pytest.raises(trtcore.InputError, match=rf"\[{longest + 1}\]"):
        fast(randn(longest + 1, device=DEVICE), TABLE.to(DEVICE))


UNBOUNDED = {
    "places that skip padding": (lambda x, table: F.embedding((x > -99).long().cumsum(0), table) @ table.t(), 7),
    "squares": (lambda x, table: table[count(x) * count(x) // 5] @ table.t(), 7),
    "classes": (lambda x, table: F.one_hot(count(x), 8).float() @ table, 8),
}


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_count_that_no_guard_bounds_is_checked_in_the_call(name):
    model, longest = UNBOUNDED[name]
    with pytest.warns(UserWarning, match="does not work for every size"):
        fast = trtcore.compile(model, on_device([ranged((2,), (3,), (20,)), TABLE]), precision=torch.half, cache=False)
    x, table = on_device([randn(longest), TABLE])
    assert relative_error(fast(x, table), model(x, table)) < 1e-2
    with pytest.raises(trtcore.InputError):
        fast(randn(longest + 1, device=DEVICE), table)


def test_the_examples_indices_need_not_fit_the_smallest_size():
    with pytest.warns(UserWarning, match="does not work for every size"):
        specs = [ranged((2,), (6,), (9,)), torch.tensor([5, 1])]
        agree_over(lambda x, at: x[at], specs, [(randn(2), torch.tensor([1, 0]))], verify=True)


def test_places_that_are_held_within_the_table_limit_nothing():
    def model(x, table):
        written = count(x)
        written[1:] = 0
        return [table[at] for at in (written, count(x).clamp(max=7), count(x) % 8, count(x) - count(x), count(x) // 3)]

    agree_over(model, [ranged((2,), (3,), (20,)), TABLE], [(randn(20), TABLE)], verify=True)


def test_two_lengths_share_one_table():
    def model(past, x, table):
        return table[count(x) + past.shape[0]] * past.sum()

    spec = ranged((2,), (3,), (7,))
    calls = [(randn(a), randn(b), TABLE) for a, b in itertools.product(range(2, 7), repeat=2) if a + b <= 8]
    with pytest.warns(UserWarning, match="indexes past the end"):
        fast = agree_over(model, [spec, spec, TABLE], calls, verify=True)
    with pytest.raises(trtcore.InputError):
        fast(randn(4, device=DEVICE), randn(5, device=DEVICE), TABLE.to(DEVICE))


def test_many_lengths_share_one_table():
    def model(table, *xs):
        return table[count(torch.cat(xs))]

    table = randn(200, 2)
    with pytest.warns(UserWarning, match="indexes past the end"):
        fast = agree_over(model, [table, *[ranged((2,), (3,), (99,))] * 16], [(table, *randn(16, 12))], verify=True)
    assert not fast._contents.captures_late


@pytest.mark.parametrize("skipped", [0, 2])
def test_the_largest_of_no_elements_is_refused(skipped):
    with pytest.warns(UserWarning, match="does not work for every size"):
        calls = [(randn(skipped + 1),), (randn(6),)]
        fast = agree_over(lambda x: x[skipped:].argmax(0), [ranged((skipped,), (5,), (6,))], calls, verify=True)
    with pytest.raises(trtcore.InputError):
        fast(randn(skipped, device=DEVICE))
