"""Compares each kind of layer on TensorRT with the reference executor."""

import functools
from collections.abc import Callable

import torch

from trtcore._base.dtypes import dtype_name
from trtcore._cli.checks import layer_cases
from trtcore._cli.checks.case_network import CaseNetwork
from trtcore._cli.checks.support import Failed, Skipped, require_type
from trtcore._engines import tensorrt as _tensorrt
from trtcore._engines.release import CONVOLUTION_3D
from trtcore._spec.options import locate

Write = Callable[[CaseNetwork, torch.dtype], None]

# The relative and absolute error that one element may have.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TF32_TOLERANCE = 1e-2
_WITH_PRODUCTS = (layer_cases.products, layer_cases.transformers, layer_cases.quantized)


def written(write: Write, dtype: torch.dtype) -> CaseNetwork:
    net = CaseNetwork()
    write(net, dtype)
    return net


def check_layers(write: Write, dtype: torch.dtype) -> None:
    tensorrt = _tensorrt.find()
    require_type(torch.float8_e4m3fn if write is layer_cases.quantized else dtype)
    lacks = tensorrt.lacks(tensorrt.default_target(locate(None, "auto").device))
    if write is layer_cases.products and CONVOLUTION_3D in lacks:
        raise Skipped("TensorRT-RTX lacks some of these layers on Turing")
    net, differences = written(write, dtype), []
    is_rounded = write in _WITH_PRODUCTS and not tensorrt.name.endswith("without TF32")
    for label, got, want in zip(net.results, net.run(), net.expected(), strict=True):
        most = _TF32_TOLERANCE if is_rounded and want.dtype == torch.float32 else _TOLERANCES.get(want.dtype, 0)
        wrong = ~torch.isclose(got.double(), want.double(), most, most, equal_nan=True) if most else got != want
        if wrong.any():
            differences.append(f"{label} gives {got[wrong][:4].tolist()} for {want[wrong][:4].tolist()}")
    if differences:
        raise Failed("; ".join(differences))


CHECKS = {
    f"{write.__name__} in {dtype_name(dtype)}": functools.partial(check_layers, write, dtype)
    for write, dtype in layer_cases.CASES
}
