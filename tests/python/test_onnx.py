import copy
import os
import pickle
import re

import huggingface_hub
import numpy as np
import onnx
import pytest
import torch
import transformers

import trtcore
from onnx_support import agree, detector, from_tensorflow, in_runtime, model_of, same
from support import DEVICE, assert_close, on_device, ranged, relative_error
from trtcore._frontends.onnx.operators.rules import RULES

PAIR = """(float[batch, 3] a, float[batch, width] b) => (float[batch, 3] twice, float[batch, ?] joined) {
    twice = Add (a, a)
    joined = Concat <axis = 1> (a, b)
}"""
DIMS = {"batch": (1, 2, 8), "width": (1, 4, 6)}


def linear():
    return model_of("(float[2, 64] x) => (float[2, 64] y) { y = MatMul (x, w) }", w=torch.randn(64, 64).numpy())


def test_a_model_from_tensorflow():
    model = from_tensorflow("unk__6")
    before = model.SerializeToString()
    fast = trtcore.compile(model, dims={"unk__6": (1, 2, 4)})
    for batch in (1, 3, 4):
        same(fast, model, torch.randn(batch, 5, 7, 3))
    x = torch.randn(1, 5, 7, 3, device=DEVICE)
    assert torch.equal(fast(**{"input:0": x}), fast(x))
    assert (len(fast.report.engines), fast.report.fallbacks) == (1, [])
    assert [each.op for each in fast.report.repairs] == ["Resize"]
    assert model.SerializeToString() == before


def test_inputs_bind_by_position_or_name_and_outputs_have_names():
    fast, a, b = trtcore.compile(model_of(PAIR), dims=DIMS), torch.randn(5, 3), torch.randn(5, 2)
    want = {"twice": a * 2, "joined": torch.cat([a, b], 1)}
    a, b = on_device((a, b))
    for got in (fast(a, b), fast(b=b, a=a), fast(a, b=b)):
        assert_close(got, want)
    for call, message in [
        ((a,), "'b' is missing"),
        ((a, b[:4]), "'b'"),
        ((a, b.double()), "float32"),
        ((a.repeat(2, 1), b), "8"),
    ]:
        with pytest.raises(trtcore.InputError, match=message):
            fast(*call)


def test_ranges_from_an_input_reach_the_other_inputs():
    fast = trtcore.compile(model_of(PAIR), kwargs={"b": ranged((1, 2), (2, 2), (6, 2))})
    same(fast, model_of(PAIR), torch.randn(6, 3), torch.randn(6, 2))


@pytest.mark.parametrize("text", [PAIR, "(float[?, 3] x) => (float[?, 3] y) { y = Relu (x) }"])
def test_an_open_size_gives_a_line_that_works(text):
    with pytest.raises(trtcore.InputError, match="needs a range") as raised:
        trtcore.compile(model_of(text))
    line = re.search(r"(dims|kwargs)=.*", str(raised.value))[0]
    assert eval(f"trtcore.compile(model, {line})", {"trtcore": trtcore, "model": model_of(text)}).report.engines


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"bach": 1}}, "did you mean 'batch'"),
        ({"dims": DIMS | {"batch": (8, 2, 1)}}, "the smallest, the optimal and the largest"),
        ({"dims": DIMS, "kwargs": {"c": torch.ones(1)}}, "no input 'c'"),
        ({"inputs": (torch.ones(2, 4), torch.ones(2, 2))}, "does not allow"),
        ({"inputs": (torch.ones(2, 3).double(), torch.ones(2, 2))}, "must be torch.float32"),
        ({"dims": DIMS, "run_in_torch": "Concatt"}, "Did you mean 'Concat'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(trtcore.InputError, match=message):
        trtcore.compile(model_of(PAIR), **options)


def test_a_detector_that_ends_in_suppression():
    model = detector()
    fast = agree(model, torch.randn(1, 20, 4), torch.randn(1, 2, 20), whole=False)
    for shift in (-20, 0, 20):
        same(fast, model, torch.randn(1, 20, 4), torch.randn(1, 2, 20) + shift)
    assert len(fast.report.engines) == 1
    assert (fast.report.fallbacks[0].op, fast.report.fallbacks[0].module) == ("NonMaxSuppression", "suppress")


def test_all_that_is_unsupported_is_reported_at_once():
    model = model_of("""(float[3, 3] x) => (float d, float[3, 3] y, int64[2, ?] z) {
        [determinant] d = Det (x)
        [secret] y = own.Secret (x)
        [places] z = NonZero (x)
    }""")
    for fallback in (False, True):
        with pytest.raises(trtcore.UnsupportedError) as raised:
            trtcore.compile(model, fallback=fallback)
        for line in (
            "Det in 'determinant': ",
            "Secret in 'secret': ",
            "NonZero in 'places': it has a size",
        ):
            assert line in str(raised.value)


def test_a_node_between_two_engines_with_a_range():
    model = model_of("(float[n, 3, 3] x) => (float[n] y) { a = Tanh (x) \n b = Det (a) \n y = Exp (b) }")
    fast = trtcore.compile(model, dims={"n": (1, 2, 5)})
    assert len(fast.report.engines) == 2
    for count in (1, 4, 5):
        same(fast, model, torch.randn(count, 3, 3))


@pytest.mark.parametrize("split", [False, True])
def test_every_way_of_saving(split, tmp_path):
    model, inputs = model_of(PAIR), on_device((torch.randn(5, 3), torch.randn(5, 2)))
    fast = trtcore.compile(model, dims=DIMS, run_in_torch=["Concat"] * split)
    trtcore.save(fast, tmp_path / "m.trtcore")
    torch.jit.save(torch.jit.script(fast), tmp_path / "m.ts")
    loaded = trtcore.load(tmp_path / "m.trtcore")
    others = torch.jit.load(tmp_path / "m.ts"), pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)
    for restored in (loaded, *others, torch.export.export(fast, inputs).module()):
        assert_close(restored(*inputs), fast(*inputs))
    assert loaded.report == fast.report


def test_external_data_as_a_model_cache_keeps_it(tmp_path):
    model, blobs, snapshot = linear(), tmp_path / "blobs", tmp_path / "modèle 1"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(copy.deepcopy(model), blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to(blobs / name)
    fast = trtcore.compile(snapshot / "m.onnx")
    (blobs / "m.data").unlink()
    same(fast, model, torch.randn(2, 64))
    with pytest.raises(trtcore.InputError, match=r"no external data file '.*m\.data'"):
        trtcore.compile(snapshot / "m.onnx")


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20e9, reason="it takes 12 GB of memory")
def test_a_model_of_over_2_gb(tmp_path):
    """The file is sparse, so only the engine takes room."""
    rows, width = (1 << 19) + 64, 1024
    model = model_of(f"(int64[2] ids) => (float[2, {width}] y) {{ y = Gather (table, ids) }}")
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, width])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    onnx.save(model, tmp_path / "m.onnx")
    with open(tmp_path / "table.bin", "wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(np.arange(width, dtype=np.float32).tobytes())
    fast = trtcore.compile(tmp_path / "m.onnx", cache=False, verify=False, fallback=False)
    assert fast.report.engines[0].size_bytes > 1 << 31
    assert_close(fast(torch.tensor([0, rows - 1], device=DEVICE)), torch.arange(width) * torch.tensor([[0.0], [1]]))


def test_the_steps_of_a_loop_are_stacked_where_onnx_runtime_lacks_the_type():
    model = model_of(
        """(bfloat16[2, 3] x) => (bfloat16[?, 2, 3] y) {
            wide = Cast <to = 1> (x)
            last, steps = Loop <body = step (int64 i, bool go, float[2, 3] a)
                                => (bool on, float[2, 3] b, float[2, 3] c) {
                on = Identity (go)
                b = Add (a, a)
                c = Identity (a)
            }> (count, yes, wide)
            y = Cast <to = 16> (steps)
        }""",
        count=2,
        yes=True,
    )
    x = torch.randn(2, 3).bfloat16()
    assert_close(trtcore.compile(model)(x.to(DEVICE)), torch.stack([x, x * 2]))


def test_verify_finds_a_wrong_translation(monkeypatch):
    model = model_of(
        """(float[2, 8] x) => (float[2, 1] y) {
        a = Tanh (x)
        [pooled] b = ReduceLogSumExp (a, axes)
        y = Neg (b)
    }""",
        axes=[1],
    )
    monkeypatch.setitem(RULES, ("", "ReduceLogSumExp"), RULES["", "ReduceSum"])
    with pytest.raises(trtcore.AccuracyError, match=r"output 'y' differs from ONNX Runtime's") as raised:
        trtcore.compile(model, cache=False, fallback=False)
    found = raised.value.diagnosis
    assert (found.op, found.module, found.cause) == ("ReduceLogSumExp", "pooled", "converter")
    unchecked = trtcore.compile(model, verify=False, cache=False)
    assert trtcore.diagnose(unchecked, model, torch.randn(2, 8)).module == "pooled"
    (fallback,) = agree(model, torch.randn(2, 8), whole=False).report.fallbacks
    assert fallback.module == "pooled" and "ONNX Runtime" in fallback.reason


def layers(middle):
    weights = {name: torch.nn.init.orthogonal_(torch.empty(64, 64)).numpy() for name in ("u", "v")}
    text = f"""(float[n, 64] x) => (float[n, 64] y) {{
        [first] a = MatMul (x, u)
        {middle}
        [last] y = Gemm <transB = 1> (c, v)
    }}"""
    return model_of(text, **weights, large=np.float32(3000))


@pytest.mark.parametrize(
    ("options", "middle", "pinned", "bound"),
    [
        ({"precision": torch.float16}, "c = Relu (a)", set(), 3e-3),
        ({"precision": torch.bfloat16}, "c = Relu (a)", set(), 3e-2),
        ({"precision": torch.float16, "keep_fp32": "la*"}, "c = Relu (a)", {"last"}, 3e-3),
        (
            {"precision": torch.float16},
            "[up] b = Mul (a, large) \n [more] d = Mul (b, b) \n [down] c = Sqrt (d)",
            {"more", "down"},
            3e-3,
        ),
        ({"precision": torch.bfloat16}, "[up] b = Add (a, large) \n [down] c = Sub (b, large)", {"up", "down"}, 3e-2),
        ({"quantize": "int8_weights"}, "c = Relu (a)", set(), 2e-2),
        ({"quantize": "int8_weights", "precision": torch.float16}, "c = Relu (a)", set(), 2e-2),
        ({"quantize": "fp8", "precision": torch.float16}, "c = Relu (a)", set(), 8e-2),
        ({"quantize": "fp8", "calibration": [{"x": torch.randn(3, 64)}]}, "c = Relu (a)", set(), 8e-2),
    ],
)
def test_lower_precision(options, middle, pinned, bound, quantized_whatever_it_costs):
    model, x = layers(middle), torch.randn(4, 64)
    fast = trtcore.compile(model, dims={"n": (1, 2, 4)}, fallback=False, **options)
    got = fast(x.to(DEVICE))
    assert got.dtype == torch.float32
    assert 1e-5 < relative_error(got, in_runtime(model, x)) < bound
    assert {each.module for each in fast.report.pins} == pinned
    assert fast.report.operations[0].dtype != "float32"


def test_a_real_file_whose_inputs_are_not_in_its_tokenizers_order():
    name = "Xenova/all-MiniLM-L6-v2"
    path = huggingface_hub.hf_hub_download(name, "onnx/model.onnx")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        ["A cat.", "Two dogs run far."], padding=True, return_tensors="pt"
    )
    order = ["input_ids", "attention_mask", "token_type_ids"]
    assert list(tokens) != order
    fast = trtcore.compile(
        path, kwargs=tokens, dims={"batch_size": (1, 2, 4), "sequence_length": (1, 8, 32)}, fallback=False
    )
    assert relative_error(fast(**tokens.to(DEVICE)), in_runtime(path, *(tokens[each].cpu() for each in order))) < 1e-4
