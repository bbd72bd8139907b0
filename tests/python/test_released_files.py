"""Files that every later release must open. All were compiled with no GPU; each name says by which TensorRT-RTX."""

import pickle
import warnings
from pathlib import Path

import pytest
import torch

import trtcore
from shipping import Frozen
from support import DEVICE, TF32_BOUND, TOLERANCE, on_device
from trtcore._engines import tensorrt as _tensorrt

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


@pytest.mark.parametrize(("prefix", "builder"), [*RELEASES.items(), ("v2-rtx1.6.1", RELEASES["v1-rtx1.6.1"])])
def test_engines_only(prefix, builder):
    path = SAVED / f"{prefix}-engines.trtcore"
    if builder != _tensorrt.find().name:
        with pytest.raises(trtcore.LoadError, match=f"was built by {builder}"):
            trtcore.load(path)
        return
    fast = trtcore.load(path)
    assert fast.report.engines[0].inputs == ["float32[1..6, 4]"]
    if DEVICE.type == "cuda":
        check(fast)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("prefix", RELEASES)
def test_torchscript(prefix, unpacked):
    messages = rebuilds_while(lambda: check(torch.jit.load(unpacked(".ts", prefix), DEVICE)))
    assert len(messages) == (DEVICE.type == "cuda" and RELEASES[prefix] != _tensorrt.find().name)


def test_version_2_with_lanes_and_a_profile_for_one_row(unpacked):
    fast = trtcore.load(unpacked("-portable.trtcore"))
    assert all("\nlane " in text and "\nsingle 0 " in text for _, text in fast._contents.programs[0].engines())
    check(fast)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_version_2_torchscript(unpacked):
    check(torch.jit.load(unpacked(".ts"), DEVICE))


def test_version_2_torch_save(unpacked):
    fast = torch.load(unpacked(".pt"), DEVICE, weights_only=False)
    assert fast.report.fallbacks[0].source.startswith("shipping.py:")
    check(fast)


def test_version_2_exported_program(unpacked):
    """It was exported on the CPU, and stays there."""
    x = torch.randn(5, 4)
    torch.testing.assert_close(torch.export.load(unpacked(".pt2")).module()(x), Frozen()(x))


def test_version_2_onnx():
    x = torch.randn(3, 4)
    torch.testing.assert_close(trtcore.load(SAVED / "v2-rtx1.6.1-onnx.trtcore")(on_device(x)).cpu(), x.relu() * 3)


@pytest.mark.parametrize("kind", ["archive", "pickle"])
def test_version_2_state_goes_on_from_where_it_was_saved(kind, unpacked):
    if kind == "archive":
        fast = trtcore.load(SAVED / "v2-rtx1.6.1-state.trtcore")
    else:
        fast = pickle.loads(unpacked("-state.pickle").read_bytes())
    assert [fast(torch.ones(2, device=fast.device)).tolist() for _ in range(2)] == [[4, 4], [6, 6]]
