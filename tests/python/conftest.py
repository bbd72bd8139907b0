import logging
import os

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("filterwarnings", "ignore:trtcore. there is no GPU")
    # pytest gives a handler to each logger that does not propagate, which would turn on PyTorch's slow trace log.
    logging.getLogger("torch.__trace").propagate = True
    # Without TF32, float32 results can be held to the same tolerance on every executor.
    if torch.cuda.is_available():
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch, tmp_path):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture
def default_tf32(monkeypatch):
    """Engines as users get them."""
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
