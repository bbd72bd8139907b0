"""Runs an ONNX network on the CPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_loop

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.progress import log
from trtcore._engines.network import OnnxNetwork
from trtcore._engines.onnx.graphs import T, to_numpy, to_torch
from trtcore._engines.onnx.retyping import retype

# ONNX Runtime takes and gives NumPy's own types only.
_BEYOND_NUMPY = (T.BFLOAT16, T.FLOAT8E4M3FN, T.FLOAT8E5M2)
_SILENT = 4
# Every supported release of ONNX Runtime has it.
_KNOWN_OPSET = 21


class Session:
    """Runs one ONNX network on the CPU.

    It uses ONNX Runtime, or ONNX's slow reference implementation for the opsets and types that ONNX Runtime lacks. With
    `like_engine`, float16 nodes round their results as they would in an engine.
    """

    def __init__(self, network: OnnxNetwork, like_engine: bool = False) -> None:
        proto = onnx.load_from_string(network.model)
        self._names = [each.name for each in proto.graph.input]
        model = ir.from_proto(proto)
        _downgrade_opset(model)
        # In an engine a node of a half type computes in float32 and rounds. ONNX Runtime skips the rounding for
        # float16, and has next to no arithmetic in bfloat16.
        for dtype in (T.BFLOAT16, T.FLOAT16) if like_engine else (T.BFLOAT16,):
            retype(model, list(model.graph.all_nodes()), dtype, T.FLOAT, literal=True)
        with dataclasses.replace(network, model=ir.to_proto(model).SerializeToString()).on_disk() as path:
            try:
                if any(value.dtype in _BEYOND_NUMPY for value in (*model.graph.inputs, *model.graph.outputs)):
                    raise UnsupportedError("it takes no arrays of this type")
                self._runner: Any = _runtime(path)
            except Exception as refusal:  # ONNX Runtime's exceptions have no common base
                log.info("ONNX Runtime refuses the model, so ONNX's reference implementation runs it: %s", refusal)
                try:
                    self._runner = ReferenceEvaluator(onnx.load(path), new_ops=[Loop])
                except Exception:
                    reason = str(refusal).rpartition(" failed:")[2].strip()
                    raise UnsupportedError(f"ONNX Runtime cannot run the model: {reason}") from None

    def run(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Returns the network's results: tensors, and lists of them for sequences."""
        try:
            with np.errstate(all="ignore"):
                arrays = self._runner.run(None, dict(zip(self._names, map(to_numpy, tensors), strict=True)))
        except Exception as error:
            shapes = [tuple(tensor.shape) for tensor in tensors]
            raise InputError(f"the model fails on these inputs, of shapes {shapes}: {error}") from None
        return [list(map(to_torch, x)) if isinstance(x, list) else to_torch(np.asarray(x)) for x in arrays]


class Loop(op_loop.Loop):
    """The Loop of ONNX's reference implementation, corrected to stack the outputs of its steps.

    The original concatenates them along their first axis.
    """

    op_domain = ""
    _run_body: Any

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        step = self._run_body

        def stackable(*given: Any, **named: Any) -> list[Any]:
            results = step(*given, **named)
            return [*results[: self.N + 1], *(np.asarray(each)[None, None] for each in results[self.N + 1 :])]

        self._run_body = stackable

    def _run(self, *arguments: Any, **keywords: Any) -> Any:
        results = super()._run(*arguments, **keywords)
        return (*results[: self.N], *(each[:, 0] for each in results[self.N :]))


def _downgrade_opset(model: ir.Model) -> None:
    """Declares the oldest opset, from `_KNOWN_OPSET` on, in which the model's operators mean the same.

    ONNX Runtime refuses an opset that is newer than itself, even if none of the model's operators has changed.
    """
    version = model.opset_imports.get("", 0)
    kinds = {node.op_type for node in model.graph.all_nodes() if not node.domain}
    if version > _KNOWN_OPSET and not model.functions and all(onnx.defs.has(each, version) for each in kinds):
        changed = [onnx.defs.get_schema(each, version).since_version for each in kinds]
        model.opset_imports[""] = max([_KNOWN_OPSET, *changed])
        model.ir_version = min(
            model.ir_version,
            onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])]),
        )


def _runtime(path: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _SILENT
    # Its fusions of quantised operators change results.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=False)
