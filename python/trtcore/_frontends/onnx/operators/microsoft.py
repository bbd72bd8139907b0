"""Rules for the fused operators that ONNX Runtime's optimiser writes, other than attention and the quantised ones."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtcore._frontends.onnx.operators import rules
from trtcore._frontends.onnx.operators.indexing import gather
from trtcore._frontends.onnx.operators.layers import gemm, group_norm, layer_norm, matmul, rms_norm
from trtcore._frontends.onnx.operators.pointwise import add
from trtcore._frontends.onnx.operators.windows import convolve
from trtcore._frontends.onnx.tracing.layers import recognised

rule = functools.partial(rules.rule, domain="com.microsoft")


def _sum(*terms: Tensor | None) -> Tensor:
    return add(*(each for each in terms if each is not None))


@rule("Gelu", "BiasGelu", "FastGelu")
def gelu(x: Tensor, bias: Tensor | None = None, *, node: Any) -> Tensor:
    return F.gelu(recognised(_sum(x, bias)), approximate="tanh" if node.op_type == "FastGelu" else "none")


@rule("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return F.silu(x) if alpha == 1 else x * (x * alpha).sigmoid()


@rule("BiasSplitGelu")
def gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = recognised(x + bias).chunk(2, -1)
    return value * F.gelu(gate)


@rule("BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return recognised(x + bias) + skip


@rule("SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor, skip: Tensor, scale: Tensor, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    total = recognised(_sum(x, bias)) + skip
    return *layer_norm(total, scale, shift, epsilon=epsilon, outputs=[True] * 3), total


@rule("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Any = None, *, epsilon: float = 1e-12, outputs: Any
) -> tuple[Any, ...]:
    if any(outputs[1:3]):
        raise NotImplementedError("it returns its statistics")
    total = recognised(_sum(x, bias)) + skip
    return rms_norm(total, scale, epsilon=epsilon), None, None, total


@rule("EmbedLayerNormalization")
def embed(
    ids: Tensor,
    segments: Any,
    words: Tensor,
    places: Tensor,
    kinds: Any,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    positions = torch.arange(ids.shape[1]) if positions is None else positions
    total = _sum(gather(words, ids), gather(places, positions), None if segments is None else gather(kinds, segments))
    lengths = torch.full([ids.shape[0]], 0) if mask is None else (mask == 1).long().sum(1)
    return layer_norm(total, scale, shift, epsilon=epsilon), lengths.int(), total


@rule("GroupNorm")
def norm_of_groups(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Tensor:
    y = group_norm(x.movedim(-1, 1) if channels_last else x, scale, shift, groups, epsilon)
    y = F.silu(y) if activation else y
    return y.movedim(1, -1) if channels_last else y


@rule("NhwcConv")
def convolve_channels_last(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    return convolve(x.movedim(-1, 1), weight.movedim(-1, 1), bias, **window).movedim(1, -1)


def _activated(x: Tensor, name: str, **settings: float) -> Tensor:
    if name and ("", name) not in rules.RULES:
        raise NotImplementedError(f"trtcore has no translation of {name}")
    return rules.RULES["", name](x, **settings) if name else x


@rule("FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Any = (),
    **window: Any,
) -> Tensor:
    settings = dict(zip(("min", "max") if activation == "Clip" else ("alpha", "beta"), activation_params, strict=False))
    return _activated(_sum(convolve(x, weight, bias, **window), skip), activation, **settings)


@rule("FusedGemm")
def fused_gemm(*operands: Tensor, activation: str = "", **settings: Any) -> Tensor:
    own = {
        key.removeprefix("activation_"): settings.pop(key) for key in list(settings) if key.startswith("activation_")
    }
    return _activated(gemm(*operands, **settings), activation, **own)


@rule("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch: int, matrix: int) -> Tensor:
        x = x.movedim(0, -2) if batch else x
        return x.transpose(-1, -2) if matrix and x.dim() > 1 else x

    a, b = turned(a, transBatchA, transA), turned(b, transBatchB, transB)
    # Scaling first keeps a half type from overflowing.
    return recognised(matmul(a if alpha == 1 else a * alpha, b))
