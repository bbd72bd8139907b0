"""Values that PyTorch refuses raise InputError from the call that has them, and leave everything as it was."""

import copy
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones, randn, tensor, zeros

import trtcore
from support import DEVICE, assert_close, compile_unchecked, on_device, ranged
from trtcore._files.plain import load_engine
from trtcore._spec.signature import parsed


def asserting(x, i):
    torch._assert_async((i < 4).all(), "keep it small")
    return x * 2


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def stretched(x, i):
    return x.repeat_interleave(i, 0, output_size=4)


# A function of a 4 x 4 matrix and 2 integers, which takes GOOD, and the integers that it refuses.
GOOD = [0, 2]
CASES = {
    "embedding": (lambda x, i: F.embedding(i, x), [[0, 4], [-1, 0], [1 << 40, 0]]),
    "index_select": (lambda x, i: x.index_select(1, i), [[4, 0], [0, -1]]),
    "index": (lambda x, i: x[i], [[0, 4], [-5, 0]]),
    "index_of_two_axes": (lambda x, i: x[i[:1], i[1:]], [[0, 4], [1, -5]]),
    "gather": (lambda x, i: x.gather(1, i[None]), [[0, 4], [0, -1]]),
    "take": (lambda x, i: x.take(i), [[16, 0], [0, -17]]),
    "index_put": (lambda x, i: assigned(x, i, 1.0), [[0, 4], [-5, 0]]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2] + 1), [[0, 4], [0, -1]]),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), [[0, 4], [0, -1]]),
    "index_fill": (lambda x, i: x.index_fill(1, i, 3.0), [[0, 4], [0, -5]]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 5.0), [[0, 4], [0, -1]]),
    "scatter_add": (lambda x, i: x.scatter_add(1, i[None], x), [[0, 4], [0, -1]]),
    "masked_scatter": (lambda x, i: x[0, :2].masked_scatter(i > 0, x[1, :1]), [[1, 1]]),
    "floor_divide": (lambda x, i: x * (i[0] // (i[1] - 1)), [[3, 1]]),
    "truncating_divide": (lambda x, i: x * i[0].div(i[1] - 1, rounding_mode="trunc"), [[3, 1]]),
    "remainder": (lambda x, i: x * (7 % (i[1] - 1)), [[3, 1]]),
    "fmod": (lambda x, i: x * i[0].fmod(i[1] - 1), [[3, 1]]),
    "repeats": (lambda x, i: stretched(x[:2], i + 1), [[-2, 4], [1, 2], [0, 0]]),
    "bag_indices": (lambda x, i: F.embedding_bag(i[None], x), [[0, 4], [-1, 0]]),
    "bag_offsets": (lambda x, i: F.embedding_bag(torch.arange(3, device=x.device), x, i), [[1, 2], [0, 4]]),
    "sorter": (lambda x, i: torch.searchsorted(x[0, :2] * 0, x[1], sorter=i // 2), [[0, 4], [-2, 0]]),
    "class_target": (lambda x, i: F.cross_entropy(x[:2], i), [[0, 4], [-1, 0]]),
    "assertion": (asserting, [[0, 4]]),
    "assertion_without_words": (lambda x, i: torch._assert_async(i[1]) or x + 1, [[1, 0]]),
}
# These have no guard where they run in PyTorch.
ENGINE_ONLY = {
    "values_for_a_mask": (lambda x, i: assigned(x[0], torch.cat([i, i]) > 0, x[1, :2]), [[1, 1], [0, 0]]),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x[0], [[0, 4], [-1, 0]]),
    "margin_target": (lambda x, i: F.multi_margin_loss(x[:2], i), [[0, 4], [-1, 0]]),
    "probability": (lambda x, i: F.binary_cross_entropy(i / 2, x[0, :2].sigmoid()), [[0, 3], [-1, 0]]),
    "unpool": (lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2), [[0, 4], [-1, 0]]),
}


def check_each(cases, x, **options):
    """One module holds all the cases, each with integers of its own."""
    functions = [function for function, _ in cases.values()]

    def model(x, integers):
        return [function(x, each) for function, each in zip(functions, integers, strict=True)]

    good = [tensor(GOOD) for _ in cases]
    fast = compile_unchecked(model, (x, good), **options).warmup()
    for at, (name, (function, refused)) in enumerate(cases.items()):
        for bad in map(tensor, refused):
            with pytest.raises((IndexError, RuntimeError)):
                function(x, bad)
            with pytest.raises(trtcore.InputError, match=r"aten\.\w+.* at .*test_bad_values.py:\d+: "):
                fast(*on_device((x, [*good[:at], bad, *good[at + 1 :]])))
                pytest.fail(f"{name} took {bad}")
    assert_close(fast(*on_device((x, good))), model(x, good))
    return fast


def checks_of(fast):
    return [
        message
        for program in fast._contents.programs
        for _, text in program.engines()
        for message in parsed(text).checks
    ]


def test_an_engine_refuses_what_pytorch_does():
    fast = check_each(CASES | ENGINE_ONLY, randn(4, 4))
    assert len(fast.report.engines) == 1 and not fast.report.fallbacks


def test_fallbacks_refuse_it_too():
    pinned = ["aten.floor_divide", "aten.div", "aten.remainder", "aten.fmod", "aten.repeat_interleave"]
    check_each(CASES, randn(4, 4, dtype=torch.float64), run_in_torch=pinned)


def test_an_index_into_a_tensor_whose_size_depends_on_data():
    fast = compile_unchecked(lambda x, i: x[x > 0][i], (tensor([1.0, -1, 2]), tensor([1])))
    for x in ([1.0, -1, -2], [-1.0, -1, -2]):
        with pytest.raises(trtcore.InputError, match=r"aten\.index"):
            fast(*on_device((tensor(x), tensor([1]))))
    assert_close(fast(*on_device((tensor([3.0, 4, 5]), tensor([-1])))), tensor([5.0]))


def test_sampling_from_nan_is_refused():
    fast = compile_unchecked(lambda x: torch.multinomial(x.softmax(1), 1), (randn(2, 3),))
    with pytest.raises(trtcore.InputError, match="probabilities"):
        fast(on_device(torch.full((2, 3), torch.nan)))
    assert_close(fast(on_device(torch.eye(3)[:2] * 1000)), tensor([[0], [1]]))


def test_the_bound_follows_a_size_that_changes():
    specs = ranged((1,), (4,), (8,)), ranged((0,), (2,), (3,), example=tensor([0, 0]))
    fast = compile_unchecked(lambda x, i: x[i], specs)
    assert_close(fast(*on_device((torch.arange(6.0), tensor([5, -6])))), tensor([5.0, 0]))
    assert_close(fast(*on_device((torch.arange(6.0), zeros(0, dtype=torch.int64)))), zeros(0))
    with pytest.raises(trtcore.InputError):
        fast(*on_device((torch.arange(5.0), tensor([5, 0]))))


@pytest.mark.parametrize("rows", [(5, 5, 5), (1, 5, 40), (0, 5, 40)], ids=str)
def test_many_tables_share_one_check_that_names_the_first_at_fault(rows):
    tables = [randn(size, 4, device=DEVICE) for size in (3, 5, 7, 9)]

    def look_up(ids, other):
        found = [F.embedding(ids[:, at], tables[at]) for at in (0, 1)], F.embedding(other, tables[2])
        return *found, F.embedding(ids[:, 2], tables[3])

    good, other = torch.ones(5, 3, device=DEVICE).long(), torch.ones(2, device=DEVICE).long()
    fast = compile_unchecked(look_up, (ranged(*((size, 3) for size in rows), example=good), other))
    assert_close(fast(good, other), look_up(good, other))
    assert_close(fast(good[: rows[0]], other), look_up(good[: rows[0]], other))
    for places, is_other_wrong, last in [
        ([(4, 0)], False, 2),
        ([(0, 2), (4, 1)], False, 4),
        ([(2, 2)], False, 8),
        ([(2, 2)], True, 6),
        ([(2, 1)], True, 4),
    ]:
        ids = good.clone()
        ids[tuple(zip(*places, strict=True))] = 99
        with pytest.raises(trtcore.InputError, match=rf"must lie in 0\.\.{last}"):
            fast(ids, other + 99 * is_other_wrong)


def test_indices_that_cannot_be_wrong_are_not_checked():
    def model(x, i):
        count, steps = x.shape[0], torch.arange(x.shape[0], device=x.device)
        return [
            x[steps.flip(0)],
            x[tensor([0, -1], device=x.device)],
            x[x.argmax(0)],
            F.one_hot(x.argmax(1), 3),
            x.gather(0, x.sort(0).indices),
            x.gather(1, x.topk(2).indices),
            x.index_fill(0, x.argmax(0), 1.0),
            x[i.clamp(0, count - 1)],
            x[i.clamp(min=0).clamp(max=1)],
            x[i % count],
            x[(i > 0).long()],
            x.flatten()[steps * 3 + 2],
            F.embedding((x[:, 0] > 0).cumsum(0), ones(9, 1, device=x.device)),
            i // 3 + i % (steps[:1] + 1),
        ]

    fast = compile_unchecked(model, (ranged((2, 3), (4, 3), (8, 3)), tensor([1, 0])))
    assert not checks_of(fast)
    inputs = randn(5, 3), tensor([99, -99])
    assert_close(fast(*on_device(inputs)), model(*inputs))


@pytest.mark.parametrize(
    "index",
    [
        lambda i: i.clamp(0, 4),
        lambda i: i.clamp(min=0),
        lambda i: i.clamp(0, 3) + 1,
        lambda i: (i.clamp(0, 3) * 100).to(torch.int8).long().clamp(max=3) - 50,
        lambda i: i.clamp(min=0).int().clamp(max=3),
        lambda i: i % 5,
    ],
)
def test_indices_that_can_be_wrong_are(index):
    model = lambda x, i: x.index_select(0, index(i))  # noqa: E731
    fast = compile_unchecked(model, (randn(4), tensor([0])))
    with pytest.raises(trtcore.InputError):
        fast(*on_device((randn(4), tensor([(1 << 31) + 1]))))


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", zeros(4, 2))
        self.register_buffer("calls", zeros(()))

    def forward(self, x, place):
        self.calls += 1
        self.rows.index_copy_(0, place, x.sin())
        return self.rows.cos() + self.calls


def scripted(fast):
    torch.jit.save(torch.jit.script(fast), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("in_torch", [[], ["aten.cos"], ["aten.index_copy"]], ids=["engine", "after", "itself"])
@pytest.mark.parametrize("form", [lambda fast: fast, copy.deepcopy, scripted], ids=["plain", "copied", "scripted"])
def test_a_refused_call_leaves_the_state(form, in_torch):
    eager = Memory()
    fast = form(compile_unchecked(Memory(), (randn(1, 2), tensor([0])), run_in_torch=in_torch))
    for place in (4, 0, 1, -1, 4, 2, 3, 9, 0):
        inputs = randn(1, 2), tensor([place])
        if place in range(4):
            assert_close(fast(*on_device(inputs)), eager(*inputs))
            continue
        with pytest.raises(RuntimeError, match=r"index_copy.* out of range"):
            fast(*on_device(inputs))


def test_a_refused_call_leaves_its_inputs():
    fast = compile_unchecked(lambda x, i: x.add_(1)[i], (zeros(3), tensor([0])))
    x = on_device(zeros(3))
    with pytest.raises(trtcore.InputError):
        fast(x, on_device(tensor([3])))
    assert_close(x, zeros(3))


def test_an_assertion_on_a_number():
    def model(x):
        torch._check((count := x.sum().item()) > 0)
        return x * count

    fast = compile_unchecked(model, (tensor([1, 2]),))
    with pytest.raises(trtcore.InputError, match="_assert_scalar"):
        fast(on_device(tensor([-1, 0])))


def test_torchscript_keeps_an_engine_that_only_checks():
    fast = scripted(compile_unchecked(lambda x, i: x[i], (tensor([5, 6]), tensor([0])), run_in_torch=["aten.index"]))
    assert_close(fast(*on_device((tensor([5, 6]), tensor([1])))), tensor([6]))
    with pytest.raises(RuntimeError, match="out of range"):
        fast(*on_device((tensor([5, 6]), tensor([2]))))


def test_each_thread_gets_the_verdict_on_its_own_values():
    table = randn(8, 2)
    fast, faults = compile_unchecked(lambda i: F.embedding(i, table.to(i.device)), (tensor([0]),)), []

    def work(index):
        for _ in range(30):
            try:
                faults.append(not torch.equal(fast(on_device(tensor([index]))).cpu(), table[index : index + 1]))
            except trtcore.InputError:
                faults.append(index < 8)

    threads = [threading.Thread(target=work, args=(index,)) for index in (1, 8, 5, 20)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert faults == [False] * 120


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["whole", "state", "split", "fallback"])
def test_the_callers_graph_gives_nan_and_the_next_call_raises(kind):
    def make():
        return (lambda x, place: x[0][place].exp()) if kind == "whole" else Memory()

    in_torch = {"split": ["aten.cos"], "fallback": ["aten.index_copy"]}.get(kind, [])
    eager, x, place = make(), randn(1, 2), tensor([0])
    fast, given = compile_unchecked(make(), (x, place), run_in_torch=in_torch).warmup(), on_device((x, place))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(*given)
    for index in (1, 7, 0):
        given[1].fill_(index)
        graph.replay()
        assert_close(result, eager(x, tensor([index])) if index < 7 else torch.full_like(result, torch.nan))
    with pytest.raises(trtcore.InputError, match="earlier replay"):
        fast(*given)
    assert_close(fast(*given), eager(x, place))
    assert result.device == DEVICE


@pytest.mark.gpu
def test_a_plain_plan_has_no_flag(tmp_path):
    model, ids = nn.Embedding(5, 3), tensor([4, 1])
    trtcore.save_engine(compile_unchecked(model, (ids,)), tmp_path / "model.engine")
    plain = load_engine(str(tmp_path / "model.engine"), None)
    assert [each.name for each in plain._contents.signature.outputs] == ["output"]
    assert_close(torch.utils._pytree.tree_leaves(plain(on_device(ids))), [model(ids).detach()])


def test_a_saved_module_keeps_its_checks(tmp_path):
    fast = compile_unchecked(nn.Embedding(5, 3), (tensor([4, 1]),))
    trtcore.save(fast, tmp_path / "model.trtcore")
    trtcore.save_engine(fast, tmp_path / "model.engine")
    assert b"%flag" not in (tmp_path / "model.engine").read_bytes()
    with pytest.raises(trtcore.InputError, match=r"0\.\.4"):
        trtcore.load(tmp_path / "model.trtcore")(on_device(tensor([5, 1])))


def test_an_index_that_comes_from_a_size_alone():
    table = randn(6, 2)

    def model(x):
        return x + F.embedding(torch.arange(x.shape[0], device=x.device) ** 2 // 4, table.to(x.device))

    fast = compile_unchecked(model, (ranged((2, 2), (3, 2), (8, 2)),))
    for length in (3, 8, 5, 6, 2) * 10:
        if length < 6:
            assert_close(fast(on_device(x := randn(length, 2))), model(x))
            continue
        with pytest.raises(trtcore.InputError):
            fast(on_device(randn(length, 2)))


def test_warming_up_on_zeros_is_not_refused():
    for in_torch in ([], ["aten.mul"]):
        fast = compile_unchecked(lambda a, b: (a // b) * 2, (tensor([6]), tensor([3])), run_in_torch=in_torch).warmup()
        for _ in range(3):
            assert_close(fast(*on_device((tensor([9]), tensor([2])))), tensor([8]))


def test_torch_compile_and_export_raise_too():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Tanh()).to(DEVICE)
    good, bad = on_device((tensor([1, 3]), tensor([1, 4])))
    split = compile_unchecked(model, (good,), run_in_torch=["aten.tanh"])
    with torch.no_grad():
        for fast in (torch.compile(model, backend="trtcore"), torch.export.export(split, (good,)).module()):
            assert_close(fast(good), model(good))
            with pytest.raises(RuntimeError, match=r"aten\.embedding.* out of range"):
                fast(bad)
            assert_close(fast(good), model(good))
