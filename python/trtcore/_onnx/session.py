"""Runs an ONNX network on the CPU."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator

from trtcore._errors import InputError, UnsupportedError
from trtcore._network import OnnxNetwork
from trtcore._onnx.graphs import T, to_numpy, to_torch
from trtcore._onnx.retyping import Retyper
from trtcore._progress import log

# ONNX Runtime takes and gives NumPy's own types only.
_BEYOND_NUMPY = (T.BFLOAT16, T.FLOAT8E4M3FN, T.FLOAT8E5M2)
_SILENT = 4


class Session:
    """Uses ONNX Runtime, or ONNX's slow reference implementation for the opsets and types that that lacks."""

    def __init__(self, network: OnnxNetwork) -> None:
        graph = onnx.load_from_string(network.model).graph
        self._names = [each.name for each in graph.input]
        with _without_bfloat16_arithmetic(network, graph).on_disk() as path:
            try:
                if any(each.type.tensor_type.elem_type in _BEYOND_NUMPY for each in (*graph.input, *graph.output)):
                    raise UnsupportedError("it takes no arrays of this type")
                self._runner: Any = _runtime(path)
            except Exception as refusal:  # ONNX Runtime's exceptions have no common base
                log.info("ONNX Runtime refuses the model, so ONNX's reference implementation runs it: %s", refusal)
                try:
                    self._runner = ReferenceEvaluator(onnx.load(path))
                except Exception:
                    reason = str(refusal).rpartition(" failed:")[2].strip()
                    raise UnsupportedError(f"ONNX Runtime cannot run the model: {reason}") from None

    def arrays(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                return self._runner.run(None, dict(zip(self._names, map(to_numpy, tensors), strict=True)))
        except Exception as error:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise InputError(f"the model fails on these inputs, of shapes {shapes}: {error}") from None

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [to_torch(np.asarray(array)) for array in self.arrays(tensors)]


def _without_bfloat16_arithmetic(network: OnnxNetwork, graph: onnx.GraphProto) -> OnnxNetwork:
    """ONNX Runtime has next to none. As in an engine, a node computes in float32 and rounds once."""
    if not any(each.type.tensor_type.elem_type == T.BFLOAT16 for each in graph.value_info):
        return network
    model = ir.from_proto(onnx.load_from_string(network.model))
    retyper = Retyper(model, folds_constants=False)
    for node in list(model.graph.all_nodes()):
        retyper.retype(node, T.BFLOAT16, T.FLOAT)
    return dataclasses.replace(network, model=ir.to_proto(model).SerializeToString())


def _runtime(path: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    # Its fusions of quantised operators change results.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
