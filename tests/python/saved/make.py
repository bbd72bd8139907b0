"""Wrote the files beside it, on a machine with no GPU. A file that exists is never written again.

Those that are not compressed already are kept packed with `xz`, for their size.

PYTHONPATH=tests/python python tests/python/saved/make.py PREFIX

For those of another release, `pip install --no-deps --target FOLDER` its bindings and libs, and put FOLDER on the path.
"""

import pickle
import sys
from pathlib import Path

import torch

import trtcore
import trtcore.compat
from shipping import Frozen, FrozenCounter, frozen_onnx
from support import ranged

# Reports name source files, and these should not name a machine's folders.
for model in (Frozen, FrozenCounter):
    model.forward.__code__ = model.forward.__code__.replace(co_filename="shipping.py")
rows = ranged((1, 4), [(1, 4), (4, 4)], (6, 4))
fast = trtcore.compile(Frozen(), rows, engine_operators=2, cache=False)
whole = trtcore.compile(Frozen(), rows, cache=False)
counter = trtcore.compile(FrozenCounter(), torch.ones(2), cache=False)
counter(torch.ones(2))
writers = {
    "-portable.trtcore": lambda path: trtcore.save(fast, path),
    "-engines.trtcore": lambda path: trtcore.save(whole, path, portable=False),
    "-onnx.trtcore": lambda path: trtcore.save(trtcore.compile(frozen_onnx(), rows, cache=False), path),
    "-state.trtcore": lambda path: trtcore.save(counter, path),
    "-state.pickle": lambda path: path.write_bytes(pickle.dumps(counter)),
    ".ts": lambda path: torch.jit.save(torch.jit.script(whole), path),
    ".pt": lambda path: torch.save(whole, path),
    ".pt2": lambda path: trtcore.compat.save(whole, path),
}
for ending, write in writers.items():
    path = Path(sys.argv[1] + ending)
    if not path.exists() and not Path(f"{path}.xz").exists():
        write(path)
