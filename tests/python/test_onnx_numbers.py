"""ONNX models keep their numbers: float64 and int64 stay exact, halves sum in float32, and bad values are errors."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import randn, tensor

import trtcore
from onnx_support import agree, in_runtime, model_of, same
from support import DEVICE, relative_error
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan


def plans(fast):
    return [Plan.unpack(plan) for program in fast._contents.programs for plan, _ in program.engines()]


def identical(fast, model, *inputs):
    got, want = fast(*(each.to(DEVICE) for each in inputs)), in_runtime(model, *inputs)
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False, equal_nan=True)


NEEDED_DOUBLES = {
    "cancelling": ("float", "float", "e = Mul (d, d) f = Mul (d, k) g = Sub (e, f)", tensor([4097.5, 4098.25])),
    "beyond float32": ("int64", "float", "g = Div (d, k)", tensor([(1 << 40) + 12345, 3])),
    "beyond int64": ("int64", "float", "g = Mul (d, d)", tensor([1 << 40, 3])),
    "beyond float64": ("int64", "int64", "g = Add (d, k)", tensor([(1 << 60) + 1, 3])),
}


@pytest.mark.parametrize("name", NEEDED_DOUBLES)
def test_float64_that_matters_is_kept(name):
    given, result, body, x = NEEDED_DOUBLES[name]
    to = onnx.TensorProto.DataType.Value(result.upper())
    text = f"({given}[2] x) => ({result}[2] y) {{ d = Cast <to = 11> (x) {body} y = Cast <to = {to}> (g) }}"
    model = model_of(text, k=4097.0)
    fast = trtcore.compile(model, torch.ones_like(x), cache=False)
    identical(fast, model, x)
    assert "float64" in fast.report.fallbacks[0].reason


def test_float64_that_changes_nothing_leaves_the_model_whole():
    model = model_of(
        """(int64[4] ids, bool[4] seen, float[4] x, uint8[4] pixels) =>
            (int64[4] clamped, int64[4] places, bool[4] above, float[4] tone) {
            a = Cast <to = 11> (ids)  b = Clip (a, low, high)  clamped = Cast <to = 7> (b)
            c = Cast <to = 11> (seen)  d = CumSum (c, first)  e = Mul (d, high)  places = Cast <to = 7> (e)
            f = Cast <to = 11> (x)  g = Floor (f)  h = Max (g, half)  above = Greater (h, f)
            i = Cast <to = 11> (pixels)  j = Div (i, high)  k = Sub (j, tenth)  tone = Cast <to = 1> (k)
        }""",
        **{"low": -3.0, "high": 255.0, "half": 0.5, "tenth": 0.1, "first": 0},
    )
    inputs = tensor([1 << 60, -9, 7, 0]), tensor([1, 0, 1, 1]).bool(), randn(4), tensor([0, 25, 26, 255]).byte()
    identical(agree(model, *inputs), model, *inputs)


def test_sizes_in_float64_stay_in_the_engine_and_round_alike():
    model = model_of(
        """(float[n] x) => (float[?] y) {
            twice = Concat <axis = 0> (x, x)  shape = Shape (twice)  size = Cast <to = 11> (shape)
            part = Mul (size, share)  whole = Floor (part)  more = Add (whole, one)  end = Cast <to = 7> (more)
            root = Sqrt (size)  inverse = Div (one, root)  gain = Cast <to = 1> (inverse)
            cut = Slice (twice, zero, end)  y = Mul (cut, gain)
        }""",
        **{"share": 0.29, "one": 1.0, "zero": [0]},
    )
    fast = trtcore.compile(model, dims={"n": (1, 20, 300)}, fallback=False, cache=False)
    for size in (1, 49, 50, 51, 100, 150, 200, 250, 300):
        identical(fast, model, randn(size))


def test_quotients_of_sizes_in_float64_stay_in_the_engine():
    model = model_of(
        """(float[h, w] x) => (float[?, ?] y, int64[1] tiles) {
            shape = Shape (x)  sizes = Cast <to = 11> (shape)  scaled = Mul (shares, sizes)
            ends = Cast <to = 7> (scaled)  y = Slice (x, starts, ends)
            h = Gather (sizes, zero)  w = Gather (sizes, one)  q = Div (h, w)  up = Ceil (q)  tiles = Cast <to = 7> (up)
        }""",
        **{"shares": [0.5, 0.75], "starts": [0, 0], "zero": [0], "one": [1]},
    )
    fast = trtcore.compile(model, dims={"h": (2, 8, 50), "w": (2, 8, 50)}, fallback=False, cache=False)
    for shape in ((49, 7), (50, 7), (3, 43)):
        identical(fast, model, randn(shape))


def test_large_integers_pass_through_no_float():
    results = [
        f"{name} (x)" for name in ("Abs", "Neg", "Sign", "ReduceSum", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin")
    ]
    results += [
        "Max (x, z)",
        "Min (x, z)",
        "Sub (x, z)",
        "Div (x, k)",
        "Mod (x, k)",
        "Clip (x, k, top)",
        "Pow (k, three)",
    ]
    results += ["CumSum (x, zero)", "Pad (x, ones, top)", "MatMul (x, small)", "Range (top, beyond, three)"]
    outputs = ", ".join(
        f"int64[{'?' * (not each.startswith(('Pow', 'MatMul')))}] y{at}" for at, each in enumerate(results)
    )
    body = " ".join(f"y{at} = {each}" for at, each in enumerate(results))
    large = 1 << 40
    constants = {"top": large + 2, "beyond": large + 9, "zero": 0, "three": 3, "ones": [1, 1], "small": [1, -1, 2, 1]}
    model = model_of(
        f"(int64[4] x, int64[4] z, int64 k) => ({outputs}) {{ {body} }}".replace("int64[]", "int64"), **constants
    )
    x = large + tensor([1, 3, 0, 2])
    identical(
        trtcore.compile(model, (x, x.flip(0), tensor(100_003)), cache=False), model, x, x.flip(0), tensor(100_003)
    )


def test_roots_of_integers_and_remainders_of_floats_are_exact():
    model = model_of("(int64[2] x) => (int64[2] y) { y = Pow (x, half) }", half=np.float32(0.5))
    identical(trtcore.compile(model, cache=False), model, tensor([(1 << 50) - 1, 99_999_999**2]))
    model = model_of("(float[8] a, float[8] b) => (float[8] y) { y = Mod <fmod = 1> (a, b) }")
    a, b = tensor([1.7e12, -1000, 3e38, 5, 1, np.inf, 2, 0]), tensor([0.7, 0.7, 1e-30, -5, 0, 2, np.inf, 3])
    identical(agree(model, randn(8), randn(8)), model, a, b)


@pytest.mark.parametrize("halved", [True, False], ids=["half model", "precision"])
def test_half_products_sum_in_float32_and_keep_half_weights(halved):
    kind, dtype = ("float16", torch.half) if halved else ("float", torch.float)
    signs = torch.cat([torch.ones(1024, 256), -torch.ones(1024, 256)]).to(dtype)
    weights = {"u": signs.numpy(), "v": signs.t().numpy() / 2, "w": -signs.numpy(), "bias": signs[0].numpy()}
    model = model_of(
        f"""({kind}[64, 2048] x) => ({kind}[64, 256] a, {kind}[64, 256] b, {kind}[64, 256] c) {{
            a = MatMul (x, u)  b = Gemm <transB = 1> (x, v, bias)  c = Einsum <equation = "ik,kj->ij"> (x, w)
        }}""",
        **weights,
    )
    fast = trtcore.compile(model, randn(64, 2048).to(dtype), precision=None if halved else torch.half, cache=False)
    (plan,) = plans(fast)
    layers = deserialize_structure(bytes(plan.network)).layers
    assert [layer.dtype for layer in layers if layer.kind == "matmul"] == ["float32"] * 3
    assert len(plan.engine) < 1.25 * 3 * signs.numel() * 2
    x = (torch.rand(64, 2048) * 400).half().to(dtype)
    got, want = fast(x.to(DEVICE)), x.double() @ signs.double()
    assert max(map(relative_error, got.values(), (want, want / 2 + 1, -want))) < 1e-3


@pytest.mark.parametrize("rows", ["1", "n"])
def test_thin_half_products_with_terms_beyond_the_type(rows):
    model = model_of(
        f"""(float16[{rows}, 16] x, float16[16, 8] u) => (float16[?, 8] a, float16[?, 8] b, float16[?, 8] c) {{
            a = MatMul (x, u)  b = Gemm <transB = 1> (x, v)  c = Einsum <equation = "...k,kj->...j"> (x, w)
        }}""",
        v=np.full((8, 16), 400, np.float16),
        w=np.full((16, 8), 400, np.float16),
    )
    options = {"dims": {"n": (1, 1, 4)}, "specialize": True} if rows == "n" else {}
    fast = trtcore.compile(model, verify=False, cache=False, **options)
    x = tensor([[300, -300, 1, 2] + [0] * 12]).half().to(DEVICE)
    assert all((each == 1200).all() for each in fast(x, x.new_full((16, 8), 400)).values())


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_half_recurrences_stay_in_the_engine(op, gates):
    model = model_of(
        f"""(float16[t, 2, 16] x, int32[2] lengths) => (float16[t, 2, 2, 16] y) {{
            y = {op} <hidden_size = 16, direction = "bidirectional"> (x, w, r, , lengths)
        }}""",
        **{name: (randn(2, 16 * gates, 16) / 4).half().numpy() for name in "wr"},
    )
    agree(model, randn(5, 2, 16).half(), tensor([5, 3]).int(), dims={"t": (5, 5, 9)})


def test_a_half_product_that_overflows_until_it_is_scaled():
    model = model_of("(float16[8, 64] x) => (float16[8, 8] y) { y = Gemm <transB = 1, alpha = 0.015625> (x, x) }")
    agree(model, torch.full((8, 64), 60).half())


@pytest.mark.parametrize("halved", [True, False], ids=["half model", "precision"])
def test_only_the_convolution_near_overflow_is_widened(halved):
    kind, dtype = ("float16", torch.half) if halved else ("float", torch.float)
    signs = torch.cat([torch.ones(8, 64, 3, 3), -torch.ones(8, 64, 3, 3)], 1).to(dtype)
    model = model_of(
        f"""({kind}[1, 128, 6, 6] x) => ({kind}[1, 8, 4, 4] a, {kind}[1, 8, 4, 4] b) {{
            [loud] a = Conv (x, u)  [quiet] b = Conv (x, v)
        }}""",
        u=signs.numpy(),
        v=(signs / 1024).numpy(),
    )
    x = (torch.rand(1, 128, 6, 6) * 20 + 150).half().to(dtype)
    fast = trtcore.compile(model, x, precision=None if halved else torch.half, cache=False, verify=False)
    assert [each.module for each in fast.report.pins] == ["loud"]
    assert relative_error(fast(x.to(DEVICE))["a"], torch.conv2d(x.double(), signs.double())) < 1e-3


@pytest.mark.parametrize("halved", [True, False], ids=["half model", "precision"])
def test_a_deconvolution_near_overflow_is_widened(halved):
    kind, dtype = ("float16", torch.half) if halved else ("float", torch.float)
    signs = torch.cat([torch.ones(32, 8, 3, 3), -torch.ones(32, 8, 3, 3)]).to(dtype)
    text = f"({kind}[1, 64, 4, 4] x) => ({kind}[1, 8, 6, 6] y) {{ a = ConvTranspose (x, u)  y = Abs (a) }}"
    x = (torch.rand(1, 64, 4, 4) * 20 + 150).half().to(dtype)
    options = {"precision": None if halved else torch.half, "cache": False, "verify": False}
    fast = trtcore.compile(model_of(text, u=signs.numpy()), x, **options)
    assert relative_error(fast(x.to(DEVICE)), torch.conv_transpose2d(x.double(), signs.double()).abs()) < 1e-3


@pytest.mark.parametrize(
    "mask",
    [
        "m = Where (hide, lowest, s)",
        "f = Cast <to = 1> (hide)  g = Mul (f, lowest)  m = Add (s, g)",
        "n = Shape (s)  f = ConstantOfShape <value = float[1] {-3.4e38}> (n)  g = Where (hide, f, s)  m = Add (g, s)",
    ],
)
def test_a_mask_beyond_float16_that_the_example_does_not_use(mask):
    model = model_of(
        f"""(float[b, 8] x, bool[b, 8] hide) => (float[b, 8] y) {{
            s = MatMul (x, w)  {mask}  p = Softmax (m)  [last] y = MatMul (p, w)
        }}""",
        w=randn(8, 8).numpy() / 2,
        lowest=np.finfo(np.float32).min,
    )
    x, hide = randn(2, 8), tensor([[True] * 8, [False, True] * 4])
    fast = trtcore.compile(model, (x, hide & False), dims={"b": (1, 2, 3)}, precision=torch.half, cache=False)
    assert relative_error(fast(x.to(DEVICE), hide.to(DEVICE)), in_runtime(model, x, hide)) < 1e-2
    assert [each.dtype for each in fast.report.operations if each.module == "last"] == ["float16"]


@pytest.mark.parametrize("split", [(), "Reshape"])
def test_a_model_need_not_take_every_size_nor_the_ends_of_its_range(split):
    model = model_of(
        "(float[n] x) => (float[?, 4] y) { rows = Reshape (x, shape)  y = MatMul (rows, w) }",
        shape=[-1, 4],
        w=randn(4, 4).numpy(),
    )
    with pytest.warns(UserWarning, match="refuses"):
        fast = trtcore.compile(model, dims={"n": (3, 16, 34)}, precision=torch.half, run_in_torch=split, cache=False)
    for x in (randn(4), randn(32)):
        with pytest.raises(trtcore.InputError):
            fast(randn(13, device=DEVICE))
        assert relative_error(fast(x.to(DEVICE)), in_runtime(model, x)) < 1e-2


IN_BRANCH = """If (go) <then_branch = a () => (float[2] p) { [bad] p = Gather (x, i) },
                       else_branch = b () => (float[2] q) { q = Cast <to = 1> (i) }>"""
IN_LOOP = """Loop (two, go) <body = step (int64 at, bool on) => (bool more, float each) {
                 more = Identity (on)  place = Gather (i, at)  [bad] each = Gather (x, place) }>"""
# What computes `y` from three floats `x` and two integers `i`, and a value of `i` that is refused.
REFUSED = {
    "Gather": ("[bad] y = Gather (x, i)", [3, 1]),
    "GatherElements": ("[bad] y = GatherElements (x, i)", [1, -4]),
    "GatherND": ("j = Unsqueeze (i, last)  [bad] y = GatherND (x, j)", [1, 1 << 32]),
    "ScatterElements": ('u = Cast <to = 1> (i)  [bad] y = ScatterElements <reduction = "add"> (x, i, u)', [3, 1]),
    "ScatterND": ("u = Cast <to = 1> (i)  j = Unsqueeze (i, last)  [bad] y = ScatterND (x, j, u)", [-4, 1]),
    "Div": ("[bad] q = Div (two, i)  y = Cast <to = 1> (q)", [0, 1]),
    "Mod": ("[bad] q = Mod (two, i)  y = Cast <to = 1> (q)", [1, 0]),
    "branch": (f"s = ReduceSum <keepdims = 0> (i)  go = Less (s, many)  y = {IN_BRANCH}", [3, 1]),
    "loop": (f"go = Less (two, many)  y = {IN_LOOP}", [3, 1]),
    "before the host": (
        "[bad] g = Gather (x, i)  n = NonZero (g)  f = Cast <to = 1> (n)  y = Reshape (f, last)",
        [3, 1],
    ),
    "on the host": ("u = Unique (x)  v = Cast <to = 1> (i)  [bad] y = ScatterElements (u, i, v)", [3, 1]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_value_that_onnx_runtime_refuses_is_an_error_of_that_call(name):
    body, bad = REFUSED[name]
    model = model_of(f"(float[n] x, int64[2] i) => (float[?] y) {{ {body} }}", two=2, many=99, last=[-1])
    x, good = tensor([1.0, 2, 3]), tensor([-1, 1])
    fast = trtcore.compile(model, (x, good), dims={"n": (3, 3, 3 if "host" in name else 5)}, cache=False)
    assert bool(fast.report.fallbacks) == ("host" in name)
    for _ in range(3):
        with pytest.raises(trtcore.InputError, match="in 'bad': an in"):
            fast(x.to(DEVICE), tensor(bad, device=DEVICE))
        same(fast, model, x, good)


def test_indices_that_are_known_to_be_in_range_are_not_checked():
    model = model_of(
        """(float[n, 2] x) => (float[n, 2] y) {
            shape = Shape (x)  n = Gather (shape, zero)  places = Range (zero, n, one)  rows = Gather (table, places)
            first = Gather (x, zero)  y = Add (rows, first)
        }""",
        **{"zero": 0, "one": 1, "table": randn(8, 2).numpy()},
    )
    fast = trtcore.compile(model, dims={"n": (1, 4, 8)}, cache=False)
    assert not fast._contents.programs[0].signature.checks
    with pytest.warns(UserWarning, match="refuses"):
        fast = trtcore.compile(model, dims={"n": (1, 4, 12)}, cache=False)
    same(fast, model, randn(8, 2))
    with pytest.raises(trtcore.InputError, match="8"):
        fast(randn(9, 2, device=DEVICE))


def test_neither_the_proto_nor_the_warning_filters_change(monkeypatch):
    model = model_of(
        "(float16[4] x, int64[2] i) => (int64[1, ?] y) { g = Gather (x, i)  p = MatMul (g, w)  y = NonZero (p) }",
        w=np.ones((2, 2), np.float16),
    )
    before = model.SerializeToString()
    fast = trtcore.compile(model, cache=False)
    assert model.SerializeToString() == before
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        patch.delattr(warnings, "simplefilter")
        assert fast(torch.ones(4, device=DEVICE).half(), tensor([0, 1], device=DEVICE)).tolist() == [[0, 1]]
