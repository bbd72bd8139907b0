"""Compact forms of well-known architectures that torchvision and transformers lack, at their published widths."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, context: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(context or width, width), nn.Linear(context or width, width)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = self.query(x), self.key(context), self.value(context)
        heads = [each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts]
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class DiffusionTransformer(nn.Module):
    """A diffusion transformer whose norms are modulated by the time step, as in DiT."""

    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(4, width, 2, 2), nn.Linear(width, 16)
        self.modulations = nn.ModuleList(nn.Linear(width, 6 * width) for _ in range(depth))
        self.attentions = nn.ModuleList(Attention(width, heads) for _ in range(depth))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))
            for _ in range(depth)
        )

    def forward(self, latents: Tensor, step: Tensor) -> Tensor:
        x = self.patches(latents).flatten(2).transpose(1, 2)
        for modulation, attention, mlp in zip(self.modulations, self.attentions, self.mlps, strict=True):
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation(functional.silu(step))[:, None].chunk(6, -1)
            y = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
            x = x + gate * attention(y, y)
            x = x + mlp_gate * mlp(functional.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift)
        return self.head(functional.layer_norm(x, x.shape[-1:]))


def _normed_convolution(source: int, width: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, source), nn.SiLU(), nn.Conv2d(source, width, 3, padding=1))


def _upsampling(width: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1))


class Residual(nn.Module):
    """The residual block of diffusion models. `step` is the width of the time step's embedding, if it takes one."""

    def __init__(self, source: int, width: int, step: int = 0) -> None:
        super().__init__()
        self.first, self.second = _normed_convolution(source, width), _normed_convolution(width, width)
        self.step = nn.Linear(step, width) if step else None
        self.shortcut = nn.Conv2d(source, width, 1) if source != width else nn.Identity()

    def forward(self, x: Tensor, step: Tensor | None = None) -> Tensor:
        y = self.first(x)
        if self.step is not None:
            y = y + self.step(functional.silu(step))[:, :, None, None]
        return self.shortcut(x) + self.second(y)


def image_decoder(widths: tuple[int, ...] = (512, 512, 256, 128)) -> nn.Module:
    """Returns the convolutions of Stable Diffusion's image decoder."""
    layers = [nn.Conv2d(4, widths[0], 3, padding=1)]
    for level, (source, width) in enumerate(itertools.pairwise((widths[0], *widths))):
        layers += [_upsampling(source)] if level else []
        layers += [Residual(source, width), Residual(width, width)]
    return nn.Sequential(*layers, _normed_convolution(widths[-1], 3))


class UNetBlock(nn.Module):
    """A residual block, then a transformer over the pixels that also attends to a text."""

    def __init__(self, source: int, width: int, step: int, text: int) -> None:
        super().__init__()
        self.residual = Residual(source, width, step)
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = Attention(width, 8), Attention(width, 8, text)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: Tensor, step: Tensor, text: Tensor) -> Tensor:
        image = self.residual(image, step)
        x = self.enter(image).flatten(2).transpose(1, 2)
        x = x + self.own(y := self.norms[0](x), y)
        x = x + self.cross(self.norms[1](x), text)
        value, gate = self.up(self.norms[2](x)).chunk(2, -1)
        x = x + self.down(value * functional.gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape))


class UNet(nn.Module):
    """Stable Diffusion's U-Net, with one block at each level on the way down and one on the way up."""

    def __init__(self, widths: tuple[int, ...] = (320, 640, 1280), step: int = 1280, text: int = 768) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(4, widths[0], 3, padding=1), _normed_convolution(widths[0], 4)
        pairs = list(itertools.pairwise(widths))
        self.downs = nn.ModuleList(UNetBlock(a, b, step, text) for a, b in [(widths[0], widths[0]), *pairs])
        self.halvings = nn.ModuleList(nn.Conv2d(a, a, 3, 2, 1) for a, _ in pairs)
        self.doublings = nn.ModuleList(_upsampling(b) for _, b in reversed(pairs))
        self.ups = nn.ModuleList(UNetBlock(a + b, a, step, text) for a, b in reversed(pairs))

    def forward(self, latents: Tensor, step: Tensor, text: Tensor) -> Tensor:
        levels = [self.downs[0](self.first(latents), step, text)]
        for halving, block in zip(self.halvings, self.downs[1:], strict=True):
            levels.append(block(halving(levels[-1]), step, text))
        x = levels.pop()
        for doubling, block in zip(self.doublings, self.ups, strict=True):
            x = block(torch.cat([doubling(x), levels.pop()], 1), step, text)
        return self.last(x)


class DenseBlock(nn.Module):
    """The block of ESRGAN, in which each convolution reads the results of all those before it."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.growing = nn.ModuleList(nn.Conv2d(width + at * growth, growth, 3, padding=1) for at in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for convolution in self.growing:
            parts.append(functional.leaky_relu(convolution(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.last(torch.cat(parts, 1))


def super_resolution(blocks: int = 6) -> nn.Module:
    """Returns a network like ESRGAN that makes an image four times as wide."""
    enlarging = [layer for _ in range(2) for layer in (_upsampling(64), nn.LeakyReLU(0.2))]
    dense = [DenseBlock() for _ in range(blocks)]
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *dense, *enlarging, nn.Conv2d(64, 3, 3, padding=1))


def _unit(source: int, width: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(source, width, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width), nn.SiLU())


class CrossStage(nn.Module):
    """YOLO's stage, which passes half of its channels through bottlenecks and joins every step's result."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        half = width // 2
        self.enter, self.leave = _unit(width, width, 1), _unit((2 + depth) * half, width, 1)
        self.steps = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class PyramidPooling(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = _unit(width, width // 2, 1), _unit(2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.leave(torch.cat(parts, 1))


def detector_backbone() -> nn.Module:
    """Returns a backbone like YOLOv8s's."""
    layers = [_unit(3, 32, 3, 2)]
    for width, depth in (64, 1), (128, 2), (256, 2), (512, 1):
        layers += [_unit(width // 2, width, 3, 2), CrossStage(width, depth)]
    return nn.Sequential(*layers, PyramidPooling(512))


class Tagger(nn.Module):
    """A two-layer LSTM with a label for each step."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(width // 2, width, 2, batch_first=True), nn.Linear(width, 64)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0])
