"""Puts traceable forms in place of what `torch.export` would trace wrongly, or for one size only."""

import contextlib
from collections.abc import Iterator

from trtcore._frontends.pytorch.capture import recurrent
from trtcore._frontends.pytorch.capture.encoders import encoders_as_in_inference
from trtcore._frontends.pytorch.capture.quantized import FakeQuantizeOfAnySize


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    with recurrent.standing_in(), FakeQuantizeOfAnySize(), encoders_as_in_inference():
        yield
