import copy
import functools
import inspect
import io
import warnings

import pytest
import torch
from torch import nn

import trtcore
import trtcore.compat as torch_tensorrt
from support import DEVICE, assert_close, relative_error
from trtcore.compat import _rules


@pytest.fixture(autouse=True)
def _not_yet_warned(monkeypatch):
    monkeypatch.setattr(_rules, "_warned", set())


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


def test_a_setting_that_means_nothing_warns_once(model, capsys):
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


def test_every_setting_with_a_rule_gets_its_answer(model):
    answers = {name: rule for rule in _rules.SETTINGS for name in rule.names.split()}
    with pytest.warns(UserWarning) as caught:
        fast = torch_tensorrt.compile(model, inputs=[x := images()], **{k: not v.instead for k, v in answers.items()})
    named = [str(each.message).split()[1] for each in caught if "has no effect" in str(each.message)]
    assert named == [name for name, rule in answers.items() if not rule.instead]
    assert_close(fast(x), model(x))
    for name in answers.keys() - named:
        with pytest.raises(trtcore.UnsupportedError, match=f"^{name} is refused, since"):
            torch_tensorrt.compile(model, inputs=[x], **{name: True})
    with pytest.raises(TypeError, match="sparse_wieghts"):
        torch_tensorrt.compile(model, inputs=[x], sparse_wieghts=True)


def test_every_name_with_a_rule_gets_its_answer(model):
    for rule in _rules.NAMES:
        for name in rule.names.split():
            function = functools.reduce(getattr, name.split("."), torch_tensorrt)
            if rule.instead:
                with pytest.raises(trtcore.UnsupportedError, match=f"^{name} is refused"):
                    function.member()
                continue
            with pytest.warns(UserWarning, match=f"{name} has no effect"), function(model) as same:
                assert same is model


@pytest.mark.parametrize(
    "device", ["dla:0", {"dla_core": 1}, {"device_type": torch_tensorrt.DeviceType.DLA, "gpu_id": 0}], ids=str
)
def test_a_dla_is_refused(model, device):
    with pytest.raises(trtcore.UnsupportedError, match="DLA"):
        torch_tensorrt.compile(model, inputs=[images()], device=device)


def test_the_settings_that_become_options(model, tmp_path):
    fast = torch_tensorrt.compile(
        model,
        inputs=[x := images()],
        device={"device_type": torch_tensorrt.DeviceType.GPU, "gpu_id": 0, "dla_core": 0},
        engine_capability=torch_tensorrt.EngineCapability.STANDARD,
        enable_autocast=True,
        autocast_low_precision_type=torch_tensorrt.dtype.f16,
        autocast_excluded_nodes={"^3$"},
        autocast_calibration_dataloader=(images() for _ in range(2)),
        torch_executed_modules=["torch.nn.modules.activation.ReLU"],
        engine_cache_dir=str(tmp_path / "engines"),
        disable_tf32=True,
    )
    assert (fast.report.precision, [each.module for each in fast.report.pins]) == ("float16", ["3"])
    assert [each.module for each in fast.report.fallbacks] == ["1"]
    assert len(list((tmp_path / "engines").glob("*.engine"))) >= 2
    assert relative_error(fast(x), model(x)) < 3e-3


def test_nodes_of_a_program_stay_in_float32(model):
    settings = {
        "enabled_precisions": {torch.half},
        "autocast_excluded_nodes": ["^3$"],
        "torch_executed_modules": ["ReLU"],
    }
    with pytest.warns(UserWarning, match="An exported graph calls none"):
        fast = torch_tensorrt.dynamo.compile(torch.export.export(model, (images(),)), **settings)
    assert ([each.op for each in fast.report.pins], fast.report.fallbacks) == (["aten.linear"], [])


def test_int8_needs_a_calibrator():
    model, x = nn.Linear(64, 64).to(DEVICE), torch.randn(4, 64, device=DEVICE)
    with pytest.warns(UserWarning, match="pass quantize="):
        assert torch_tensorrt.compile(model, inputs=[x], enabled_precisions={torch.int8}).report.quantize is None
    labelled = torch.utils.data.TensorDataset(torch.randn(8, 64), torch.arange(8))
    calibrator = torch_tensorrt.ptq.DataLoaderCalibrator(torch.utils.data.DataLoader(labelled, 4))
    fast = torch_tensorrt.compile(model, inputs=[x], enabled_precisions={torch.int8}, calibrator=calibrator)
    assert fast.report.quantize == "int8"
    assert relative_error(fast(x), model(x)) < 0.05


def test_a_dry_run_builds_nothing(model, tmp_path, capsys):
    assert torch_tensorrt.compile(model, inputs=[images()], dryrun=str(tmp_path / "run.txt")) is model
    assert "1 engine" in (printed := capsys.readouterr().out)
    assert (tmp_path / "run.txt").read_text(encoding="utf-8") == printed
    assert not list(tmp_path.rglob("*.engine"))


def test_a_scripted_model_gives_a_scripted_module(model, tmp_path):
    spec = torch_tensorrt.Input(
        min_shape=(1, 3, 5, 5), opt_shape=(2, 3, 5, 5), max_shape=(4, 3, 5, 5), dtype=torch.half
    )
    names = ["torch.nn.modules.flatten.Flatten"]
    script = torch_tensorrt.compile(torch.jit.trace(model, images()), inputs=[spec], torch_executed_modules=names)
    assert isinstance(script, torch.jit.ScriptModule)
    assert [each.module for each in script.report.fallbacks] == ["2"]
    torch.jit.save(script, tmp_path / "trt.ts")
    torch_tensorrt.save(script, tmp_path / "trt.ep")
    x = images(3).half()
    for each in (script, torch.jit.load(tmp_path / "trt.ts")):
        assert_close(each(x), model(x.float()))
    assert_close(torch_tensorrt.load(tmp_path / "trt.ep").module()(x.float()), model(x.float()))


def test_a_nested_signature_and_keywords_among_the_inputs():
    class Nested(nn.Module):
        def forward(self, x: torch.Tensor, pair: tuple[torch.Tensor, torch.Tensor]):
            return x - pair[0] * pair[1]

    spec, x, pair = torch_tensorrt.Input((2, 3, 5, 5)), images(), (images(), images())
    script = torch_tensorrt.ts.compile(torch.jit.script(Nested()), input_signature=(spec, (spec, spec)))
    assert_close(script(x, pair), Nested()(x, pair))
    fast = torch_tensorrt.dynamo.compile(torch.export.export(Nested(), (x,), {"pair": pair}), [x, *pair])
    assert_close(fast(x, pair=pair), Nested()(x, pair))


def test_the_keywords_of_an_input():
    ids = torch_tensorrt.Input((99,), dtype=torch_tensorrt.dtype.long, tensor_domain=(3, 6))
    assert (ids.shape, set(ids.example_tensor().tolist())) == ((99,), {3, 4, 5})
    profiles = [{"min_shape": (n, 4), "opt_shape": (2 * n, 4), "max_shape": (3 * n, 4)} for n in (1, 5)]
    rows = torch_tensorrt.Input(profiles=profiles, shared_dims={0: "batch"})
    assert (rows.shape["max_shape"], rows.opt_shapes, rows.names) == ((15, 4), [(2, 4), (10, 4)], ("batch", None))
    assert rows.example_tensor("min_shape").shape == (1, 4)


def test_trace_refit_and_export(model):
    spec = torch_tensorrt.Input(min_shape=(1, 3, 5, 5), opt_shape=(1, 3, 5, 5), max_shape=(4, 3, 5, 5))
    fast = torch_tensorrt.dynamo.compile(torch_tensorrt.dynamo.trace(model, [spec]), [images()])
    other = copy.deepcopy(model)
    other[0].weight.neg_()
    refitted = torch_tensorrt.dynamo.refit_module_weights(fast, torch.export.export(other, (images(),)))
    x = images(4)
    assert_close((fast(x), torch_tensorrt.dynamo.export(refitted).module()(x)), (model(x), other(x)))


def test_a_refit_that_would_miss_a_constant_is_refused():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    models, x = [Shifted(5, 5, device=DEVICE) for _ in range(2)], images()
    for each in models:
        each.shift = torch.randn(5, device=DEVICE)
    old, new = (torch.export.export(each, (x,)) for each in models)
    fast = torch_tensorrt.dynamo.compile(old)
    with pytest.raises(trtcore.AccuracyError, match="other constants"):
        torch_tensorrt.dynamo.refit_module_weights(fast, new, [torch_tensorrt.Input(x.shape)], in_place=True)
    assert_close(fast(x), models[0](x))


def test_a_serialised_engine_is_the_plain_plan(model, tmp_path):
    program = torch.export.export(model, (x := images(),))
    convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
    trtcore.save_engine(trtcore.compile(program, x, fallback=False), tmp_path / "m.engine")
    assert convert(program, inputs=[x], immutable_weights=True, refit=False) == (tmp_path / "m.engine").read_bytes()
    for setting in ({"immutable_weights": False}, {"version_compatible": True}):
        with pytest.raises(trtcore.UnsupportedError, match="a serialised engine"):
            convert(program, inputs=[x], **setting)


@pytest.mark.parametrize("backend", ["tensorrt", "torch_tensorrt"])
def test_the_back_ends_take_settings(model, backend, capsys):
    torch.compiler.reset()
    options = {"min_block_size": 1, "enabled_precisions": {torch.half}, "debug": True}
    assert 0 < relative_error(torch.compile(model, backend=backend, options=options)(x := images()), model(x)) < 3e-3
    assert "Verifying" in capsys.readouterr().err


def test_the_levels_of_the_log(capsys):
    logging = torch_tensorrt.logging
    with warnings.catch_warnings(record=True) as caught, torch_tensorrt.dynamo.Debugger("info"):
        warnings.simplefilter("always")
        with logging.errors():
            torch_tensorrt.runtime.set_cudagraphs_mode(True)
            logging.log(logging.Level.Info, "hidden")
        torch_tensorrt.runtime.set_multi_device_safe_mode(True)
        logging.log(logging.Level.Info, "shown")
        logging.log(logging.Level.Debug, "hidden")
    assert (capsys.readouterr().err, len(caught)) == ("shown\n", 1)
    assert logging.get_reportable_log_level() is logging.Level.Warning


def test_a_mutable_module_follows_its_changes(model, untimed_inference):
    mutable = torch_tensorrt.MutableTorchTensorRTModule(model.requires_grad_(), immutable_weights=False)
    assert isinstance(mutable, nn.Sequential) and isinstance(mutable, torch_tensorrt.MutableTorchTensorRTModule)
    assert list(inspect.signature(mutable.forward).parameters) == ["input"]

    def answers_in_an_engine(module, x):
        with torch.enable_grad():
            assert_close(module(x), model(x).detach())
            before = module.report.engine_calls
            assert_close(module(x), model(x).detach())
        return module.report.engine_calls == before + 1

    assert answers_in_an_engine(mutable, images())
    mutable.load_state_dict({key: -value for key, value in model.state_dict().items()})
    assert answers_in_an_engine(mutable, images())
    mutable[3].bias = nn.Parameter(torch.ones(2, device=DEVICE))
    assert answers_in_an_engine(mutable, images(3))
    torch.save(mutable, held := io.BytesIO())
    loaded = torch.load(io.BytesIO(held.getvalue()), weights_only=False)
    assert_close(loaded(x := images(3)), model(x))
    assert (loaded.report.engine_calls, loaded.report.missed_calls) == (1, 0)
