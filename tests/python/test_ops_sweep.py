"""The OpInfo sweep, and the page that is generated from it."""

import glob
import random
import re
import subprocess
import sys
from pathlib import Path

import operators_doc
import pytest
from opinfo_results import FAILURES, read_results

from trtcore._capture import decompositions

SWEEP = Path(operators_doc.__file__).with_name("opinfo_sweep.py")
ENTRIES_IN_SLICE = 6


def whole_in_float32():
    outcomes = read_results().outcomes
    return sorted(name for name, dtype in outcomes if dtype == "float32" and outcomes[name, dtype].status == "whole")


def test_the_recorded_sweep_has_no_fault():
    assert [case for case, outcome in read_results().outcomes.items() if outcome.status in FAILURES] == []
    assert len(whole_in_float32()) >= 350


def test_a_seeded_slice_of_the_sweep():
    """In a process of its own, since importing OpInfo freezes PyTorch's global flags."""
    pytest.importorskip("expecttest", reason="OpInfo needs it")
    entries = [glob.escape(name) for name in random.Random(0).sample(whole_in_float32(), ENTRIES_IN_SLICE)]
    done = subprocess.run([sys.executable, SWEEP, "--verbose", "--", *entries], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^float32: \d+ whole$", done.stdout, re.MULTILINE), done.stdout


def test_the_page_is_current():
    assert operators_doc.PATH.read_text(encoding="utf-8") == operators_doc.render(), "run tools/operators_doc.py"


def test_the_example_on_the_page_runs(monkeypatch):
    monkeypatch.setattr(decompositions, "_from_users", {})
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", operators_doc.render(), re.DOTALL)[1], names)
    assert len(names["fast"].report.engines) == 1
