"""The models that the tests of saving and loading share, and a way to run code in a new process."""

import functools
import os
import subprocess
import sys
import textwrap

import torch
from torch import nn

from support import assert_close, compile_unchecked, on_device, ranged


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Split(Whole):
    """An engine, operators with constants and sizes in PyTorch, and another engine."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mix", torch.randn(8, 8, dtype=torch.float64))

    def forward(self, x):
        middle = (self.first(x).double() @ self.mix).reshape(x.shape[0] * 2, 4).float()
        return self.second(middle.reshape(-1, 8)), middle.sum(1)


class Branching(Whole):
    def forward(self, x):
        return super().forward(x) * 2 if x.shape[0] > 3 else super().forward(x) - 1


class Counting(Whole):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + self.calls


class Frozen(nn.Module):
    """The model of the files in saved/. It must never change."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.linspace(-1, 1, 32).view(4, 8))
        self.register_buffer("mix", torch.linspace(0, 1, 16, dtype=torch.float64).view(8, 2))

    def forward(self, x, gain=2.0):
        hidden = (x @ self.weight).relu() * gain
        return {"hidden": hidden, "mixed": (hidden.double() @ self.mix).reshape(x.shape[0] * 2)}


class FrozenCounter(nn.Module):
    """The model of the files in saved/ that hold state. It must never change."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x) * 2


def frozen_onnx():
    """The ONNX model of the files in saved/. It must never change."""
    import onnx.parser

    graph = "g (float[n, 4] x) => (float[n, 4] y) <float three = {3.0}> { r = Relu(x) y = Mul(r, three) }"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {graph}')


KINDS = {
    "whole": (Whole, [2]),
    "split": (Split, [2]),
    "dynamic": (Whole, [1, 2, 6]),
    "dynamic-split": (Split, [1, 2, 6]),
    "branching": (Branching, [1, 2, 6]),
}


@functools.cache
def compiled(kind):
    """The model, its compiled module and some inputs."""
    cls, batches = KINDS[kind]
    torch.manual_seed(0)
    model = cls().eval()
    inputs = [torch.randn(batch, 4) for batch in batches]
    return model, compile_unchecked(model, ranged((1, 4), (2, 4), (6, 4)) if len(inputs) > 1 else inputs[0]), inputs


@torch.no_grad()
def assert_like_model(module, kind):
    model, _, inputs = compiled(kind)
    for x in inputs:
        assert_close(module(on_device(x)), model(x))


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output
