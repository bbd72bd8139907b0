"""Puts traceable forms in place of what `torch.export` would trace wrongly, or for one size only."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.capture import recurrent
from trtcore._frontends.pytorch.capture.encoders import encoders_as_in_inference
from trtcore._frontends.pytorch.capture.quantized import FakeQuantizeOfAnySize


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    with recurrent.standing_in(), FakeQuantizeOfAnySize(), encoders_as_in_inference():
        yield


def counts_from_zero() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a custom operator's size from data may be 0 or 1, unless the operator says otherwise.

    torchvision's `nms` makes its size with a function whose default minimum is 2, which the graph would then assert.
    """
    return mock.patch.object(internals.FakeImplCtx, "create_unbacked_symint", internals.FakeImplCtx.new_dynamic_size)
