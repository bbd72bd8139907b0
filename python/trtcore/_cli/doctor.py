"""`trtcore doctor`, which shows what is installed and whether it can build and run an engine."""

import argparse
import dataclasses
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

import trtcore
from trtcore._base.errors import Error
from trtcore._base.onnx_extra import require_onnx
from trtcore._cli.checks import running
from trtcore._cli.output import show
from trtcore._engines import tensorrt as _tensorrt

_VARIABLES = ("TRTCORE_TENSORRT", "NVIDIA_TF32_OVERRIDE", "CUDA_VISIBLE_DEVICES")


def doctor(given: argparse.Namespace) -> int:
    """Prints the state of the installation, and returns the exit status.

    A machine with no GPU counts as healthy if it can compile, since build machines are like that.
    """
    checks = {} if given.full is None else running.select(given.full)
    advice: list[str] = []
    versions = {"trtcore": trtcore.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {"system": platform.platform(), "driver": _driver()}
    gpus = {f"cuda:{index}": _gpu(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())}
    builds = runs = False
    try:
        versions["tensorrt"] = chosen = _tensorrt.find().name
        advice += [f"{module} is not used: {each}" for module, each in _tensorrt.survey().items() if each != chosen]
        model, example = torch.nn.Conv2d(3, 8, 3).eval(), torch.ones(1, 3, 8, 8)
        trtcore.compile(model, example, executor="reference", cache=False, progress=False)
        builds = True
        # The full checks run engines too, in a process whose crash can be reported.
        if gpus and not checks:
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
    outcomes = running.outcomes_of(checks if builds else {})
    result: dict[str, Any] = {"versions": versions, "gpus": gpus, "builds_engines": builds}
    if settings := {name: os.environ[name] for name in _VARIABLES if name in os.environ}:
        result["environment"] = settings
    if not given.json:
        show(result | {"gpus": gpus or "none"} | ({} if checks else {"runs_engines": runs}), False)
        sys.stdout.writelines(f"{line}\n" for line in advice)
    ended = []
    for outcome in outcomes:
        ended.append(outcome)
        print(outcome, file=sys.stderr if given.json else sys.stdout, flush=True)
    results = [each.result for each in ended]
    runs = runs or (bool(gpus) and running.PASSED in results)
    if given.json:
        full = {"checks": list(map(dataclasses.asdict, ended))} if checks else {}
        show(result | {"runs_engines": runs, "advice": advice} | full, True)
    elif ended:
        print(f"{results.count(running.PASSED)} checks passed, and {results.count(running.FAILED)} failed.")
    return 0 if builds and (runs or not gpus) and running.FAILED not in results else 1


def _driver() -> str:
    about = Path("/proc/driver/nvidia/version")
    found = re.search(r"\b\d{3}\.\d[\d.]*", about.read_text()) if about.is_file() else None
    return found[0] if found else "unknown"


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
