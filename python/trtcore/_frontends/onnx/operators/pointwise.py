"""Rules for operators that work element by element, and for those that make tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtcore._frontends.onnx.operators.rules import (
    RULES,
    dtype_of,
    harmless,
    number,
    rule,
    scalar,
    sizes,
    widened,
)
from trtcore._frontends.onnx.tracing.sizes import is_equal, require
from trtcore._frontends.onnx.tracing.tracer import current, is_traced

aten = torch.ops.aten
_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 IsNaN Log Log1p Neg Reciprocal Relu Sigmoid"
_SAME_NAME += " Sin Sinh Sqrt Tan Tanh Ceil Floor Round"
_UNARY: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name.lower()) for name in _SAME_NAME.split()} | {
    "Not": torch.logical_not,
    "BitwiseNot": torch.bitwise_not,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign(),
    "HardSwish": F.hardswish,
    "Softplus": F.softplus,
    "Softsign": lambda x: x / (x.abs() + 1),
    "Mish": lambda x: x * F.softplus(x).tanh(),
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Sub": lambda a, b: a - _factor(b, a),
    "Mul": lambda a, b: torch.mul(*_commuted(a, b)),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Equal": lambda a, b: a == number(b, a),
    "Greater": lambda a, b: a > number(b, a),
    "GreaterOrEqual": lambda a, b: a >= number(b, a),
    "Less": lambda a, b: a < number(b, a),
    "LessOrEqual": lambda a, b: a <= number(b, a),
}
# The core knows GELU by these numbers, which a half type has rounded.
_IN_GELU = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715)
RULES.update({("", name): lambda x, /, _function=each: _function(x) for name, each in _UNARY.items()})
RULES.update({("", name): lambda a, b, /, _function=each: _function(a, b) for name, each in _BINARY.items()})


def _factor(value: Tensor, like: Tensor) -> Any:
    found = number(value, like)
    if isinstance(found, float) and like.element_size() == 2:
        return next((each for each in _IN_GELU if torch.tensor(each, dtype=like.dtype).item() == found), found)
    return found


def _commuted(a: Tensor, b: Tensor) -> tuple[Tensor, Any]:
    return (a, _factor(b, a)) if is_traced(a) else (b, _factor(a, b))


@rule("Add", "Sum")
def add(*terms: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: torch.add(*_commuted(a, b)), terms)


def _divisor(b: Tensor, like: Tensor) -> Any:
    return harmless(b, 1) if is_traced(b) and not current().elements.is_listed(b) else number(b, like)


@rule("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / _factor(b, a) if a.is_floating_point() else torch.div(a, _divisor(b, a), rounding_mode="trunc")


@rule("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return (torch.fmod if fmod else torch.remainder)(a, b if a.is_floating_point() else _divisor(b, a))


@rule("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    given = number(exponent, x)
    if x.is_floating_point():
        is_same = not isinstance(given, Tensor) or given.dtype == x.dtype
        return x**given if is_same else (widened(x) ** given.to(widened(x).dtype)).to(x.dtype)
    if not isinstance(given, Tensor) and given >= 0 and float(given).is_integer():
        return x ** int(given)
    if exponent.is_floating_point():
        # A GPU's power may fall just short of a whole result, which would then be cut to the integer below.
        raise NotImplementedError("the power of an integer to a float is exact only on the CPU")
    return (x.long() ** exponent.long()).to(x.dtype)


@rule("Mean")
def mean(*terms: Tensor) -> Tensor:
    return (add(*map(widened, terms)) / len(terms)).to(terms[0].dtype)


@rule("Max", "Min")
def extreme(*terms: Tensor, node: Any) -> Tensor:
    return functools.reduce(torch.maximum if node.op_type == "Max" else torch.minimum, terms)


@rule("Clip")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = number(min), number(max)
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        x = x if min is None else torch.maximum(x, min.reshape(()))
        return x if max is None else torch.minimum(x, max.reshape(()))
    if x.is_floating_point():  # opset 6 has the ends of float32 as its defaults
        low, high = (None if end is None or abs(end) > torch.finfo(x.dtype).max else end for end in (low, high))
    return x if low is None and high is None else x.clamp(low, high)


@rule("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@rule("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return (torch.bitwise_left_shift if direction == "LEFT" else torch.bitwise_right_shift)(x, count)


@rule("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative == detect_positive:
        return x.isinf() if detect_positive else torch.full_like(x, False, dtype=torch.bool)
    return x == (torch.inf if detect_positive else -torch.inf)


@rule("Cast")
def cast(x: Tensor, *, to: Any, saturate: int = 1, round_mode: str = "") -> Tensor:
    dtype = to if isinstance(to, torch.dtype) else dtype_of(to)
    if dtype.is_floating_point and dtype.itemsize == 1 and dtype != x.dtype:
        x, limit = widened(x), torch.finfo(dtype).max
        # PyTorch's releases differ in what they make of a number beyond a type that has no infinity.
        beyond = x if dtype == torch.float8_e5m2 else torch.where(x.abs() > limit * 29 / 28, torch.nan, x)
        x = x.clamp(-limit, limit) if saturate else beyond
    return x.to(dtype)


@rule("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return cast(x, to=like.dtype, saturate=saturate)


@rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@rule("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return aten.elu(x, alpha)


@rule("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return aten.elu(x, alpha, gamma)


@rule("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return aten.elu(x, alpha, 1, 1 / alpha)


@rule("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardsigmoid(x) if abs(alpha - 1 / 6) < 1e-7 and beta == 0.5 else (x * alpha + beta).clamp(0, 1)


@rule("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@rule("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.masked_fill(~(x > alpha), 0)


@rule("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, (x - bias).masked_fill(~(x > lambd), 0)).to(x.dtype)


@rule("Dropout")
def dropout(
    x: Tensor, ratio: Any = 0.5, training: Tensor | None = None, *, seed: int = 0, is_test: int = 1
) -> tuple[Tensor, Tensor]:
    if training is None or not (is_traced(training) or training.item()):
        return x, torch.full_like(x, True, dtype=torch.bool)
    dropped = training * (0.5 if ratio is None else ratio)
    kept = torch.rand(x.shape) >= dropped
    return (x * kept / (1 - dropped)).to(x.dtype), kept


def shape_from(value: Any) -> list[Any]:
    """Returns the sizes in a tensor, none of which may be negative."""
    shape = sizes(value)
    for size in shape:
        require(size >= 0, "a size is negative")
    return shape


@rule("Constant")
def literal(**attributes: Any) -> Tensor:
    ((name, value),) = attributes.items()
    if name.startswith("value_string"):
        raise NotImplementedError("PyTorch has no strings")
    return value if name == "value" else torch.tensor(value, dtype=torch.int64 if "int" in name else torch.float32)


@rule("ConstantOfShape")
def filled(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = torch.zeros((), dtype=torch.float32) if value is None else value
    return torch.full(shape_from(shape), value.item(), dtype=value.dtype)


@rule("Range")
def counting(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    dtype, (first, end, step) = start.dtype, (each.reshape(()) for each in (start, limit, delta))
    if dtype.is_floating_point:
        # Most such ranges count up to a size.
        is_plain = all(isinstance(number(each), float) for each in (first, step)) and (first == 0) and (step == 1)
        whole = current().elements.sizes(end, read=False)[0] if is_plain else None
        span = end if is_plain else (end.double() - first.double()) / step.double()
        (count,) = shape_from([whole] if isinstance(whole, torch.SymInt) else span.ceil().long().clamp(min=0))
        return (torch.arange(count).to(widened(start).dtype) * widened(step) + widened(first)).to(dtype)
    (stride,), (origin,) = (current().elements.sizes(each, read=False) for each in (step, first))
    span = end - number(first) if is_equal(stride, 1) else -((first - end).long() // harmless(step, 1))
    (count,) = shape_from(span.clamp(min=0))
    if origin is None or not isinstance(stride, int):
        return torch.arange(count, dtype=dtype) * step + first
    places = torch.arange(count, dtype=dtype)
    places = places if stride == 1 else places * stride
    return places if is_equal(origin, 0) else places + origin


@rule("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return (torch.arange(x.shape[0])[:, None] + k == torch.arange(x.shape[1])).to(dtype_of(dtype) if dtype else x.dtype)


@rule("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = torch.arange(x.shape[-2]).unsqueeze(1), torch.arange(x.shape[-1])
    rows = rows + (scalar(0) if k is None else k.reshape(()))
    return x.masked_fill(columns < rows if upper else columns > rows, 0)


def _as_asked(drawn: Tensor, like: Tensor | None, dtype: int = 0, seed: float = 0) -> Tensor:
    """Returns random numbers in the dtype that the node names, or else in that of its input."""
    return drawn.to(dtype_of(dtype) if dtype else torch.float32 if like is None else like.dtype)


@rule("RandomNormal", "RandomNormalLike")
def normal(x: Tensor | None = None, *, shape: Any = (), mean: float = 0.0, scale: float = 1.0, **form: Any) -> Tensor:
    return _as_asked(torch.randn(shape if x is None else x.shape) * scale + mean, x, **form)


@rule("RandomUniform", "RandomUniformLike")
def uniform(x: Tensor | None = None, *, shape: Any = (), low: float = 0.0, high: float = 1.0, **form: Any) -> Tensor:
    return _as_asked(torch.rand(shape if x is None else x.shape) * (high - low) + low, x, **form)


@rule("Bernoulli")
def bernoulli(x: Tensor, **form: Any) -> Tensor:
    return _as_asked(torch.rand(x.shape) < x, x, **form)
