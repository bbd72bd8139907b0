"""Computes the expected results for the probe of an engine whose network is ONNX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir
import torch

from trtcore._base.accuracy import TF32_ROUNDING, Bounds
from trtcore._base.errors import UnsupportedError
from trtcore._engines.network import OnnxNetwork
from trtcore._engines.onnx.dependence import Dependence
from trtcore._engines.onnx.noise import add_noise
from trtcore._runtime.drivers.onnx_runtime import Session


def reference_for(
    network: OnnxNetwork, loudness: float
) -> tuple[Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor]], Bounds]:
    """Returns a function that runs the network on the CPU, and the bounds for comparing with its results.

    The function takes the inputs and whether to add noise. `loudness` scales that noise.
    """
    proto = onnx.load_from_string(network.model)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto)
    model = ir.from_proto(proto)
    known = Dependence(model.graph)
    if known.random or known.delicate_inputs():
        raise UnsupportedError("made-up inputs do not decide its results")
    quantizes = any("Quantize" in node.op_type for node in model.graph)
    bounds = Bounds.of((dtype for dtype, values in known.reached_by.items() if values), "fp8" if quantizes else None)

    @functools.cache
    def session(is_noisy: bool) -> Session:
        if not is_noisy:
            return Session(network, like_engine=True)
        roundings = {
            value: max(Bounds.of(known.dtypes_of(value)).rounding, TF32_ROUNDING * (value in known.factors))
            for value in known.data()
        }
        add_noise(model.graph, {value: loudness * rounding for value, rounding in roundings.items()})
        return Session(dataclasses.replace(network, model=ir.to_proto(model).SerializeToString()), like_engine=True)

    return lambda tensors, is_noisy: session(is_noisy).run(tensors), bounds
