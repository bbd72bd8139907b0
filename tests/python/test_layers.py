"""TensorRT and the reference executor agree on every kind of layer. CI's numbers are worth as much as this.

The cases are those of `trtcore doctor --full`. The forms that csrc/network/workarounds.h keeps out of networks are
tested in test_workarounds.py.
"""

import pytest

from trtcore._cli.checks.layer_cases import CASES
from trtcore._cli.checks.layers import CHECKS, written
from trtcore._engines.layers import Replay


def test_every_kind_of_layer_has_a_case():
    kinds = {name for name in vars(Replay) if not name.startswith("_")} - {"add"}
    assert {layer.kind for case in CASES for layer in written(*case).layers} == kinds


@pytest.mark.parametrize("name", CHECKS)
def test_an_engine_builds_and_agrees_with_the_reference_executor(name):
    CHECKS[name]()
