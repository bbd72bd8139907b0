"""Networks that hold every kind of layer, with ordinary and extreme values, in each dtype that it takes."""

import itertools
from collections.abc import Sequence
from math import inf as INF
from math import nan as NAN
from typing import Any

import torch
from torch import Tensor

from trtcore._base.dtypes import dtype_name, raw_bytes
from trtcore._cli.checks.case_network import CaseNetwork
from trtcore._cli.checks.support import has_type

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
EDGES = [0.0, -0.0, 1e-3, -1e-3, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, -7.0, 20.0, -20.0, 6e4, -6e4, INF, -INF]
_UNARY = "EXP LOG SQRT RECIP ABS NEG SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF SIGN ROUND"


def randn(dtype: torch.dtype, *shape: int) -> Tensor:
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 9)).to(dtype)


def pairs(values: Sequence[float], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    column = torch.tensor(values, dtype=dtype).view(-1, 1)
    return column, column.T.contiguous()


def pointwise(net: CaseNetwork, dtype: torch.dtype) -> None:
    a, b = pairs([*EDGES, NAN], dtype)
    for operation in ("SUM", "SUB", "PROD", "DIV"):
        net.add("elementwise", a, b, operation=operation)
    for operation in ("EQUAL", "GREATER", "LESS"):
        net.add("elementwise", a, b, operation=operation, dtype=torch.bool)
    for operation in ("MIN", "MAX"):  # NaN is unspecified
        net.add("elementwise", *pairs(EDGES, dtype), operation=operation)
    net.add("elementwise", *pairs([0, 0.5, -0.5, 1, -1, 2, -2, 3, INF, -INF, NAN], dtype), operation="POW")
    net.add("elementwise", *pairs([0.5, -0.5, 1, -1, 2, -7, 16], dtype), operation="FLOOR_DIV")
    for operation in _UNARY.split():
        net.add("unary", a, operation=operation)
    for operation in ("SIN", "COS", "TAN"):
        net.add(
            "unary", torch.tensor([0, 1e-3, 1, -2.5, 20, 100, 1000, 6e4, INF, NAN], dtype=dtype), operation=operation
        )
    for operation in ("ISINF", "ISNAN"):
        net.add("unary", a, operation=operation, dtype=torch.bool)
    for function in ("RELU", "SIGMOID", "TANH", "LEAKY_RELU"):
        net.add("activation", a, function=function, alpha=0.25, beta=0.0)
    for function in ("GELU_ERF", "GELU_TANH") if dtype != torch.float16 else ():
        net.add("activation", a, function=function, alpha=0.0, beta=0.0)
    net.add("activation", pairs(EDGES, dtype)[0], function="HARD_SIGMOID", alpha=1 / 6, beta=0.5)
    net.add("select", torch.randn(20, 20) > 0, a, b, dtype=dtype)
    for other in filter(has_type, (*FLOATS, torch.bool)):
        net.add("cast", a, dtype=other)
    for other in INTEGERS:
        net.add("cast", pairs(EDGES[:-2], dtype)[0], dtype=other)


def integers(net: CaseNetwork, dtype: torch.dtype) -> None:
    limits = torch.iinfo(dtype)
    values = [1, -1, 2, -3, 7, -7, 2**24 + 1, limits.max, limits.max - 1, limits.min + 1]
    a, b = pairs([*values, 0, limits.min], dtype)
    for operation in ("SUM", "SUB", "PROD", "MIN", "MAX"):
        net.add("elementwise", a, b, operation=operation)
    for operation in ("DIV", "FLOOR_DIV"):
        net.add("elementwise", *pairs(values, dtype), operation=operation)
    for operation in ("EQUAL", "GREATER", "LESS"):
        net.add("elementwise", a, b, operation=operation, dtype=torch.bool)
    for operation in ("ABS", "NEG", "SIGN"):
        net.add("unary", a, operation=operation)
    for other in filter(has_type, (*FLOATS, *INTEGERS, torch.bool)):
        net.add("cast", a, dtype=other)
    for operation in ("SUM", "PROD", "MIN", "MAX"):
        net.add("reduce", a.view(3, 4), operation=operation, axes=[1], keep=False)
    net.add("cumulative", a, net.constant(torch.tensor(0, dtype=torch.int32)))
    start, step = net.constant(torch.tensor(2**30, dtype=dtype)), net.constant(torch.tensor([3], dtype=dtype))
    net.add("linspace", net.constant([5000]), start, step, dtype=dtype)
    net.add("identity", net.constant(a), dtype=dtype)


def logic_and_bytes(net: CaseNetwork, dtype: torch.dtype) -> None:
    a, b = pairs([False, True], dtype)
    for operation in ("AND", "OR", "XOR", "EQUAL"):
        net.add("elementwise", a, b, operation=operation)
    net.add("unary", a, operation="NOT")
    net.add("cast", a, dtype=torch.float32)
    net.add("cast", torch.tensor([0, 127, 128, 255], dtype=torch.uint8), dtype=torch.float32)
    net.add("cast", torch.tensor([-128, 0, 127], dtype=torch.int8), dtype=torch.int32)
    net.results["uint8"] = net.inner("cast", torch.tensor([0.0, 200, 255]), dtype=torch.uint8), "uint8"
    net.results["int8"] = net.inner("cast", torch.tensor([-128, 127]).int(), dtype=torch.int8), "int8"


def movement(net: CaseNetwork, dtype: torch.dtype) -> None:
    x = randn(dtype, 3, 4, 5) if dtype != torch.bool else torch.randn(3, 4, 5) > 0
    if dtype.is_floating_point:
        x[0, 0, :3] = torch.tensor([NAN, INF, -INF])
    net.add("reshape", x, shape=[12, 5])
    net.add("reshape", x, net.constant([2, 30]))
    net.add("shape", x, dtype=torch.int64)
    net.add("permute", x, order=[2, 0, 1])
    net.add("concat", x, x, axis=1)
    net.add(
        "slice", x, None, None, None, None, start=[2, 1, 0], size=[3, 6, 3], stride=[-1, 0, 2], mode="STRICT_BOUNDS"
    )
    for mode in ("WRAP", "CLAMP", "REFLECT", "FILL"):
        fill = net.constant(torch.ones((), dtype=dtype)) if mode == "FILL" else None
        computed = net.constant([0, -3, -2]), net.constant([3, 10, 6]), None
        net.add("slice", x, *computed, fill, start=[0] * 3, size=[0] * 3, stride=[1] * 3, mode=mode)
    net.add("gather", x, torch.tensor([[3, -1], [0, -4]]), axis=1)
    net.add("gather", x, torch.tensor(2), axis=0)
    net.add("gather_elements", x, torch.randint(-5, 5, (3, 4, 7)), axis=2)
    net.add("scatter_elements", x, torch.randn(2, 3, 5).argsort(2)[..., :2].clone(), x[1:, 1:, :2].clone(), axis=2)
    net.add("scatter_nd", x, torch.tensor([[2, 3], [0, 1]]), x[0, :2].clone())


def reductions(net: CaseNetwork, dtype: torch.dtype) -> None:
    x = randn(dtype, 3, 4, 50)
    x[0, 0, 0], x[1, 1], x[2, 2, 3:9] = INF, -INF, 5
    for operation, (axes, keep) in itertools.product(("SUM", "AVG", "MIN", "MAX"), (([2], True), ([0, 2], False))):
        net.add("reduce", x, operation=operation, axes=axes, keep=keep)
    net.add("reduce", x, operation="PROD", axes=[0], keep=False)
    net.add("reduce", torch.tensor([[10.0] * 9000 + [-10.0] * 8000], dtype=dtype), operation="SUM", axes=[1], keep=True)
    net.add("softmax", x, axis=2)
    net.add("softmax", x * 300, axis=0)
    net.add("cumulative", x.round(), net.constant(torch.tensor(2, dtype=torch.int32)))
    for largest, computed in ((True, None), (False, net.constant(torch.tensor(7, dtype=torch.int32)))):
        values, indices = net.inner("top_k", x, computed, outputs=2, k=50, axis=2, largest=largest)
        net.show(values, dtype_name(dtype))
        net.show(indices, "int32")


def window(axes: int, stride: int = 1, before: int = 0, after: int = 0, dilation: int = 1) -> dict[str, Any]:
    parts = {"stride": stride, "pad_before": before, "pad_after": after, "dilation": dilation}
    return {name: [value] * axes for name, value in parts.items()}


def products(net: CaseNetwork, dtype: torch.dtype) -> None:
    net.add("matmul", randn(dtype, 2, 1, 5, 16), randn(dtype, 1, 3, 16, 7), transpose_b=False)
    net.add("matmul", randn(dtype, 5, 3), net.constant(randn(dtype, 7, 3)), transpose_b=True)
    for axes, weights in itertools.product((2, 3), (lambda x: x, net.constant)):
        x, kernel, bias = randn(dtype, 2, 4, *[7] * axes), randn(dtype, 4, 2, *[3] * axes) / 8, randn(dtype, 4)
        shared: dict[str, Any] = {"size": [3] * axes, "channels": 4, "groups": 2}
        net.add("convolution", x, weights(kernel), weights(bias), **shared, **window(axes, 2, 2, 1, 2))
        for placing in (window(axes, 2, 1, 0), window(axes, 1, 0, 1, 2)) if dtype != torch.bfloat16 else ():
            net.add("deconvolution", x, weights(kernel), weights(bias), **shared, **placing)


def images(net: CaseNetwork, dtype: torch.dtype) -> None:
    for axes in (2, 3):
        x = randn(dtype, 2, 3, *[7] * axes)
        for kind in ("MAX", "AVERAGE"):
            net.add("pooling", x - 3, type=kind, size=[3] * axes, **window(axes, 2, 1, 2))
        for outside, corners in itertools.product(("FILL", "CLAMP", "REFLECT"), (False, True)):
            # On a coarse lattice, so that every type holds the coordinates exactly.
            grid = ((torch.randn(2, *[4] * axes, axes) * 8).round() / 8 + 1 / 32).to(dtype)
            for mode in ("NEAREST", "LINEAR", "CUBIC")[: 5 - axes]:
                kind = "grid_sample" if axes == 2 else "grid_sample_3d"
                net.add(kind, x, grid, mode=mode, outside=outside, align_corners=corners)
    x = randn(dtype, 2, 3, 6, 8)
    net.add("resize", x, net.constant([2, 3, 18, 4]), mode="NEAREST", coordinates="ASYMMETRIC")
    for mode, coordinates, size in itertools.product(
        ("LINEAR", "CUBIC"), ("HALF_PIXEL", "ALIGN_CORNERS"), ([13, 5], [1, 8])
    ):
        net.add("resize", x, net.constant([2, 3, *size]), mode=mode, coordinates=coordinates)


def transformers(net: CaseNetwork, dtype: torch.dtype) -> None:
    x = randn(dtype, 2, 4, 96) * torch.tensor([1e-3, 1, 300, 0], dtype=dtype).view(4, 1)
    net.add("normalization", x, randn(dtype, 1, 1, 96), randn(dtype, 1, 1, 96), axes=[2], epsilon=1e-5)
    net.add("normalization", x, randn(dtype, 1, 4, 1), randn(dtype, 1, 4, 1), axes=[2], epsilon=1e-5)
    query, key, value = randn(dtype, 2, 4, 9, 32) / 6, randn(dtype, 2, 2, 13, 32), randn(dtype, 2, 2, 13, 32)
    seen = (torch.randn(2, 1, 9, 13) > 0).index_fill(3, torch.tensor(4), True)
    for mask in (None, randn(dtype, 2, 1, 9, 13).masked_fill(~seen, -INF)):
        net.add("attention", query, key, value, mask, causal=False)
    net.add("attention", query, key, value, None, causal=True)
    net.add("rotary_embedding", query, randn(dtype, 2, 9, 16), randn(dtype, 2, 9, 16))


def loops(net: CaseNetwork, dtype: torch.dtype) -> None:
    for reverse in (False, True):
        count = net.constant(torch.tensor(5, dtype=torch.int32))
        operands = randn(dtype, 5, 2, 3), count, randn(dtype, 2, 3), randn(dtype, 2, 3)
        element, first, second = net.inner("loop", *operands, outputs=3, reverse=reverse)
        total = net.inner("elementwise", element, second, dtype=dtype, operation="SUM")
        gap = net.inner("elementwise", first, element, dtype=dtype, operation="SUB")
        for result in net.inner("loop_end", element, total, gap, dtype=dtype, outputs=3):
            net.show(result, dtype_name(dtype))


def quantized(net: CaseNetwork, dtype: torch.dtype) -> None:
    for stored, axis in itertools.product((torch.int8, torch.float8_e4m3fn), (0, 1)):
        name = str(len(net.weights))
        net.weights[name] = raw_bytes((torch.randn(32, 32) * 30).clamp(-127, 127).to(stored))
        scale = net.constant(torch.logspace(-8, -5, 32, base=2).to(dtype))
        attributes: dict[str, Any] = {"shape": [32, 32], "axis": axis, "stored": dtype_name(stored), "weights": name}
        weight = net.inner("dequantized_constant", scale, dtype=dtype, **attributes)
        net.add("matmul", torch.eye(32, dtype=dtype), weight, transpose_b=axis == 0)
    scale = net.constant(torch.tensor(2**-7, dtype=dtype))
    net.add("round_to_float8", randn(dtype, 16, 32) * 2, scale)
    net.add("round_to_int8", randn(dtype, 16, 32) / 2, scale)
    # Only a half product has a kernel that reads blocks of int4.
    if dtype == torch.float32:
        return
    net.weights[name := str(len(net.weights))] = raw_bytes(torch.randint(256, (32, 64), dtype=torch.uint8))
    scales = net.constant(torch.logspace(-7, -4, 64, base=2).view(32, 2).to(dtype))
    weight = net.inner(
        "dequantized_constant", scales, dtype=dtype, shape=[32, 128], axis=1, stored="int4", weights=name
    )
    net.add("matmul", torch.eye(16, 128, dtype=dtype), weight, transpose_b=True)


def group_norms(net: CaseNetwork, dtype: torch.dtype) -> None:
    scale, bias = (net.constant(randn(dtype, 1, 16, 1, 1)) for _ in range(2))
    net.add("group_normalization", randn(dtype, 2, 16, 5, 7), scale, bias, groups=4, epsilon=1e-5)


def layouts(net: CaseNetwork, dtype: torch.dtype) -> None:
    net.add("unary", net.inner("from_channels_last", randn(dtype, 2, 8, 3, 5)), operation="NEG", dtype=dtype)
    image = net.inner("unary", randn(dtype, 2, 8, 3, 5), operation="NEG")
    net.results["channels last"] = net.inner("to_channels_last", image, dtype=dtype), dtype_name(dtype)


CASES = [
    *itertools.product((pointwise, reductions, products, images, transformers, loops, quantized), FLOATS),
    *itertools.product((integers,), INTEGERS),
    *itertools.product((movement,), (*FLOATS, *INTEGERS, torch.bool)),
    *itertools.product((group_norms,), FLOATS),
    (layouts, torch.float16),
    (logic_and_bytes, torch.bool),
]
