"""Wrote the files beside it, on a machine with no GPU. Released files are never written again.

PYTHONPATH=tests/python python tests/python/saved/make.py PREFIX

For those of another release, `pip install --no-deps --target FOLDER` its bindings and libs, and put FOLDER on the path.
"""

import sys

import torch

import trtcore
from shipping import Frozen
from support import ranged

# Reports name source files, and these should not name a machine's folders.
Frozen.forward.__code__ = Frozen.forward.__code__.replace(co_filename="shipping.py")
fast = trtcore.compile(Frozen(), ranged((1, 4), [(1, 4), (4, 4)], (6, 4)), engine_operators=2, cache=False)
trtcore.save(fast, f"{sys.argv[1]}-portable.trtcore")
trtcore.save(fast, f"{sys.argv[1]}-engines.trtcore", portable=False)
torch.jit.save(torch.jit.script(fast), f"{sys.argv[1]}.ts")
