"""A stand-in for Torch-TensorRT: `import trtcore.compat as torch_tensorrt`.

docs/migrating.md lists what each of its names and settings does here.
"""

import importlib.metadata as _metadata

from trtcore._base import torch_internals as _internals
from trtcore._base.version import __version__ as __version__
from trtcore.compat import dynamo, logging, ptq, runtime, ts
from trtcore.compat._compiling import compile, convert_method_to_trt_engine
from trtcore.compat._descriptions import Device, DeviceType, EngineCapability, Input, dtype, memory_format
from trtcore.compat._mutable import MutableTorchTensorRTModule
from trtcore.compat._rules import stand_ins as _stand_ins
from trtcore.compat._saving import load, save

__all__ = [
    "Device",
    "DeviceType",
    "EngineCapability",
    "Input",
    "MutableTorchTensorRTModule",
    "TensorFormat",
    "compile",
    "convert_method_to_trt_engine",
    "dtype",
    "dynamo",
    "load",
    "logging",
    "memory_format",
    "ptq",
    "runtime",
    "save",
    "ts",
]
__getattr__ = _stand_ins("")
TensorFormat = memory_format

# Registering the back end itself would make a later import of Torch-TensorRT fail. Entry points give way to it.
for _name in ("tensorrt", "torch_tensorrt", "aot_torch_tensorrt_aten"):
    _internals.dynamo_backends.setdefault(_name, _metadata.EntryPoint(_name, "trtcore.compat.dynamo:backend", ""))
