"""A keyword that is passed at its default is the same call as one without it."""

import dataclasses
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn

import trtcore
from support import DEVICE, assert_close, compile_unchecked


@dataclasses.dataclass(frozen=True)
class Gain:
    factor: float = 2.0


DEFAULTS = {"mask": None, "scale": 0.5, "axes": (0,), "gain": Gain(), "activation": F.gelu}
ONES = torch.ones(4)


def function(x, mask=None, scale=0.5, axes=(0,), gain=DEFAULTS["gain"], *, activation=F.gelu):
    return activation(x * scale * gain.factor).sum(axes)


def copies(fast, folder):
    trtcore.save(fast, folder / "model.trtcore")
    return fast, trtcore.load(folder / "model.trtcore"), pickle.loads(pickle.dumps(fast))


@pytest.mark.parametrize("given", [{}, DEFAULTS])
def test_declared_defaults_may_be_passed_or_left_out(given, tmp_path):
    x = randn(3, 4, device=DEVICE)
    for fast in copies(compile_unchecked(function, x, given), tmp_path):
        assert_close([fast(x), fast(x, None, 0.5), fast(x, **DEFAULTS), fast(x, gain=Gain())], [function(x)] * 4)
        for other in ({"gain": Gain(3.0)}, {"activation": F.elu}, {"mask": x}):
            with pytest.raises(trtcore.InputError, match="baked in"):
                fast(x, **other)


def test_a_tensor_as_a_default():
    x = randn(4)
    fast = compile_unchecked(lambda x, weights=ONES: x * weights, x)
    assert_close(fast(x.to(DEVICE), weights=torch.ones(4)), x)
    with pytest.raises(trtcore.InputError, match="baked in"):
        fast(x.to(DEVICE), weights=torch.zeros(4))


@pytest.mark.parametrize("given", [{}, {"return_dict": True, "output_attentions": None}])
def test_defaults_from_a_models_config_may_be_passed_or_left_out(given, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    ids = torch.randint(9, (2, 5))
    want = model(ids).last_hidden_state
    for fast in copies(compile_unchecked(model, ids, given), tmp_path):
        for keywords in ({}, {"return_dict": True}, {"output_hidden_states": False, "return_dict": None}, {}):
            assert_close(fast(ids.to(DEVICE), **keywords).last_hidden_state, want)
        for keywords in ({"return_dict": False}, {"output_hidden_states": True}, {"return_dict": ids}):
            with pytest.raises(trtcore.InputError, match=next(iter(keywords))):
                fast(ids.to(DEVICE), **keywords)


def test_a_keyword_that_the_model_does_not_take_from_its_config_is_another_call():
    class Model(nn.Module):
        config = types.SimpleNamespace(use_cache=True)

        def forward(self, x, **keywords):
            return x * 2 if keywords.get("use_cache") else x * 3

    x = randn(4, device=DEVICE)
    with pytest.raises(trtcore.InputError, match="use_cache"):
        compile_unchecked(Model(), x)(x, use_cache=True)
