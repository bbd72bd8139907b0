"""The models that are timed, with seeded weights and their inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Case = tuple[nn.Module, tuple[torch.Tensor, ...]]


class FirstOutput(nn.Module):
    """A wrapper that fixes a model's keywords and returns its first output, since not every peer handles more."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return next(iter(self.model(x, **self.keywords).values()))


def _mlp() -> Case:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), (torch.randn(1, 64),)


def _vision(name: str, batch: int, side: int = 224, **options: Any) -> Case:
    import torchvision

    model = torchvision.models.get_model(name, **options)
    # Untrained batch norms let activations vanish or overflow, so they get statistics first.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            if module.weight is not None:
                nn.init.constant_(module.weight, 0.3)
                nn.init.constant_(module.bias, 0.3)
    with torch.no_grad():
        result = model.cuda().train()(torch.randn(4, 3, side, side).cuda())
    if name.startswith("vit"):
        nn.init.normal_(model.heads.head.weight, std=0.02)  # torchvision starts it at zero
    return FirstOutput(model) if isinstance(result, dict) else model, (torch.randn(batch, 3, side, side),)


def _text(name: str, batch: int, length: int, **keywords: Any) -> Case:
    import transformers

    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    return FirstOutput(model, **keywords), (torch.randint(1000, 20000, (batch, length)),)


MODELS: dict[str, Callable[[], Case]] = {
    "mlp": _mlp,
    "resnet50-b1": lambda: _vision("resnet50", 1),
    "resnet50-b32": lambda: _vision("resnet50", 32),
    "mobilenetv3-b1": lambda: _vision("mobilenet_v3_large", 1),
    "fcn-520": lambda: _vision("fcn_resnet50", 1, 520, weights_backbone=None),
    "convnext-b32": lambda: _vision("convnext_tiny", 32),
    "vit-b32": lambda: _vision("vit_b_16", 32),
    "bert-1x128": lambda: _text("bert", 1, 128),
    "bert-32x128": lambda: _text("bert", 32, 128),
    "gpt2-1x512": lambda: _text("gpt2", 1, 512, use_cache=False),
}


def load(name: str) -> Case:
    """Returns the named model and its inputs, in float32 on the GPU."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.cuda().eval(), tuple(x.cuda() for x in inputs)


def halved(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Case:
    """Converts a model and its float inputs to float16."""
    return model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
