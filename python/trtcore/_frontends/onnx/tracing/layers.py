"""Recognises the layers that exporters spell out, so that the core's fast forms apply to them.

Each recogniser looks back from a node's result. What it replaces stays in the graph only if something else reads it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._frontends.onnx.tracing.doubles import without_doubles
from trtcore._frontends.onnx.tracing.sizes import is_equal, is_same
from trtcore._frontends.onnx.tracing.tracer import Origin, current, is_traced

aten = torch.ops.aten
_ADD, _MUL, _DIV, _VIEW = aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.view.default
# Any score of ordinary size is lost when it is added to a number below this.
_DROWNS_SCORES = -1e30


def recognised(x: Tensor) -> Tensor:
    """Returns a tensor with the same values, from one layer's operator if that is what has been computed."""
    if (origin := _by(x)) is None:
        return x
    for recognise in (*_RECOGNISERS.get(origin.func, ()), without_doubles):
        if (found := recognise(x, origin)) is not None:
            return found
    return x


def _by(x: Any, *operators: Any) -> Origin | None:
    return current().made_by(x, *operators)


def _instead(origin: Origin, func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Calls an operator for the node that gave `origin`, under whose name the report then lists it."""
    with current().at(origin.place):
        result = func(*args, **kwargs)
    return result[0] if isinstance(result, tuple) else result


def _either_way(origin: Origin) -> list[Sequence[Any]]:
    return [] if origin.kwargs else [origin.args, origin.args[::-1]]


def _is_parameter(x: Any, of: Tensor, shape: Sequence[Any]) -> bool:
    """Says whether a tensor is a constant that broadcasts against `of` as one of this shape would."""
    if not isinstance(x, Tensor) or current().varies(x) or x.dtype != of.dtype or not len(shape) <= x.dim() <= of.dim():
        return False
    return is_same(x.shape, [*[1] * (x.dim() - len(shape)), *shape])


def _bias(x: Tensor, origin: Origin) -> Tensor | None:
    for result, bias in _either_way(origin):
        layer = _by(result, aten.linear.default)
        if (
            layer
            and not any(each is not None for each in layer.args[2:])
            and _is_parameter(bias, result, result.shape[-1:])
        ):
            return _instead(layer, layer.func, *layer.args[:2], bias.reshape(-1))
    return None


def _silu(x: Tensor, origin: Origin) -> Tensor | None:
    for value, gate in _either_way(origin):
        if (sigmoid := _by(gate, aten.sigmoid.default)) and sigmoid.args[0] is value:
            return aten.silu(value)
    return None


def _mean_of_last(x: Any) -> tuple[Tensor, int] | None:
    """Returns the operand of a mean along the last axes that keeps them, and the number of those axes."""
    if (mean := _by(x, aten.mean.dim)) is None or x.dim() != mean.args[0].dim():
        return None
    axes = sorted(axis % x.dim() for axis in mean.args[1])
    return (mean.args[0], len(axes)) if axes == list(range(x.dim() - len(axes), x.dim())) else None


def _centred(x: Any) -> tuple[int, int] | None:
    """Returns the id of a tensor and a number of axes, if `x` is that tensor less its mean along those last axes."""
    mean = (difference := _by(x, aten.sub.Tensor)) and _mean_of_last(difference.args[1])
    return (id(mean[0]), mean[1]) if difference and mean and mean[0] is difference.args[0] else None


def _layer_norm(x: Tensor, origin: Origin) -> Tensor | None:
    for centred, divisor in _either_way(origin)[: 1 if origin.func is _DIV else 2]:
        if origin.func is _MUL:
            divisor = (inverse := _by(divisor, aten.reciprocal.default)) and inverse.args[0]
        guarded = (root := _by(divisor, aten.sqrt.default)) and _by(root.args[0], _ADD)
        if not guarded or not isinstance(guarded.args[1], float) or not (spread := _mean_of_last(guarded.args[0])):
            continue
        square, form = _by(spread[0], aten.pow.Tensor_Scalar, _MUL), _centred(centred)
        if not (square and form and form[1] == spread[1] and _centred(square.args[0]) == form):
            continue
        is_square = _centred(square.args[1]) == form if square.func is _MUL else square.args[1] == 2
        shape, difference = list(x.shape[-form[1] :]), _by(centred, aten.sub.Tensor)
        if is_square and difference and all(isinstance(size, int) for size in shape):
            arguments = difference.args[0], shape, None, None, guarded.args[1]
            return _instead(origin, aten.native_layer_norm.default, *arguments)
    return None


def _group_norm(x: Tensor, origin: Origin) -> Tensor | None:
    """Exporters write it as an instance norm of a view that has one channel for each group."""
    if (norm := _by(origin.args[0], aten.native_group_norm.default)) is None or x.dim() < 3:
        return None
    rows, scale, shift, batch, channels, _, groups, epsilon = norm.args
    if not (is_equal(channels, groups) and is_equal(batch, x.shape[0]) and is_equal(x.shape[1] % groups, 0)):
        return None
    scale, shift = (None if each is None else current().constant(each) for each in (scale, shift))
    if scale is None or shift is None or not bool(((scale == 1) & (shift == 0)).all()):
        return None
    sizes = batch, x.shape[1], math.prod(x.shape[2:])
    return _instead(norm, norm.func, rows.reshape(x.shape), None, None, *sizes, groups, epsilon)


def _affine(x: Tensor, origin: Origin) -> Tensor | None:
    """Gives a norm the scale that it is multiplied by, or the shift that is then added."""
    for result, parameter in _either_way(origin):
        if (norm := _by(result, aten.native_layer_norm.default, aten.native_group_norm.default)) is None:
            continue
        is_layer, arguments = norm.func is aten.native_layer_norm.default, list(norm.args)
        shift = 3 if is_layer else 2
        at = shift - (origin.func is _MUL)
        shape = arguments[1] if is_layer else [result.shape[1], *[1] * (result.dim() - 2)]
        if arguments[at] is None and arguments[shift] is None and _is_parameter(parameter, result, shape):
            arguments[at] = parameter.reshape(shape if is_layer else -1)
            return _instead(norm, norm.func, *arguments)
    return None


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """Returns a tensor and the number that it was multiplied by to give `x`."""
    scale = 1.0
    while (step := _by(x, _MUL, _DIV)) and isinstance(step.args[1], float) and step.args[1] > 0:
        x, scale = step.args[0], scale * step.args[1] if step.func is _MUL else scale / step.args[1]
    return x, scale


def _uncast(x: Tensor) -> Tensor:
    while (cast := _by(x, aten._to_copy.default)) and cast.args[0].is_floating_point():
        x = cast.args[0]
    return x


def _fill(x: Any) -> float | None:
    """Returns the number that a constant holds throughout, if there is one."""
    if step := _by(x, aten.expand.default, aten.full.default):
        return step.args[1] if step.func is aten.full.default else _fill(step.args[0])
    return float(x.reshape(-1)[0]) if not is_traced(x) and x.numel() and bool(x.amin() == x.amax()) else None


def _scores(x: Tensor) -> tuple[Origin, float, list[Tensor]] | None:
    """Returns the product, the scale and the masks to add, of which `x` is made."""
    scores, scale = _unscaled(x)
    if multiplied := _by(scores, aten.matmul.default):
        return multiplied, scale, []
    choices: list[tuple[Tensor, Any]] = []
    if (added := _by(x, _ADD)) and isinstance(added.args[1], Tensor):
        choices = [(inner, lambda mask=mask: mask) for inner, mask in _either_way(added) if is_traced(inner)]
    elif chosen := _by(x, aten.where.self):
        condition, *values = chosen.args
        for at in (at for at in range(2) if (_fill(values[at]) or 0) < _DROWNS_SCORES):
            own = [torch.tensor(_fill(values[at]) if each == at else 0, dtype=x.dtype) for each in range(2)]
            choices.append((values[1 - at], lambda own=own: torch.where(condition, *own)))
    for inner, mask in choices:
        # Adding a mask is the same as putting it in the scores' place only if there is no other.
        found = _scores_near(inner) if is_same(inner.shape, x.shape) and not _by(inner, aten.where.self) else None
        if found and (added or not found[2]):
            return found[0], found[1], [*found[2], mask()]
    return None


def _scores_near(x: Tensor) -> tuple[Origin, float, list[Tensor]] | None:
    """Is `_scores`, but does not search a long chain of sums."""
    added = _by(x, _ADD)
    is_deep = added is not None and any(_by(each, _ADD) for each in added.args)
    return None if is_deep else _scores(x)


def _keys(turned: Tensor) -> Tensor:
    """Returns a tensor with its last two axes swapped back, even if that was done in a view with fewer axes."""
    if (view := _by(turned, _VIEW)) and is_same(view.args[0].shape[-2:], turned.shape[-2:]):
        return view.args[0].transpose(-1, -2).reshape(*turned.shape[:-2], turned.shape[-1], turned.shape[-2])
    return turned.transpose(-1, -2)


def _may_be_infinite(x: Any, depth: int = 16) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return isinstance(x, float) and math.isinf(x)
    if not is_traced(x):
        return bool(x.isinf().any())
    if (origin := current().origin(x)) is None:
        return current().varies(x)
    operands = [each for value in origin.args for each in (value if isinstance(value, list | tuple) else [value])]
    return not depth or origin.func is aten.log.default or any(_may_be_infinite(each, depth - 1) for each in operands)


def _attention(x: Tensor, origin: Origin) -> Tensor | None:
    weights, v = _uncast(origin.args[0]), origin.args[1]
    # PyTorch's exporters give zeros for a query that may see no key.
    repair = _by(weights, aten.where.self)
    test = repair and _by(repair.args[0], aten.isnan.default)
    gives_zeros = bool(repair and test and test.args[0] is repair.args[2] and _fill(repair.args[1]) == 0)
    softmax = _by(repair.args[2] if repair and gives_zeros else weights, aten._softmax.default)
    if not softmax or softmax.args[1] != x.dim() - 1 or x.dim() not in (3, 4):
        return None
    if (found := _scores(_uncast(softmax.args[0]))) is None:
        return None
    multiplied, scale, masks = found
    (q, first), (turned, second) = map(_unscaled, multiplied.args)
    if not all(is_same(each.shape[:-2], x.shape[:-2]) and each.dtype == x.dtype for each in (q, turned, v)):
        return None
    k, third = _unscaled(_keys(turned))
    mask = sum(masks[1:], masks[0]) if masks else None
    choice = _by(mask, aten.where.self)
    if choice and (fills := [_fill(each) for each in choice.args[1:]]) in ([0, -math.inf], [-math.inf, 0]):
        seen = choice.args[0] if fills[0] == 0 else ~choice.args[0]
    else:
        seen = mask
    q, k, v, seen = (
        each.unsqueeze(1) if each is not None and x.dim() == each.dim() == 3 else each for each in (q, k, v, seen)
    )
    whole = scale * first * second * third
    # Two rounded roots of a power of 2 stand for that power, by which a half type multiplies exactly.
    nearest = 2.0 ** round(math.log2(whole))
    whole = nearest if abs(whole / nearest - 1) < 2 * torch.finfo(x.dtype).eps else whole
    y = _instead(softmax, aten.scaled_dot_product_attention.default, q, k, v, seen, scale=whole).reshape(x.shape)
    if mask is None or gives_zeros or not _may_be_infinite(mask):
        return y
    return y.masked_fill((mask == -math.inf).all(-1, True), math.nan)


_RECOGNISERS = {
    _ADD: [_bias, _affine],
    _MUL: [_silu, _affine, _layer_norm],
    _DIV: [_layer_norm],
    _VIEW: [_group_norm],
    aten.matmul.default: [_attention],
}
