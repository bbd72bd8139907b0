"""Classic TensorRT's contract, checked against its real bindings, and how trtcore behaves with it, on a double."""

import contextlib
import functools
import json
import re
import sys
from pathlib import Path
from unittest import mock

import onnx.parser
import pytest
import tensorrt_rtx
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from classic.double import RELEASES, Classic, description_of
from support import DEVICE, assert_close, ranged
from test_substitutes import later_layers
from trtcore._cli.checks.layer_cases import CASES
from trtcore._cli.checks.layers import written
from trtcore._engines import building, installing, tensorrt, timings
from trtcore._engines.network import OnnxNetwork, Port
from trtcore._engines.parsed import later_attribute, objection_to
from trtcore._engines.plan import Plan
from trtcore._engines.release import CONVOLUTION_3D, FLOAT32_PRODUCT, FULL_FLOAT32

CPU = torch.device("cpu")
compile_on_cpu = functools.partial(trtcore.compile, device=CPU, executor="reference", verify=False, cache=False)


@pytest.fixture
def install(monkeypatch):
    """Makes a double of a release importable as `tensorrt`, and returns it. With `chosen`, trtcore must use it."""
    start = tensorrt._start

    def install(release="10.16", chosen=True):
        module = Classic(release, "tensorrt")
        monkeypatch.setitem(sys.modules, "tensorrt", module)
        anew = functools.cache(start.__wrapped__)
        monkeypatch.setattr(tensorrt, "_start", lambda name: (anew if name == "tensorrt" else start)(name))
        monkeypatch.setenv("TRTCORE_TENSORRT", "tensorrt" if chosen else "")
        return module

    # TensorRT-RTX keeps the first logger that it sees, so that must not be a double's.
    start("tensorrt_rtx")
    monkeypatch.setenv("TRTCORE_TENSORRT", "tensorrt_rtx")
    monkeypatch.setattr(timings, "_in_process", {})
    return install


def pretend_gpu(monkeypatch, capability, rtx_runs=True):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(tensorrt.TensorRT, "runs_on", lambda self, device: rtx_runs or not self.is_rtx)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tensorrt, "capability_of", lambda device: capability)


def calls_of(module, method):
    return [each[1:] for each in module.calls if each[0].endswith(method)]


@pytest.fixture(scope="module")
def networks():
    """A network for each case of each kind of layer, converted for the latest release."""
    return [written(*case).network() for case in CASES]


@pytest.mark.parametrize("release", RELEASES)
def test_every_kind_of_layer_is_replayed(release, install, networks):
    install(release)
    classic = tensorrt.find()
    assert not classic.is_rtx
    for network in networks:
        building._Draft(classic).replay(network)


@pytest.mark.parametrize("release", RELEASES)
def test_a_portable_file_loads_with_every_setting(release, install, tmp_path):
    inputs = randn(2, 4, 5, 16).bfloat16(), randn(2, 5, 8).bfloat16(), randn(4).bfloat16()
    specs = [ranged((1, *x.shape[1:]), x.shape, (4, *x.shape[1:]), dtype=x.dtype) for x in inputs[:2]]
    options = {"tf32": False, "optimization_level": 1, "workspace_bytes": 1 << 30}
    trtcore.save(compile_on_cpu(later_layers, (*specs, inputs[2]), **options), tmp_path / "model.trtcore")
    module = install(release)
    with pytest.warns(UserWarning, match="rebuilding its engines"):
        loaded = trtcore.load(tmp_path / "model.trtcore", cache=False)
    assert loaded.report.builder.startswith(f"TensorRT {module.__version__}")
    assert calls_of(module, "clear_flag") == [(tensorrt_rtx.BuilderFlag.TF32,)]
    assert calls_of(module, "init_libnvinfer_plugins") == [("",)]


@pytest.mark.parametrize("release", RELEASES)
def test_the_names_that_only_a_gpu_reaches(release):
    members, package = description_of(release)["members"], Path(trtcore.__file__).parent
    files = "_runtime/drivers/tensorrt.py", "_runtime/profiling.py", "_files/plain.py", "_engines/refit.py"
    source = "".join((package / each).read_text() for each in files)
    kinds = {"engine": "ICudaEngine", "runtime": "Runtime", "refitter": "Refitter", "context": "IExecutionContext"}
    own = {"bind", "enqueue", "report_to", "scratch_bytes"}
    for variable, kind in kinds.items():
        used = set(re.findall(rf"(?:[ (\[]|self\._?){variable}\.(\w+)", source)) - own
        assert used and used <= members[kind].keys(), kind
    assert set(re.findall(r"\bapi\.(\w+)", source)) <= members.keys()
    # The `install` fixture's failing runtime rests on this.
    assert description_of(release)["without_cuda"] == "TypeError"


def test_tensorrt_can_count_the_errors_of_a_recorder():
    release = tensorrt.find()
    (recorder := release.error_recorder()).report_error(None, "one")
    assert release.api.IErrorRecorder.num_errors(recorder) == 1


@pytest.mark.parametrize("release", ["10.3", "10.14"])
def test_half_attention_stays_half(release, install):
    module, x = install(release), randn(1, 2, 8, 16).half()
    fast = compile_on_cpu(F.scaled_dot_product_attention, (x, x, x))
    assert not fast.report.fallbacks
    assert [each.dtype for (each,) in calls_of(module, "add_softmax")] == [tensorrt_rtx.float16]


def test_a_kernel_that_is_skipped_does_not_fail_the_build(install):
    def build(builder, network, config):
        builder.error_recorder.report_error(None, "Error Code: 9: Skipping tactic 0x1 due to exception")
        return None if fails else builder.build_serialized_network(network, config)

    module, fails = install(), False
    module.behaviours["Builder.build_serialized_network"] = build
    compile_on_cpu(torch.relu, randn(3))
    assert len(calls_of(module, "build_serialized_network")) == 1
    fails = True
    with pytest.raises(trtcore.BuildError, match="Skipping tactic"):
        compile_on_cpu(torch.relu, randn(3))


def test_the_times_of_kernels_serve_later_builds_and_processes(install, tmp_path):
    def measure(config, cache, ignore_mismatch):
        given.append(sorted(cache.words))
        cache.words.add(b"kernel%d" % len(given))

    module, given = install(), []
    module.behaviours["IBuilderConfig.set_timing_cache"] = measure
    compile_on_cpu(torch.relu, randn(3))
    compile_on_cpu(torch.tanh, randn(3), cache=tmp_path)
    timings._in_process.clear()
    compile_on_cpu(torch.sin, randn(3), cache=tmp_path)
    assert given == [[], [b"kernel1"], [b"kernel1", b"kernel2"]]


def test_the_builder_gets_the_memory_that_pytorch_keeps_spare(install):
    with mock.patch.object(torch.cuda, "empty_cache") as empty_cache:
        tensorrt.find().make_room(torch.device("cuda"))
        install()
        tensorrt.find().make_room(torch.device("cuda"))
    empty_cache.assert_called_once()


@pytest.mark.parametrize(
    ("capability", "target", "is_rtx"), [(89, (), True), (90, (), False), (87, (87,), False), (90, (89,), True)]
)
def test_the_choice_follows_the_gpu_and_the_target(capability, target, is_rtx, install, monkeypatch):
    install(chosen=False)
    pretend_gpu(monkeypatch, capability)
    assert tensorrt.find(None, target).is_rtx == is_rtx


@pytest.mark.parametrize("capability", [89, 90])
def test_a_plan_goes_to_the_tensorrt_that_built_it(capability, install, monkeypatch):
    install(chosen=False)
    pretend_gpu(monkeypatch, capability)
    names = list(tensorrt.survey().values())
    for built_by, name in [*zip(names, names, strict=True), ("TensorRT 8.6", tensorrt.find().name)]:
        plan = Plan.of(json.dumps({"builder": built_by}).encode(), b"engine", b"", b"")
        assert plan.choose_tensorrt(CPU).name == name


def test_a_classic_that_does_not_start_gives_way(install, monkeypatch):
    module = install(chosen=False)
    module.behaviours["Runtime"] = mock.Mock(side_effect=TypeError("factory function returned nullptr"))
    pretend_gpu(monkeypatch, 90)
    assert tensorrt.find().is_rtx
    assert "cannot start CUDA" in tensorrt.survey()["tensorrt"]
    monkeypatch.setenv("TRTCORE_TENSORRT", "tensorrt")
    with pytest.raises(trtcore.BuildError, match=r"cannot start CUDA.*TRTCORE_TENSORRT is 'tensorrt'"):
        tensorrt.find()


def test_an_rtx_that_opens_no_engine_gives_way(install, monkeypatch):
    rtx = tensorrt.find()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        assert rtx.runs_on(DEVICE) == torch.cuda.is_available()
    install(chosen=False)
    pretend_gpu(monkeypatch, 89, rtx_runs=False)
    assert not tensorrt.find().is_rtx and not tensorrt.find(built_by=rtx.name).is_rtx
    assert "opens no engine" in tensorrt.survey()["tensorrt_rtx"]


def test_messages_name_the_choice(install, tmp_path):
    trtcore.save(compile_on_cpu(torch.relu, randn(3)), tmp_path / "model.trtcore", portable=False)
    install()
    with pytest.raises(trtcore.LoadError, match=r"built by TensorRT-RTX.*TRTCORE_TENSORRT is 'tensorrt'"):
        trtcore.load(tmp_path / "model.trtcore")
    with pytest.raises(trtcore.InputError, match=r"needs tensorrt-rtx. TRTCORE_TENSORRT is 'tensorrt'"):
        compile_on_cpu(torch.relu, randn(3), target="8.6")


@pytest.mark.parametrize(
    ("kernel", "cuda", "advice"),
    [
        ("5.15.148-tegra", "12.6", "apt install"),
        ("6.8", "12.8", "'tensorrt-rtx-cu12>"),
        ("6.8", "13.0", "'tensorrt-rtx>"),
    ],
)
def test_the_advice_fits_the_platform(kernel, cuda, advice, monkeypatch):
    monkeypatch.setattr(installing.platform, "release", lambda: kernel)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert advice in installing.install_hint()


@pytest.mark.filterwarnings("ignore:.*runs outside the engines")
def test_turing_gets_no_layer_that_would_give_zeros(install, monkeypatch):
    model, x = nn.Sequential(nn.Conv3d(2, 2, 1), nn.ReLU(), nn.Linear(8, 8)).eval(), randn(1, 2, 2, 4, 8)
    fast = compile_on_cpu(model, x, target="7.5")
    assert [each.op for each in fast.report.fallbacks if "Turing" in each.reason] == ["aten.convolution", "aten.linear"]
    assert not compile_on_cpu(model[1:], x, target="7.5", precision=torch.float16).report.fallbacks
    with pytest.raises(trtcore.UnsupportedError, match=r"8\.0 or later"):
        compile_on_cpu(model, x, target="7.5", quantize="int8_weights")
    # A portable file was converted for another GPU.
    limits = tensorrt.find().limits(())
    monkeypatch.setattr(tensorrt.TensorRT, "limits", lambda *_: limits)
    with pytest.raises(trtcore.BuildError, match="no 3-D convolution on Turing"):
        compile_on_cpu(model, x, target="7.5")


@pytest.mark.parametrize(
    ("body", "lack", "objection"),
    [
        ("y = MatMul(x, x)", FLOAT32_PRODUCT, "no float32 matrix multiplication"),
        ("y = MatMul(x, x)", FULL_FLOAT32, "NVIDIA_TF32_OVERRIDE"),
        ("y = Conv(x, x)", CONVOLUTION_3D, "no 3-D convolution"),
        ("w = Cast<to = 1>(h)  y = MatMul(w, w)", FLOAT32_PRODUCT, "no float32 matrix multiplication"),
        ("w = Cast<to = 1>(h)  p = MatMul(w, w)  y = Cast<to = 10>(p)", FLOAT32_PRODUCT, "None"),
    ],
)
def test_what_the_parser_makes_is_checked_too(body, lack, objection):
    inputs, result = "float[1, 1, 2, 2, 2] x, float16[2, 2] h", "float16" if objection == "None" else "float"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => ({result} y) {{{body}}}')
    release = tensorrt.find()
    network = release.create_network(builder := release.create_builder())
    parser = release.api.OnnxParser(network, release.logger)
    assert builder and parser.parse(model.SerializeToString())
    assert objection in str(objection_to(network, {lack}))
    assert objection_to(network, set()) is None


def test_an_old_parser_gets_no_attribute_that_it_would_ignore(install):
    def network(attributes):
        text = f"g (int8[4, 4] x, float[4] s) => (float[4, 4] y) {{ y = DequantizeLinear<{attributes}>(x, s) }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
        return OnnxNetwork(model.SerializeToString(), [], [], {})

    install("10.3")
    assert later_attribute(network("axis = 1").model, tensorrt.find().last_opset) is None
    with pytest.raises(trtcore.BuildError, match="'block_size' of DequantizeLinear"):
        building.output_shapes(tensorrt.find(), network("block_size = 4"), CPU)


@pytest.mark.parametrize("release", RELEASES)
def test_the_parser_is_called_as_it_expects(release, install):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }'
    ports = [[Port(0, name, "float32", [1, 4], [[2, 4]], [3, 4])] for name in "xy"]
    network = OnnxNetwork(onnx.parser.parse_model(text).SerializeToString(), *ports, {})
    install(release)
    assert building.output_shapes(tensorrt.find(), network, CPU) == [[-1, 4]]
    assert building.build_engine(tensorrt.find(), network, building.BuildSettings(), CPU).size


@pytest.mark.gpu
@torch.no_grad()
def test_a_module_runs_through_what_classic_has(install):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), randn(4, 8)
    module = install("10.3")
    fast = trtcore.compile(model, ranged((1, 8), (4, 8), (9, 8)), cache=False)
    for rows in [4] * 10 + [3]:
        assert_close(fast(x[:rows].to(DEVICE)), model(x[:rows]))
    assert calls_of(module, "execute_async_v3")
