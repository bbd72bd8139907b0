"""Faults that a norm on the example alone would hide, and sound results that must not be taken for such."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones, rand, randn, zeros

import trtcore
from support import DEVICE, NAN, compile_unchecked, ranged
from trtcore._base.accuracy import Bounds, Comparison
from trtcore._base.errors import InputError
from trtcore._base.modes import Rehearsing
from trtcore._compiler.variations import check_varied

_names = (f"operator{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def _undiagnosed(monkeypatch):
    """The search for the operator has tests of its own, and takes most of the time."""
    monkeypatch.setattr("trtcore._frontends.pytorch.capture.decompositions._from_users", {})
    monkeypatch.setattr("trtcore._compiler.compilation.explained", lambda error, find: error)


def miscompiled(fault):
    """An operator that copies its operand in PyTorch, and is `fault` once compiled."""
    schema = "(Tensor x) -> Tensor"
    operator = torch.library.custom_op(f"miscompiled::{next(_names)}", torch.clone, mutates_args=(), schema=schema)
    operator.register_fake(torch.empty_like)
    trtcore.decomposition(operator)(fault)
    return operator


def column(x):
    return torch.arange(x.shape[-1], device=x.device)


# The fault, the model around the faulty operator, and the example.
HIDDEN = {
    "at_the_edge_of_a_domain": (lambda y: y * 3, lambda f, x: f(x.asin().sum()), lambda: torch.linspace(-0.5, 1, 9)),
    "nan_at_the_edge_of_a_domain": (lambda y: y * 1.001, lambda f, x: f(x.clamp(-1, 1)).acos(), lambda: randn(32)),
    "after_cancellation": (torch.neg, lambda f, x: f(x - x[0]), lambda: 3000 + randn(32)),
    "in_large_integers": (lambda y: y + 2, lambda f, x: f(x.long()), lambda: rand(99) * 9000),
    "behind_a_mask": (lambda y: y * 1.03, lambda f, x: f(x) - 1e4 * (column(x) > 3), lambda: randn(8, 64)),
    "behind_a_wide_mask": (torch.neg, lambda f, x: f(x).masked_fill(column(x) > 0, -1e4), lambda: randn(2, 9000)),
    "beside_large_values": (lambda y: y * 1.02, lambda f, x: torch.cat([f(x), x * 1e6]), lambda: randn(64)),
    "in_one_element": (lambda y: y * (column(y) != 77), lambda f, x: f(x), lambda: rand(200_000) + 1),
    "beside_a_half_result": (lambda y: y * 1.015, lambda f, x: (x.half(), f(x)), lambda: randn(8)),
    "before_dropout": (torch.neg, lambda f, x: F.dropout(f(x), 0.5), lambda: randn(64)),
    "beside_random_numbers": (torch.neg, lambda f, x: f(x) + torch.rand(8, device=x.device), lambda: randn(8)),
    "on_zeros": (lambda y: y * 2, lambda f, x: f(x), lambda: zeros(8)),
    "past_an_assert": (torch.neg, lambda f, x: torch._assert_async((x < 99).all()) or f(x), lambda: zeros(8)),
    "on_equal_rows": (lambda y: y.roll(1, 0), lambda f, x: f(x), lambda: randn(1, 8).repeat(3, 1)),
    "on_positive_numbers": (torch.abs, lambda f, x: f(x), lambda: rand(16)),
    "on_nan": (lambda y: y * 2, lambda f, x: f((x - 1).sqrt().sum()), lambda: randn(8)),
    "on_token_zero": (lambda y: y * 0, lambda f, x: F.embedding(f(x), torch.eye(5)), lambda: zeros(2, 6).long()),
    "on_black_pixels": (lambda y: y.clamp(max=127), lambda f, x: f(x), lambda: zeros(8, 8, 3).byte()),
    "on_a_count_of_one": (lambda y: y * y, lambda f, x: f(x), lambda: ones(()).long()),
    "in_float64": (lambda y: y * 1.001, lambda f, x: f(x), lambda: randn(8).double()),
    "after_sorting_integers": (torch.neg, lambda f, x: f(x)[x.long().argsort()], lambda: rand(8) * 999),
    "on_a_full_mask": (torch.ones_like, lambda f, x: f(x).cumsum(1), lambda: ones(2, 6).bool()),
    "on_a_range_of_ones": (lambda y: y.flip(0), lambda f, x: f(x), lambda: ranged((1,), (1,), (9,), example=ones(1))),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_hidden_fault_raises(kind):
    fault, model, example = HIDDEN[kind]
    operator = miscompiled(fault)
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(lambda x: model(operator, x), example(), cache=False)


def test_a_result_that_lower_precision_does_not_reach_is_held_to_float32():
    operator, layer = miscompiled(lambda y: y * 1.04), nn.Linear(8, 8).to(DEVICE)
    with pytest.raises(trtcore.AccuracyError, match=r"output\[1\].*0\.005 is allowed"):
        trtcore.compile(lambda x: (layer(x), operator(x)), randn(4, 8, device=DEVICE), precision=torch.bfloat16)


class Running(nn.Module):
    def __init__(self, read=torch.clone, write=torch.clone):
        super().__init__()
        self.read, self.write = read, write
        self.register_buffer("total", zeros(4))

    def forward(self, x):
        result = self.read(self.total) + x
        self.total.add_(self.write(x))
        return result


def test_the_new_state_is_compared():
    with pytest.raises(trtcore.AccuracyError, match="the new state 'total'"):
        trtcore.compile(Running(write=miscompiled(torch.neg)), randn(4))


def test_state_that_is_assigned_is_compared():
    class Assigning(Running):
        def forward(self, x):
            self.total = self.total + self.write(x)
            return x * 2

    with pytest.raises(trtcore.AccuracyError, match=r"the new state 'total'"):
        trtcore.compile(Assigning(write=miscompiled(torch.neg)), randn(4))


def test_the_second_call_reads_what_the_first_left():
    with pytest.raises(trtcore.AccuracyError, match=r"in a later call.* output differs"):
        trtcore.compile(Running(read=miscompiled(torch.neg)), randn(4))


def test_what_the_model_assigns_to_an_argument_is_compared():
    def stepping(change):
        def step(x, carried):
            carried[0] = change(carried[0] + x)
            return x * 2

        return step

    assert trtcore.compile(stepping(torch.clone), (randn(4), [randn(4)])).report.engines
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(stepping(miscompiled(torch.neg)), (randn(4), [randn(4)]))


def test_verifying_leaves_no_trace():
    model, x = Running(), randn(4)
    random_state = torch.get_rng_state()
    fast = trtcore.compile(model, x).update_weights({})
    trtcore.compile(lambda x: x + torch.randn_like(x), x)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(fast(x.to(DEVICE)).cpu(), x) and not model.total.any()


def _writes(values, places):
    return values.new_zeros(4, 8).scatter(1, places, values)


# The model and its example.
SOUND = {
    "one_row_table": (lambda i, x: F.embedding(i, x[:1]), lambda: (zeros(6).long(), randn(2, 3))),
    "divisors": (lambda a, b: a // b, lambda: (torch.arange(9), ones(9).long())),
    "floats_as_indices": (lambda x, table: table[x.long()], lambda: (rand(40) * 8, randn(8))),
    "distinct_places": (_writes, lambda: (randn(4, 8), rand(4, 8).argsort())),
    "sorted_bounds": (torch.bucketize, lambda: (randn(50), torch.linspace(-2, 2, 9))),
    "ties_at_zero": (lambda x: x.relu().topk(12), lambda: (rand(4, 16),)),
    "many_near_ties": (lambda x, w: (x @ w).argmax(1), lambda: (randn(4000, 32).bfloat16(), randn(32, 20).bfloat16())),
    "steps": (lambda x: (x * 3.3 + 0.7).floor(), lambda: (randn(9000).half() * 9,)),
    "tails": (lambda x: (F.gelu(x), x.sigmoid(), x.softmax(0)), lambda: (randn(4000).half() * 3 - 9,)),
    "selection": (lambda x: x[x * 1.1 + 0.3 > 0.9], lambda: (randn(9000).bfloat16(),)),
    "views": (lambda x: (x.t() * 3.3 + 0.7).t().view(-1).floor(), lambda: (randn(90, 100).half() * 9,)),
    "logarithms": (lambda x, w: (x @ w).log(), lambda: (rand(300, 32).half(), rand(32, 32).half())),
    "draws": (lambda x: (x.softmax(0).multinomial(3), torch.normal(x), torch.rand_like(x) < x), lambda: (rand(50),)),
}


@pytest.mark.parametrize("kind", SOUND)
def test_a_sound_module_passes(kind):
    model, example = SOUND[kind]
    trtcore.compile(model, [each.to(DEVICE) for each in example()], cache=False)


def test_equal_integers_may_be_ranked_in_any_order(monkeypatch):
    def last_first(fast, x):
        return len(x) - 1 - x.flip(0).argsort(stable=True)

    monkeypatch.setattr(trtcore.CompiledModule, "forward", last_first)
    trtcore.compile(lambda x: x.argsort(), torch.randint(20, (50,)))


def test_a_model_that_refuses_its_own_example():
    table = nn.Embedding(4, 2).to(DEVICE)
    with pytest.raises(trtcore.InputError, match=r"(?i)index"):
        trtcore.compile(table, torch.tensor([9], device=DEVICE))
    assert compile_unchecked(table, torch.tensor([3], device=DEVICE))(torch.tensor([3], device=DEVICE)).isfinite().all()


@pytest.mark.parametrize(
    "refused",
    [
        lambda x, at: F.embedding(at, x),
        lambda x, at: x[at],
        lambda x, at: x.index_add_(0, at, x[:1].clone()),
        lambda x, at: x.gather(0, at[None]),
        lambda x, at: F.cross_entropy(x[:1], at),
        lambda x, at: F.one_hot(at, 3),
        lambda x, at: at // (at - 3),
        lambda x, at: torch._assert_async(x[0, 0] > 1),
        lambda x, at: F.binary_cross_entropy(x + 1, x),
    ],
)
def test_a_bad_value_raises_before_it_reaches_the_device(refused):
    with pytest.raises((IndexError, RuntimeError)), Rehearsing():
        refused(ones(3, 3, device=DEVICE), torch.tensor([3], device=DEVICE))
    assert ones(2, device=DEVICE).sum() == 2


def test_varied_integers_are_ones_that_the_example_allows():
    ids, mask, calls = torch.randint(5, 50, (4, 16)), ones(4, 16).long(), []

    def compare(tensors, varied):
        calls.append(tensors)
        return [tensors[0] * tensors[1]]

    check_varied(compare, [ids, mask], set(), thorough=True, calibrated=False)
    _, (other_ids, padded) = calls
    assert not torch.equal(other_ids, ids) and torch.isin(other_ids, ids).all()
    assert padded[:, 0].all() and not padded[:, -1].any() and (padded.diff() <= 0).all()


def test_floats_are_varied_when_the_model_refuses_other_integers():
    example, accepted = [ones(4).long(), zeros(4)], []

    def compare(tensors, varied):
        if not tensors[0].all():
            raise InputError("division by zero")
        accepted.append(tensors[1])
        return tensors[1:]

    check_varied(compare, example, set(), thorough=True, calibrated=False)
    assert len(accepted) == 2 and accepted[1].all()


def test_noise_that_gives_nan_excuses_nothing():
    comparison = Comparison(-ones(4), ones(4), Bounds.of([]))
    comparison.explain(torch.full((4,), NAN), ones(4))
    assert "relative L2 error is 2" in comparison.objection


# The graph, the fault in its first result, and the example.
HIDDEN_IN_ONNX = {
    "beside_random_numbers": (
        "(float[64] x) => (float[64] y) { r = RandomNormalLike <scale = 1e-4> (x) y = Add (x, r) }",
        torch.neg,
        None,
    ),
    "behind_loud_random_numbers": (
        "(float[64] x) => (float[64] y) { r = RandomNormalLike (x) s = Add (x, r) y = Tanh (s) }",
        lambda y: y * 1.1,
        None,
    ),
    "on_zeros": ("(float[4, 8] x) => (float[4, 8] y) { y = Tanh (x) }", lambda y: y * 2, zeros(4, 8)),
    "on_ones": ("(int64[4, 8] x) => (int64[4, 8] y) { y = Abs (x) }", lambda y: y.flip(1), None),
    "on_nan": ("(float[32] x) => (float y) { l = Log (x) y = ReduceSum <keepdims = 0> (l) }", torch.neg, None),
    "beside_large_values": (
        "(float[2] x) => (float[2] y) <float[2] k = {1.0, 1e9}> { y = Mul (x, k) }",
        lambda y: y * column(y),
        None,
    ),
    "beside_a_half_result": (
        "(float[8] x) => (float[8] y, float16[8] z) { y = Neg (x) z = Cast <to = 10> (x) }",
        lambda results: results | {"y": results["y"] * 1.015},
        None,
    ),
}


@pytest.mark.parametrize("kind", HIDDEN_IN_ONNX)
def test_a_hidden_fault_in_an_onnx_model_raises(kind, monkeypatch):
    from onnx_support import model_of

    text, fault, example = HIDDEN_IN_ONNX[kind]
    trtcore.compile(model_of(text), example)
    forward = trtcore.CompiledModule.forward
    monkeypatch.setattr(trtcore.CompiledModule, "forward", lambda *args: fault(forward(*args)))
    with pytest.raises(trtcore.AccuracyError):
        trtcore.compile(model_of(text), example)


@pytest.mark.parametrize(
    "text",
    [
        "(int64[8] a, int64[8] b) => (int64[8] y) { y = Div (a, b) }",
        "(float16[4000, 32] x, float16[32, 20] w) => (int64[4000, 1] y) "
        "{ s = MatMul (x, w) t = Softplus (s) y = ArgMax <axis = 1> (t) }",
        "(float16[9000] x) => (float16[9000] y) { a = Exp (x) b = Mul (a, a) y = Floor (b) }",
        "(float[9] x) => (float[9] y) { r = RandomNormalLike (x) y = Div (x, r) }",
    ],
    ids=["divisors", "near_ties", "steps", "draws"],
)
def test_a_sound_onnx_model_passes(text):
    from onnx_support import model_of

    assert trtcore.compile(model_of(text)).report.engines


def test_no_whole_row_of_a_mask_is_hidden():
    masks = []
    example = [torch.tensor([[5], [9]]), torch.ones(2, 1, dtype=torch.int64)]
    check_varied(lambda tensors, _: masks.append(tensors[1]) or [], example, set(), thorough=True, calibrated=False)
    assert len(masks) > 1 and all(mask.all() for mask in masks)
