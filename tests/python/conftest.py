import logging
import lzma
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from opinfo_results import SEED_VARIABLE, slice_seed


def pytest_addoption(parser):
    parser.addoption("--tf32", action="store_true", help="on a GPU, run just the tests marked tf32 or alone")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("filterwarnings", "ignore:trtcore. there is no GPU")
    # pytest gives a handler to each logger that does not propagate, which would turn on PyTorch's slow trace log.
    logging.getLogger("torch.__trace").propagate = True
    config.addinivalue_line("markers", "tf32: needs engines as users get them, with TF32 on")
    config.addinivalue_line("markers", "alone: needs the GPU to itself, and so joins the serial run of --tf32")
    # Without TF32, float32 results can be held to the same tolerance on every executor. TensorRT reads the switch
    # once in a process, so the tests that need it on have a run of their own.
    if torch.cuda.is_available() and not config.getoption("--tf32"):
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_report_header():
    return f"slice of the OpInfo sweep: {SEED_VARIABLE}={slice_seed()}"


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available() or config.getoption("--tf32"):
        apart = ("tf32", "alone") if torch.cuda.is_available() else ("tf32",)
        items[:] = [item for item in items if any(map(item.get_closest_marker, apart)) == config.getoption("--tf32")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def untimed_inference(monkeypatch):
    """Turns gradients off, and lets `accelerate` keep every engine, since those of tiny models may lose on a GPU."""
    monkeypatch.setattr("trtcore._hybrid.accelerate.compiling.milliseconds", lambda *_: (0.0, 0.0))
    with torch.no_grad():
        yield


@pytest.fixture
def quantized_whatever_it_costs(monkeypatch):
    """Keeps every layer quantised, since those of tiny models gain nothing on a GPU."""
    monkeypatch.setattr("trtcore._compiler.precision.gains._FOR_SPEED", ())


@pytest.fixture
def shortcut_answers(monkeypatch):
    """Lets shortcuts be compiled and kept on any machine, and gives a list of their answers, with [] for none."""
    from trtcore._hybrid.accelerate import compiling, shortening
    from trtcore._hybrid.accelerate.shortcut import Shortcut

    answers, answer = [], Shortcut.answer
    monkeypatch.setattr(shortening, "timing", SimpleNamespace(timed_gpu=lambda builder: "a GPU"))
    monkeypatch.setattr(shortening, "milliseconds", lambda *given: (1, 2))
    monkeypatch.setattr(compiling, "milliseconds", lambda *given: (1, 2))
    monkeypatch.setattr(Shortcut, "answer", lambda *given: answers.append(answer(*given)) or answers[-1])
    return answers


@pytest.fixture
def unpacked(tmp_path):
    """Gives the path of a released file that is kept packed."""

    def unpack(ending, prefix="v2-rtx1.6.1"):
        path = tmp_path / f"{prefix}{ending}"
        path.write_bytes(lzma.decompress((Path(__file__).parent / "saved" / f"{path.name}.xz").read_bytes()))
        return path

    return unpack
