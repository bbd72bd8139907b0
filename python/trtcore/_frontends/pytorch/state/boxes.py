"""Saves and restores "boxes": arrays, streams, queues, memoised functions and random generators.

Their state lies in neither attributes nor items.
"""

import array
import collections
import contextlib
import ctypes
import functools
import gc
import io
import itertools
import mmap
import operator
import pickle
import queue
import random
import sys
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
            return [(id(each), each) for each in waiting_in(box)]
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


def waiting_in(line: queue.SimpleQueue[Any]) -> list[Any]:
    """Returns the items of a queue without taking them, which only the garbage collector can do."""
    *held, _class = gc.get_referents(line)
    items = held if sys.version_info >= (3, 13) else held[-1]
    return items[-count:] if (count := line.qsize()) else []


def remove_from(line: queue.SimpleQueue[Any], item: Any) -> None:
    """Takes one item out of a queue. The others go round in one call of C, so no thread can come between them."""
    waiting = itertools.starmap(line.get_nowait, itertools.repeat((), line.qsize()))
    with contextlib.suppress(queue.Empty):
        collections.deque(map(line.put, filter(functools.partial(operator.is_not, item), waiting)), 0)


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
            with contextlib.suppress(queue.Empty):  # another thread has taken one
                for _ in range(box.qsize()):
                    box.get_nowait()
            for _, item in contents:
                box.put(item)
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
