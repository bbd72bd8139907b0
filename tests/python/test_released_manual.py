"""The examples of the released manual still run unchanged, each page in one namespace."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_support import model_of
from trtcore._cli.main import main

HERE = Path(__file__).parent
RELEASED = dict(
    re.findall(r"^=== (\S+)\n(.*?)(?=^=== |\Z)", (HERE / "saved/manual-0.1.0.txt").read_text("utf-8"), re.M | re.S)
)


def code_of(text, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize("page", [page for page, text in RELEASED.items() if code_of(text, "python")])
def test_python(page, tmp_path, monkeypatch):
    code = code_of(RELEASED[page], "python")
    today = HERE.parents[1] / page
    if today.exists() and code_of(today.read_text("utf-8"), "python").startswith(code):
        pytest.skip("today's page begins with the same examples, and test_docs.py runs those")
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", [page for page, text in RELEASED.items() if code_of(text, "sh")])
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("(float[n, 8] x) => (float[n, 2] y) { y = MatMul (x, w) }", w=np.ones((8, 2), np.float32))
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.ones((3, 8), np.float32))
    for line in code_of(RELEASED[page], "sh").splitlines():
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
