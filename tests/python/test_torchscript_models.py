"""TorchScript as the model to compile."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import trtcore
from support import agree_over, assert_close, compile_unchecked, on_device, ranged

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

IMAGES = ranged((1, 3, 4, 4), (2, 3, 4, 4), (8, 3, 4, 4))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout())
        self.heads = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 2)])

    def forward(self, image, scale: float = 0.5):
        y = self.features(image)
        y = y.view(y.size(0) * 2, y.size(1) // 2 * 4)
        for head in self.heads:
            y = head(y) * scale + 1
        return y * 2 + 2


def converted(how, model, folder):
    if how.startswith("trace"):
        script = torch.jit.trace(model, torch.randn(2, 3, 4, 4))
    else:
        script = torch.jit.freeze(torch.jit.script(model)) if how == "frozen" else torch.jit.script(model)
    if not how.endswith("file"):
        return script
    torch.jit.save(script, folder / "mon modèle.pt")
    return folder / "mon modèle.pt"


@pytest.mark.parametrize("how", ["script", "trace", "frozen", "script file", "trace file"])
def test_one_engine_for_a_range_of_shapes(how, tmp_path):
    model = Net().eval()
    fast = trtcore.compile(converted(how, model, tmp_path), IMAGES, cache=False)
    assert (len(fast.report.engines), fast.report.fallbacks) == (1, [])
    for batch in (1, 3, 8):
        image = torch.randn(batch, 3, 4, 4)
        assert_close(fast(image=on_device(image)), model(image))


@pytest.mark.parametrize("how", ["script", "trace", "trace file"])
def test_module_paths_are_known(how, tmp_path):
    report = trtcore.explain(converted(how, Net().eval(), tmp_path), torch.randn(2, 3, 4, 4), run_in_torch="features.2")
    assert [(each.op, each.module) for each in report.fallbacks] == [("aten.relu", "features.2")]


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_transformer_layers(norm_first):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            activation = "gelu" if norm_first else "relu"
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, activation, batch_first=True, norm_first=norm_first)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            x = self.layer(x)
            return self.attention(x, x, x, need_weights=False)[0]

    agree_over(torch.jit.script(Attending().eval()), torch.randn(2, 3, 8), [(torch.randn(2, 3, 8),)])


def test_training_mode_is_refused():
    with pytest.raises(trtcore.InputError, match="eval"):
        compile_unchecked(torch.jit.script(Net()), torch.randn(2, 3, 4, 4))


class Parts(NamedTuple):
    total: torch.Tensor
    named: dict[str, torch.Tensor]


def test_a_function_with_loops_branches_and_containers():
    @torch.jit.script
    def function(x, steps: int, bias: torch.Tensor | None = None):
        parts = []
        for step in range(1, steps):
            parts.append(x * step if x.size(0) > 2 else x - step)
        if bias is not None:
            parts.append(bias)
        shape = x.shape[:-1]
        shape.extend([max(x.shape[-1], 1), -1])
        total = torch.stack(parts, -1).reshape(shape).to(torch.float16).sum(-1, dtype=x.dtype)
        return Parts(total, {"first": parts[0]})

    fast = compile_unchecked(function, (ranged((1, 3), (2, 3), (5, 3)), 4))
    for x in (torch.randn(2, 3), torch.randn(5, 3)):
        got, want = fast(on_device(x), steps=4), function(x, 4)
        assert_close([got.total.half(), got.named], [want.total.half(), want.named])


def test_scripted_parts_of_an_ordinary_model():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.jit.script(Net().eval())

        def forward(self, image):
            return self.inner(image).tanh()

    fast = agree_over(Outer(), IMAGES, [(torch.randn(batch, 3, 4, 4),) for batch in (1, 5)])
    assert len(fast.report.engines) == 1
