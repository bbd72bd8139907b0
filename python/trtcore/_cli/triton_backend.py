"""The model that Triton's Python back end runs. Model repositories import it by this name, which must not change."""

import json
import os
from typing import Any

import torch
import triton_python_backend_utils as backend

import trtcore
from trtcore._cli.batching import Batcher
from trtcore._cli.triton_repository import MODEL_FILE
from trtcore._runtime.module import contents_of


class TritonPythonModel:
    """One instance of a served module. Triton calls `initialize` once, and then `execute` for each batch.

    Tensors cross by DLPack alone, since under NumPy 2 some releases of Triton give arrays of wrong values. Triton
    has no tensors without axes, so those travel with the shape [1].
    """

    def initialize(self, settings: dict[str, str]) -> None:
        config = json.loads(settings["model_config"])
        self._inputs, self._outputs = ([each["name"] for each in config[side]] for side in ("input", "output"))
        device = int(settings["model_instance_device_id"]) if settings["model_instance_kind"] == "GPU" else None
        if device is not None:
            torch.cuda.set_device(device)
        path = os.path.join(settings["model_repository"], settings["model_version"], MODEL_FILE)
        module = trtcore.load(path, device).warmup()
        self._batcher = Batcher(module)
        self._scalars = [not each.shape for each in contents_of(module).signature.inputs]

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._response, self._batcher.answer(list(map(self._tensors, requests)))))

    def _tensors(self, request: Any) -> list[torch.Tensor]:
        given = (torch.from_dlpack(backend.get_input_tensor_by_name(request, x).to_dlpack()) for x in self._inputs)
        return [each.reshape(()) if is_scalar else each for each, is_scalar in zip(given, self._scalars, strict=True)]

    def _response(self, answer: Any) -> Any:
        if isinstance(answer, Exception):
            is_bad_request = isinstance(answer, trtcore.InputError)
            code = backend.TritonError.INVALID_ARG if is_bad_request else backend.TritonError.INTERNAL
            return backend.InferenceResponse(error=backend.TritonError(str(answer), code))
        return backend.InferenceResponse(list(map(_written, self._outputs, answer)))


def _written(name: str, tensor: torch.Tensor) -> Any:
    dense = tensor.flatten().contiguous().view(tensor.shape or 1)
    return backend.Tensor.from_dlpack(name, torch.to_dlpack(dense))
