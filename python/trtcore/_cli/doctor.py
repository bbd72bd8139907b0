"""`trtcore doctor`, which shows what is installed and whether it can build and run an engine."""

import argparse
import importlib.metadata
import platform
from typing import Any

import torch

import trtcore
from trtcore._base.errors import Error
from trtcore._base.onnx_extra import require_onnx
from trtcore._cli.output import show
from trtcore._engines import tensorrt as _tensorrt


def doctor(given: argparse.Namespace) -> int:
    """Prints the state of the installation, and returns the exit status.

    A machine with no GPU counts as healthy if it can compile, since build machines are like that.
    """
    advice: list[str] = []
    versions = {"trtcore": trtcore.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    gpus = {f"cuda:{index}": _gpu(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())}
    builds = runs = False
    try:
        versions["tensorrt"] = _tensorrt.find().name
        model, example = torch.nn.Conv2d(3, 8, 3).eval(), torch.ones(1, 3, 8, 8)
        trtcore.compile(model, example, executor="reference", cache=False, progress=False)
        builds = True
        if gpus:
            trtcore.compile(model, example, executor="tensorrt", cache=False, progress=False)
            runs = True
    except Error as error:
        advice.append(str(error))
    if not gpus:
        remedy = "an NVIDIA driver, on a machine with a GPU" if torch.version.cuda else "a CUDA build of torch"
        advice.append(
            f"PyTorch sees no GPU, so results come from the reference executor. To run engines, install {remedy}."
        )
    try:
        require_onnx()
        versions["onnx"] = importlib.metadata.version("onnx")
        versions["onnxruntime"] = importlib.import_module("onnxruntime").__version__
    except Error as error:
        advice.append(str(error))
    result: dict[str, Any] = {"versions": versions, "gpus": gpus, "builds_engines": builds, "runs_engines": runs}
    show(result | ({"advice": advice} if given.json else {"gpus": gpus or "none"}), given.json)
    for line in () if given.json else advice:
        print(line)
    return 0 if builds and (runs or not gpus) else 1


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
