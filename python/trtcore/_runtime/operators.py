"""The parts of trtcore's PyTorch operators that only Python can register: their tracing rules and their drivers."""

from collections.abc import Sequence

import torch

from trtcore._base import _C
from trtcore._base.errors import InputError, warn
from trtcore._runtime import onnx_operators  # noqa: F401, since a saved graph may call them
from trtcore._runtime.drivers.reference import ReferenceDriver
from trtcore._runtime.drivers.tensorrt import TensorRTDriver
from trtcore._runtime.kernel_operators import KERNELS
from trtcore._spec.signature import parsed, solve, zeros

execute = torch.ops.trtcore.execute.default
check = torch.ops.trtcore.check.default
check_cast = torch.ops.trtcore.check_cast.default
torch.fx.node.has_side_effect(check)


def _fake_check(anchor: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor]) -> None:
    # A real call with a meta tensor also arrives here, and must not be answered with placeholders.
    for binding, tensor in zip(parsed(signature).inputs, inputs, strict=False):
        if tensor.is_meta:
            raise InputError(f"input '{binding.name}' must hold values, but is on the meta device. Pass a real tensor.")


def _fake_execute(
    plan: torch.Tensor, signature: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int]
) -> list[torch.Tensor]:
    call = parsed(signature)
    _fake_check(plan, signature, inputs)
    symbols = solve(call, [tensor.shape for tensor in inputs]) | dict(zip(call.passed, sizes, strict=True))
    return [zeros(output, symbols, inputs[-1].device if call.follows else call.device) for output in call.outputs]


_library = torch.library.Library("trtcore", "FRAGMENT")
torch.library.register_fake(execute, _fake_execute, lib=_library)
torch.library.register_fake(check, _fake_check, lib=_library)
for _kernel, _fake in KERNELS.items():
    torch.library.register_fake(_kernel, _fake, lib=_library)
# Results never require grad.
for _name in ("execute", "check", "admits", "check_cast", *(each._opname for each in KERNELS)):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def _reference_driver(digest: bytes, sections: Sequence[memoryview], signature: _C.Signature) -> ReferenceDriver:
    if signature.follows and signature.device == "cpu" and not signature.host and torch.cuda.is_available():
        warn("the module is on the CPU, where the slow reference executor runs it. Load it with map_location='cuda'.")
    return ReferenceDriver(digest, sections, signature)


_C.register_driver("tensorrt", TensorRTDriver)
_C.register_driver("reference", _reference_driver)
