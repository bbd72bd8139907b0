"""Fallback, run_in_torch, the report and explain."""

import inspect

import pytest
import torch
from torch import nn, randn

import trtcore
from support import agree, assert_close, compile_unchecked, on_device


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.out = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.out(self.attn(x).relu())


class Spectral(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


def blocks():
    model = nn.Sequential()
    model.add_module("blocks", nn.Sequential(Block(), Block()))
    return model


def spectral():
    return nn.Sequential(nn.Linear(4, 4), Spectral(), nn.Linear(4, 2))


SPECTRAL_LINE = f"{__file__}:{inspect.getsourcelines(Spectral.forward)[1] + 1}"


def test_a_fallback_has_its_op_reason_module_and_source_line():
    report = agree(spectral(), randn(3, 4), whole=False).report
    first = report.fallbacks[0]
    assert (first.module, first.source, first.reason) == ("1", SPECTRAL_LINE, "TensorRT has no complex64")
    assert "fft" in first.op and len(report.engines) == 2
    assert all(part in str(report) for part in ("2 engines", first.op, SPECTRAL_LINE, report.executor))


def test_fallback_false_lists_every_refusal_before_building():
    with pytest.raises(trtcore.UnsupportedError, match=r"(?s)fft.*complex64.*complex64") as error:
        trtcore.compile(spectral(), randn(3, 4), fallback=False)
    assert SPECTRAL_LINE in str(error.value)


def test_explain_gives_the_report_and_builds_nothing(monkeypatch):
    compiled = compile_unchecked(spectral(), randn(3, 4)).report
    monkeypatch.setattr("trtcore._engines.building._attempt", None)
    report = trtcore.explain(spectral(), randn(3, 4))
    assert report.fallbacks == compiled.fallbacks
    assert [(each.layers, each.size_bytes) for each in report.engines] == [
        (each.layers, None) for each in compiled.engines
    ]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("blocks.*.attn", [("aten.linear", "blocks.0.attn"), ("aten.linear", "blocks.1.attn")]),
        (["blocks.1"], [("aten.linear", "blocks.1.attn"), ("aten.relu", "blocks.1"), ("aten.linear", "blocks.1.out")]),
        ("aten.relu", [("aten.relu", "blocks.0"), ("aten.relu", "blocks.1")]),
        ({torch.ops.aten.relu.default}, [("aten.relu", "blocks.0"), ("aten.relu", "blocks.1")]),
    ],
)
def test_run_in_torch_takes_globs_and_ops(selection, expected):
    report = agree(blocks(), randn(2, 4), whole=False, run_in_torch=selection, fallback=False).report
    assert [(each.op, each.module) for each in report.fallbacks] == expected


def test_an_op_named_in_run_in_torch_is_not_decomposed():
    report = agree(nn.Conv2d(2, 2, 1), randn(1, 2, 3, 3), whole=False, run_in_torch="aten.conv2d").report
    assert ([each.op for each in report.fallbacks], report.engines) == (["aten.conv2d"], [])


@pytest.mark.parametrize(("typo", "nearest"), [("blocks.0.atn", "blocks.0.attn"), ("aten.reluu", "aten.relu")])
def test_run_in_torch_refuses_what_matches_nothing(typo, nearest):
    with pytest.raises(trtcore.InputError, match=f"Did you mean '{nearest}"):
        trtcore.explain(blocks(), randn(2, 4), run_in_torch=typo)


def test_sizes_and_numbers_that_depend_on_data_run_in_pytorch():
    def model(x):
        positive = x[x > 0]
        return positive * 2, x.exp() * x.argmax().item(), positive.sum() + x

    fast = agree(model, randn(9), whole=False)
    x = randn(9)
    assert_close(fast(*on_device([x])), model(x))


def test_torch_cond_takes_either_branch():
    def model(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1

    fast = agree(model, torch.ones(3), whole=False)
    assert_close(fast(*on_device([-torch.ones(3)])), model(-torch.ones(3)))


def test_views_in_pytorch_do_not_rely_on_traced_strides():
    agree(lambda x: x.t().exp().t().view(-1), randn(3, 4), whole=False, run_in_torch=["aten.view", "aten.permute"])
