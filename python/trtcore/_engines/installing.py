"""Says how to install a TensorRT that works on this machine."""

import platform

import torch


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
