"""The operators of the domain com.microsoft, which ONNX Runtime's optimiser and quantiser write."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import randn, tensor

import trtcore
from onnx_support import agree, model_of, same, weights
from support import assert_close, on_device


def fused(text, **constants):
    model = model_of(text.replace("MS.", "com.microsoft."), **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


FUSED = {
    "encoder": """a = MS.Attention <num_heads = 2> (x, qkv, thrice, seen)
        n, , , total = MS.SkipLayerNormalization (a, x, gain, row, row)  g = MS.BiasGelu (n, row)
        q = MS.QuickGelu (g)  y = MS.SkipSimplifiedLayerNormalization <epsilon = 1e-5> (q, total, gain)""",
    "decoder": """a = MS.Attention <num_heads = 2, unidirectional = 1> (x, qkv, thrice)
        m = MS.MultiHeadAttention <num_heads = 2> (a, x, x, thrice, seen)  f = MS.FastGelu (m)
        y = MS.FusedMatMul <alpha = 0.5, transB = 1> (f, square)""",
    "rotary": """r = MS.RotaryEmbedding <interleaved = 1> (x, zero, cosines, sines)
        y = MS.RotaryEmbedding (r, zero, cosines, sines)""",
    "quantised": """a = MS.MatMulNBits <K = 16, N = 16, bits = 4, block_size = 16> (x, packed, gain, nibbles)
        y = MS.DynamicQuantizeMatMul (a, bytes, gain, , row)""",
}


@pytest.mark.parametrize("name", FUSED)
def test_onnx_runtimes_fused_operators(name):
    constants = weights(qkv=(16, 48), thrice=48, gain=16, row=16, square=(16, 16), cosines=(9, 4), sines=(9, 4))
    for key, shape in {"packed": (16, 1, 8), "nibbles": (16,), "bytes": (16, 16)}.items():
        constants[key] = torch.randint(128, shape).byte().numpy()
    used = {key: value for key, value in (constants | {"zero": [0]}).items() if key in FUSED[name]}
    model = fused(f"(float[2, t, 16] x, int32[2, t] seen) => (float[2, t, 16] y) {{ {FUSED[name]} }}", **used)
    agree(model, randn(2, 5, 16), (torch.arange(5) < tensor([[5], [2]])).int(), dims={"t": (5, 5, 6)})


def test_grouped_attention_with_a_past():
    model = fused(
        """(float[1, n, 64] q, float[1, n, 32] k, float[1, 2, p, 16] past)
            => (float[1, n, 64] y, float[1, 2, ?, 16] keys, float[1, 2, ?, 16] values) {
            new = Shape <start = 1, end = 2> (q)  old = Shape <start = 2, end = 3> (past)  all = Add (new, old)
            total = Cast <to = 6> (all)  last = Sub (total, one)
            y, keys, values = MS.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (q, k, k, past, past, last, total, cosines, sines)
        }""",
        one=np.int32(1),
        **weights(cosines=(16, 8), sines=(16, 8)),
    )
    fast = trtcore.compile(model, dims={"n": (1, 1, 4), "p": (0, 3, 8)}, fallback=False)
    for new, old in ((4, 0), (1, 4), (1, 8)):
        same(fast, model, randn(1, new, 64), randn(1, new, 32), randn(1, 2, old, 16))


def side_by_side(inputs, result, nodes, **constants):
    """A model with an output of the type `result` for each node."""
    outputs = ", ".join(f"{result} y{at}" for at in range(len(nodes)))
    body = " ".join(f"y{at} = MS.{node}" for at, node in enumerate(nodes))
    return fused(f"({inputs}) => ({outputs}) {{ {body} }}", **constants)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_fused_convolutions(rank):
    forms = [
        f'<activation = "Relu", pads = {[1] * 2 * rank}> (x, w, b, x)',
        '<activation = "Tanh", auto_pad = "SAME_UPPER"> (x, w, , x)',
        f'<activation = "Sigmoid", auto_pad = "NOTSET", kernel_shape = {[3] * rank}, dilations = {[2] * rank}> (x, w)',
        '<activation = "LeakyRelu", activation_params = [0.3], group = 4> (x, depthwise, b)',
        f'<activation = "HardSigmoid", activation_params = [0.3, 0.4], strides = {[2] * rank}> (x, w, b)',
        f'<activation = "Clip", activation_params = [-0.2, 0.6], pads = {[0] * rank + [1] * rank}> (x, w, b)',
        '<activation = "Clip", activation_params = [0.0, 3.4028234e38]> (x, w, b)',
    ]
    constants = weights(w=(4, 4, *[3] * rank), depthwise=(4, 1, *[3] * rank), b=4)
    nodes = [f"FusedConv {each}" for each in forms]
    model = side_by_side(f"float[n, 4{', 6' * rank}] x", f"float[n, 4{', ?' * rank}]", nodes, **constants)
    agree(model, randn(2, 4, *[6] * rank), dims={"n": (1, 2, 3)})


def test_fused_products():
    forms = [
        *(f'<activation = "{each}"> (x, w)' for each in ("Tanh", "Sigmoid", "Softplus", "Softsign")),
        *(f'<activation = "{x}", activation_alpha = 0.3> (x, w, b)' for x in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        '<activation = "Relu", transB = 1, beta = 2.0> (x, w, b)',
        '<activation = "Selu", activation_alpha = 1.2, activation_gamma = 0.7, transA = 1> (x, x, w)',
        '<activation = "HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4, alpha = 0.5> (x, w, x)',
    ]
    nodes = [f"FusedGemm {each}" for each in forms]
    model = side_by_side("float[n, 4] x", "float[?, 4]", nodes, **weights(w=(4, 4), b=4))
    agree(model, randn(3, 4), dims={"n": (1, 3, 5)})


def test_a_fused_activation_with_no_translation_is_named():
    node = 'FusedGemm <activation = "ScaledTanh", activation_alpha = 1.2, activation_beta = 0.7> (x, x)'
    fast = agree(side_by_side("float[4, 4] x", "float[4, 4]", [node]), randn(4, 4), whole=False)
    assert "no translation of ScaledTanh" in fast.report.fallbacks[0].reason


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("op, scales", [("QLinearAdd", (0.02, 0.04, 0.04)), ("QLinearMul", (0.02, 1 / 32, 0.02))])
def test_quantised_arithmetic_on_every_pair_of_bytes(op, scales, dtype):
    """The scales make many ties, and an odd zero point changes which neighbour of a tie is even."""
    operands = ["a, p, odd, b, q, even, r, odd", "a, p, even, b, q, odd, r", "odd, q, even, a, p, odd, r, even"]
    constants = dict(zip("pqr", np.float32(scales), strict=True))
    constants |= {"odd": np.array(101, dtype), "even": np.array(6, dtype)}
    nodes = [f"{op} ({each})" for each in operands]
    model = side_by_side(f"{dtype}[256, 1] a, {dtype}[256] b", f"{dtype}[256, ?]", nodes, **constants)
    every = torch.arange(256).to(getattr(torch, dtype))
    agree(model, every[:, None], every)


# ONNX Runtime has the operators below only on GPUs, so they are compared with their formulas.


def follows(formula, model, dims, *calls):
    """The formula takes the inputs and then the weights, in float32."""
    fast = trtcore.compile(model, dims=dims, fallback=False)
    constants = [tensor(numpy_helper.to_array(each)).float() for each in model.graph.initializer]
    for x in calls:
        want = {f"y{at}": y.to(x.dtype) for at, y in enumerate(formula(x.float(), *constants))}
        assert_close(fast(*on_device((x,))), want)


HALF_AND_SINGLE = pytest.mark.parametrize("kind, dtype", [("float", torch.float32), ("float16", torch.float16)])


def test_convolutions_with_channels_last():
    def formula(x, w, grouped, b):
        x, w, grouped = (each.permute(0, 3, 1, 2) for each in (x, w, grouped))
        planes = F.conv2d(x, w, b, padding=(1, 0)), F.conv2d(F.pad(x, (0, 1, 0, 2)), grouped, None, 2, 0, (1, 2), 2)
        return [each.permute(0, 2, 3, 1) for each in planes]

    nodes = [
        "NhwcConv <kernel_shape = [3, 2], pads = [1, 0, 1, 0]> (x, w, b)",
        "NhwcConv <group = 2, strides = [2, 2], dilations = [1, 2], pads = [0, 0, 2, 1]> (x, grouped)",
    ]
    constants = weights(w=(6, 3, 2, 4), grouped=(6, 3, 3, 2), b=6)
    model = side_by_side("float[2, h, 7, 4] x", "float[2, ?, ?, 6]", nodes, **constants)
    follows(formula, model, {"h": (3, 5, 8)}, randn(2, 5, 7, 4), randn(2, 8, 7, 4))


@HALF_AND_SINGLE
def test_group_norms_in_both_layouts(kind, dtype):
    """The weights are float32 in a float16 model too."""

    def formula(x, gain, shift):
        def last(groups, epsilon):
            return F.group_norm(x.permute(0, 3, 1, 2), groups, gain, shift, epsilon).permute(0, 2, 3, 1)

        return last(2, 1e-5), F.silu(last(4, 0.1)), F.silu(F.group_norm(x, 2, gain, shift))

    forms = ["groups = 2, activation = 0", "groups = 4, activation = 1, epsilon = 0.1"]
    nodes = [f"GroupNorm <{x}> (x, gain, shift)" for x in (*forms, "groups = 2, activation = 1, channels_last = 0")]
    model = side_by_side(f"{kind}[2, 8, w, 8] x", f"{kind}[2, 8, w, 8]", nodes, **weights(gain=8, shift=8))
    follows(formula, model, {"w": (1, 3, 5)}, *(randn(2, 8, width, 8, dtype=dtype) for width in (1, 5)))


@HALF_AND_SINGLE
def test_biases_with_a_gate_and_with_a_skip(kind, dtype):
    def formula(x, w, b):
        y = x @ w + b
        return y[..., :4] * F.gelu(y[..., 4:]), y + x

    text = f"""({kind}[2, t, 8] x) => ({kind}[2, t, 4] y0, {kind}[2, t, 8] y1) {{
        product = MatMul (x, w)  y0 = MS.BiasSplitGelu (product, b)  y1 = MS.BiasAdd (product, b, x)
    }}"""
    model = fused(text, **{name: tensor(x).to(dtype).numpy() for name, x in weights(w=(8, 8), b=8).items()})
    follows(formula, model, {"t": (1, 3, 5)}, *(randn(2, length, 8, dtype=dtype) for length in (1, 5)))
