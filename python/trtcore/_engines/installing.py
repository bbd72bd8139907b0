"""Says how to install and choose a TensorRT that works on this machine."""

import os
import platform

import torch

# The two Python modules, and the environment variable that names one.
CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
CHOICE = "TRTCORE_TENSORRT"


def choice_hint() -> str:
    """A sentence on how the TensorRT is chosen, for a message that another choice might have avoided."""
    if chosen := os.environ.get(CHOICE):
        return f"{CHOICE} is '{chosen}'."
    return f"{CHOICE} chooses between '{CLASSIC}' and '{RTX}' where both are installed."


def install_hint() -> str:
    """A sentence with the command for this platform, and for the CUDA release that PyTorch runs on."""
    if "tegra" in platform.release():
        return (
            "On Jetson, TensorRT comes from JetPack: run 'sudo apt install python3-libnvinfer', and create the "
            "virtual environment with --system-site-packages."
        )
    # The plain names stand for the CUDA 13 builds, which do not start on a CUDA 12 driver.
    is_cuda_12 = (torch.version.cuda or "").startswith("12.")
    build = "-cu12" if is_cuda_12 else ""
    first = "pip uninstall the tensorrt packages for CUDA 13 (pip list shows them), then " if is_cuda_12 else ""
    return (
        f"To install TensorRT, {first}pip install 'tensorrt-rtx{build}>=1.6.1,<1.7' for RTX GPUs (Turing or later), "
        f"or 'tensorrt{build}>=10.3' for data-centre GPUs."
    )
