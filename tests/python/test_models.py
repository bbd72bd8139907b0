"""Samples of model families, called as their users call them. Each is one engine with no fallback."""

import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn, randn
from torch.utils._pytree import tree_leaves

import trtcore
from support import DEVICE, TF32_BOUND, on_device, ranged, relative_error

# Relative L2 error against eager PyTorch in the same dtype.
BOUND = {torch.float32: 1e-3, torch.float16: 2e-2}
# Half precision is slow on the reference executor, and the full image sizes too.
ON_GPU = DEVICE.type == "cuda"
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)


@torch.no_grad()
def check(model, inputs, calls, dtype=torch.float32, bound=None, **keywords):
    """`inputs` and each of `calls` are keyword arguments."""
    model = model.eval().to(DEVICE, dtype)
    fast = trtcore.compile(model, kwargs=inputs | keywords, cache=False, verify=ON_GPU, fallback=False)
    assert len(fast.report.engines) == 1, str(fast.report)
    for call in on_device(calls):
        got, want = fast(**keywords, **call), model(**call, **keywords)
        assert type(got) is type(want)
        for actual, expected in zip(tensors(got), tensors(want), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            assert relative_error(actual, expected) < (bound or BOUND[dtype])
    return fast


def tensors(result):
    found = []
    for leaf in tree_leaves(result):
        if isinstance(leaf, transformers.Cache):
            caches = [leaf.self_attention_cache, leaf.cross_attention_cache] if hasattr(leaf, "is_updated") else [leaf]
            found += [x for cache in caches for layer in cache.layers for x in (layer.keys, layer.values)]
        else:
            found.append(leaf)
    return found


@torch.no_grad()
def with_statistics(model, side=64):
    """Untrained batch norms let activations vanish, which would hide faults."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.uniform_(0.2, 0.4)
            module.bias.uniform_(0.2, 0.4)
    model.to(DEVICE).train()(randn(8, 3, side, side, device=DEVICE))
    return model


def vision_model(name):
    segments = name.startswith(("fcn", "deeplab"))
    return with_statistics(torchvision.models.get_model(name, **({"weights_backbone": None} if segments else {})))


CONVOLUTIONAL = ["resnet50", "mobilenet_v3_large", "efficientnet_b0", "convnext_tiny", "fcn_resnet50"]


@pytest.mark.gpu
@pytest.mark.tf32
@pytest.mark.parametrize("dtype", BOUND, ids=str)
@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_vision_models_at_a_fixed_size(name, dtype):
    x = randn(2, 3, 224, 224, dtype=dtype)
    calls = [{"x": torch.randn_like(x)} for _ in range(10)]
    check(vision_model(name), {"x": x}, calls, dtype, max(BOUND[dtype], TF32_BOUND))


@pytest.mark.parametrize("name", [*CONVOLUTIONAL, "deeplabv3_mobilenet_v3_large"])
def test_vision_models_at_any_batch_and_image_size(name):
    spec = ranged((1, 3, 64, 64), (2, 3, 96, 96), (4, 3, 160, 160))
    check(vision_model(name), {"x": spec}, [{"x": randn(1, 3, 64, 64)}, {"x": randn(3, 3, 77, 101)}])


def images(name, side, dtype):
    spec = ranged((1, 3, side, side), (2, 3, side, side), (5, 3, side, side), dtype=dtype)
    return {name: spec}, [{name: randn(batch, 3, side, side, dtype=dtype)} for batch in (1, 5)]


LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}


@each_dtype
def test_vit(dtype):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **LAYERS))
    check(model, *images("pixel_values", 32, dtype), dtype)


@each_dtype
def test_torchvision_vit(dtype):
    model = torchvision.models.VisionTransformer(32, 8, 2, 4, 64, 96)
    nn.init.normal_(model.heads.head.weight)
    check(model, *images("x", 32, dtype), dtype)


@torch.no_grad()
def test_vit_at_any_image_size_including_the_one_that_needs_no_resizing():
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **LAYERS)).eval().to(DEVICE)
    spec = ranged((1, 3, 16, 16), (2, 3, 32, 32), (2, 3, 64, 64))
    fast = trtcore.compile(model, spec, {"interpolate_pos_encoding": True}, fallback=False, cache=False)
    for shape in [(1, 3, 32, 32), (2, 3, 16, 64), (2, 3, 33, 35), (1, 3, 48, 48), (1, 3, 64, 17)]:
        x = randn(shape, device=DEVICE)
        got, want = (each(x, interpolate_pos_encoding=True).last_hidden_state for each in (fast, model))
        assert relative_error(got, want) < BOUND[torch.float32]


@each_dtype
def test_swin(dtype):
    model = torchvision.models.SwinTransformer([4, 4], 32, [2, 2], [2, 4], [4, 4])
    check(model, *images("x", 72, dtype), dtype)


def tokens(batch, length, prefix=""):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {f"{prefix}attention_mask": mask.long(), f"{prefix}input_ids": torch.randint(3, 99, (batch, length))}


def token_ranges(prefix=""):
    return {name: ranged((1, 1), (2, 8), (4, 40), example=x) for name, x in reversed(tokens(2, 8, prefix).items())}


TEXTS = [(1, 1), (1, 7), (4, 40), (3, 2)]


@each_dtype
def test_bert(dtype):
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, **LAYERS))
    check(model, token_ranges(), [transformers.BatchEncoding(tokens(*each)).data for each in TEXTS], dtype)


@each_dtype
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_decoders_return_their_cache(family, dtype):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4} if family == "gpt2" else LAYERS | {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=99, bos_token_id=1, eos_token_id=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    check(model, token_ranges(), [tokens(*each) for each in TEXTS], dtype, use_cache=True)


@each_dtype
def test_t5(dtype):
    config = transformers.T5Config(vocab_size=99, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4)
    calls = [tokens(batch, length) | tokens(batch, 41 - length, "decoder_") for batch, length in TEXTS]
    check(transformers.T5ForConditionalGeneration(config), token_ranges() | token_ranges("decoder_"), calls, dtype)


@each_dtype
def test_whisper_encoder(dtype):
    sizes = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
    encoder = transformers.WhisperModel(
        transformers.WhisperConfig(max_source_positions=50, decoder_layers=1, **sizes)
    ).encoder
    spec = ranged((1, 80, 100), (2, 80, 100), (3, 80, 100), dtype=dtype)
    check(
        encoder, {"input_features": spec}, [{"input_features": randn(n, 80, 100, dtype=dtype)} for n in (1, 3)], dtype
    )


class DiffusionBlock(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(4, inputs), nn.SiLU(), nn.Conv2d(inputs, width, 3, padding=1))
        self.time = nn.Linear(32, width)
        self.attention = nn.MultiheadAttention(width, 2, kdim=24, vdim=24, batch_first=True)
        self.norm, self.gated = nn.LayerNorm(width), nn.Linear(width, 2 * width)

    def forward(self, x, time, text):
        x = self.first(x) + self.time(F.silu(time))[:, :, None, None]
        places = x.flatten(2).transpose(1, 2)
        value, gate = self.gated(self.attention(self.norm(places), text, text, need_weights=False)[0]).chunk(2, -1)
        return x + (value * F.gelu(gate)).transpose(1, 2).reshape(x.shape)


class DiffusionUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.middle, self.leave = DiffusionBlock(4, 32), DiffusionBlock(32, 32), DiffusionBlock(64, 32)
        self.down, self.out = nn.Conv2d(32, 32, 3, 2, 1), nn.Conv2d(32, 4, 1)

    def forward(self, sample, timestep, text):
        angles = timestep[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(16, device=sample.device) / 16)
        time = torch.cat([angles.sin(), angles.cos()], -1).to(sample.dtype)
        skip = self.enter(sample, time, text)
        inner = F.interpolate(self.middle(self.down(skip), time, text), size=skip.shape[2:], mode="nearest")
        return self.out(self.leave(torch.cat([inner, skip], 1), time, text))


@each_dtype
def test_diffusion_unet(dtype):
    inputs = {
        "sample": ranged((1, 4, 8, 8), (2, 4, 16, 16), (3, 4, 24, 24), dtype=dtype),
        "timestep": ranged((1,), (2,), (3,), example=torch.tensor([999, 5])),
        "text": ranged((1, 7, 24), (2, 7, 24), (3, 7, 24), dtype=dtype),
    }
    calls = [
        {
            "sample": randn(n, 4, *size, dtype=dtype),
            "timestep": torch.randint(1000, (n,)),
            "text": randn(n, 7, 24, dtype=dtype),
        }
        for n, size in [(1, (8, 8)), (3, (13, 24))]
    ]
    check(DiffusionUNet(), inputs, calls, dtype)


@torch.no_grad()
def test_a_mask_for_another_batch_is_refused():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=99, **LAYERS | {"num_hidden_layers": 1})).eval()
    fast = trtcore.compile(model, kwargs=token_ranges(), verify=False, cache=False)
    with pytest.raises(trtcore.InputError, match="axis 0 of input 'attention_mask' must have size 3"):
        fast(**on_device(tokens(3, 8) | {"attention_mask": torch.ones(1, 8).long()}))


def test_a_tokenizers_output_and_a_pipeline():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.3, **LAYERS)
    model = transformers.BertForSequenceClassification(config).eval().to(DEVICE)
    encoded = tokenizer(["a good film", "bad"], padding=True, return_tensors="pt")
    assert trtcore.compile(model, kwargs=encoded)(**encoded.to(DEVICE)).logits.shape == (2, 2)

    fast = trtcore.compile(
        model, kwargs={name: ranged((1, 2), (2, 5), (4, 16), example=x) for name, x in encoded.items()}
    )
    texts = ["a good film", "bad", "a bad bad film"]
    got, want = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer)(texts) for each in (fast, model)
    )
    assert got == [{"label": each["label"], "score": pytest.approx(each["score"], abs=1e-3)} for each in want]
