"""Compiles PyTorch and ONNX models into TensorRT engines that are called like the original."""

import torch as _torch  # noqa: F401  (loads the libraries that the C++ core links)

from trtcore._api import accelerate, compile, compile_generator, decomposition, diagnose, explain, load
from trtcore._base.errors import AccuracyError, BuildError, Error, InputError, LoadError, UnsupportedError
from trtcore._base.version import __version__ as __version__
from trtcore._compiler.diagnosis import Diagnosis
from trtcore._files.old_pickles import register_old_names as _register_old_names
from trtcore._files.saving import save, save_engine
from trtcore._runtime.module import CompiledModule
from trtcore._spec.input import Input
from trtcore._spec.report import Report

_register_old_names()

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
    "accelerate",
    "compile",
    "compile_generator",
    "decomposition",
    "diagnose",
    "explain",
    "load",
    "save",
    "save_engine",
]
