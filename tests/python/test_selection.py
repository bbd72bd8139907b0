"""What the names in run_in_torch and keep_fp32 match."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from support import DEVICE


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3)])
        self.norm, self.head, self.spare = nn.LayerNorm(4), nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, x):
        x = self.convs[0](F.pad(x, (1, 1, 1, 1), "reflect")).relu_()
        x = self.convs[1](F.pad(x, (1, 1, 1, 1), "replicate"))
        return self.head(self.norm(x)).softmax(-1)


def left_out(model, name):
    spec = trtcore.Input(min_shape=(2, 2, 4, 4), opt_shape=(3, 2, 4, 4), max_shape=(5, 2, 4, 4))
    return [(each.op, each.module) for each in trtcore.explain(model, spec, run_in_torch=name).fallbacks]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aten::replication_pad2d", [("aten.pad", "")]),
        ("aten.convolution", [("aten.convolution", "convs.0"), ("aten.convolution", "convs.1")]),
        ("convs", [("aten.convolution", "convs.0"), ("aten.convolution", "convs.1")]),
        (torch.ops.aten.addmm.default, [("aten.linear", "head")]),
        ("aten.native_layer_norm", [("aten.native_layer_norm", "norm")]),
        ("aten::relu_", [("aten.relu", "")]),
    ],
)
def test_a_name_takes_effect_where_the_graph_has_another(name, expected):
    assert left_out(Net().eval(), name) == expected


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
        self.second = nn.Sequential(nn.Linear(2, 2), nn.Sigmoid())

    def forward(self, x):
        y = self.first(x)
        return self.second(y) if y.sum() > -99 else y


def through_dynamo(model, x, **options):
    torch._dynamo.reset()
    torch.compile(model.to(DEVICE), backend="trtcore", options=options)(x.to(DEVICE))


def unmatched(compile_, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compile_(*args, **options)
    return [str(each.message).split()[1:3] for each in caught if "matches nothing" in str(each.message)]


def test_a_name_that_matches_nothing_is_told():
    options = {"run_in_torch": ["aten.erf", "aten::reflection_pad2d", "spare"], "keep_fp32": ["aten.exp", "norm"]}
    assert unmatched(trtcore.explain, Net().eval(), torch.ones(1, 2, 4, 4), **options) == [
        ["keep_fp32:", "'aten.exp'"],
        ["run_in_torch:", "'aten.erf'"],
        ["run_in_torch:", "'spare'"],
    ]


@pytest.mark.parametrize("compile_", [trtcore.explain, through_dynamo])
def test_a_name_need_match_only_one_part(compile_):
    names = ["aten.tanh", "aten.sigmoid", "aten.erf"]
    assert unmatched(compile_, Branching().eval(), torch.ones(2), run_in_torch=names) == [
        ["run_in_torch:", "'aten.erf'"]
    ]
