"""Repairs normalization, recurrent and deconvolution layers in the forms that TensorRT's parser lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from trtcore._engines.onnx.graphs import T
from trtcore._frontends.onnx.repairs.rules import Replacement, Site, rule
from trtcore._frontends.onnx.repairs.writing import Expr

_FEWEST_FOR_PRODUCT = 8


def _standardized(site: Site, x: Expr, axes: list[int]) -> tuple[Expr, Expr, Expr]:
    """Returns `x` normalized over `axes`, its mean, and the inverse of its standard deviation."""
    mean = site.ReduceMean(x, axes)
    centred = x - mean
    inverse = 1 / site.Sqrt(site.ReduceMean(centred * centred, axes) + site.attribute("epsilon", 1e-5))
    return centred * inverse, mean, inverse


@rule("GroupNormalization", change="written out, with statistics in float32")
def group_normalization(site: Site) -> Replacement:
    """Writes a group normalization as simpler operators.

    Scales are per group before opset 21 and per channel from then on, and parsers know one or the other.
    """
    x, groups = site[0], site.attribute("num_groups")
    grouped = site.Reshape(x.widened(), [0, groups, site.scalar(x.size(1)) / groups, -1])
    scale, bias = (site.Reshape(site[index].widened(), [groups, -1, 1]) for index in (1, 2))
    return site.Reshape(_standardized(site, grouped, [2, 3])[0] * scale + bias, site.Shape(x)).cast(x.dtype)


@rule("LayerNormalization", change="written out, with statistics in float32")
def layer_normalization(site: Site) -> Replacement:
    x, bias = site[0], site.optional(2)
    if not (site.needs(1) or site.needs(2) or site.refused):
        return None if len(site.node.outputs) == 1 else site.again(*site.inputs)
    normal, *statistics = _standardized(site, x.widened(), list(range(site.attribute("axis", -1) % x.rank, x.rank)))
    scaled, stash = normal.cast(x.dtype) * site[1], T(site.attribute("stash_type", T.FLOAT))
    return scaled if bias is None else scaled + bias, *(each.cast(stash) for each in statistics)


def _recurring(site: Site, inputs: Sequence[Expr | None], attributes: Mapping[str, Any]) -> list[Expr]:
    """Writes the same recurrent operator on other inputs, and returns all its outputs."""
    outputs = site.several(site.node.op_type, inputs, len(site.node.outputs), **attributes)
    for each in outputs:
        each.value.dtype = site[0].dtype
    return outputs


@rule("RNN", "GRU", "LSTM", change="transposed, so that time comes before the batch")
def batch_first(site: Site) -> Replacement:
    if not site.attribute("layout"):
        return None
    # These inputs are the sequence and the two initial states.
    inputs = [site.Transpose(x, perm=[1, 0, 2]) if x and at in (0, 5, 6) else x for at, x in enumerate(site.inputs)]
    attributes = {name: each for name, each in site.node.attributes.items() if name != "layout"}
    outputs = _recurring(site, inputs, attributes)
    return [site.Transpose(each, perm=[1, 0, 2] if at else [2, 0, 1, 3]) for at, each in enumerate(outputs)]


@rule("ConvTranspose", change="computed in float32")
def bfloat16_deconvolution(site: Site) -> Replacement:
    if site[0].dtype != T.BFLOAT16:
        return None
    return site.again(*(each and each.widened() for each in site.inputs)).cast(T.BFLOAT16)


@rule("ConvTranspose", change="its dilation is written into the kernel")
def dilated_deconvolution(site: Site) -> Replacement:
    dilations, kernel = site.attribute("dilations", [1]), site[1]
    if max(dilations) == 1 or max(site.attribute("strides", [1])) == 1:
        return None
    for axis, dilation in enumerate(dilations, start=2):
        taps = site.iota((site[1].size(axis) - 1) * dilation + 1)
        is_tap = site.Reshape(taps.remainder(dilation).equals(0), [-1] + [1] * (site[1].rank - axis - 1))
        kernel = site.Where(is_tap, site.Gather(kernel, taps / dilation, axis=axis), 0)
    return site.again(site[0], kernel, site.optional(2), dilations=None, kernel_shape=None)


@rule("RNN", "GRU", "LSTM", change="its batch of one is doubled, so that it builds in reasonable time")
def tiny_recurrence(site: Site) -> Replacement:
    """Doubles the batch of a recurrent layer that has a batch of one and a very small state.

    TensorRT-RTX 1.6.1 fuses all steps of so small a state into one expression, which grows exponentially.
    """
    hidden = site.attribute("hidden_size")
    if not hidden or hidden >= _FEWEST_FOR_PRODUCT or site[0].value.shape is None or site[0].known_shape[1] != 1:
        return None
    # These inputs are the sequence, its lengths and the two initial states.
    batch_axes = {0: 1, 4: 0, 5: 1, 6: 1}
    inputs = [
        site.Concat(x, x, axis=batch_axes[at]) if x and at in batch_axes else x for at, x in enumerate(site.inputs)
    ]
    return [site.Slice(each, [0], [1], [-2]) for each in _recurring(site, inputs, site.node.attributes)]
