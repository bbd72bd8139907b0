"""No save destroys a model, an input, a pipe or a device, and one that fails leaves the old file."""

import os
import stat
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import trtcore
from onnx_support import model_of
from trtcore import compat
from trtcore._cli import arrays
from trtcore._cli.main import main

WRITERS = {
    "archive": trtcore.save,
    "engine": trtcore.save_engine,
    "page": lambda fast, path: fast.report.save(path),
    "script": lambda fast, path: compat.save(fast, path, output_format="torchscript"),
    "program": compat.save,
    "array": lambda fast, path: arrays.write(path, {"y": torch.ones(200)}),
}


@pytest.fixture(scope="module")
def fast():
    return trtcore.compile(torch.nn.Linear(3, 2), torch.ones(3), cache=False)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("(float[2, 3] x) => (float[2, 4] y) { y = MatMul (x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 4), np.float32), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.plan", size_threshold=0)
    np.save("x.npy", np.ones((2, 3), np.float32))
    os.symlink("m.plan", "soft.ts")
    os.link("m.plan", "hard.npy")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_pipe_gets_the_bytes_and_stays(fast, kind):
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(Path("pipe").read_bytes)
        WRITERS[kind](fast, "pipe")
    WRITERS[kind](fast, "file")
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    assert len(received.result()) == pytest.approx(os.path.getsize("file"), rel=0.1)


def test_an_open_descriptor_keeps_its_file_and_its_place(fast):
    with open("log", "wb", buffering=0) as log:
        log.write(b"before")
        os.symlink(f"/dev/fd/{log.fileno()}", "link")
        trtcore.save_engine(fast, "link")
        log.write(b"after")
    trtcore.save_engine(fast, "file")
    assert Path("log").read_bytes() == b"before" + Path("file").read_bytes() + b"after"


def test_printed_text_stays_out_of_a_file_that_goes_to_the_standard_output(capfd):
    os.symlink("/dev/fd/1", "out")
    assert main(["explain", "m.onnx", "--html", "out"]) == 0
    out, err = capfd.readouterr()
    assert out.rstrip().endswith("</html>")
    assert "1 engine" in err


@pytest.mark.parametrize(
    "words",
    [
        "--onnx=m.onnx --saveEngine=m.plan",
        "--onnx=m.onnx --saveEngine=absent/../m.onnx",
        "build m.onnx -o ./m.plan",
        "build m.onnx -o soft.ts",
        "run m.onnx x.npy -o hard.npy",
        "run m.onnx x=x.npy -o x.npy",
        "explain m.onnx --html m.plan",
        "bench m.onnx --inputs x.npy --html x.npy",
    ],
)
def test_no_command_overwrites_what_it_reads(words, capfd):
    before = contents()
    assert main(words.split()) == 1
    assert "name another file" in capfd.readouterr().err
    assert contents() == before


def test_no_save_overwrites_the_files_that_a_model_was_compiled_from():
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), "m.pt2")
    trtcore.explain("m.pt2")
    Path("soft.trtcore").symlink_to("m.pt2")
    fast, before = trtcore.compile("m.onnx"), contents()
    for write in WRITERS.values():
        for path in ("m.onnx", "soft.ts", "m.pt2", "soft.trtcore"):
            # trtcore.save refuses the name of another format before it looks at the file.
            is_misnamed = write is trtcore.save and not path.endswith(".trtcore")
            with pytest.raises(trtcore.InputError, match="own format" if is_misnamed else "would destroy"):
                write(fast, path)
    assert contents() == before


def test_a_compiled_file_that_was_loaded_may_be_saved_again(fast):
    compat.save(fast, "fast.ep")
    compat.load("fast.ep")
    compat.save(fast, "fast.ep")
    assert compat.load("fast.ep").module()(torch.ones(3, device=fast.device)).shape == (2,)


def test_a_full_disk_leaves_the_old_file():
    code = """
        import resource, signal, pytest, torch, trtcore
        from test_writing import WRITERS, Path, contents
        fast = trtcore.compile(torch.nn.Linear(3, 2), torch.ones(3), cache=False)
        Path("old").write_text("kept")
        before = contents()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        for write in WRITERS.values():
            with pytest.raises(OSError, match="too large: 'old'"):
                write(fast, "old")
        assert contents() == before
    """
    paths = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], capture_output=True, env=os.environ | {"PYTHONPATH": paths}
    )
    assert done.returncode == 0, done.stderr
