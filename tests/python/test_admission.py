"""What a call needs beyond the right shapes: values that survive a cast, and memory that can be written."""

import itertools
import random
import threading

import pytest
import torch
from torch import nn, ones, randn, tensor, zeros

import trtcore
from support import DEVICE, assert_close, compile_unchecked, on_device
from trtcore._runtime.casting import cast_input

INF = float("inf")


@pytest.mark.parametrize(
    ("source", "target", "fitting", "refused"),
    [
        (torch.float32, torch.int64, [-3, 2.0**40], [2.5, INF, float("nan"), 1e30]),
        (torch.float32, torch.int32, [-(2.0**31)], [2.0**31]),
        (torch.float16, torch.uint8, [0, 255], [-1, 256, 0.5]),
        (torch.int64, torch.int32, [-(1 << 31), 5], [1 << 31, (1 << 32) + 1]),
        (torch.int8, torch.uint8, [127], [-1]),
        (torch.uint8, torch.int8, [127], [128]),
        (torch.int64, torch.bool, [0, 1], [2, -1]),
        (torch.int32, torch.float16, [65504, 2049], [70000]),
        (torch.float64, torch.float32, [0.1, -INF, float("nan"), 1e-300], [1e300]),
        (torch.float32, torch.float16, [0.1, INF, 65504], [-1e5]),
        (torch.bfloat16, torch.float16, [3.5], [1e10]),
        (torch.float32, torch.bfloat16, [1e38], [torch.finfo(torch.float32).max]),
        (torch.complex64, torch.float32, [], [1 + 1j]),
        (torch.uint8, torch.float16, [255], []),
    ],
)
def test_a_cast_may_round_and_no_more(source, target, fitting, refused):
    for value in fitting:
        x = on_device(tensor([0, value], dtype=source))
        assert_close(cast_input(x, target, "x"), x.to(target))
    for value in refused:
        with pytest.raises(trtcore.InputError, match=r"input 'x' is .* cast_inputs"):
            cast_input(on_device(tensor([0, value], dtype=source)), target, "x")


@pytest.mark.parametrize("in_torch", [[], ["aten.mul"]], ids=["whole", "split"])
@pytest.mark.parametrize("form", [lambda fast: fast, torch.jit.script], ids=["plain", "scripted"])
def test_cast_inputs_keeps_to_that(form, in_torch):
    fast = form(compile_unchecked(lambda n: (n + 1) * 1.5, (tensor([3]),), cast_inputs=True, run_in_torch=in_torch))
    for _ in range(3):
        assert_close(fast(on_device(tensor([3.0]))), tensor([6.0]))
        with pytest.raises(RuntimeError, match="fraction"):
            fast(on_device(tensor([2.5])))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", zeros(()))

    def forward(self, a, b):
        return a.add_(0.5) * b * self.calls.add_(1)


def test_an_input_that_cannot_be_written_is_refused_before_anything_is():
    fast = compile_unchecked(Tally(), (randn(4), randn(4)), cast_inputs=True)
    x, other = on_device((ones(6), ones(4)))
    with torch.inference_mode():
        frozen = other.clone()
    calls = {
        "expand": (x[:1].expand(4), other),
        "shares memory with input 'b'": (x[:4], x[2:]),
        "inference_mode": (frozen, other),
        "may not hold": (other.long(), other),
    }
    for message, inputs in calls.items():
        with pytest.raises(trtcore.InputError, match=message):
            fast(*inputs)
    assert_close((x, fast(other.clone(), other)), (ones(6), ones(4) * 1.5))


def test_views_are_refused_exactly_where_they_share_an_element():
    fast, base = compile_unchecked(lambda a, b: a.add_(1) + b, (randn(2, 3), randn(2, 3))), on_device(zeros(6, 8))
    views = [
        base[row : row + 2 * down : down, column : column + 3 * across : across]
        for row, column, down, across in itertools.product((0, 1, 3), (0, 1, 3), (1, 2), (1, 2))
    ]
    views += [base[:3, :2].t(), base.view(-1)[5:11].view(2, 3)]
    pairs = random.Random(0).sample(list(itertools.product(views, views)), 150)
    for a, b in pairs:
        base.zero_()
        a.fill_(1)
        if b.any():
            with pytest.raises(trtcore.InputError, match="shares memory"):
                fast(a, b)
        else:
            assert_close(fast(a, b), ones(2, 3) * 2)


def test_an_input_that_is_the_state_is_refused():
    fast = compile_unchecked(Tally(), (randn(()), randn(())))
    with pytest.raises(trtcore.InputError, match="state"):
        fast(on_device(ones(())), fast._contents.programs[0].state[0])


def test_threads_lose_no_update_of_the_state():
    fast, seen = compile_unchecked(Tally(), (randn(1), randn(1))), []

    def work():
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            seen.extend([int(each) for each in [fast(*on_device((ones(1) / 2, ones(1)))) for _ in range(25)]])

    threads = [threading.Thread(target=work) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert sorted(seen) == list(range(1, 101))
