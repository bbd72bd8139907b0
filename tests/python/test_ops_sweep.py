"""The recorded OpInfo sweep, and the tenth of it that each commit runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import opinfo_results
import pytest
from opinfo_results import FAILURES, SEED_VARIABLE, is_in_slice, read_results, slice_seed

SWEEP = Path(opinfo_results.__file__).with_name("opinfo_sweep.py")


def whole_in_float32():
    outcomes = read_results().outcomes
    return sorted(name for name, dtype in outcomes if dtype == "float32" and outcomes[name, dtype].status == "whole")


def test_the_recorded_sweep_has_no_fault():
    assert [case for case, outcome in read_results().outcomes.items() if outcome.status in FAILURES] == []
    assert len(whole_in_float32()) >= 350


def test_this_commit_s_slice_of_the_sweep():
    """In a process of its own, since importing OpInfo freezes PyTorch's global flags."""
    pytest.importorskip("expecttest", reason="OpInfo needs it")
    jobs = min(8, max(1, os.cpu_count() // 2))
    command = [sys.executable, str(SWEEP), f"--slice={slice_seed()}", f"--jobs={jobs}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
    assert re.search(r"^float32: .*\d+ whole", done.stdout, re.MULTILINE), done.stdout


def test_each_seed_chooses_another_tenth():
    cases = read_results().outcomes
    first, second = ({case for case in cases if is_in_slice(case, seed)} for seed in ("a1", "a2"))
    assert 0.08 < len(first) / len(cases) < 0.12 and len(first & second) < len(first) / 4


def test_the_seed_is_the_variable_else_the_commit_else_zero(monkeypatch, tmp_path):
    monkeypatch.setattr(opinfo_results, "PATH", tmp_path / "results.tsv")
    monkeypatch.setenv(SEED_VARIABLE, "mine")
    assert slice_seed() == "mine"
    monkeypatch.delenv(SEED_VARIABLE)
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))
    assert slice_seed() == "0"
    monkeypatch.setenv("PATH", str(tmp_path))
    assert slice_seed() == "0"
    (tmp_path / "git").write_text("#!/bin/sh\necho 0123456789abcdef\n")
    (tmp_path / "git").chmod(0o755)
    assert slice_seed() == "0123456789ab"
