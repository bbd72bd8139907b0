"""TensorRT and the reference executor agree on every kind of layer. CI's numbers are worth as much as this.

The forms that csrc/network/workarounds.h keeps out of networks are tested in test_workarounds.py.
"""

import itertools

import pytest
import torch

from support import DEVICE, INF, NAN, assert_close
from trtcore._base import _C
from trtcore._base.cache import Cache
from trtcore._base.dtypes import dtype_name, raw_bytes
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.building import BuildSettings
from trtcore._engines.layers import Replay
from trtcore._engines.network import ABSENT, Layer, Network, Port
from trtcore._engines.plan import make_plan
from trtcore._runtime.drivers.interpreter import run_network
from trtcore._runtime.operators import execute
from trtcore._spec.options import locate
from trtcore._spec.signature import located

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
EDGES = [0.0, -0.0, 1e-3, -1e-3, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, -7.0, 20.0, -20.0, 6e4, -6e4, INF, -INF]


class Sketch:
    """A network written layer by layer. A tensor operand becomes an input, and an int names an earlier result."""

    def __init__(self):
        self.layers, self.weights, self.inputs, self.results = [], {}, {}, {}
        self._ids = itertools.count()

    def inner(self, kind, *operands, dtype=None, outputs=1, **attributes):
        dtype = dtype or next(each.dtype for each in operands if isinstance(each, torch.Tensor))
        ids = [next(self._ids) for _ in range(outputs)]
        self.layers.append(Layer(kind, [*map(self._id, operands)], ids, dtype_name(dtype), attributes, kind))
        return ids[0] if outputs == 1 else ids

    def add(self, kind, *operands, **attributes):
        self.show(self.inner(kind, *operands, **attributes), self.layers[-1].dtype)

    def show(self, tensor, dtype):
        layer = self.layers[-1]
        label = f"{len(self.results)} {layer.kind} {layer.attributes}"
        self.results[label] = self.inner("identity", tensor, dtype=getattr(torch, dtype)), dtype

    def constant(self, values):
        values, name = torch.as_tensor(values), str(len(self.weights))
        self.weights[name] = raw_bytes(values)
        return self.inner("constant", dtype=values.dtype, shape=list(values.shape), weights=name)

    def _id(self, operand):
        if not isinstance(operand, torch.Tensor):
            return ABSENT if operand is None else operand
        known = (tensor for tensor, value in self.inputs.items() if value is operand)
        tensor = next(known, None)
        tensor = next(self._ids) if tensor is None else tensor
        self.inputs[tensor] = operand
        return tensor

    def network(self):
        inputs = [
            Port(tensor, f"in{tensor}", dtype_name(x.dtype), [*x.shape], [[*x.shape]], [*x.shape])
            for tensor, x in self.inputs.items()
        ]
        outputs = [Port(tensor, f"out{tensor}", dtype, [], [], []) for tensor, dtype in self.results.values()]
        return Network(self.layers, inputs, outputs, self.weights)


def randn(dtype, *shape):
    return (torch.randn(shape) * (1 if dtype.is_floating_point else 9)).to(dtype)


def pairs(values, dtype):
    column = torch.tensor(values, dtype=dtype).view(-1, 1)
    return column, column.T.contiguous()


def pointwise(net, dtype):
    a, b = pairs([*EDGES, NAN], dtype)
    for operation in ("SUM", "SUB", "PROD", "DIV"):
        net.add("elementwise", a, b, operation=operation)
    for operation in ("EQUAL", "GREATER", "LESS"):
        net.add("elementwise", a, b, operation=operation, dtype=torch.bool)
    for operation in ("MIN", "MAX"):  # NaN is unspecified
        net.add("elementwise", *pairs(EDGES, dtype), operation=operation)
    net.add("elementwise", *pairs([0, 0.5, -0.5, 1, -1, 2, -2, 3, INF, -INF, NAN], dtype), operation="POW")
    net.add("elementwise", *pairs([0.5, -0.5, 1, -1, 2, -7, 16], dtype), operation="FLOOR_DIV")
    for operation in [
        "EXP",
        "LOG",
        "SQRT",
        "RECIP",
        "ABS",
        "NEG",
        "SINH",
        "COSH",
        "ASIN",
        "ACOS",
        "ATAN",
        "ASINH",
        "ACOSH",
        "ATANH",
        "CEIL",
        "FLOOR",
        "ERF",
        "SIGN",
        "ROUND",
    ]:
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
    for other in (*FLOATS, torch.bool):
        net.add("cast", a, dtype=other)
    for other in INTEGERS:
        net.add("cast", pairs(EDGES[:-2], dtype)[0], dtype=other)


def integers(net, dtype):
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
    for other in (*FLOATS, *INTEGERS, torch.bool):
        net.add("cast", a, dtype=other)
    for operation in ("SUM", "PROD", "MIN", "MAX"):
        net.add("reduce", a.view(3, 4), operation=operation, axes=[1], keep=False)
    net.add("cumulative", a, net.constant(torch.tensor(0, dtype=torch.int32)))
    start, step = net.constant(torch.tensor(2**30, dtype=dtype)), net.constant(torch.tensor([3], dtype=dtype))
    net.add("linspace", net.constant([5000]), start, step, dtype=dtype)
    net.add("identity", net.constant(a), dtype=dtype)


def logic_and_bytes(net, dtype):
    a, b = pairs([False, True], dtype)
    for operation in ("AND", "OR", "XOR", "EQUAL"):
        net.add("elementwise", a, b, operation=operation)
    net.add("unary", a, operation="NOT")
    net.add("cast", a, dtype=torch.float32)
    net.add("cast", torch.tensor([0, 127, 128, 255], dtype=torch.uint8), dtype=torch.float32)
    net.add("cast", torch.tensor([-128, 0, 127], dtype=torch.int8), dtype=torch.int32)
    net.results["uint8"] = net.inner("cast", torch.tensor([0.0, 200, 255]), dtype=torch.uint8), "uint8"
    net.results["int8"] = net.inner("cast", torch.tensor([-128, 127]).int(), dtype=torch.int8), "int8"


def movement(net, dtype):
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


def reductions(net, dtype):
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


def window(axes, stride=1, before=0, after=0, dilation=1):
    parts = {"stride": stride, "pad_before": before, "pad_after": after, "dilation": dilation}
    return {name: [value] * axes for name, value in parts.items()}


def products(net, dtype):
    net.add("matmul", randn(dtype, 2, 1, 5, 16), randn(dtype, 1, 3, 16, 7), transpose_b=False)
    net.add("matmul", randn(dtype, 5, 3), net.constant(randn(dtype, 7, 3)), transpose_b=True)
    for axes, weights in itertools.product((2, 3), (lambda x: x, net.constant)):
        x, kernel, bias = randn(dtype, 2, 4, *[7] * axes), randn(dtype, 4, 2, *[3] * axes) / 8, randn(dtype, 4)
        shared = {"size": [3] * axes, "channels": 4, "groups": 2}
        net.add("convolution", x, weights(kernel), weights(bias), **shared, **window(axes, 2, 2, 1, 2))
        for placing in (window(axes, 2, 1, 0), window(axes, 1, 0, 1, 2)) if dtype != torch.bfloat16 else ():
            net.add("deconvolution", x, weights(kernel), weights(bias), **shared, **placing)


def images(net, dtype):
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


def transformers(net, dtype):
    x = randn(dtype, 2, 4, 96) * torch.tensor([1e-3, 1, 300, 0], dtype=dtype).view(4, 1)
    net.add("normalization", x, randn(dtype, 1, 1, 96), randn(dtype, 1, 1, 96), axes=[2], epsilon=1e-5)
    net.add("normalization", x, randn(dtype, 1, 4, 1), randn(dtype, 1, 4, 1), axes=[2], epsilon=1e-5)
    query, key, value = randn(dtype, 2, 4, 9, 32) / 6, randn(dtype, 2, 2, 13, 32), randn(dtype, 2, 2, 13, 32)
    seen = (torch.randn(2, 1, 9, 13) > 0).index_fill(3, torch.tensor(4), True)
    for mask in (None, randn(dtype, 2, 1, 9, 13).masked_fill(~seen, -INF)):
        net.add("attention", query, key, value, mask, causal=False)
    net.add("attention", query, key, value, None, causal=True)
    net.add("rotary_embedding", query, randn(dtype, 2, 9, 16), randn(dtype, 2, 9, 16))


def loops(net, dtype):
    for reverse in (False, True):
        count = net.constant(torch.tensor(5, dtype=torch.int32))
        operands = randn(dtype, 5, 2, 3), count, randn(dtype, 2, 3), randn(dtype, 2, 3)
        element, first, second = net.inner("loop", *operands, outputs=3, reverse=reverse)
        total = net.inner("elementwise", element, second, dtype=dtype, operation="SUM")
        gap = net.inner("elementwise", first, element, dtype=dtype, operation="SUB")
        for result in net.inner("loop_end", element, total, gap, dtype=dtype, outputs=3):
            net.show(result, dtype_name(dtype))


def quantized(net, dtype):
    for stored, axis in itertools.product((torch.int8, torch.float8_e4m3fn), (0, 1)):
        name = str(len(net.weights))
        net.weights[name] = raw_bytes((torch.randn(32, 32) * 30).clamp(-127, 127).to(stored))
        scale = net.constant(torch.logspace(-8, -5, 32, base=2).to(dtype))
        attributes = {"shape": [32, 32], "axis": axis, "stored": dtype_name(stored), "weights": name}
        weight = net.inner("dequantized_constant", scale, dtype=dtype, **attributes)
        net.add("matmul", torch.eye(32, dtype=dtype), weight, transpose_b=axis == 0)
    scale = net.constant(torch.tensor(2**-7, dtype=dtype))
    net.add("round_to_float8", randn(dtype, 16, 32) * 2, scale)


def group_norms(net, dtype):
    scale, bias = (net.constant(randn(dtype, 1, 16, 1, 1)) for _ in range(2))
    net.add("group_normalization", randn(dtype, 2, 16, 5, 7), scale, bias, groups=4, epsilon=1e-5)


def layouts(net, dtype):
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
each_case = pytest.mark.parametrize(("write", "dtype"), CASES, ids=[f"{w.__name__}-{dtype_name(d)}" for w, d in CASES])


def sketched(write, dtype):
    sketch = Sketch()
    write(sketch, dtype)
    return sketch


def run(sketch, executor):
    network, inputs = sketch.network(), list(sketch.inputs.values())
    shapes = [list(result.shape) for result in run_network(network, inputs)]
    signature = _C.Signature(
        [_C.Binding(port.name, port.dtype, port.largest) for port in network.inputs],
        [_C.Binding(port.name, port.dtype, shape) for port, shape in zip(network.outputs, shapes, strict=True)],
    )
    plan = make_plan(_tensorrt.find(), network, BuildSettings(), DEVICE, Cache(None)).pack(Cache(None))
    return execute(plan, located(signature, locate(None, executor)).text(), [x.to(DEVICE) for x in inputs], [])


def test_every_kind_of_layer_has_a_case():
    kinds = {name for name in vars(Replay) if not name.startswith("_")} - {"add"}
    assert {layer.kind for case in CASES for layer in sketched(*case).layers} == kinds


@each_case
def test_every_case_builds_and_runs_on_the_reference_executor(write, dtype):
    sketch = sketched(write, dtype)
    assert [dtype_name(x.dtype) for x in run(sketch, "reference")] == [name for _, name in sketch.results.values()]


@pytest.mark.gpu
@each_case
def test_tensorrt_agrees_with_the_reference_executor(write, dtype):
    sketch, differences = sketched(write, dtype), []
    for label, got, want in zip(sketch.results, run(sketch, "tensorrt"), run(sketch, "reference"), strict=True):
        try:
            assert_close(got, want)
        except AssertionError as error:
            wrong = ~torch.isclose(got.double(), want.double(), rtol=1e-4, atol=1e-4, equal_nan=True)
            summary = " ".join(str(error).split())[:150]
            differences.append(f"{label}: {summary} got {got[wrong][:4].tolist()} for {want[wrong][:4].tolist()}")
    assert not differences, "\n".join(differences)
