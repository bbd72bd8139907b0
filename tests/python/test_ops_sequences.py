"""Recurrent networks, which become loops, and rotary embeddings."""

import pytest
import torch
from torch import nn

import trtcore
from support import DEVICE, agree, agree_over, assert_close, compile_unchecked, on_device, ranged
from trtcore._engines import building as engine


@pytest.fixture
def kinds(monkeypatch):
    """The kinds of the layers that are built."""
    seen, attempt = [], engine._attempt

    def recording(tensorrt, network, *rest):
        seen.extend(layer.kind for layer in network.layers)
        return attempt(tensorrt, network, *rest)

    monkeypatch.setattr(engine, "_attempt", recording)
    return seen


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3, "bias": False}),
        (nn.LSTM, {"proj_size": 3, "bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.GRU, {"bias": False, "batch_first": True}),
        (nn.RNN, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "num_layers": 2}),
    ],
)
def test_a_recurrent_network_is_a_loop_for_each_layer_and_direction(kind, settings, kinds):
    model = kind(4, 5, **settings)
    agree(model, torch.randn(6, 3, 4))
    assert kinds.count("loop") == model.num_layers * (1 + model.bidirectional)


def test_given_states_and_no_batch_axis():
    agree(nn.LSTM(4, 5, 2), torch.randn(6, 4), (torch.randn(2, 5), torch.randn(2, 5)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_recurrence_in_half_precision(dtype):
    agree(nn.GRU(4, 5).to(dtype), torch.randn(6, 3, 4).to(dtype))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_one_engine_takes_every_batch_and_length(kind):
    calls = [(torch.randn(batch, length, 4),) for batch, length in ((1, 1), (2, 7), (4, 40), (1, 9))]
    model = kind(4, 5, batch_first=True, bidirectional=True)
    fast = agree_over(model, (ranged((1, 1, 4), (2, 8, 4), (4, 40, 4)),), calls)
    assert len(fast.report.engines) == 1


def test_a_recurrent_network_that_is_already_on_the_device():
    model, x = nn.LSTM(4, 5).to(DEVICE).eval(), torch.randn(6, 3, 4, device=DEVICE)
    fast = trtcore.compile(model, (x,), cache=False)
    assert not fast.report.fallbacks
    assert_close(fast(x), model(x))


def test_a_recurrent_network_can_stay_in_torch():
    model, x = nn.GRU(4, 5).eval(), torch.randn(6, 3, 4)
    fast = compile_unchecked(model, (x,), run_in_torch="aten.gru")
    assert [each.op for each in fast.report.fallbacks] == ["aten.gru"]
    assert_close(fast(on_device(x)), model(x))


def test_a_failed_build_is_traced_to_a_layer_after_a_loop(monkeypatch):
    attempt = engine._attempt

    def refusing_exp(tensorrt, network, *rest):
        if any(layer.attributes.get("operation") == "EXP" for layer in network.layers):
            raise engine._Refused(["refused"], None)
        return attempt(tensorrt, network, *rest)

    monkeypatch.setattr(engine, "_attempt", refusing_exp)
    model = nn.LSTM(4, 5, 2).eval().requires_grad_(False)
    with pytest.raises(trtcore.BuildError, match=r"aten\.exp"):
        compile_unchecked(lambda x: model(x)[0].exp(), (torch.randn(6, 3, 4),))


def rotate(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def rotate_by_position(x):
    angles = torch.arange(x.shape[2], device=x.device)[:, None] * 0.5 ** torch.arange(8, device=x.device)
    angles = torch.cat([angles, angles], -1)
    return rotate(x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_rotary_embedding_is_one_layer(dtype, kinds):
    agree(rotate_by_position, torch.randn(2, 3, 5, 16).to(dtype))
    assert kinds.count("rotary_embedding") == 1


def test_a_rotary_embedding_of_any_length(kinds):
    calls = [(torch.randn(batch, 3, length, 16),) for batch, length in ((2, 2), (3, 17))]
    agree_over(rotate_by_position, (ranged((2, 3, 2, 16), (2, 3, 8, 16), (3, 3, 20, 16)),), calls)
    assert kinds.count("rotary_embedding") == 1


def test_what_only_resembles_a_rotary_embedding_is_left_alone(kinds):
    uneven = torch.randn(5, 16)

    def lookalikes(x, given, half, per_head):
        even, heads = torch.cat([half, half], -1), torch.cat([per_head, per_head], -1)
        first, second = x.chunk(2, -1)
        return (
            rotate(x, given, even),
            rotate(x, even, uneven),
            rotate(x, heads, heads),
            x * even + torch.cat([-first, second], -1) * even,
            x * even - torch.cat([-second, first], -1) * even,
            x.exp() * even + torch.cat([-second, first], -1) * even,
        )

    agree(lookalikes, torch.randn(2, 3, 5, 16), torch.randn(5, 16), torch.randn(5, 8), torch.randn(3, 5, 8))
    assert "rotary_embedding" not in kinds
