"""trtexec's command lines, with only the program's name changed."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import trtcore
from cli_support import runner
from onnx_support import model_of
from support import DEVICE, TF32_BOUND, relative_error
from trtcore._cli.main import main
from trtcore._cli.trtexec import rules

RANGE = "--minShapes=x:1x64 --optShapes=x:2x64 --maxShapes=x:4x64"
WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
X = np.random.default_rng(1).standard_normal((2, 64), np.float32)
WANT = torch.from_numpy(np.maximum(X @ WEIGHT, 0))


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a line in a folder with m.onnx, and x.dat for its input."""
    run = runner(tmp_path, monkeypatch, capfd)
    text = "(float[n, 64] x) => (float[n, 64] y) { [dense] h = MatMul (x, w) \n [bend] y = Relu (h) }"
    onnx.save(model_of(text, w=WEIGHT), "m.onnx")
    X.tofile("x.dat")

    def line(text, fails=False):
        result = run(*text.split(), *["--json"] * (not fails), fails=fails)
        line.said = "\n".join(run.said)
        return result

    return line


def exported(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def values_in(path):
    return {
        each["name"]: torch.tensor(each["values"]).reshape([*map(int, each["dimensions"].split("x"))])
        for each in exported(path)
    }


def test_a_flag_with_no_effect_gets_one_line(cli):
    names = [name for rule in rules.RULES if not rule.instead for name in rule.names.split()]
    cli(f"--onnx=m.onnx --shapes=x:2x64 --saveEngine=m.engine --device=0 --skipInference {' '.join(names)} {names[0]}")
    assert [line.split()[1] for line in cli.said.splitlines() if "has no effect, since" in line] == names
    assert Path("m.engine").stat().st_size


def test_every_refusal_is_told_at_once_with_its_alternative(capfd):
    refused = {name: rule for rule in rules.RULES if rule.instead for name in rule.names.split()}
    with pytest.raises(SystemExit, match="2"):
        main(["--onnx=absent.onnx", "--useCudaGraph", *(name if "=" in name else f"{name}=3" for name in refused)])
    for line, (name, rule) in zip(capfd.readouterr().err.splitlines(), refused.items(), strict=True):
        assert line.startswith(f"trtcore: {name} is refused, since")
        assert line.endswith(rule.instead.replace("`", ""))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--sparsity=force", "overwrite the model's weights"),
        ("--inputIOFormats=fp16:hwc8", "the layout 'hwc8' is refused"),
        ("--inputIOFormats=fp16", "as in fp16:chw"),
        ("--inputIOFormats=half:chw", "'half' is none of the types"),
        ("--inputIOFormats=int8:chw", "cannot make 'x' int8"),
        ("--outputIOFormats=fp16:chw,fp16:chw", "has 2 entries"),
        ("--layerPrecisions=dense:fp16", "'dense:fp16' is refused"),
        ("--fp16 --layerPrecisions=dence:fp32", "Did you mean 'dense'"),
        ("--loadInputs=x.dat", "NAME:VALUE"),
        ("--loadInputs=y:x.dat", "no input 'y'"),
        ("--loadInputs=x:m.onnx", "float32[2, 64] takes 512"),
        ("--loadInputs=x:x.dat --exportOutput=x.dat", "an input file"),
        ("--exportTimes=m.onnx", "the model itself"),
        ("--exportTimes=a.json --exportOutput=./a.json", "two flags name"),
        ("--saveEngine=m.engine --exportProfile=nowhere/p.json", "no folder"),
        ("--percentile=101", "from 0 to 100"),
        ("--streams=0", "1 or more"),
        ("--computeCapabilities=ada", "compute capabilities"),
        ("--useGpu --cpuOnly", "ties the engine"),
        ("--plugins=absent.so", "takes no plugins"),
        ("--device=9", "cuda:9"),
    ],
)
def test_bad_values(cli, line, named):
    assert named in cli(f"--onnx=m.onnx --shapes=x:2x64 {line}", fails=True)


def test_inputs_results_and_times(cli):
    dumps = "--dumpOutput --exportOutput=y.json --dumpRawBindingsToFile --exportTimes=t.json --dumpOptimizationProfile"
    load = "--iterations=3 --warmUp=0 --streams=2 --percentile=50,99.9 --includeDataTransfers"
    shown = cli(f"--onnx=m.onnx {RANGE} --noTF32 --loadInputs='x':x.dat --saveEngine=m.engine {dumps} {load}")
    raw = np.fromfile("y.output.2.64.fp32.raw", np.float32).reshape(2, 64)
    for got in (values_in("y.json")["y"], torch.tensor(shown["outputs"]["y"]), torch.from_numpy(raw)):
        assert relative_error(got, WANT) < 1e-5
    assert Path("x.input.2.64.fp32.raw").read_bytes() == X.tobytes()
    assert shown["optimization_profile"] == {"x": "float32[1..4, 64]"}
    assert list(shown["latency_ms"]) == ["mean", "min", "median", "p50", "p99.9", "max"]
    latencies = [each["latencyMs"] for each in exported("t.json")]
    assert len(latencies) == shown["iterations"] == 6
    assert max(latencies) == pytest.approx(shown["latency_ms"]["max"], abs=1e-3)


def test_a_loaded_file_is_timed_for_a_duration(cli):
    assert "latency_ms" not in cli(f"--onnx=m.onnx {RANGE} --saveEngine=m.trtcore --buildOnly --iterations=1")
    X[:1].tofile("x.dat")
    shown = cli(
        "--loadEngine=m.trtcore --optShapes=x:1x64 --loadInputs=x:x.dat --fp16 --iterations=2 --warmUp=0 "
        "--duration=0.05 --idleTime=10 --exportTimes=t.json --exportOutput=y.json"
    )
    assert "flags for building have no effect" in cli.said
    assert shown["shapes"] == {"x": [1, 64]}
    assert relative_error(values_in("y.json")["y"], WANT[:1]) < TF32_BOUND
    first, second, *_ = exported("t.json")
    assert second["startMs"] - first["endMs"] >= 10


def test_formats_change_the_types_at_the_ends(cli):
    text = "(float[2, 64] x, int64[2] i) => (float[2, 64] y, float[2, 64] z) { y = MatMul (x, w) \n z = Gather (y, i) }"
    onnx.save(model_of(text, w=WEIGHT), "two.onnx", save_as_external_data=True, location="two.data")
    X.astype(np.float16).tofile("x.dat")
    formats = "--inputIOFormats=fp16:chw,int32:chw+hwc8 --outputIOFormats=fp16:chw,chw"
    cli(f"--onnx=two.onnx {formats} --loadInputs=x:x.dat --saveEngine=m.trtcore --skipInference")
    got = trtcore.load("m.trtcore")(x=torch.tensor(X).half().to(DEVICE), i=torch.tensor([1, 0]).int().to(DEVICE))
    assert {name: x.dtype for name, x in got.items()} == {"y": torch.float16, "z": torch.float32}
    assert relative_error(got["z"].flip(0), torch.from_numpy(X @ WEIGHT)) < TF32_BOUND
    assert "would destroy" in cli(f"--onnx=two.onnx {formats} --saveEngine=two.data", fails=True)


def test_an_engine_binds_its_tensors_in_the_models_order(cli):
    text = "(float[2] unread, float[2, 64] x) => (float[1, 1] z, float[2, 64] y) { y = Neg (x) \n z = ReduceMax (y) }"
    onnx.save(model_of(text), "two.onnx")
    report = cli("--onnx=two.onnx --saveEngine=m.engine --skipInference")["report"]
    assert report["engines"][0]["outputs"] == ["float32[1, 1]", "float32[2, 64]"]
    assert "never reads 'unread'" in cli.said


def test_a_model_that_is_no_single_engine_is_told_of_other_formats(cli, capfd):
    onnx.save(model_of("(float[4] x) => (int64[1, n] y) { y = NonZero (x) }"), "some.onnx")
    assert main(["--onnx=some.onnx", "--saveEngine=m.engine"]) == 1
    assert "unlike a .trtcore or .ts file" in capfd.readouterr().err
    cli("--onnx=some.onnx --saveEngine=m.trtcore --skipInference")
    assert [each.name for each in Path().glob("m.*") if each.suffix != ".onnx"] == ["m.trtcore"]


def test_layers_stay_in_float32(cli):
    layers = "--precisionConstraints=obey --layerPrecisions=*:fp16,dens*:fp32"
    report = cli(f"--onnx=m.onnx --shapes=x:2x64 --fp16 --bf16 {layers} --skipInference")["report"]
    assert (report["precision"], [each["module"] for each in report["pins"]]) == ("float16", ["dense"])
    assert "--bf16 has no effect" in cli.said


@pytest.mark.parametrize(
    ("flags", "precision", "quantize"),
    [("--best", "float16", "int8"), ("--int4 --fp8 --bf16", "bfloat16", "fp8"), ("--int4", None, "int4_weights")],
)
def test_narrow_types(cli, flags, precision, quantize):
    line = f"--onnx=m.onnx --shapes=x:2x64 {flags} --cpuOnly --loadInputs=x:x.dat --exportOutput=y.json --iterations=1"
    report = cli(f"{line} --saveEngine=m.engine")["report"]
    assert (report["precision"], report["quantize"]) == (precision, quantize)
    assert relative_error(values_in("y.json")["y"], WANT) < 0.2
    assert ("--int4 has no effect" in cli.said) == (quantize == "fp8")


def test_a_quantised_model_keeps_its_own_nodes(cli):
    text = "(float[2, 64] x) => (float[2, 64] y) { w = DequantizeLinear (q, s) \n y = MatMul (x, w) }"
    onnx.save(model_of(text, q=(WEIGHT * 200).astype(np.int8), s=np.array(0.005, np.float32)), "q.onnx")
    assert cli("--onnx=q.onnx --int8 --saveEngine=m.engine --skipInference")["report"]["quantize"] is None
    assert "quantises nothing more" in cli.said


def test_an_engine_for_other_gpus_is_built_without_this_one(cli):
    other = 86 if DEVICE.type == "cuda" and torch.cuda.get_device_capability() == (8, 9) else 89
    for flag in (f"--computeCapabilities={other}", "--cpuOnly --hardwareCompatibilityLevel=ampere+"):
        shown = cli(f"--onnx=m.onnx --shapes=x:2x64 {flag} --saveEngine=m.engine --dumpLayerInfo --dumpProfile")
        assert (shown["report"]["executor"], "latency_ms" in shown) == ("reference", False)
        assert "dense" in [each["Name"] for each in shown["layers"]]
        assert "no profile" in cli.said


def test_cache_files_carry_their_entries_and_leave_others_alone(cli):
    line = "--onnx=m.onnx --shapes=x:2x64 --timingCacheFile=t.cache --runtimeCacheFile=r.cache"
    Path("t.cache").write_bytes(b"from trtexec")
    cli(line)
    assert "'t.cache' is not a whole cache of trtcore's" in cli.said
    with zipfile.ZipFile("r.cache", "a") as archive:
        archive.writestr(entry := f"{'0' * 64}.timing", "kept")
    cli(line)
    with zipfile.ZipFile("r.cache") as archive:
        assert archive.read(entry) == b"kept"
        assert {Path(each).suffix for each in archive.namelist()} & {".engine", ".kernels"} == (
            {".kernels"} if DEVICE.type == "cuda" else set()
        )
    assert Path("t.cache").read_bytes() == b"from trtexec"


@pytest.mark.gpu
def test_the_layers_of_a_plain_plan(cli):
    cli(f"--onnx=m.onnx {RANGE} --fp16 --useGpu --noCudaGraph --saveEngine=m.engine --exportLayerInfo=built.json")
    shown = cli("--loadEngine=m.engine --dumpProfile --exportProfile=p.json --exportLayerInfo=l.json --streams=3")
    _, *layers = exported("p.json")
    assert sum(each["percentage"] for each in layers) == pytest.approx(100)
    assert list(shown["layer_ms"]) == [each["name"] for each in layers]
    assert set(shown["layer_ms"]) & {each["Name"] for each in exported("l.json")["Layers"]}
    assert exported("l.json") == exported("built.json")
