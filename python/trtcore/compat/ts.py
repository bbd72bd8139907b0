"""A stand-in for `torch_tensorrt.ts`."""

from typing import Any

from trtcore.compat import _compiling, logging, ptq
from trtcore.compat._compiling import convert_method_to_trt_engine
from trtcore.compat._descriptions import Device as TorchScriptDevice
from trtcore.compat._descriptions import Input as TorchScriptInput
from trtcore.compat._rules import stand_ins

__all__ = ["TorchScriptDevice", "TorchScriptInput", "compile", "convert_method_to_trt_engine", "logging", "ptq"]
__getattr__ = stand_ins("ts.")


def compile(module: Any, inputs: Any = None, input_signature: Any = None, **settings: Any) -> Any:
    """Compiles a model, and returns a ScriptModule. `input_signature` has the nesting of the model's arguments."""
    return _compiling.compile(module, "ts", inputs, input_signature=input_signature, **settings)
