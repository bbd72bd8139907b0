"""Reads and writes a network's weights in the safetensors format, without copying them all."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

_LENGTH_BYTES = 8


def parts_of(weights: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Returns the byte arrays that make up the packed weights when joined: the header, and then each weight."""
    offsets = itertools.pairwise(itertools.accumulate((each.size for each in weights.values()), initial=0))
    entries = {
        name: {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
        for name, (start, end) in zip(weights, offsets, strict=True)
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    return [np.frombuffer(len(header).to_bytes(_LENGTH_BYTES, "little") + header, np.uint8), *weights.values()]


def views_in(packed: Any) -> dict[str, np.ndarray]:
    """Returns a view of each weight in the packed bytes.

    Nothing is checked, so use it only on bytes that this process has written.
    """
    data = np.frombuffer(packed, np.uint8)
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    entries = json.loads(data[_LENGTH_BYTES:start].tobytes())
    return {name: data[start:][slice(*entry["data_offsets"])] for name, entry in entries.items()}
