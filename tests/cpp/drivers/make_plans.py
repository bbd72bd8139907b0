"""Writes the plans and signatures that driver_test.cpp runs into the folder that is given."""

import sys
from pathlib import Path

import torch

import trtcore


def model(x, y):
    return x * torch.tensor([1.0, 2.0, 3.0], device=x.device) + y, x.sum(1)


def rows(*optimal):
    shapes = [(count, 3) for count in optimal]
    return trtcore.Input(min_shape=(1, 3), opt_shape=shapes, max_shape=(64, 3), names=("rows", None))


folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
for name, x in {"static": trtcore.Input((2, 3)), "dynamic": rows(2, 32)}.items():
    (program,) = trtcore.compile(model, (x, x), verify=False, cache=False, executor="reference")._contents.programs
    (folder / f"{name}.plan").write_bytes(program.whole[0].numpy())
    (folder / f"{name}.signature").write_text(program.signature.text())
