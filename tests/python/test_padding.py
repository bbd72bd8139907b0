"""A call in a range runs in a bucket, and its padding never shows. With no GPU, that padding is poisoned."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from padding_cases import FAMILIES, STEPS
from support import DEVICE, INF, NAN, agree_over, assert_close, compile_unchecked, on_device, ranged
from trtcore import InputError
from trtcore._runtime.drivers import reference

RANGE = ranged((2, 3, 8), (4, 6, 8), (6, 12, 8))
# Padded on both axes, on one, and on neither, in each of the two buckets.
SIZES = [(2, 3), (3, 6), (4, 5), (4, 6), (5, 7), (2, 12), (6, 12)]
PADDED_STEPS = sorted(STEPS.keys() - {"to a fixed size"})


def is_padded(fast):
    return bool(fast.report.padding) and all(each.buckets for each in fast.report.padding)


def agree_padded(model, specs, calls, **options):
    """On a GPU the padding holds what earlier calls left there, so each call follows one that is all NaN."""
    fast = agree_over(model, specs, [], **options)
    assert is_padded(fast), str(fast.report)
    specs = specs if isinstance(specs, tuple) else (specs,)
    with torch.no_grad():
        for inputs in calls:
            if DEVICE.type == "cuda" and all(x.is_floating_point() for x in inputs):
                for bucket in fast.report.padding[0].buckets * (len(specs) == 1):
                    fast(*(torch.full(x, NAN, dtype=inputs[0].dtype, device=DEVICE) for x in bucket.values()))
            assert_close(fast(*on_device(inputs)), model(*inputs))
    return fast


def noise(sizes, dtype=torch.float32):
    return [(torch.randn(*size, 8).to(dtype),) for size in sizes]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_operator_ignores_the_padding(family):
    steps = {name: step for name, step in FAMILIES[family].items() if name in PADDED_STEPS}
    agree_padded(lambda x: {name: step(x) for name, step in steps.items()}, RANGE, noise(SIZES))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_agrees_with_eager_at_random_sizes(seed):
    draws = random.Random(seed)
    torch.manual_seed(seed)
    names = draws.choices(PADDED_STEPS, k=4)
    print(names)

    def model(x):
        results = [x]
        for name in names:
            results.append(STEPS[name](results[-1]).clamp(-3, 3))
        return results[2:]

    low = draws.randint(2, 3), draws.randint(4, 6)
    high = low[0] + draws.randint(2, 4), low[1] + draws.randint(3, 12)
    sizes = [tuple(map(draws.randint, low, high)) for _ in range(7)]
    agree_padded(model, ranged((*low, 8), (*sizes[0], 8), (*high, 8)), noise(sizes))


def test_the_reference_executor_poisons_the_padding(monkeypatch):
    fast = compile_unchecked(lambda x: x.sum(1), RANGE, executor="reference")
    seen, poisoned = [], reference.poisoned
    monkeypatch.setattr(reference, "poisoned", lambda *given: seen.append(poisoned(*given)) or seen[-1])
    assert_close(fast(torch.ones(5, 7, 8, device=DEVICE)), torch.full((5, 8), 7.0))
    padded, sizes = seen
    assert padded.shape == (6, 12, 8) and padded[5].isnan().any() and padded[0, 7:].isinf().any()
    assert sizes.tolist() == [5, 7]


WITH_INFINITIES = {
    "places": lambda x: (x.argmax(1), x.argmin(1)),
    "all": lambda x: (x > 0).all(1),
    "pool": lambda x: F.max_pool1d(x.mT, 3, 1, 1),
    "softmax": lambda x: x.softmax(1),
    "sort": lambda x: tuple(x.sort(dim=1, stable=True)),
    "sort downwards": lambda x: tuple(x.sort(dim=1, stable=True, descending=True)),
    # Without TF32, TensorRT's products turn an infinity into NaN, with fixed shapes too.
    "product": lambda x: x.nan_to_num(NAN, 1, -1).mT @ x.cos().nan_to_num(),
}


@pytest.mark.parametrize("name", WITH_INFINITIES)
def test_true_infinities_and_nans_are_kept_and_the_padding_wins_no_tie(name):
    x = torch.randn(3, 5, 8)
    x[0], x[1, :, 0], x[2, 1, 1] = -INF, INF, NAN
    agree_padded(WITH_INFINITIES[name], RANGE, [(x,)])


def additive(shown, like):
    return torch.where(shown, 0, torch.finfo(like.dtype).min).to(like.dtype)


ATTENTIONS = {
    "plain": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v),
    "causal": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "flags": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask > 0),
    "additive": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
    "one query": lambda q, k, v, mask: F.scaled_dot_product_attention(q[:, :, :1], k, v),
    "by hand": lambda q, k, v, mask: (q @ k.mT / 4).softmax(-1) @ v,
    "by hand with a mask": lambda q, k, v, mask: (q @ k.mT / 4 + additive(mask.mT * mask > -0.3, q)).softmax(-1) @ v,
    "one query by hand": lambda q, k, v, mask: (q[:, :, :1] @ k.mT / 4).softmax(-1) @ v,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_fused_attention_hides_the_padded_keys(kind, dtype):
    def model(x):
        q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return ATTENTIONS[kind](q, k, v, x[:, None, None, :, 0])

    calls = [(torch.randn(*size, 96).to(dtype) / 2,) for size in [(2, 5), (5, 33), (3, 9)]]
    agree_padded(model, ranged((2, 5, 96), (4, 16, 96), (6, 80, 96), dtype=dtype), calls)


OWN_MASKS = {
    "added": lambda scores, shown, bias: scores + bias,
    "filled": lambda scores, shown, bias: scores.masked_fill(~shown, -INF),
    "chosen and widened": lambda scores, shown, bias: torch.where(shown, scores, -1e4).float(),
}


@pytest.mark.parametrize("kind", OWN_MASKS)
def test_two_attentions_by_hand_may_share_a_mask(kind):
    """TensorRT's builder would crash if the padding were hidden in a step of its own."""

    def model(x):
        q, k, v = x.unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        shown = x[:, None, :, :1] * x[:, None, None, :, 0] >= 0
        bias = additive(shown, q)
        for _ in range(2):
            q = OWN_MASKS[kind](q @ k.mT / 4, shown, bias).softmax(-1).half() @ v
        return q

    calls = [(torch.randn(*size, 96).half() / 2,) for size in [(2, 5), (5, 33)]]
    agree_padded(model, ranged((2, 5, 96), (4, 16, 96), (6, 80, 96), dtype=torch.half), calls)


@pytest.mark.parametrize("kind", ["plain", "by hand"])
def test_no_bucket_leaves_attention_with_a_single_query(kind):
    """TensorRT's builder would crash."""
    queries, keys = ranged((2, 2, 1, 16), (2, 2, 1, 16), (2, 2, 9, 16)), ranged(*((2, 2, n, 16) for n in (5, 48, 80)))
    calls = [(torch.randn(2, 2, count, 16), torch.randn(2, 2, 20, 16)) for count in (1, 3)]
    agree_padded(lambda q, k: ATTENTIONS[kind](q, k, k.sin(), None), (queries, keys), calls)


def test_the_padding_trips_no_value_check_but_a_true_element_does():
    table = torch.randn(10, 4)

    def model(ids):
        torch._assert_async((ids != 7).all(), "no sevens")
        return F.embedding(ids, table.to(ids.device)), 100 // ids, ids.gather(1, ids - 1)

    spec = ranged((2, 3), (4, 6), (6, 12), example=torch.ones(2, 3, dtype=torch.long))
    fast = agree_padded(model, spec, [(torch.randint(1, 4, size),) for size in SIZES])
    # The last is inside the bucket, and past the true end.
    for wrong, problem in (7, "no sevens"), (10, "out of range"), (0, "divided by zero"), (5, "out of range"):
        ids = torch.ones(3, 4, dtype=torch.long, device=DEVICE)
        ids[2, 3] = wrong
        with pytest.raises(InputError, match=problem):
            fast(ids)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32])
def test_integers_and_flags_are_padded_too(dtype):
    spec = ranged((2, 3), (4, 6), (6, 12), example=torch.ones(2, 3, dtype=dtype))
    calls = [(torch.randint(3, size).to(dtype),) for size in SIZES]
    agree_padded(lambda x: (x.flatten(), x.flip(1), x.sum(0), x.amin(1), F.pad(x, (1, 1))), spec, calls)


def test_buckets_meet_the_guards():
    def model(x):
        return x.unflatten(1, (-1, 3)).sum(2), x.unflatten(1, (3, -1)).sum(2)

    with pytest.warns(UserWarning, match="does not work for every size"):
        fast = agree_padded(model, ranged((2, 6, 8), (2, 12, 8), (2, 40, 8)), noise([(2, 6), (2, 21), (2, 39)]))
    assert all(bucket["x"][1] % 3 == 0 for bucket in fast.report.padding[0].buckets)


def test_each_engine_of_a_split_module_is_padded_and_pytorch_sees_true_sizes():
    def model(x):
        return torch.lgamma(x.flatten(0, 1).softmax(0)).cumsum(0).mean(0)

    assert len(agree_padded(model, RANGE, noise(SIZES), whole=False).report.padding) == 2


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(8, 8, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (STEPS["to a fixed size"], "upsample_bilinear2d.*its scale depends on the size"),
        (lambda x: F.pad(x, (0, 0, 0, 13 - x.shape[1]))[:, x.shape[1] :] + 1, "may shrink when the inputs grow"),
        (lambda x: x[:, 3:] * 2, "may be empty"),
        (Recurrent(), "no rule for TensorRT's loop layer"),
    ],
)
def test_a_graph_that_cannot_be_padded_keeps_the_general_profile_and_says_why(model, reason):
    fast = agree_over(model, RANGE, noise(SIZES))
    assert any(not each.buckets and re.search(reason, each.reason) for each in fast.report.padding), str(fast.report)


def test_a_half_group_norm_ignores_the_padding():
    images = ranged((1, 8, 3, 3), (2, 8, 9, 9), (3, 8, 20, 20), dtype=torch.half)
    calls = [(torch.randn(shape).half() + 2,) for shape in [(1, 8, 3, 5), (3, 8, 17, 4)]]
    assert agree_over(torch.nn.GroupNorm(2, 8).half(), images, calls).report.padding[0].buckets
