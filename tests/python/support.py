"""Compares compiled programs with eager PyTorch: on TensorRT where there is a GPU, else on the reference executor."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

import trtcore

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TOLERANCE = {
    torch.float32: 1e-4,
    torch.float64: 1e-10,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.complex64: 1e-4,
}
# The relative L2 error of a float32 model whose products round as float16 does.
TF32_BOUND = 5e-3
NAN, INF = float("nan"), float("inf")


def on_device(inputs):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().to(DEVICE), inputs)


def compile_unchecked(model, inputs, kwargs=None, **options):
    return trtcore.compile(model, inputs, kwargs, **{"verify": False, "cache": False, **options})


def assert_close(got, want):
    """The same structure, dtypes and shapes, and the same values up to the rounding of each dtype."""
    assert tree_structure(got) == tree_structure(want)
    for index, (actual, expected) in enumerate(zip(tree_leaves(got), tree_leaves(want), strict=True)):
        tolerance = TOLERANCE.get(getattr(expected, "dtype", None), 0)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            check_device=False,
            msg=lambda message, index=index: f"result {index}: {message}",
        )


@torch.no_grad()
def relative_error(got, want):
    return float((got.cpu().double() - want.cpu().double()).norm() / want.double().norm())


@torch.no_grad()
def agree(model, *inputs, whole=True, **options):
    """Compiles for these inputs, compares with eager PyTorch on the CPU, and returns the compiled module.

    A function that returns a tuple puts many cases in one engine.
    """
    if isinstance(model, torch.nn.Module):
        model = model.eval()
    fast = compile_unchecked(model, inputs, **options)
    assert_close(fast(*on_device(inputs)), model(*copy.deepcopy(inputs)))
    assert (not fast.report.fallbacks) == whole, str(fast.report)
    return fast


@torch.no_grad()
def agree_over(model, specs, calls, whole=True, **options):
    """Compiles for `specs`, which hold Inputs with ranges, and compares on each tuple of arguments in `calls`."""
    if isinstance(model, torch.nn.Module):
        model = model.eval()
    fast = compile_unchecked(model, specs, **options)
    for inputs in calls:
        assert_close(fast(*on_device(inputs)), model(*copy.deepcopy(inputs)))
    assert (not fast.report.fallbacks) == whole, str(fast.report)
    return fast


def ranged(low, optimal, high, **options):
    return trtcore.Input(min_shape=low, opt_shape=optimal, max_shape=high, **options)
