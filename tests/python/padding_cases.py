"""Operators that mix places along an axis. Each maps a (batch, length, 8) tensor to another with 8 channels."""

import torch
import torch.nn.functional as F

_generator = torch.Generator().manual_seed(0)
MATRIX, KERNEL, TABLE = (torch.randn(*shape, generator=_generator) / 3 for shape in ((8, 8), (8, 8, 3), (50, 8)))


def over_length(function):
    """Applies a function of (batch, channels, length)."""
    return lambda x: function(x.mT).mT


def as_image(function):
    """Applies a function of images, whose height is the batch and whose width is the length."""
    return lambda x: function(x.permute(2, 0, 1)[None])[0].permute(1, 2, 0)


def places(x):
    return torch.arange(x.shape[1], device=x.device)


def rows(x):
    return torch.arange(x.shape[0], device=x.device)


def attend(x, **options):
    heads = x.unflatten(2, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options).transpose(1, 2).flatten(2)


def flat(function):
    """Applies a function of (batch * length, channels), whose first axis has gaps once it is padded."""
    return lambda x: function(x.flatten(0, 1)).reshape(x.shape)


REDUCTIONS = {
    "sum": lambda x: x - x.sum(1, keepdim=True) / 8,
    "mean": lambda x: x * x.mean((0, 1)),
    "mean of all": lambda x: x + x.mean(),
    "product": lambda x: x + (1 + x.tanh() / 8).prod(1, keepdim=True),
    "extremes": lambda x: x.amax(0) - x.amin(1, keepdim=True),
    "variance": lambda x: x + x.var((0, 1)),
    "norm": lambda x: F.normalize(x, dim=1),
    "logsumexp": lambda x: x - x.logsumexp(1, keepdim=True),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(0),
    "softmax with gaps": flat(lambda x: x.softmax(0)),
    "size as a number": lambda x: x / x.shape[1] + x.shape[0] * x.shape[1] // 16,
    "instance norm": over_length(F.instance_norm),
    "group norm": over_length(lambda x: F.group_norm(x, 2)),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "running sum": lambda x: x.cumsum(1) / 4 + x.cumsum(0) / 4,
    "running sum with gaps": flat(lambda x: x.cumsum(0) / 8),
    "running maximum": lambda x: x.cummax(1).values,
    "sort": lambda x: x.sort(1).values,
    "sort with gaps": flat(lambda x: x.sort(0, descending=True).values),
    "top two": lambda x: x + x.topk(2, 1).values.mean(1, keepdim=True),
}
PRODUCTS = {
    "linear": lambda x: F.gelu(x @ MATRIX.to(x)),
    "product over the length": lambda x: x @ (x.mT @ x).tanh() / 8,
    "product with gaps": flat(lambda x: x @ (x.T @ x).tanh() / 8),
    "attention by hand": lambda x: (x @ x.mT / 8).softmax(-1) @ x,
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "attention in a window": lambda x: attend(x, attn_mask=(places(x)[:, None] - places(x)).abs() < 2),
}
MOVES = {
    "flip": lambda x: x.flip(0, 1),
    "roll": lambda x: x.roll(1, 1),
    "last": lambda x: x + x[:, -1:] * x[-1],
    "last two": lambda x: x + x[:, -2:].sum(1, keepdim=True),
    "difference": lambda x: torch.cat([x[:, :1], x[:, 1:] - x[:, :-1]], 1),
    "appended": lambda x: torch.cat([x, x[:, :1] * 2], 1),
    "joined": lambda x: torch.cat([x, x[:1].cos(), x.sin()]),
    "repeated": lambda x: x.repeat(1, 2, 1),
    "swapped": lambda x: x.transpose(0, 1),
    "read across": lambda x: x.reshape(x.shape[1], x.shape[0], 8),
    "read through": lambda x: x.mT.reshape(x.shape),
    "merged": lambda x: x.flatten(0, 1).expand(2, -1, -1),
    "two orders": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "numbered": lambda x: x + torch.arange(x.numel(), device=x.device).view(x.shape).sin(),
    "triangle": over_length(torch.tril),
    "zeros around": lambda x: F.pad(x, (0, 0, 1, 2), value=0.5),
    "reflected": over_length(lambda x: F.pad(x, (1, 1), "reflect")),
    "replicated": over_length(lambda x: F.pad(x, (1, 2), "replicate")),
    "wrapped": over_length(lambda x: F.pad(x, (1, 1), "circular")),
}
INDEXING = {
    "embedding": lambda x: x + F.embedding(places(x) % 50, TABLE.to(x)),
    "index from the end": lambda x: x[:, -1 - places(x)],
    "index of two axes": lambda x: x + x[rows(x), rows(x) % x.shape[1]][:, None],
    "gather": lambda x: x.gather(1, (places(x) // 2)[None, :, None].expand(x.shape)),
    "scatter": lambda x: x.scatter(1, places(x).flip(0)[None, :, None].expand(x.shape), x.sin()),
    "index_put": lambda x: x.index_put((rows(x), rows(x) % x.shape[1]), x[:, 0].cos()),
    "index_add": lambda x: x.index_add(1, places(x) // 2, x.sin()),
}
WINDOWS = {
    "convolution": over_length(lambda x: F.conv1d(x, KERNEL.to(x), padding=1)),
    "strided convolution": over_length(lambda x: F.conv1d(x, KERNEL.to(x), stride=2, padding=3, dilation=2)),
    "transposed convolution": over_length(lambda x: F.conv_transpose1d(x, KERNEL.to(x), stride=2, padding=1)),
    "image convolution": as_image(lambda x: F.conv2d(x, KERNEL.to(x)[..., None].expand(8, 8, 3, 3), padding=1) / 2),
    "maximum pool": as_image(lambda x: F.max_pool2d(x, 3, 1, 1)),
    "average pool": as_image(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    "adaptive pool": over_length(lambda x: F.adaptive_avg_pool1d(x, 3)),
    "nearest": as_image(lambda x: F.interpolate(x, scale_factor=(1, 2))),
    "bilinear": as_image(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "to a fixed size": as_image(lambda x: F.interpolate(x, size=(3, 5), mode="bilinear")),
}
FAMILIES = {"reductions": REDUCTIONS, "products": PRODUCTS, "moves": MOVES, "indexing": INDEXING, "windows": WINDOWS}
STEPS = {name: step for family in FAMILIES.values() for name, step in family.items()}
