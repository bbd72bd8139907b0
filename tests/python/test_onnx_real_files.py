"""What real ONNX files hold: exported layers, branches, loops, and inputs of other kinds."""

import copy
import io
import pickle

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import trtcore
from onnx_support import agree, detector, in_runtime, model_of, same, weights
from support import DEVICE, assert_close, on_device
from trtcore._frontends.pytorch.capture import coverage
from trtcore._runtime import onnx_operators


def operators_of(fast):
    (capture,) = fast._contents.rebuilder.recipe.captures
    return [str(node.target).split(".")[1] for node in capture.module.graph.nodes if "aten" in str(node.target)]


class Block(nn.Module):
    def __init__(self, spelled_out):
        super().__init__()
        self.spelled_out = spelled_out
        self.norm, self.groups, self.qkv = nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.Linear(8, 24)
        for each in self.parameters():
            nn.init.normal_(each)

    def forward(self, x, hidden):
        x = F.silu(self.groups(x.transpose(1, 2))).transpose(1, 2)
        q, k, v = (each.unflatten(2, (2, 4)).transpose(1, 2) for each in self.qkv(self.norm(x)).split(8, 2))
        if not self.spelled_out:
            return F.scaled_dot_product_attention(q, k, v, ~hidden[:, None, None])
        return (q @ k.transpose(2, 3) / 2).masked_fill(hidden[:, None, None], -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("spelled_out", [False, True])
def test_exported_layers_are_recognised(spelled_out):
    file, inputs = io.BytesIO(), (randn(2, 5, 8), torch.arange(5) >= tensor([[5], [3]]))
    axes = {name: {0: "batch"} for name in "xh"}
    options = {"input_names": ["x", "h"], "dynamic_axes": axes, "opset_version": 14, "dynamo": False}
    torch.onnx.export(Block(spelled_out).eval(), inputs, file, **options)
    model = onnx.load_from_string(file.getvalue())
    fast = agree(model, *inputs, dims={"batch": (1, 2, 3)})
    layers = {"linear", "native_group_norm", "native_layer_norm", "scaled_dot_product_attention", "silu"}
    assert layers <= {*operators_of(fast)} and not {"matmul", "mean", "add", "mul"} & {*operators_of(fast)}
    assert fast.report.not_batchable is None and fast.report.padding[0].buckets
    # A row that sees no key is what the model makes it: NaN, or zeros.
    blind = inputs[0], tensor([[False], [True]]).expand(2, 5).contiguous()
    got, want = fast(*on_device(blind)).cpu(), in_runtime(model, *blind)
    torch.testing.assert_close(got, want, equal_nan=True, atol=1e-2, rtol=1e-2)


def test_weights_are_updated_by_the_names_of_initializers():
    text = "(float[n, 4] x) => (float[?, 1] y) { a = MatMul (x, w)  b = Add (a, bias)  y = Reshape (b, shape) }"
    fast = trtcore.compile(model_of(text, shape=[-1, 1], **weights(w=(4, 1), bias=1)), dims={"n": (1, 2, 4)})
    new = weights(w=(4, 1), bias=1)
    fast.update_weights(fast.state_dict() | {name: tensor(value) for name, value in new.items()})
    same(fast, model_of(text, shape=[-1, 1], **new), randn(3, 4))
    with pytest.raises(trtcore.InputError, match="'shape' cannot take effect"):
        fast.update_weights({"shape": tensor([1, -1])})


def branches(then, otherwise, inputs="float[n] x, int64[2] i, bool go", **constants):
    arms = (f"{side}_branch = {side} () => (float[?] {side}_y) {{ {body.replace('RESULT', f'{side}_y')} }}"
            for side, body in (("then", then), ("else", otherwise)))  # fmt: skip
    return model_of(f"({inputs}) => (float[?] y) {{ y = If (go) <{', '.join(arms)}> }}", **constants)


def test_a_branch_that_is_not_taken_refuses_nothing():
    model = branches("RESULT = Gather (x, i)", "q = Div (two, i)  RESULT = Cast <to = 1> (q)", two=2)
    fast = agree(model, randn(3), tensor([1, 2]), tensor(True))
    same(fast, model, randn(3), tensor([0, 1]), tensor(True))
    same(fast, model, randn(3), tensor([9, -7]), tensor(False))
    with pytest.raises(trtcore.InputError, match="out of range"):
        fast(*on_device((randn(3), tensor([9, -7]), tensor(True))))


@pytest.mark.parametrize("is_input", [True, False], ids=["chosen by the host", "selected"])
def test_branches_whose_results_have_different_sizes(is_input, tmp_path):
    def make(**constants):
        model = branches(
            "a = Add (x, b)  RESULT = Concat <axis = 0> (a, x)", "RESULT = Neg (x)", "float[n] x, bool go", **constants
        )
        if not is_input:
            model.graph.node.insert(0, onnx.helper.make_node("Not", ["stay"], ["go"]))
            model.graph.input[1].name = "stay"
        return model

    fast = trtcore.compile(make(**weights(b=1)), dims={"n": (0, 3, 6)})
    assert (len(fast.report.engines), not fast.report.fallbacks) == (1 + is_input, is_input)
    assert len(trtcore.explain(make(**weights(b=1)), dims={"n": (0, 3, 6)}).engines) == len(fast._contents.engines())
    fast.update_weights({"b": tensor((new := weights(b=1))["b"])})
    trtcore.save(fast, tmp_path / "m.trtcore")
    others = torch.jit.script(fast), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)
    for module in (fast, trtcore.load(tmp_path / "m.trtcore"), *others):
        for size, go in ((3, True), (6, False), (0, True), (1, False)):
            same(module, make(**new), randn(size), tensor(go))


def test_branches_that_each_take_their_own_sizes():
    model = branches(
        "RESULT = MatMul (x, u)", "RESULT = MatMul (x, v)", "float[n] x, bool go", **weights(u=(4, 2), v=(6, 2))
    )
    with pytest.warns(UserWarning, match="every size"):
        fast = trtcore.compile(model, (randn(4), tensor(True)), dims={"n": (4, 4, 6)}, fallback=False)
    same(fast, model, randn(4), tensor(True))
    same(fast, model, randn(6), tensor(False))
    with pytest.raises(trtcore.InputError, match="branch"):
        fast(*on_device((randn(6), tensor(True))))


def summing(stop="on = Identity (go)", row="row = Gather (x, i)"):
    return model_of(
        f"""(float[t, 4] x) => (float[4] total, float[?, 4] sums) {{
            shape = Shape (x)  count = Gather (shape, zero)
            total, sums = Loop (count, yes, start) <body = step (int64 i, bool go, float[4] a)
                                                    => (bool on, float[4] b, float[4] c) {{
                {row}  turned = MatMul (a, w)  b = Add (turned, row)  c = Tanh (b)  {stop}
            }}>
        }}""",
        **{"zero": 0, "yes": True, "limit": np.float32(1)},
        **weights(w=(4, 4), start=4),
    )


@pytest.mark.parametrize("longest", [5, 200], ids=["written out", "read by the parser"])
def test_a_loop_over_a_range_is_one_engine(longest, tmp_path):
    fast = trtcore.compile(model := summing(), dims={"t": (1, 3, longest)}, fallback=False)
    trtcore.save_engine(fast, tmp_path / "m.engine")
    for length in (1, 4, longest):
        same(fast, model, randn(length, 4))


@pytest.mark.parametrize("longest", [5, 200], ids=["written out", "in ONNX Runtime"])
def test_a_loop_that_data_ends(longest, tmp_path):
    model = summing("top = ReduceMax <keepdims = 0> (row)  on = Less (top, limit)")
    fast = trtcore.compile(model, dims={"t": (1, 3, longest)})
    assert any("ONNX Runtime" in each.reason for each in fast.report.fallbacks) == (longest > 128)
    trtcore.save(fast, tmp_path / "m.trtcore")
    for module in (fast, trtcore.load(tmp_path / "m.trtcore"), torch.jit.script(fast)):
        for last in (0, 2, 9):
            same(module, model, torch.rand(5, 4) + (torch.arange(5) == last)[:, None])


def test_strings_stay_inside_onnx_runtime():
    model = model_of("(int64[n] x) => (float[n] y) { a = Neg (x)  s = Cast <to = 8> (a)  y = Cast <to = 1> (s) }")
    fast, x = trtcore.compile(model, dims={"n": (1, 2, 5)}), tensor([3, -4, 5])
    same(fast, model, x)
    same(torch.export.export(fast, (x.to(DEVICE),)).module(), model, x)


def test_an_engine_knows_its_results_by_the_models_names():
    model = model_of(
        "(float[2] x) => (float[2] a, float[2] b, float[2] c) { a = Neg (x)  b = Identity (a)  c = Identity (x) }"
    )
    (program,) = agree(model, randn(2))._contents.programs
    assert sorted(each.name for each in program.signature.outputs) == ["a", "b", "c"]


def test_an_optional_input_and_one_with_a_default_are_arguments_if_the_example_has_them():
    text = """(float[3] x, optional(float[3]) extra, float[3] gain) => (float[3] y) {
        given = OptionalHasElement (extra)  scaled = Mul (x, gain)
        y = If (given) <then_branch = a () => (float[3] p) { e = OptionalGetElement (extra)  p = Add (scaled, e) },
                        else_branch = b () => (float[3] q) { q = Identity (scaled) }>
    }"""
    model, (x, extra, gain) = model_of(text, gain=np.float32([2, 2, 2])), on_device(tuple(randn(3, 3)))
    assert_close(trtcore.compile(model)(x), x * 2)
    assert_close(trtcore.compile(model, (x, extra))(x, extra), x * 2 + extra)
    assert_close(trtcore.compile(model, kwargs={"x": x, "gain": x})(x, gain), x * gain)


@pytest.mark.parametrize(
    ("op", "gates", "form"), [("LSTM", 4, ""), ("GRU", 3, ", linear_before_reset = 1"), ("GRU", 3, "")]
)
def test_recurrences_over_rows_of_different_lengths(op, gates, form):
    last = ("h", "c") if op == "LSTM" else ("h",)
    states = ", ".join(f"float[2, 3, 5] {name}" for name in last)
    text = f"""(float[t, 3, 4] x, int32[3] lengths) => (float[t, 2, 3, 5] y, {states}) {{
        y, {", ".join(last)} = {op} <hidden_size = 5, direction = "bidirectional"{form}> (x, w, r, b, lengths, first)
    }}"""
    model = model_of(text, **weights(w=(2, 5 * gates, 4), r=(2, 5 * gates, 5), b=(2, 10 * gates), first=(2, 3, 5)))
    fast = agree(model, randn(3, 3, 4), tensor([2, 1, 2]).int(), dims={"t": (2, 3, 4)})
    same(fast, model, randn(4, 3, 4), tensor([4, 0, 2]).int())


def test_a_sum_of_many_bytes_is_exact():
    model = model_of(
        "(uint8[2, 5000] x) => (int32[2, 3] y) { y = MatMulInteger (x, w) }",
        w=torch.randint(200, 256, (5000, 3)).byte().numpy(),
    )
    x = torch.randint(200, 256, (2, 5000)).byte()
    assert torch.equal(trtcore.compile(model, x, fallback=False)(x.to(DEVICE)).cpu(), in_runtime(model, x))


def test_suppression_in_several_blocks(monkeypatch):
    monkeypatch.setattr(onnx_operators, "_MOST_PAIRS", 1)
    text = """(float[2, 150, 4] boxes, float[2, 3, 150] scores) => (int64[?, 3] y) {
        y = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least)
    }"""
    for most in (7, 999):
        model = model_of(text, most=[most], overlap=np.float32([0.3]), least=np.float32([0.1]))
        agree(model, torch.rand(2, 150, 4), torch.rand(2, 3, 150), whole=False)
    assert "ONNX Runtime" not in str(trtcore.explain(detector()))


def test_the_plugin_for_suppression():
    model = model_of(
        """(float[1, 4, 4] boxes, float[1, 4, 2] scores)
            => (int32[1, 1] n, float[1, 5, 4] b, float[1, 5] s, int32[1, 5] c) {
            n, b, s, c = own.EfficientNMS_TRT <background_class = -1, box_coding = 0, iou_threshold = 0.5,
                score_threshold = 0.25, max_output_boxes = 5, score_activation = 0> (boxes, scores)
        }"""
    )
    model.graph.node[0].domain = model.opset_import[1].domain = "TRT"
    boxes = tensor([[[0, 0, 8, 8], [1, 0, 8, 8], [20, 20, 22, 22], [30, 30, 32, 32.0]]])
    scores = tensor([[[0.5, 0.625], [0.75, 0], [0, 0.25], [0.125, 0]]])
    got = trtcore.compile(model)(*on_device((boxes, scores)))
    kept = torch.cat([boxes[:, [1, 0, 2]], torch.zeros(1, 2, 4)], 1)
    want = tensor([[3]]).int(), kept, tensor([[0.75, 0.625, 0.25, 0, 0]]), tensor([[0, 1, 1, 0, 0]]).int()
    assert_close(got, dict(zip("nbsc", want, strict=True)))


@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
def test_regions_of_several_images(mode):
    model = model_of(
        f"""(float[2, 3, 6, 9] x, float[5, 4] regions, int64[5] images) => (float[5, 3, 2, 3] y) {{
            y = RoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2, spatial_scale = 0.5,
                          coordinate_transformation_mode = "{mode}"> (x, regions, images)
        }}"""
    )
    regions = tensor([[0, 0, 17, 11], [-9, -7, 5, 4], [10, 6, 30, 22], [3, 3, 3.5, 3.5], [2, 1, 9, 12]])
    agree(model, randn(2, 3, 6, 9), regions, tensor([0, 1, 0, 1, 1]))


def test_convolutions_after_a_length_that_depends_on_data_are_in_an_engine():
    model = model_of(
        """(float[1, 4, 1] x, int64[3] durations) => (float[1, 4, ?] y) {
            total = ReduceSum <keepdims = 0> (durations)  steps = Range (zero, total, one)  wave = Cast <to = 1> (steps)
            long = Mul (x, wave)  [vocoder] y = ConvTranspose <strides = [2]> (long, w)
        }""",
        **{"zero": 0, "one": 1},
        **weights(w=(4, 4, 3)),
    )
    fast = agree(model, randn(1, 4, 1), tensor([2, 3, 4]), whole=False)
    assert "vocoder" in [each.module for each in fast.report.operations]
    same(fast, model, randn(1, 4, 1), tensor([9, 1, 20]))


def test_sizes_that_are_captured_late_have_the_latest_weights(monkeypatch):
    monkeypatch.setattr(coverage, "_MOST_RECAPTURES", 0)
    text = (
        "(float[n, 2] x) => (float[?] y) { a = MatMul (x, w)  b = Squeeze (a)  y = ReduceSum <keepdims = 0> (b, last) }"
    )
    fast = trtcore.compile(model_of(text, last=[-1], **weights(w=(2, 2))), dims={"n": (1, 2, 4)})
    assert fast._contents.captures_late
    fast.update_weights({"w": tensor((new := weights(w=(2, 2)))["w"])})
    same(fast, model_of(text, last=[-1], **new), randn(1, 2))


def test_padding_that_is_computed_in_floats():
    model = model_of(
        """(float[1, 1, n] x) => (float[1, 1, ?] y) {
            size = Shape <start = 2> (x)  real = Cast <to = 1> (size)  half = Div (real, two)  steps = Ceil (half)
            span = Mul (steps, two)  needed = Cast <to = 7> (span)  lacking = Sub (needed, size)
            pads = Concat <axis = 0> (none, lacking)  even = Pad (x, pads)  y = Conv <strides = [2]> (even, w)
        }""",
        **{"two": np.float32(2), "none": [0] * 5},
        **weights(w=(1, 1, 2)),
    )
    fast = agree(model, randn(1, 1, 9), dims={"n": (4, 9, 500)})
    assert len(fast.report.engines) == 1
    for size in (4, 499, 500):
        same(fast, model, randn(1, 1, size))


def test_a_constant_that_is_transposed_and_then_reshaped():
    text = "(float[6] x) => (float[6] y) { t = Transpose (w)  flat = Reshape (t, all)  y = Add (x, flat) }"
    agree(model_of(text, all=[-1], **weights(w=(2, 3))), randn(6))
