"""Runs an engine once outside the runtime, leaving alone whatever the caller's stream is recording."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.dtypes import torch_dtype
from trtcore._runtime.drivers.probes.calls import Call


def run_once(create_context: Callable[[int], Any], call: Call, device: torch.device) -> Sequence[torch.Tensor]:
    """The results, on the CPU. `create_context` takes a stream. PyTorch only allocates and copies here."""
    lane = _C.Lane(device.index)
    own = torch.cuda.ExternalStream(lane.stream, device)
    # Memory stays with the stream that it was allocated on, and on the caller's the real call can have it next.
    with torch.cuda.stream(own) if torch.cuda.is_current_stream_capturing() else contextlib.nullcontext():
        context = create_context(lane.stream)
        scratch = torch.empty(context.scratch_bytes() + 1, dtype=torch.uint8, device=device)

        def address(tensor: torch.Tensor) -> int:
            return tensor.data_ptr() or scratch.data_ptr()  # an empty tensor has none of its own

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
