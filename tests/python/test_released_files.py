"""Files that every later release must open. All were compiled with no GPU; each name says by which TensorRT-RTX."""

import warnings
from pathlib import Path

import pytest
import torch

import trtcore
from shipping import Frozen
from support import DEVICE, TF32_BOUND, TOLERANCE, on_device
from trtcore import _tensorrt

pytestmark = pytest.mark.tf32

SAVED = Path(__file__).parent / "saved"
RELEASES = {"v1-rtx1.6.1": "TensorRT-RTX 1.6.1.120", "v1-rtx1.7.1": "TensorRT-RTX 1.7.1.116"}


def rebuilds_while(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught if "rebuilding" in str(each.message)]


def check(module):
    for batch in (1, 5):
        x = torch.randn(batch, 4)
        got, want = module(on_device(x)), Frozen()(x)
        assert got["hidden"].device == DEVICE
        assert got["mixed"].dtype == torch.float64
        tolerance = TF32_BOUND if DEVICE.type == "cuda" else TOLERANCE[torch.float32]
        torch.testing.assert_close(dict(got), dict(want), rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize("prefix", RELEASES)
def test_portable(prefix):
    def load_twice():
        for _ in range(2):
            fast = trtcore.load(SAVED / f"{prefix}-portable.trtcore")
            assert (fast.report.builder, len(fast.report.engines)) == (_tensorrt.find().name, 1)
            assert fast.report.fallbacks[0].source.startswith("shipping.py:")
            check(fast)

    messages = rebuilds_while(load_twice)
    assert len(messages) == (RELEASES[prefix] != _tensorrt.find().name)
    assert all(f"was built by {RELEASES[prefix]}" in each for each in messages)


@pytest.mark.parametrize("prefix", RELEASES)
def test_engines_only(prefix):
    path = SAVED / f"{prefix}-engines.trtcore"
    if RELEASES[prefix] != _tensorrt.find().name:
        with pytest.raises(trtcore.LoadError, match=f"was built by {RELEASES[prefix]}"):
            trtcore.load(path)
        return
    fast = trtcore.load(path)
    assert fast.report.engines[0].inputs == ["float32[1..6, 4]"]
    if DEVICE.type == "cuda":
        check(fast)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("prefix", RELEASES)
def test_torchscript(prefix):
    messages = rebuilds_while(lambda: check(torch.jit.load(SAVED / f"{prefix}.ts", DEVICE)))
    assert len(messages) == (DEVICE.type == "cuda" and RELEASES[prefix] != _tensorrt.find().name)


def test_version_2_with_lanes_and_a_profile_for_one_row():
    fast = trtcore.load(SAVED / "v2-rtx1.6.1-portable.trtcore")
    assert all("\nlane " in text and "\nsingle 0 " in text for _, text in fast._programs[0].engines())
    check(fast)
