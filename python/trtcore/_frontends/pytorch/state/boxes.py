"""Saves and restores "boxes": arrays, streams, memoised functions and random generators.

Their state lies in neither attributes nor items.
"""

import array
import contextlib
import functools
import io
import pickle
import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MEMOIZED = type(functools.cache(len))
ARRAYS = (np.ndarray, bytearray, array.array)
FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_STREAMS = (io.BytesIO, io.StringIO, *FILES)
BOXES = (*ARRAYS, *_STREAMS, MEMOIZED, *GENERATORS)


def state_of(box: Any) -> Any:
    """Returns a copy of the object's state, in a form that `==` compares."""
    if isinstance(box, MEMOIZED):
        return box.cache_info().misses
    if isinstance(box, _STREAMS):
        return _place_in(box)
    match box:
        case np.ndarray():
            return box.tobytes()
        case random.SystemRandom():
            return object()
        case random.Random():
            return box.getstate()
        case np.random.RandomState():
            return pickle.dumps(box.get_state(legacy=False))
        case np.random.Generator():
            return pickle.dumps(box.bit_generator.state)
        case torch.Generator():
            return box.get_state().numpy().tobytes()
    return bytes(box)


def _place_in(stream: Any) -> tuple[int, Any] | None:
    """Returns a stream's position, with its contents if it is in memory. A file that is written to is only a log."""
    with contextlib.suppress(OSError, ValueError):  # it is a pipe, or closed
        if not isinstance(stream, FILES):
            return stream.tell(), stream.getvalue()
        if not stream.writable():
            return stream.tell(), None
    return None


def refill(box: Any, contents: Any) -> None:
    """Restores the object to an earlier state. Generators that all threads share are never rewound."""
    shared = (random._inst, np.random.mtrand._rand, torch.default_generator, *torch.cuda.default_generators)
    if any(box is each for each in shared):
        return
    if isinstance(box, MEMOIZED):
        box.cache_clear()  # since it may have kept a tensor of the tracer's
    match box:
        case np.ndarray() if not box.dtype.hasobject:
            box[...] = np.frombuffer(contents, box.dtype).reshape(box.shape)
        case bytearray():
            box[:] = contents
        case array.array():
            box[:] = array.array(box.typecode, contents)
        case io.IOBase() if contents is not None and not box.closed:
            position, held = contents
            if held is not None:
                box.seek(0)
                box.truncate()
                box.write(held)
            box.seek(position)
        case random.Random() if not isinstance(box, random.SystemRandom):
            box.setstate(contents)
        case np.random.RandomState():
            box.set_state(pickle.loads(contents))
        case np.random.Generator():
            box.bit_generator.state = pickle.loads(contents)
        case torch.Generator():
            box.set_state(torch.frombuffer(bytearray(contents), dtype=torch.uint8))
