"""Stores an engine in an archive as references to the weights in it, and the remaining bytes.

TensorRT-RTX keeps many weights byte for byte, so a file needs them only once for all its engines and networks. The
remaining bytes include megabytes of description, which would outweigh a small model but compress well.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trtcore._base.errors import LoadError
from trtcore._files.archive import Reader, Writer

_STRIDE = 1024
_KEY_BYTES = 8
_SMALLEST_SHARED = 4 * _STRIDE
# This limits the work on a weight of repeated values, which matches in many places.
_MOST_TRIES = 8
_MOST_DEFLATED = 32 << 20
_SAMPLE_PARTS, _SAMPLE_PART_BYTES = 64, 8192


def write_engine(writer: Writer, engine: np.ndarray, weights: Iterable[np.ndarray]) -> dict[str, Any]:
    gaps, inserts, end = [], [], 0
    for start, weight in sorted(_occurrences(engine, weights), key=lambda found: found[0]):
        if start >= end:
            gaps.append(engine[end:start])
            inserts.append([start - end, writer.add(weight)])
            end = start + weight.size
    rest = [*gaps, engine[end:]]
    size = sum(each.size for each in rest)
    # The rest may be mostly weights in another layout, which shrink little and would slow every load.
    deflated = 0 < size <= _MOST_DEFLATED and _deflating_saves(rest, size) > min(size / 2, engine.size / 8)
    if deflated := deflated and writer.expand(size):
        deflater = zlib.compressobj(zlib.Z_BEST_SPEED)
        stored = [*(deflater.compress(each.data) for each in rest), deflater.flush()]
    return {"rest": writer.add(*(stored if deflated else rest)), "deflated": deflated, "inserts": inserts}


def _deflating_saves(pieces: Sequence[np.ndarray], size: int) -> float:
    """Estimates from a sample how many bytes compressing the pieces, of this total size, would save."""
    step, starts = max(size // _SAMPLE_PARTS, _SAMPLE_PART_BYTES), itertools.accumulate(map(len, pieces), initial=0)
    sample = b"".join(
        piece[at : at + _SAMPLE_PART_BYTES].tobytes()
        for piece, start in zip(pieces, starts, strict=False)
        for at in range(-start % step, piece.size, step)
    )
    return size * (1 - len(zlib.compress(sample, zlib.Z_BEST_SPEED)) / len(sample))


def read_engine(reader: Reader, entry: dict[str, Any]) -> bytes:
    data = reader.blob(entry["rest"])
    if entry["deflated"]:
        inflater = zlib.decompressobj()
        data = inflater.decompress(data, _MOST_DEFLATED + 1)
        if not inflater.eof:
            raise LoadError("it is malformed: an engine does not inflate")
        reader.expand(len(data))
    rest, pieces = memoryview(data), list[Any]()
    for gap, number in entry["inserts"]:
        pieces += [rest[:gap], reader.blob(number)]
        rest = rest[gap:]
    return b"".join([*pieces, rest])


def _occurrences(engine: np.ndarray, weights: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each offset at which the engine holds one of the weights, with that weight.

    The engine is sampled once in each stride. So wherever a weight lies, one of any stride of its offsets is sampled.
    """
    if engine.size < _SMALLEST_SHARED:
        return
    samples = _keys(engine, _STRIDE)
    order = np.argsort(samples)
    samples = samples[order]
    for weight in (each for each in weights if each.size >= _SMALLEST_SHARED):
        middle = weight.size // 2
        keys = _keys(weight[middle : middle + _STRIDE + _KEY_BYTES - 1], 1)
        firsts, ends = np.searchsorted(samples, keys), np.searchsorted(samples, keys, "right")
        rarest = sorted(np.flatnonzero(ends > firsts), key=lambda index: ends[index] - firsts[index])[:_MOST_TRIES]
        starts = [
            int(sample * _STRIDE - middle - index)
            for index in rarest
            for sample in order[firsts[index] : ends[index]][:_MOST_TRIES]
        ]
        for start in starts[:_MOST_TRIES]:
            if start >= 0 and np.array_equal(engine[start : start + weight.size], weight):
                yield start, weight


def _keys(data: np.ndarray, step: int) -> np.ndarray:
    return sliding_window_view(data, _KEY_BYTES)[::step].copy().view(np.uint64).ravel()
