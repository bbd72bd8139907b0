"""Saves and restores "boxes": arrays, streams, queues, memoised functions and random generators.

Their state lies in neither attributes nor items.
"""

import array
import contextlib
import ctypes
import functools
import io
import mmap
import pickle
import queue
import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
MEMOIZED = type(functools.cache(len))
_C_DATA = (ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union)
# Other threads and processes often use these, so they count as state only where the model's code names them.
CHANNELS = (*_C_DATA, mmap.mmap, queue.SimpleQueue)
ARRAYS = (np.ndarray, bytearray, array.array, *_C_DATA, mmap.mmap)
FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_STREAMS = (io.BytesIO, io.StringIO, *FILES)
BOXES = (*ARRAYS, *_STREAMS, queue.SimpleQueue, MEMOIZED, *GENERATORS)


def state_of(box: Any) -> Any:
    """Returns a copy of the object's state, in a form that `==` compares."""
    if isinstance(box, MEMOIZED):
        return box.cache_info().misses
    if isinstance(box, _STREAMS):
        return _place_in(box)
    match box:
        case np.ndarray():
            return box.tobytes()
        case mmap.mmap():
            return None if box.closed else (box.tell(), None if memoryview(box).readonly else box[:])
        case queue.SimpleQueue():
            _put_all(box, items := _take_all(box))
            return [(id(each), each) for each in items]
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


def _take_all(line: Any) -> list[Any]:
    """Empties a queue and returns its items, since it has no other way to show them."""
    items = []
    with contextlib.suppress(queue.Empty):  # another thread has taken one
        for _ in range(line.qsize()):
            items.append(line.get_nowait())
    return items


def _put_all(line: Any, items: list[Any]) -> None:
    for item in items:
        line.put(item)


def refill(box: Any, contents: Any) -> None:
    """Restores the object to an earlier state.

    Generators that all threads share are never rewound, nor is memory to which another process may have written.
    """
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
        case mmap.mmap() if contents is not None and not box.closed:
            box.seek(contents[0])
        case queue.SimpleQueue():
            _take_all(box)
            _put_all(box, [item for _, item in contents])
        case _ if isinstance(box, _C_DATA) and box._b_needsfree_:
            ctypes.memmove(ctypes.addressof(box), contents, len(contents))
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
