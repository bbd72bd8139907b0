"""Runs the examples of the pages that have whole ones, each page in one namespace."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_support import model_of
from trtcore._cli.main import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("page", ["debugging.md", "migrating.md", "onnx.md", "precision.md", "weights.md"])
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", ["command.md", "migrating.md"])
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("(float[n, 8] x) => (float[n, 2] y) { y = MatMul (x, w) }", w=np.ones((8, 2), np.float32))
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.ones((3, 8), np.float32))
    for line in "".join(blocks(page, "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line


def test_links_lead_somewhere():
    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name
