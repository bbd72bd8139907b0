"""Reading and writing at computed positions."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

import trtcore
from op_support import agree_on_each, assign
from support import DEVICE, INF, NAN, agree, agree_over, compile_unchecked, on_device, ranged
from trtcore._runtime.drivers import reference_layers as layers

ALL = slice(None)


def reads(x, i, j):
    return (
        x[i],
        x[:, i],
        x[i, j],
        x[:, i, j],
        x[i, :, j],
        x[i[:, None], j],
        x[:, i[:, None], :, j],
        x[i, j, i, j],
        x[..., None, i],
        x[i.int()],
        x.index_select(2, j),
        x.gather(1, j.view(1, 3, 1, 1).expand(2, 3, 2, 3)),
        F.embedding(j[None], x[0, 0], padding_idx=0),
    )


def writes(x, i, j):
    v = x.flip(0)
    return (
        assign(x, i, v[:3]),
        assign(x, (ALL, i), v[:, :1]),
        assign(x, (i, ALL, j), v[:3, :, 0]),
        assign(x, (ALL, i[:, None], j), 1),
        assign(x, (..., slice(1, None, 2)), v[..., 1::2]),
        assign(x, (ALL, slice(1, -1)), v[:, :1]),
        assign(x, (slice(-2, None), 1), v[0, 0]),
        assign(x, -1, v[0]),
        assign(x, x > v, 0),
        assign(x, (ALL, x[0, :, 0, 0] > v[0, :, 0, 0]), v[:, :1]),
        x.index_copy(1, j, v[:, :3]),
        x.index_fill(-1, i, 1),
        x.index_fill(0, i[1], v[0, 0, 0, 0]),
        x.scatter(1, j.view(1, 3, 1, 1).expand(2, 3, 2, 3), v),
        x.scatter(3, j.view(1, 1, 1, 3), 1),
        x.masked_scatter(x > v, v),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_reads_and_writes(dtype):
    x = randint(0, 2 if dtype == torch.bool else 200, (4, 5, 3, 4)).to(dtype)
    agree(lambda *inputs: reads(*inputs) + writes(*inputs), x, tensor([0, -1, 1]), tensor([2, 0, 1]))


def test_reads_and_writes_with_dynamic_sizes():
    i, j = tensor([0, -1, 1]), tensor([2, 0, 1])
    calls = [(randn(shape), i, j) for shape in [(4, 4, 3, 4), (5, 7, 3, 5), (8, 9, 3, 8)]]
    spec = ranged((4, 4, 3, 4), (5, 6, 3, 6), (8, 9, 3, 8))
    agree_over(lambda *inputs: reads(*inputs) + writes(*inputs), (spec, i, j), calls)


def test_a_mask_takes_values_in_turn():
    mask = tensor([[True, False, True], [False, False, True]])
    agree(
        lambda x, m, v: (
            assign(x, m, v),
            assign(x[..., 0], m, v[:, 0]),
            x.index_put((m,), v, accumulate=True),
            x.index_put((m,), v[0, 0], accumulate=True),
        ),
        randn(2, 3, 4),
        mask,
        randn(3, 4),
    )


def test_scalars_and_empty_indices():
    agree(
        lambda s, z, none, x: (
            s.gather(0, z),
            s.index_select(0, z[None]),
            s.scatter(0, z, s * 2),
            s.scatter_add(0, z, s),
            s.index_add(0, z[None], s),
            x[none] + 1,
            assign(x, none, 1.0),
            assign(x, slice(2, 2), 1.0),
            x.index_add(0, none, x[:0]),
            x.scatter_add(0, none[:, None], x),
        ),
        tensor(1.5),
        tensor(0),
        torch.zeros(0, dtype=torch.int64),
        randn(3, 2),
    )


def combinations(x, i, v):
    wide = i[:, None].expand(-1, x.shape[1])
    return (
        x.scatter_add(0, wide, v),
        x.index_add(0, i, v, alpha=2),
        x.index_put((i - x.shape[0],), v, accumulate=True),
        x.scatter_reduce(0, wide[:, :1], v, "amax"),
        x.index_reduce(0, i, v, "amin", include_self=False),
        x.scatter_reduce(0, wide, v, "mean", include_self=False),
        x.index_reduce(0, i, v, "mean"),
        x.index_reduce(0, i, v.sign(), "prod"),
    )


@pytest.mark.parametrize(("length", "count"), [(7, 20), (12_000, 400)], ids=["all pairs", "sorted"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_repeated_indices_are_combined(dtype, length, count):
    x, v = (
        randn(size, 2) if dtype.is_floating_point else randint(-(2**55), 2**55, (size, 2)) for size in (length, count)
    )
    if dtype.is_floating_point:
        v[:3, 0] = tensor([NAN, INF, -INF])
    agree(combinations, x, randint(0, count // 4, (count,)), v)


def test_a_large_accumulation_needs_no_table_of_all_pairs():
    index = ranged((2,), (500,), (30_000,), example=randint(0, 100_000, (500,)), names=["n"])
    calls = [(randn(100_000, 2), randint(0, 100_000, (n,)) // 7, randn(n, 2)) for n in (2, 4001, 30_000)]
    specs = (calls[0][0], index, ranged((2, 2), (500, 2), (30_000, 2), names=["n", None]))
    agree_over(lambda x, i, v: x.index_add(0, i, v), specs, calls)


def test_bags_of_embeddings():
    cases = [
        lambda i, w, o: [F.embedding_bag(i, w, o, mode=mode) for mode in ("sum", "mean", "max")],
        lambda i, w, o: [F.embedding_bag(i, w, o, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")],
        lambda i, w, o: F.embedding_bag(i, w, o, mode="sum", per_sample_weights=w[:, 0].repeat(2)),
        lambda i, w, o: F.embedding_bag(i, w, F.pad(o, (0, 1), value=8), include_last_offset=True),
        lambda i, w, o: F.embedding_bag(i.view(2, 4).int(), w),
    ]
    agree_on_each(cases, tensor([0, 3, 2, 2, 1, 1, 3, 2]), randn(4, 3), tensor([0, 2, 2, 4]))


def test_a_mask_that_sets_the_result_size_runs_in_pytorch():
    fast = agree(lambda x: (x * 2)[x.sum(1) > 0].sum() + 1, randn(6, 3), whole=False)
    assert "depends on data" in fast.report.fallbacks[0].reason


def test_masked_select_broadcasts_its_input():
    agree(lambda x, mask: x.masked_select(mask) * 2, randn(3), torch.ones(2, 3, dtype=torch.bool), whole=False)


def test_no_negative_index_reaches_an_axis_whose_length_changes(monkeypatch):
    lowest, within = [], layers._within
    monkeypatch.setattr(layers, "_within", lambda i, length: lowest.append(int(i.min())) or within(i, length))

    def model(x, i):
        return x[i], x[i, i], x.index_select(0, i), x.gather(0, i[:, None]), F.embedding(i, x)

    fast = compile_unchecked(model, (ranged((2, 2), (3, 2), (9, 2)), tensor([0, 1])))
    x = randn(4, 2)
    # The engine runs on, even with an index that it refuses.
    for refused in ([-1, -2], [-1000, 1000]):
        with pytest.raises(trtcore.InputError):
            fast(*on_device((x, tensor(refused))))
    agree_over(lambda x, i: (x[i], x[i, i]), (ranged((2, 2), (3, 2), (9, 2)), tensor([0, 1])), [(x, tensor([-1, -2]))])
    assert DEVICE.type == "cuda" or min(lowest) >= 0
