"""The models that are timed, with seeded weights and their inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import architectures

Case = tuple[nn.Module, tuple[torch.Tensor, ...]]
DEVICE = "cuda"


class FirstOutput(nn.Module):
    """A wrapper that fixes a model's keywords and returns its first output, since not every peer handles more."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        masks = {} if mask is None else {"attention_mask": mask}
        return next(iter(self.model(x, **masks, **self.keywords).values()))


def _mlp() -> Case:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), (torch.randn(1, 64),)


def _with_statistics(model: nn.Module, *shape: int) -> Case:
    """Gives a model's batch norms statistics, without which activations vanish or overflow."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
            if module.weight is not None:
                nn.init.constant_(module.weight, 0.3)
                nn.init.constant_(module.bias, 0.3)
    with torch.no_grad():
        result = model.to(DEVICE).train()(torch.randn(4, *shape[1:]).to(DEVICE))
    return FirstOutput(model) if isinstance(result, dict) else model, (torch.randn(shape),)


def _vision(name: str, batch: int, *sides: int, **options: Any) -> Case:
    import torchvision

    model = torchvision.models.get_model(name, **options)
    if name.startswith("vit"):
        nn.init.normal_(model.heads.head.weight, std=0.02)  # torchvision starts it at zero
    return _with_statistics(model, batch, 3, *(sides or (224, 224)))


def _transformer(name: str, kind: str = "AutoModel", **settings: Any) -> nn.Module:
    import transformers

    return getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **settings))


def _text(model: nn.Module, batch: int, length: int, **keywords: Any) -> Case:
    return FirstOutput(model, **keywords), (torch.randint(1000, 20000, (batch, length)),)


def _padded_text(model: nn.Module, batch: int, length: int) -> Case:
    model, (tokens,) = _text(model, batch, length)
    return model, (tokens, (torch.arange(length) < torch.randint(length // 4, length + 1, (batch, 1))).long())


def _llama() -> nn.Module:
    """Returns four layers as wide as Llama 3.2 1B's."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _transformer("llama", num_hidden_layers=4, **sizes)


def _whisper_encoder() -> nn.Module:
    """Returns the encoder of Whisper base."""
    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    return FirstOutput(_transformer("whisper", decoder_layers=0, **sizes).encoder)


def _depth_estimator() -> nn.Module:
    """Returns Depth Anything's small model, whose last ReLU would hide most of a seeded result."""
    model = _transformer("depth_anything", "AutoModelForDepthEstimation", initializer_range=0.05)
    model.head.activation2 = nn.Identity()
    return model


def _deberta() -> nn.Module:
    """Returns DeBERTa-v3-small, with a smaller vocabulary."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 6}
    positions = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"]}
    return _transformer("deberta-v2", vocab_size=30000, position_biased_input=False, **sizes, **positions)


def _bart() -> nn.Module:
    """Returns an encoder and a decoder of three layers, as wide as BART-large's."""
    return _transformer("bart", encoder_layers=3, decoder_layers=3, vocab_size=30000)


def _noise(model: nn.Module, *shapes: tuple[int, ...]) -> Case:
    return model, tuple(torch.randn(shape) for shape in shapes)


Models = dict[str, Callable[[], Case]]
CLASSICS: Models = {
    "resnet50-b1": lambda: _vision("resnet50", 1),
    "resnet50-b32": lambda: _vision("resnet50", 32),
    "mobilenetv3-b1": lambda: _vision("mobilenet_v3_large", 1),
    "fcn-520": lambda: _vision("fcn_resnet50", 1, 520, 520, weights_backbone=None),
    "convnext-b32": lambda: _vision("convnext_tiny", 32),
    "vit-b32": lambda: _vision("vit_b_16", 32),
    "bert-1x128": lambda: _text(_transformer("bert"), 1, 128),
    "bert-32x128": lambda: _text(_transformer("bert"), 32, 128),
    "gpt2-1x512": lambda: _text(_transformer("gpt2"), 1, 512, use_cache=False),
}
OTHER_FAMILIES: Models = {
    "unet-512": lambda: _noise(architectures.UNet(), (2, 4, 64, 64), (2, 1280), (2, 77, 768)),
    "dit-4096": lambda: _noise(architectures.DiffusionTransformer(1152, 16, 6), (1, 4, 128, 128), (1, 1152)),
    "decoder-512": lambda: _noise(architectures.image_decoder(), (1, 4, 64, 64)),
    "yolo-b8": lambda: _with_statistics(architectures.detector_backbone(), 8, 3, 640, 640),
    "efficientnet-b16": lambda: _vision("efficientnet_b0", 16),
    "swin-b8": lambda: _vision("swin_t", 8),
    "dinov2-518": lambda: _noise(FirstOutput(_transformer("dinov2", image_size=518)), (2, 3, 518, 518)),
    "roberta-16x256": lambda: _padded_text(_transformer("roberta", num_hidden_layers=6), 16, 256),
    "llama-1x2048": lambda: _text(_llama(), 1, 2048, use_cache=False),
    "lstm-32x100": lambda: _noise(architectures.Tagger(), (32, 100, 256)),
    "esrgan-256": lambda: _noise(architectures.super_resolution(), (1, 3, 256, 256)),
    "segformer-b4": lambda: _with_statistics(
        _transformer("segformer", "AutoModelForSemanticSegmentation", num_labels=150), 4, 3, 512, 512
    ),
    "shufflenet-b32": lambda: _vision("shufflenet_v2_x1_0", 32),
    "bart-8x256": lambda: _text(_bart(), 8, 256, use_cache=False),
    "deberta-8x256": lambda: _padded_text(_deberta(), 8, 256),
}
# No optimisation is tried on these, so that they show what to expect of a model that trtcore has not met.
HELD_OUT: Models = {
    "r3d-b4": lambda: _vision("r3d_18", 4, 16, 112, 112),
    "whisper-b4": lambda: _noise(_whisper_encoder(), (4, 80, 3000)),
    "regnet-b8": lambda: _vision("regnet_y_1_6gf", 8),
    "depth-518": lambda: _noise(FirstOutput(_depth_estimator()), (2, 3, 518, 518)),
    "vgg-b16": lambda: _vision("vgg16", 16),
    "mobilevit-b16": lambda: _with_statistics(
        _transformer("mobilevit", "AutoModelForImageClassification", num_labels=1000), 16, 3, 256, 256
    ),
    "densenet-b16": lambda: _vision("densenet121", 16),
    "mpnet-16x128": lambda: _padded_text(_transformer("mpnet"), 16, 128),
}
MODELS: Models = {"mlp": _mlp, **CLASSICS, **OTHER_FAMILIES, **HELD_OUT}


def load(name: str) -> Case:
    """Returns the named model and its inputs, in float32 on the GPU."""
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    return model.to(DEVICE).eval(), tuple(x.to(DEVICE) for x in inputs)


def halved(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Case:
    """Converts a model and its float inputs to float16."""
    return model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
