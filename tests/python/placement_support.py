"""Places operators outside TensorRT without timing them, and has models with every kind of heavy operator."""

import contextlib
import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from trtcore._base import _C
from trtcore._compiler.placement import Placer
from trtcore._compiler.settings import Timing


@contextlib.contextmanager
def placing(*kinds, saved=1):
    """Makes `compile` place every operator of these kinds, or of any kind, as if each saved so many milliseconds."""

    def fastest(self):
        found = [each for graph in self.source.engine_graphs(self.settings) for each in _C.candidates(graph)]
        placed = {each.key: Timing(1 + saved, 1) for each in found if each.kind in kinds or not kinds}
        return None, dataclasses.replace(self.settings, placed=placed)

    with mock.patch.object(Placer, "fastest", fastest):
        yield


class Block(nn.Module):
    """A transformer's block, with separate projections and groups of heads."""

    def __init__(self, key_heads=4, activation=None, causal=False):
        super().__init__()
        self.query, self.out, self.norm = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)
        self.key, self.value = nn.Linear(64, 16 * key_heads), nn.Linear(64, 16 * key_heads)
        self.mlp = nn.Sequential(nn.Linear(64, 128), activation or nn.GELU("tanh"), nn.Linear(128, 64, bias=False))
        self.options = {"is_causal": causal, "enable_gqa": key_heads != 4}

    def forward(self, x, mask=None):
        y = self.norm(x)
        heads = [each(y).unflatten(-1, (-1, 16)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        x = x + self.out(F.scaled_dot_product_attention(*heads, mask, **self.options).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Mobile(nn.Module):
    """A residual block with a pointwise, a depthwise and an ordinary convolution, then pooling and one more."""

    def __init__(self, width=32):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(width, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
        self.depthwise = nn.Sequential(nn.Conv2d(width, width, 5, padding=2, groups=width), nn.SiLU())
        self.leave = nn.Conv2d(width, width, 3, padding=1)
        self.last = nn.Sequential(nn.Conv2d(width, width, 3, 2, groups=2), nn.ReLU())

    def forward(self, x):
        x = self.enter(x)
        return self.last(F.max_pool2d(x + self.leave(self.depthwise(x)), 3, 2, 1))


def tokens(dtype=torch.float32):
    return torch.randn(2, 40, 64).to(dtype)


def image(width=32, dtype=torch.float32):
    return torch.randn(2, width, 34, 30).to(dtype)
