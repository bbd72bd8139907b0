"""Runs an engine once outside the runtime, without disturbing a CUDA graph that the caller's stream is recording."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._runtime.drivers.probes.calls import Call


def run_once(create_context: Callable[[int], Any], call: Call, device: torch.device) -> Sequence[torch.Tensor]:
    """Makes one call of a probe on an engine, and returns the results on the CPU.

    `create_context` takes a stream. PyTorch is used only to allocate and copy.
    """
    lane = _C.Lane(device.index)
    own = torch.cuda.ExternalStream(lane.stream, device)
    # PyTorch ties memory to the stream that allocated it. The caller's stream is used where possible, so that the real
    # call can reuse this memory.
    with torch.cuda.stream(own) if torch.cuda.is_current_stream_capturing() else contextlib.nullcontext():
        context = create_context(lane.stream)
        scratch = torch.empty(context.scratch_bytes() + 1, dtype=torch.uint8, device=device)

        def address(tensor: torch.Tensor) -> int:
            return tensor.data_ptr() or scratch.data_ptr()  # an empty tensor has no address

        tensors = [each.to(device) for each in call.tensors()]
        inputs = [(slot.name, slot.shape, address(each)) for slot, each in zip(call.inputs, tensors, strict=True)]
        shapes = context.bind(inputs, [(slot.name, [], 0) for slot in call.outputs], scratch.data_ptr())
        results = [
            torch.empty(shape, dtype=torch_dtype(slot.dtype), device=device)
            for slot, shape in zip(call.outputs, shapes, strict=True)
        ]
        outputs = [(slot.name, list(x.shape), address(x)) for slot, x in zip(call.outputs, results, strict=True)]
        context.bind(inputs, outputs, scratch.data_ptr())
        torch.cuda.current_stream(device).synchronize()
        try:
            context.enqueue(lane.stream)
        finally:
            own.synchronize()
        return [each.cpu() for each in results]
