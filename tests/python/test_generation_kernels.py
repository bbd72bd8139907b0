"""The Triton kernels against PyTorch. With no GPU they run in Triton's interpreter, which needs its own process."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from trtcore._hybrid.generation import kernels, operators

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ATTENTION = [
    {"length": 0},
    {"length": 150, "window": 40, "group": 3, "widths": (24, 8)},
    {"length": 199, "extras": True, "dtype": torch.float32},
    {"length": 70, "count": 45, "dtype": torch.float32},
    {"length": 0, "count": 70, "window": 9, "extras": True},
]
ON_GPU = [
    {"length": 5000, "slots": 8192, "dtype": torch.bfloat16, "widths": (128, 128)},
    {"length": 900, "slots": 1500, "count": 600, "dtype": torch.bfloat16, "widths": (128, 128)},
    {"length": 100, "count": 100, "widths": (256, 256), "extras": True},
    {"length": 100, "count": 100, "widths": (256, 256), "dtype": torch.float32},
    {"length": 100, "widths": (256, 256), "dtype": torch.float32},
]


def check_attention(length, count=1, slots=200, window=None, group=2, widths=(16, 16), extras=False, dtype=torch.half):
    def random(*shape):
        return torch.randn(*shape, device=DEVICE).to(dtype)

    end, heads = length + count, 2
    query, (keys, values) = random(3, heads * group, count, widths[0]), (random(3, heads, slots, x) for x in widths)
    bias, sinks, cap = (
        (random(1, heads * group, count, slots), random(heads * group), 3.0) if extras else (None, None, 0.0)
    )
    at, own = torch.arange(slots, device=DEVICE), torch.arange(length, end, device=DEVICE)[:, None]
    mask = ((at <= own) & (at > own - (window or slots))).repeat(3, 1, 1, 1)
    mask[1, ..., 2:30] = mask[2] = False

    wide_keys, wide_values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
    scores = query.double() @ wide_keys.mT * 0.2
    scores = (cap * torch.tanh(scores / cap) + bias if extras else scores).masked_fill(~mask, -torch.inf)
    total = scores.exp().sum(-1, keepdim=True) + (sinks.double().exp()[:, None, None] if extras else 1e-300)
    expected = (scores.exp() / total @ wide_values).transpose(1, 2)
    close = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype], "check_dtype": False}
    torch.testing.assert_close(operators.attention(query, keys, values, mask, bias, sinks, 0.2, cap), expected, **close)

    # What lies past the text must not be read, and one new token is written by the kernel itself.
    new, filled = (None, None, None), length if count == 1 else end
    if count == 1:
        new = keys[:, :, length:end].contiguous(), values[:, :, length:end].contiguous(), own[0, 0].clone()
    cache = [F.pad(each[:, :, :filled], (0, 0, 0, slots - filled), value=torch.nan) for each in (keys, values)]
    got = kernels.attend(query, new, *cache, mask, operators.spans_of(mask), bias, sinks, 0.2, cap)
    torch.testing.assert_close(got, expected, **close)
    for written, whole in zip(cache, (keys, values), strict=True):
        assert torch.equal(written[:, :, :end], whole[:, :, :end])
        assert written[:, :, end:].isnan().all()


def check_experts():
    rows, experts = torch.randn(3, 600, device=DEVICE), torch.tensor([2, 0, 2], device=DEVICE)
    for weights in (torch.randn(3, 600, 70, device=DEVICE), torch.randn(3, 70, 600, device=DEVICE).mT):
        expected = torch.stack([row.double() @ weights[each].double() for row, each in zip(rows, experts, strict=True)])
        torch.testing.assert_close(kernels.by_expert(rows, weights, experts).double(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ATTENTION + ON_GPU, ids=str)
def test_attention_on_the_gpu(case):
    check_attention(**case)


@pytest.mark.gpu
def test_experts_on_the_gpu():
    check_experts()


@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU runs the same cases")
def test_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    for each in ATTENTION:
        check_attention(**each)
    check_experts()
