"""`trtcore doctor --full`. test_layers.py runs its checks of layers."""

import functools
import json
import os

import pytest
import torch

from trtcore._cli.checks import layers, running, support
from trtcore._cli.main import main
from trtcore._runtime.drivers import reference_layers


@pytest.mark.tf32
@pytest.mark.parametrize("name", running.select(["faults:", "calls:"]))
def test_a_check_passes(name):
    (check,) = running.select([name]).values()
    result, reason = running._attempt(check)
    assert result == running.PASSED or (reason == "there is no GPU" and not torch.cuda.is_available()), reason


def test_wrong_results_fail_a_check(monkeypatch):
    run = layers.CaseNetwork.run
    monkeypatch.setattr(layers.CaseNetwork, "run", lambda net: [each + 0.01 for each in run(net)])
    with pytest.raises(support.Failed, match=r"group_normalization .* gives"):
        layers.CHECKS["group_norms in float32"]()
    monkeypatch.setattr(reference_layers, "activation", lambda x, **_: x * torch.nan)
    with pytest.raises(support.Failed, match="in call 0"):
        support.agree(torch.tanh, torch.randn(4), executor="reference")


def test_a_crash_is_reported_and_the_other_checks_run(monkeypatch, capsys):
    checks = {"crashes": functools.partial(os._exit, 1), "passes": int, "raises": functools.partial(int, "x")}
    monkeypatch.setattr(running, "select", lambda words: checks)
    assert main(["doctor", "--full", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["checks"]
    assert [(each["result"], each["reason"][:19]) for each in found] == [
        ("FAILED", "the process crashed"),
        ("ok", ""),
        ("FAILED", "ValueError: invalid"),
    ]


def test_an_unknown_check_is_refused(capsys):
    assert main(["doctor", "--full", "nonsense"]) == 1
    assert "no check has 'nonsense'" in capsys.readouterr().err
