"""Runs the examples of the manual, each page in one namespace."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_support import model_of
from trtcore._cli.main import main

DOCS = Path(__file__).parents[2] / "docs"
PAGES = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")])


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda x: x.name
)
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", ["command.md", "migrating.md", "../README.md"])
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("(float[n, 8] x) => (float[n, 2] y) { y = MatMul (x, w) }", w=np.ones((8, 2), np.float32))
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.ones((3, 8), np.float32))
    lines = re.findall(r"^trtcore (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert lines
    for line in lines:
        assert main(shlex.split(line, comments=True)) == 0, line


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page.name


def test_the_walk_through_quotes_the_source():
    sources = "csrc/convert/activations.cpp", "tests/python/test_ops_pointwise.py"
    code = " ".join(" ".join((DOCS.parent / each).read_text(encoding="utf-8").split()) for each in sources)
    for block in blocks("../CONTRIBUTING.md", "(?:cpp|text)"):
        assert " ".join(block.split()) in code
