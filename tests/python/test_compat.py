import warnings

import pytest
import torch
from torch import nn

import trtcore
import trtcore.compat as torch_tensorrt
from support import DEVICE, assert_close, relative_error


@pytest.fixture
def model():
    return (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))
        .eval()
        .to(DEVICE)
        .requires_grad_(False)
    )


def images(count=2):
    return torch.randn(count, 3, 5, 5, device=DEVICE)


@pytest.mark.parametrize("ir", ["default", "dynamo", "ts", "torch_compile"])
def test_compile(model, ir):
    fast = torch_tensorrt.compile(
        model, ir=ir, inputs=[x := images()], enabled_precisions={torch.float}, workspace_size=1 << 28
    )
    assert_close(fast(x), model(x))


def test_a_range_in_half_precision(model):
    spec = torch_tensorrt.Input(
        min_shape=[1, 3, 5, 5], opt_shape=[2, 3, 5, 5], max_shape=[4, 3, 5, 5], dtype=torch.float32
    )
    fast = torch_tensorrt.compile(
        model, arg_inputs=[spec], enabled_precisions={torch.float, torch.half}, optimization_level=1
    )
    assert fast.report.precision == "float16"
    assert relative_error(fast(x := images(3)), model(x)) < 3e-3


def test_a_half_model(model):
    spec = torch_tensorrt.Input((2, 3, 5, 5), dtype=torch.half)
    fast = torch_tensorrt.compile(model.half(), inputs=[spec], enabled_precisions=torch.half)
    assert_close(fast(x := images().half()), model(x))


def test_keywords_and_integers_without_examples():
    table = nn.Embedding(5, 2).to(DEVICE).requires_grad_(False)
    fast = torch_tensorrt.compile(table, kwarg_inputs={"input": torch_tensorrt.Input((3,), dtype=torch.int32)})
    assert_close(fast(input=(ids := torch.tensor([4, 0, 2], dtype=torch.int32, device=DEVICE))), table(ids))


@pytest.mark.parametrize("op", ["torch.ops.aten.relu.default", "aten::relu", torch.ops.aten.relu.default])
def test_an_exported_program_with_operators_in_torch(model, op):
    program = torch.export.export(model, (x := images(),))
    fast = torch_tensorrt.dynamo.compile(exported_program=program, inputs=[x], torch_executed_ops={op})
    assert [each.op for each in fast.report.fallbacks] == ["aten.relu"]
    assert_close(fast(x), model(x))


def test_an_exported_program_keeps_its_ranges():
    class Scaled(nn.Module):
        def forward(self, x, *, gain, offset):
            return x * gain + offset.sum()

    rows, free = {0: torch.export.Dim("rows", max=6)}, {0: torch.export.Dim("free")}
    call = {"gain": images(), "offset": images(3)}
    program = torch.export.export(Scaled(), (images(),), call, dynamic_shapes=(rows, rows, free))
    fast = torch_tensorrt.dynamo.compile(program, [images(3)], kwarg_inputs={"offset": images(), "gain": images(3)})
    for count in (1, 6):
        x, call = images(count), {"gain": images(count), "offset": images()}
        assert_close(fast(x, **call), Scaled()(x, **call))


def test_both_names_for_operators_in_torch_count(model):
    fast = torch_tensorrt.compile(model, inputs=[images()], torch_executed_ops="aten.relu", run_in_torch=["3"])
    assert [each.op for each in fast.report.fallbacks] == ["aten.relu", "aten.linear"]


def test_require_full_compilation():
    with pytest.raises(trtcore.UnsupportedError, match="nonzero"):
        torch_tensorrt.compile(torch.nonzero, inputs=[images()], require_full_compilation=True)


@pytest.mark.parametrize("in_torch", [(), ("aten.relu",)])
def test_save_and_load(model, in_torch, tmp_path):
    spec = torch_tensorrt.Input(min_shape=(1, 3, 5, 5), opt_shape=(1, 3, 5, 5), max_shape=(4, 3, 5, 5))
    fast = torch_tensorrt.compile(model, inputs=[spec], torch_executed_ops=in_torch)
    torch_tensorrt.save(fast, tmp_path / "trt.ep", inputs=[images()])
    torch_tensorrt.save(fast, tmp_path / "trt.ts", output_format="torchscript", inputs=[spec])
    programs = torch_tensorrt.load(tmp_path / "trt.ep"), torch.export.load(tmp_path / "trt.ep")
    scripts = torch_tensorrt.load(tmp_path / "trt.ts"), torch.jit.load(tmp_path / "trt.ts")
    for loaded in (*(each.module() for each in programs), *scripts):
        for x in (images(1), images(4)):
            assert_close(loaded(x), model(x))


def test_a_setting_that_means_nothing_warns_once(model, monkeypatch, capsys):
    monkeypatch.setattr(torch_tensorrt, "_warned", set())
    settings = {
        "min_block_size": 1,
        "pass_through_build_failures": True,
        "truncate_double": True,
        "use_python_runtime": False,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for debug in (False, True):
            spec = torch_tensorrt.Input((2, 3, 5, 5), format=torch.channels_last)
            torch_tensorrt.compile(model, inputs=[spec], debug=debug, **settings)
            assert ("1 engine" in capsys.readouterr().err) == debug
    named = [str(each.message).split()[1] for each in caught if "has no effect" in str(each.message)]
    assert named == ["format", *settings]


def test_what_is_unknown_is_refused(model):
    with pytest.raises(TypeError, match="sparse_weights"):
        torch_tensorrt.compile(model, inputs=[images()], sparse_weights=True)
    with pytest.raises(trtcore.InputError, match="quantize="):
        torch_tensorrt.compile(model, inputs=[images()], enabled_precisions={torch.int8})
