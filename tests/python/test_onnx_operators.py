"""ONNX's operators, in the forms that its node tests leave out."""

import itertools

import numpy as np
import onnx
import onnx_sweep
import pytest
import torch

import trtcore
from onnx_support import agree, model_of, same
from support import assert_close, on_device
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan

ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize")
PARAMETERS = {
    "region": np.float32([0, 0, 0.1, -0.2, 1, 1, 0.8, 1.3]),
    "none": np.zeros(0, np.float32),
    "sizes": [2, 3, 12, 4],
    "scales": np.float32([1, 1, 2, 0.5]),
}


def resizes(dtype, opset, coordinates, modes, shape="2, 3, 5, 8"):
    """One output for each mode, by sizes and by scales."""
    forms = list(itertools.product(modes, ("none, sizes", "scales")))
    outputs = ", ".join(f"{dtype}[?, ?, ?, ?] y{index}" for index in range(len(forms)))
    shared = f'coordinate_transformation_mode = "{coordinates}", extrapolation_value = 9.0'
    nodes = "\n".join(f"y{at} = Resize <{shared}, {mode}> (x, region, {size})" for at, (mode, size) in enumerate(forms))
    return model_of(f"({dtype}[{shape}] x) => ({outputs}) {{ {nodes} }}", opset, **PARAMETERS)


NEAREST = [f'mode = "nearest", nearest_mode = "{each}"' for each in ROUNDINGS]


@pytest.mark.parametrize("dtype", ["float", "int32", "uint8"])
@pytest.mark.parametrize("coordinates", [*COORDINATES, "tf_half_pixel_for_nn"])
def test_nearest_resize_at_opset_11(coordinates, dtype):
    x = torch.arange(240).view(2, 3, 5, 8).to(getattr(torch, dtype))
    agree(resizes(dtype, 11, coordinates, NEAREST), x)


@pytest.mark.parametrize("coordinates", [*COORDINATES, "half_pixel_symmetric"])
def test_interpolating_resize(coordinates):
    modes = ['mode = "linear"', 'mode = "cubic"', 'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1']
    agree(resizes("float", 19, coordinates, modes), torch.randn(2, 3, 5, 8))


@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "tf_half_pixel_for_nn"])
def test_resize_over_a_range(coordinates):
    model = resizes("float", 11, coordinates, [*NEAREST, 'mode = "linear"'], "2, 3, h, w")
    fast = trtcore.compile(model, dims={"h": (2, 5, 9), "w": (2, 8, 12)}, fallback=False)
    for height, width in ((2, 2), (3, 7), (6, 8), (9, 12)):
        same(fast, model, torch.randn(2, 3, height, width))


@pytest.mark.parametrize("reduction", ["add", "mul", "min", "max"])
@pytest.mark.parametrize("count", [6, 3000])
def test_scatters_with_repeated_indices(reduction, count):
    model = model_of(f"""(float[4, 3] x, int64[{count}, 3] places, int64[{count}, 1] rows, float[{count}, 3] new)
        => (float[4, 3] a, float[4, 3] b) {{
            a = ScatterElements <reduction = "{reduction}"> (x, places, new)
            b = ScatterND <reduction = "{reduction}"> (x, rows, new)
        }}""")
    agree(
        model,
        torch.randn(4, 3),
        torch.randint(-4, 4, (count, 3)),
        torch.randint(4, (count, 1)),
        1 + torch.randn(count, 3) / 100,
    )


def test_log_sum_exp_of_large_values():
    model = model_of("(float[3, 2] x) => (float[3] y) { y = ReduceLogSumExp <keepdims = 0> (x, axes) }", axes=[1])
    fast = agree(model, torch.tensor([[1000.0, 999], [-1000, -1001], [0, -torch.inf]]))
    assert [each.op for each in fast.report.repairs] == ["ReduceLogSumExp"]


def test_float64_and_uint8_in_the_middle():
    model = model_of(
        """(float[8] x) => (float[8] a, float[8] b) {
            wide = Cast <to = 11> (x)
            root = Sqrt (wide)
            a = Cast <to = 1> (root)
            bytes = Cast <to = 2> (x)
            wrapped = Add (bytes, offset)
            b = Cast <to = 1> (wrapped)
        }""",
        offset=np.uint8(200),
    )
    agree(model, torch.rand(8) * 255)


def test_dilated_pooling_over_a_range():
    window = "kernel_shape = [2, 3], dilations = [2, 2], pads = [1, 0, 1, 1], strides = [1, 2]"
    text = f"""(float[1, 2, h, 9] x) => (float[1, 2, ?, ?] a, float[1, 2, ?, ?] b) {{
        a = MaxPool <{window}> (x)
        b = AveragePool <{window}> (x)
    }}"""
    fast = trtcore.compile(model := model_of(text, 19), dims={"h": (3, 5, 8)}, fallback=False)
    for height in (3, 6, 8):
        same(fast, model, torch.randn(1, 2, height, 9))


def test_an_average_does_not_count_what_overhangs_the_padding():
    """One of ONNX's node tests counts it. PyTorch has no dilations here, so it pools every second element."""
    window = "kernel_shape = [5, 5], strides = [4, 4], dilations = [2, 2], ceil_mode = 1, count_include_pad = 1"
    model = model_of(f"(float[1, 2, 15, 15] x) => (float[1, 2, 3, 3] y) {{ y = AveragePool <{window}> (x) }}", 19)
    x = torch.randn(1, 2, 15, 15)
    want = torch.nn.functional.avg_pool2d(x[..., ::2, ::2], 5, 2, ceil_mode=True, count_include_pad=True)
    assert_close(agree(model, x)(*on_device((x,))), want)


def test_the_models_own_functions():
    model = model_of("""(float[4] x) => (float[4] y) { [mine] y = own.Swish (x) }
        <domain: "own", opset_import: ["" : 18]> Swish (a) => (b) { s = Sigmoid (a) \n b = Mul (a, s) }""")
    assert [(each.op, each.node) for each in agree(model, torch.randn(4)).report.repairs] == [("Swish", "mine")]


@pytest.mark.parametrize("part", range(4))
def test_a_slice_of_the_node_tests_is_as_recorded(part):
    """`python tools/onnx_sweep.py` runs them all."""
    cases, recorded = onnx_sweep.cases(), onnx_sweep.recorded()
    names = sorted(cases)[part * 5 :: 20]
    found = {name: onnx_sweep.outcome(cases[name])[0] for name in names}
    assert [name for name in names if found[name] == "wrong" != recorded.get(name)] == []
    # Each release of onnx can write out other operators, which decides what reaches an engine.
    if onnx_sweep.RESULTS.read_text(encoding="utf-8").startswith(f"onnx {onnx.__version__},"):
        assert found == {name: recorded.get(name, "whole") for name in names}


def test_an_empty_input_of_bytes_does_not_hang_the_builder():
    agree(model_of("(uint8[2, 0] x) => (float[2, 0] y) { y = Cast <to = 1> (x) }"), torch.zeros(2, 0).byte())


def test_cast_like_keeps_its_attributes():
    model = model_of(
        "(float[2] x, float8e4m3fn[1] like) => (float8e4m3fn[2] y) { y = CastLike <saturate = 0> (x, like) }", 19
    )
    inputs = torch.tensor([1, 1e4]), torch.zeros(1, dtype=torch.float8_e4m3fn)
    assert trtcore.compile(model, inputs)(*on_device(inputs)).float().isnan().tolist() == [False, True]


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("op, shape", [("ScatterElements", [2]), ("ScatterND", [2, 1])])
def test_a_scatter_far_out_of_range_is_refused(op, shape, reduction):
    node = f'y = {op} <reduction = "{reduction}"> (x, places, updates)'
    model = model_of(f"(float[3] x, int64{shape} places, float[2] updates) => (float[3] y) {{ {node} }}")
    x, updates = torch.zeros(3), torch.tensor([7.0, 9.0])
    fast = agree(model, x, torch.tensor([0, -1]).view(shape), updates)
    with pytest.raises(trtcore.InputError, match="out of range"):
        fast(*on_device((x, torch.tensor([-1000, 1 << 40]).view(shape), updates)))


def test_a_body_may_give_one_value_twice():
    body = "steps (float[2] total, float[2] row) => (float[2] next, float[2] seen)"
    body += "{ next = Add (total, row) seen = Identity (next) }"
    scan = f"y, z = Scan <num_scan_inputs = 1, body = {body}> (start, x)"
    model = model_of(f"(float[2] start, float[3, 2] x) => (float[2] y, float[3, 2] z) {{ {scan} }}")
    agree(model, torch.randn(2), torch.randn(3, 2))


@pytest.mark.parametrize("dtype", ["float", "int64", "bool"])
def test_triangles(dtype):
    model = model_of(
        f"""({dtype}[2, n, 5] x, int64 k) => ({dtype}[2, n, 5] a, {dtype}[2, n, 5] b, {dtype}[2, n, 5] c) {{
            a = Trilu (x)
            b = Trilu (x, k)
            c = Trilu <upper = 0> (x, k)
        }}"""
    )
    fast = trtcore.compile(model, dims={"n": (1, 4, 9)}, fallback=False)
    for rows, diagonal in [(4, 1), (9, -2), (1, 7)]:
        same(fast, model, torch.randint(9, (2, rows, 5)).to(getattr(torch, dtype)), torch.tensor(diagonal))


def test_grouped_convolutions_that_differ_only_in_their_windows():
    text = """(float[n, 8, h, w] x) => (float[n, 8, h, w] y) {
        a = Conv (x, widen)
        b = Conv <group = 96, pads = [1, 1, 1, 1]> (a, three, bias)
        c = Conv (b, narrow)
        d = Tanh (c)
        e = Conv (d, widen)
        [second] f = Conv <group = 96, auto_pad = "SAME_UPPER"> (e, five, bias)
        y = Conv (f, narrow)
    }"""
    shapes = {
        "widen": (96, 8, 1, 1),
        "narrow": (8, 96, 1, 1),
        "three": (96, 1, 3, 3),
        "five": (96, 1, 5, 5),
        "bias": (96,),
    }
    model = model_of(text, **{name: torch.randn(shape).numpy() / 4 for name, shape in shapes.items()})
    fast = trtcore.compile(model, dims={"n": (1, 2, 4), "h": (4, 6, 10), "w": (4, 6, 10)}, fallback=False)
    for shape in [(2, 8, 6, 6), (1, 8, 4, 4), (3, 8, 5, 7)]:
        same(fast, model, torch.randn(shape))


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_tiny_recurrence_does_not_hang_the_builder(op, gates):
    text = f"""(float[20, 1, 2] x, float[2, 1, 5] first) => (float[20, 2, 1, 5] y, float[2, 1, 5] last) {{
        y, last = {op} <direction = "bidirectional", hidden_size = 5> (x, w, r, , , first)
    }}"""
    model = model_of(text, w=torch.randn(2, 5 * gates, 2).numpy(), r=torch.randn(2, 5 * gates, 5).numpy() / 3)
    agree(model, torch.randn(20, 1, 2), torch.randn(2, 1, 5))


def test_wrapping_after_a_crop_and_a_norm_of_negative_numbers():
    text = """(float[4] x, float[2, 3, 4] z) => (float[5] y, float[2, 3, 1] norm) {
        y = Pad <mode = "wrap"> (x, pads)
        norm = GlobalLpPool <p = 3> (z)
    }"""
    z = torch.randn(2, 3, 4)
    fast = trtcore.compile(model_of(text, opset=19, pads=[-1, 2]), verify=False)
    got = fast(*on_device((torch.arange(4.0), z)))
    assert got["y"].tolist() == [1, 2, 3, 1, 2]
    torch.testing.assert_close(got["norm"].cpu(), z.norm(3, dim=2, keepdim=True))


@pytest.mark.parametrize("product", ["MatMul", "Gemm", 'Einsum <equation = "mk,kn->mn">'])
def test_products_whose_shapes_hash_alike(product):
    text = f"""(float[m, 64] x) => (float[m, 192] y) {{
        wide = {product} (x, first)
        part = Slice (wide, start, end, axis)
        y = {product} (part, second)
    }}"""
    weights = {"first": torch.randn(64, 128).numpy() / 8, "second": torch.randn(64, 192).numpy() / 8}
    model = model_of(text, start=[64], end=[128], axis=[1], **weights)
    fast = trtcore.compile(model, dims={"m": (1, 8, 128)}, fallback=False, verify=False)
    for rows in (8, 81, 122):
        same(fast, model, torch.randn(rows, 64))
    agree(model, torch.randn(8, 64))


def test_every_form_of_a_product_of_changing_shape():
    forms = {
        "y = MatMul (x, w) biased = Add (y, row) gate = Sigmoid (biased) a = Mul (biased, gate)": 3,
        "b = Add (y, x)": 3,
        "c = Mul (y, column)": 3,
        "d = Clip (y, , limit)": 3,
        "narrow = MatMul (x, thin) e = Add (narrow, row)": 3,
        "f = MatMul (x, row)": 2,
        "g = MatMul (x, nested)": 4,
        "h = Gemm <transA = 1, alpha = 0.5, beta = 2.0> (z, z, row)": 2,
        "i = Gemm <transB = 1> (z, w, z)": 2,
        'j = Einsum <equation = "...k, kb"> (x, w)': 3,
        "turned = Transpose (z) k = MatMul (row, turned)": 1,
    }
    outputs = ", ".join(f"float[{', '.join('?' * rank)}] {chr(97 + at)}" for at, rank in enumerate(forms.values()))
    shapes = {"w": (4, 4), "thin": (4, 1), "nested": (1, 1, 4, 5), "row": (4,), "column": (3, 1), "limit": ()}
    weights = {name: torch.randn(shape).numpy() for name, shape in shapes.items()}
    model = model_of(f"(float[n, 3, 4] x, float[n, 4] z) => ({outputs}) {{ {' '.join(forms)} }}", **weights)
    fast = trtcore.compile(model, dims={"n": (1, 2, 6)}, fallback=False)
    for count in (1, 6):
        same(fast, model, torch.randn(count, 3, 4), torch.randn(count, 4))


def test_a_rounded_quotient_near_a_tie():
    model = model_of("(float[64, 256] x, float[64, 1] step) => (float[64, 256] y) { q = Div (x, step) y = Round (q) }")
    step = torch.rand(64, 1) + 0.5
    agree(model, (torch.arange(-128, 128) + 0.5) * step, step)


@pytest.mark.parametrize("options", [{}, {"precision": torch.float16}, {"quantize": "int8_weights"}], ids=str)
def test_layers_are_named_after_the_users_nodes_and_alike_in_each_compile(options):
    text = "(float[4, 64] x) => (float[4, 64] y) { [upper] t = Trilu (x) [product] y = MatMul (t, w) }"
    model = model_of(text, w=torch.randn(64, 64).numpy())
    first, second = (
        Plan.unpack(trtcore.compile(model, **options)._contents.programs[0].engines()[0][0]) for _ in range(2)
    )
    assert first.digest == second.digest
    origins = {layer.origin for layer in deserialize_structure(bytes(first.network)).layers}
    assert {"Trilu in 'upper'", "MatMul in 'product'"} <= origins


def test_an_lstm_clips_its_gates_and_not_its_memory():
    text = "(float[6, 2, 3] x) => (float[6, 1, 2, 4] y) { y = LSTM <hidden_size = 4, clip = 0.5> (x, w, r) }"
    model = model_of(text, w=np.ones((1, 16, 3), np.float32), r=torch.randn(1, 16, 4).numpy() / 9)
    agree(model, torch.rand(6, 2, 3) + 1, verify=False)


def test_the_sign_of_nan_is_nan():
    fast = trtcore.compile(model_of("(float[4] x) => (float[4] y) { y = Sign (x) }"), fallback=False)
    got = fast(*on_device((torch.tensor([torch.nan, -2, 0, torch.inf]),)))
    assert got[0].isnan() and got[1:].tolist() == [-1, 0, 1]


def test_an_index_that_onnx_runtime_draws_is_new_in_each_call():
    text = "(float[64] x) => (float y) { i = Multinomial <dtype = 7> (p)  j = Reshape (i, none)  y = Gather (x, j) }"
    fast = trtcore.compile(model_of(text, p=np.zeros((1, 64), np.float32), none=np.zeros(0, np.int64)))
    assert len({float(fast(*on_device((torch.arange(64.0),)))) for _ in range(9)}) > 1


@pytest.mark.parametrize("last", [-1, 3])
def test_a_size_from_data_that_a_reshape_cannot_take_is_named(last):
    text = """(float[2, 3] x, int64[1] rows) => (float[?, ?] y) {
        shape = Concat <axis = 0> (rows, last)  [fold] y = Reshape (x, shape)
    }"""
    fast = agree(model_of(text, last=[last]), torch.randn(2, 3), torch.tensor([2]), whole=last > 0)
    with pytest.raises(trtcore.InputError, match="Reshape in 'fold'"):
        fast(*on_device((torch.randn(2, 3), torch.tensor([0]))))


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"])
def test_global_pooling_with_no_spatial_axis_keeps_rows_and_channels_apart(op):
    """ONNX Runtime refuses this rank, so nothing verifies it."""
    x = torch.arange(6.0).view(2, 3) - 2
    fast = trtcore.compile(model_of(f"(float[2, 3] x) => (float[2, 3] y) {{ y = {op} (x) }}"), verify=False)
    torch.testing.assert_close(fast(*on_device((x,))).cpu(), x.abs() if op == "GlobalLpPool" else x)
