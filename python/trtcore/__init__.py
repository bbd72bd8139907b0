"""Compiles PyTorch and ONNX models into TensorRT engines that are called like the original."""

import torch as _torch  # noqa: F401  (loads the libraries that the C++ core links)

from trtcore._api import compile, compile_generator, diagnose, explain
from trtcore._capture.decompositions import decomposition
from trtcore._diagnosis.bisection import Diagnosis
from trtcore._errors import AccuracyError, BuildError, Error, InputError, LoadError, UnsupportedError
from trtcore._files.saving import load, save, save_engine
from trtcore._input import Input
from trtcore._module import CompiledModule
from trtcore._report import Report

__version__ = "0.2.0"

__all__ = [
    "AccuracyError",
    "BuildError",
    "CompiledModule",
    "Diagnosis",
    "Error",
    "Input",
    "InputError",
    "LoadError",
    "Report",
    "UnsupportedError",
    "compile",
    "compile_generator",
    "decomposition",
    "diagnose",
    "explain",
    "load",
    "save",
    "save_engine",
]
