"""Checks the manual: its examples run, each page in one namespace, and its links and paths lead somewhere."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import operators_doc
import pytest

from onnx_support import model_of
from trtcore._cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    return re.findall(r"^trtcore (.*)", "".join(blocks(page, "sh")), re.MULTILINE)


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)


def links(page):
    """The file, relative to the root, and the anchor of each link within the repository."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield str(((ROOT / page).parent / path).resolve().relative_to(ROOT.resolve())) if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of("(float[n, 8] x) => (float[n, 2] y) { y = MatMul (x, w) }", w=np.ones((8, 2), np.float32))
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.ones((3, 8), np.float32))
    for line in commands(page):
        assert main(shlex.split(line, comments=True)) == 0, line


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert (ROOT / target).exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES)
def test_named_paths_exist(page):
    """A path that begins with an underscore is one within the Python package."""
    text = PAGES[page]
    paths = re.findall(r"[` ]((?:benchmarks|csrc|docs|examples|python|tests|tools)/[\w./-]*\w)", text)
    paths += [f"python/trtcore/{each}" for each in re.findall(r"`(_\w+(?:/[\w./]*|\.py))`", text)]
    assert [each for each in paths if not (ROOT / each).exists()] == []


def test_every_page_of_the_manual_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert {page for page in PAGES if page.startswith("docs/")} <= linked


def test_the_generated_pages_are_current():
    assert PAGES["docs/operators.md"] == operators_doc.render(), "run tools/operators_doc.py"
    assert PAGES["docs/internals/opinfo-sweep.md"] == operators_doc.render_sweep(), "run tools/operators_doc.py"


def test_the_walk_through_quotes_the_source():
    sources = "csrc/convert/activations.cpp", "tests/python/test_ops_pointwise.py"
    code = " ".join(" ".join((ROOT / each).read_text(encoding="utf-8").split()) for each in sources)
    quoted = blocks("CONTRIBUTING.md", "(?:cpp|text)")
    assert quoted
    for block in quoted:
        assert " ".join(block.split()) in code
