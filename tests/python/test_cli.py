import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from cli_support import runner
from onnx_support import detector, from_tensorflow, in_runtime, model_of
from support import assert_close
from trtcore._cli import flags

RANGE = "--minShapes=input:0:1x5x7x3", "--optShapes='input:0':2x5x7x3", '--maxShapes="input:0":4x5x7x3'


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 4)

    def forward(self, ids, x):
        return self.table(ids) + x, x * 2


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    return runner(tmp_path, monkeypatch, capfd)


@pytest.mark.parametrize("name", ["m.trtcore", "m.ts", pytest.param("m.engine", marks=pytest.mark.gpu)])
def test_build_inspect_run_and_bench(cli, name):
    assert cli("build", "tf.onnx", "-o", name, *RANGE, "--json")["report"]["repairs"][0]["op"] == "Resize"
    assert cli("inspect", name, "--json")["inputs"] == {"input:0": "float32[1..4, 5, 7, 3]"}
    np.save("x.npy", np.asfortranarray(x := torch.randn(3, 5, 7, 3).numpy()).astype(">f4"))
    assert cli("run", name, "-o", "y.npy", "x.npy") == "output: float32[3, 12, 16, 4]\n"
    assert_close(torch.from_numpy(np.load("y.npy")), in_runtime("tf.onnx", torch.from_numpy(x)))
    timed = cli("bench", name, "--iterations=7", "--warmUp=0", "--shapes=input:0:4x5x7x3", "--json")
    assert (timed["iterations"], timed["shapes"]) == (7, {"input:0": [4, 5, 7, 3]})
    assert list(timed["latency_ms"]) == ["mean", "min", "median", "p90", "p95", "p99", "max"]
    assert cli(f"--loadEngine={name}", "--iterations", "2", "--json")["shapes"] == {"input:0": [2, 5, 7, 3]}
    assert "1..4" in cli("bench", name, "--shapes=input:0:99999999x5x7x3", fails=True).replace(" to ", "..")


@pytest.mark.parametrize("source", ["m.pt2", "m.pt"])
@pytest.mark.parametrize("name", ["m.trtcore", "m.ts"])
def test_pytorch_files(cli, source, name):
    model, ids, x = Pair(), torch.tensor([3, 8, 1]), torch.randn(3, 4)
    rows = {0: torch.export.Dim("rows", max=6)}
    torch.export.save(torch.export.export(model, (ids, x), dynamic_shapes=(rows, rows)), "m.pt2")
    torch.jit.save(torch.jit.script(model), "m.pt")
    np.savez("in.npz", x=x.numpy(), ids=ids.numpy())
    assert list(cli("inspect", source, "--json")["inputs"]) == ["ids", "x"]
    cli("build", source, "-o", name, "--inputs", "in.npz", "--minShapes=ids:1,x:1x4", "--maxShapes=ids:5,x:5x4")
    cli("run", name, "in.npz", "-o", "out.npz")
    assert_close(
        tuple(map(torch.from_numpy, np.load("out.npz").values())), tuple(each.detach() for each in model(ids, x))
    )
    assert "name an .npz file" in cli("run", name, "in.npz", "-o", "out.npy", fails=True)
    assert "1 engine" in cli("explain", "m.pt2")
    assert "--shapes=ids:SHAPE,x:SHAPE" in cli("build", "m.pt", "-o", "n.ts", fails=True)
    assert "compiled already" in cli("build", name, "-o", "n.ts", fails=True)


def test_trtexecs_flags(cli):
    words = (
        "--fp16",
        "--memPoolSize=workspace:256",
        "--builderOptimizationLevel=1",
        "--verbose",
        "--iterations=3",
        "--warmUp=1",
    )
    result = cli("--onnx=tf.onnx", "--saveEngine=tf.plan", *RANGE, *words, "--json")
    assert (result["report"]["precision"], result["iterations"]) == ("float16", 3)
    assert Path("tf.plan").stat().st_size
    assert "precision: bfloat16" in cli("--onnx", "tf.onnx", "--shapes=*:2x5x7x3", "--bf16")


def test_repeated_shapes_are_merged(cli):
    onnx.save(model_of("(float[n] a, float[m] b) => (float[k] y) { y = Concat <axis = 0> (a, b) }"), "m.onnx")
    cli("build", "m.onnx", "-o", "m.trtcore", "--shapes=a:2", "--shapes=b:3", "--shapes=a:2")
    assert cli("inspect", "m.trtcore", "--json")["inputs"] == {"a": "float32[2]", "b": "float32[3]"}


def test_a_program_keeps_its_range_when_given_values(cli):
    shapes = [{0: torch.export.Dim("rows", max=6)}]
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(3),), dynamic_shapes=shapes), "m.pt2")
    np.save("x.npy", np.ones(4, np.float32))
    cli("build", "m.pt2", "-o", "m.trtcore", "--inputs", "x.npy")
    assert cli("inspect", "m.trtcore", "--json")["inputs"] == {"input": "float32[1..6]"}


def test_the_suggested_shapes_work(cli):
    line = cli("--onnx=tf.onnx", fails=True)
    assert "1 engine" in cli("--onnx=tf.onnx", *line.partition("for a range, ")[2].split())


def test_explain_and_inspect_a_detector(cli):
    onnx.save(detector(), "d.onnx")
    assert cli("explain", "d.onnx", "--json", "--html")["fallbacks"][0]["module"] == "suppress"
    assert "NonMaxSuppression" in Path("report.html").read_text(encoding="utf-8")
    assert cli("inspect", "d.onnx", "--json")["outputs"] == {"boxes": "float32[?, 4]", "kept": "int64[?, 3]"}


def test_arrays_by_name_and_of_another_type(cli):
    onnx.save(
        model_of("(float[2] a, float[2] b) => (float[2] file, float[2] y) { file = Sub (a, b) \n y = Neg (a) }"),
        "m.onnx",
    )
    np.save("one.npy", np.ones(2, np.float32))
    np.save("wide.npy", np.full(2, 5.0))
    assert "--cast-inputs" in cli("run", "m.onnx", "one.npy", "a=wide.npy", fails=True)
    cli("run", "m.onnx", "one.npy", "a=wide.npy", "--cast-inputs", "-o", "out.npz")
    assert np.load("out.npz")["file"].tolist() == [4, 4]
    assert "no array for 'b'" in cli("run", "m.onnx", "one.npy", fails=True)
    assert "'tf.onnx' is not a whole .npy" in cli("run", "m.onnx", "tf.onnx", fails=True)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--onnx=tf.onnx --int9 --plugin=x.so", "--int9, --plugin"),
        ("--onnx=tf.onnx --fp", "--fp"),
        ("build tf.onnx -o m.ts --fp16 --bf16", "--bf16"),
        ("--fp16 build tf.onnx -o m.ts", "--fp16 goes after"),
        ("--fp16", "--onnx=FILE"),
        ("--onnx=tf.onnx --shapes=input:0:1x?x3", "'1x?x3'"),
        ("--onnx=tf.onnx --shapes=input:0:-1x3", "'-1x3'"),
        ("--onnx=tf.onnx --shapes=1x5x7x3", "'1x5x7x3'"),
        ("--onnx=tf.onnx --shapes=input:0:1,5,7,3", "'5,7,3'"),
        ("--onnx=tf.onnx --shapes=input:1x5x7x3", "inputs are input:0"),
        ("--onnx=tf.onnx --shapes=input:0:1x5x7", "does not allow (1, 5, 7)"),
        ("--onnx=tf.onnx --minShapes=input:0:1x5x7x3", "--maxShapes"),
        ("--onnx=tf.onnx --minShapes=input:0:4x5x7x3 --maxShapes=input:0:2x5x7x3", "'input:0'"),
        ("--onnx=tf.onnx --memPoolSize=dlaSRAM:1", "dlaSRAM"),
        ("--onnx=tf.onnx --memPoolSize=workspace:1,workspace:2", "twice"),
        ("--onnx=tf.onnx --onnx=other.onnx", "--onnx: it is given twice"),
        ("build tf.onnx -o a.ts --output b.ts", "given twice"),
        ("--onnx=tf.onnx --minShapes=x:1 --min-shapes=x:2", "'x' has two shapes"),
        ("--onnx=tf.onnx --iterations=0", "--iterations"),
        ("--onnx=tf.onnx --saveEngine=nowhere/m.engine", "no folder"),
        ("--onnx=tf.onnx --saveEngine=tf.onnx", "the model itself"),
        ("build tf.onnx -o m.zip", ".trtcore"),
        ("build absent.onnx -o m.ts", "'absent.onnx'"),
        ("build . -o m.ts", "folder"),
        ("--loadEngine=absent.engine", "'absent.engine'"),
    ],
)
def test_bad_flags(cli, words, named):
    assert named in cli(*words.split(), fails=True)


@pytest.mark.parametrize("command", [("build", "-o", "out.trtcore"), ("inspect",), ("bench",)])
def test_bad_files(cli, command):
    onnx.save(from_tensorflow(), "outer.onnx", save_as_external_data=True, location="outer.data", size_threshold=100)
    Path("outer.data").unlink()
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "cut.pt2")
    torch.save({}, "weights.pt")
    Path("cut.pt2").write_bytes(Path("cut.pt2").read_bytes()[:999])
    Path("cut.onnx").write_bytes(Path("tf.onnx").read_bytes()[:700])
    Path("pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    Path("page.onnx").write_text("<!DOCTYPE html><html></html>")
    Path("empty.onnx").touch()
    causes = {"outer.onnx": "outer.data", "cut.pt2": "cut off", "cut.onnx": "cut off", "pointer.onnx": "Git LFS"}
    for name, cause in (causes | {"page.onnx": "not an ONNX", "empty.onnx": "empty", "weights.pt": "neither"}).items():
        line = cli(command[0], name, *command[1:], fails=True)
        assert cause in line
        assert name.partition(".")[0] in line


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a:1x2,b:3", {"a": (1, 2), "b": (3,)}),
        ("a:0:1X2, b:0:3,", {"a:0": (1, 2), "b:0": (3,)}),
        ("\\'a:0\\':1,\"b,c\":2", {"a:0": (1,), "b,c": (2,)}),
        ("a:scalar,b:", {"a": (), "b": ()}),
    ],
)
def test_shapes(text, shapes):
    assert flags.shapes(text) == shapes


def test_sizes():
    sizes = [
        "workspace:1024",
        "workspace:1G",
        "workspace:1024MiB",
        "1048576K",
        "workspace:1073741824B",
        "workspace:1.0gb",
    ]
    assert set(map(flags.workspace_bytes, sizes)) == {1 << 30}
    with pytest.raises(argparse.ArgumentTypeError):
        flags.workspace_bytes("workspace:lots")


def test_doctor(cli, monkeypatch):
    found = cli("doctor", "--json")
    assert (found["builds_engines"], found["runs_engines"]) == (True, torch.cuda.is_available())
    assert found["versions"]["torch"] == torch.__version__
    monkeypatch.setenv("TRTCORE_TENSORRT", "no_such_module")
    done = subprocess.run([sys.executable, "-m", "trtcore", "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "pip install 'tensorrt-rtx" in done.stdout
