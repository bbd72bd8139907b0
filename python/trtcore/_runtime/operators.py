"""The parts of trtcore's PyTorch operators that only Python can register: their tracing rules and their drivers."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import InputError, warn
from trtcore._runtime import onnx_operators  # noqa: F401, since a saved graph may call them
from trtcore._runtime.drivers.reference import ReferenceDriver
from trtcore._runtime.drivers.tensorrt import TensorRTDriver
from trtcore._spec.signature import parsed, solve, zeros

execute = torch.ops.trtcore.execute.default
check = torch.ops.trtcore.check.default
check_cast = torch.ops.trtcore.check_cast.default
# The operators that placement calls, beside ATen's.
KERNELS = convolution_relu, depthwise_convolution, group_norm, max_pool, quantized_linear, of_quantized_weights = (
    torch.ops.trtcore.convolution_relu.default,
    torch.ops.trtcore.depthwise_convolution.default,
    torch.ops.trtcore.group_norm.default,
    torch.ops.trtcore.max_pool.default,
    torch.ops.trtcore.quantized_linear.default,
    torch.ops.trtcore.linear_of_quantized_weights.default,
)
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


def _fake_depthwise_convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: object, stride: Sequence[int], padding: Sequence[int], activation: str
) -> torch.Tensor:
    sides = [(x.shape[at + 1] + 2 * padding[at] - weight.shape[at + 1]) // stride[at] + 1 for at in range(2)]
    return x.new_empty(x.shape[0], *sides, x.shape[3])


def _fake_convolution_relu(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return (torch.conv2d if x.ndim == 4 else torch.conv3d)(x, *others)


def _fake_max_pool(
    x: torch.Tensor, size: object, stride: object, padding: object, output_size: Sequence[int]
) -> torch.Tensor:
    return x.new_empty(x.shape[0], *output_size, x.shape[3])


_library = torch.library.Library("trtcore", "FRAGMENT")
torch.library.register_fake(execute, _fake_execute, lib=_library)
torch.library.register_fake(check, _fake_check, lib=_library)
torch.library.register_fake(convolution_relu, _fake_convolution_relu, lib=_library)
torch.library.register_fake(depthwise_convolution, _fake_depthwise_convolution, lib=_library)
torch.library.register_fake(group_norm, lambda x, *others: x.new_empty(x.shape), lib=_library)
torch.library.register_fake(max_pool, _fake_max_pool, lib=_library)
torch.library.register_fake(quantized_linear, lambda x, weight, *others: x.new_empty(len(x), len(weight)), lib=_library)
torch.library.register_fake(
    of_quantized_weights, lambda x, weight, *others: x.new_empty(*x.shape[:-1], len(weight)), lib=_library
)
# Results never require grad.
for _name in ("execute", "check", "admits", "check_cast", *(each._opname for each in KERNELS)):
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")


def _reference_driver(digest: bytes, sections: Sequence[memoryview], signature: _C.Signature) -> ReferenceDriver:
    if signature.follows and signature.device == "cpu" and not signature.host and torch.cuda.is_available():
        warn("the module is on the CPU, where the slow reference executor runs it. Load it with map_location='cuda'.")
    return ReferenceDriver(digest, sections, signature)


_C.register_driver("tensorrt", TensorRTDriver)
_C.register_driver("reference", _reference_driver)
