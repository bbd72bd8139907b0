"""Runs many one-line cases in one engine, and names every one that differs from eager PyTorch."""

import linecache

import torch

from support import INF, NAN, assert_close, compile_unchecked, on_device

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]


def describe(case):
    code = getattr(case, "__code__", None)
    return getattr(case, "label", None) or (
        linecache.getline(code.co_filename, code.co_firstlineno).strip() if code else case.__name__
    )


@torch.no_grad()
def agree_on_each(cases, *inputs, calls=None):
    """Each case takes all the inputs. With `calls`, these are specs, and `calls` holds the arguments to try."""
    fast = compile_unchecked(lambda *given: [case(*given) for case in cases], inputs)
    faults = []
    for call in calls or [inputs]:
        for case, got in zip(cases, fast(*on_device(call)), strict=True):
            try:
                assert_close(got, case(*(each.clone() for each in call)))
            except AssertionError as error:
                faults.append(f"{describe(case)} for {list(call[0].shape)}\n    {' '.join(str(error).split())}")
    assert not faults, "\n".join(faults)
    assert not fast.report.fallbacks, str(fast.report)
    return fast


def extremes(dtype):
    """A vector of the values at which operators of this dtype go wrong."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        return torch.tensor([NAN, -INF, INF, 0, 1, -1, 0.5, -0.5, 2.5, -3, 1e-3, 7.25, -20, 100, -100], dtype=dtype)
    info = torch.iinfo(dtype)
    return torch.tensor([info.min + 1, info.max, info.max // 3, 0, 1, -1, 2, -2, 5, -7, 8, 31, 63, 64]).to(dtype)


def pairs(dtype):
    """Each extreme with each other, by broadcasting."""
    return extremes(dtype)[:, None].clone(), extremes(dtype)


def assign(target, index, value):
    target = target.clone()
    target[index] = value
    return target
