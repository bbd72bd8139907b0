"""A small pipeline, and helpers for the tests of `accelerate`."""

import contextlib
import types
from unittest import mock

import pytest
import torch
from torch import nn

import trtcore
from support import DEVICE


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("shift", torch.ones(4))
        self.scaling = {"default": 2.0}
        self.config = types.SimpleNamespace(activation="tanh")

    def forward(self, x, gain=1.0):
        y = getattr(torch, self.config.activation)(self.linear(x) * self.scaling["default"] + self.shift) * gain
        y = y + getattr(self, "offset", 0)
        return -y if getattr(self.config, "sign", None) == "minus" else y


class Pipeline:
    def __init__(self):
        torch.manual_seed(1)
        self.body = Body().to(DEVICE).eval()
        self.heads = {"last": nn.Linear(4, 2).to(DEVICE), "unused": nn.Linear(4, 2)}

    def __call__(self, x):
        for _ in range(3):
            x = self.body(x)
        return self.heads["last"](x)


def rows(count):
    return torch.randn(count, 4, device=DEVICE)


def accelerated(target, run=None, **options):
    return trtcore.accelerate(target, run, **{"cache": False, **options})


def in_engines(handle):
    return [engine.module for engine in handle.report.engines]


def in_python(handle):
    return {each.module: each.reason for each in handle.report.fallbacks}


def calls_of(handle, work):
    """Returns how many calls went to engines during the work, and how many were missed."""
    before = handle.report
    work()
    after = handle.report
    return after.engine_calls - before.engine_calls, after.missed_calls - before.missed_calls


def no_capture(wanted=True):
    failing = mock.patch.object(torch.export, "export", side_effect=pytest.fail.Exception("the model was captured"))
    return failing if wanted else contextlib.nullcontext()
