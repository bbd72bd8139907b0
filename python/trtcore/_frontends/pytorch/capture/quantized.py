"""Decomposes a model's own quantize and dequantize operators into the arithmetic that PyTorch does for them."""

from collections.abc import Callable, Container, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from trtcore._base.operators import aten_name, closure

aten = torch.ops.aten
_FLOAT8, _LARGEST_FLOAT8 = torch.float8_e4m3fn, 448
# The key, in a node's `meta`, that marks a float tensor whose values have been rounded to float8.
IS_FLOAT8 = "trtcore_is_float8"


def _along(parameter: Any, axis: int, x: Tensor) -> Tensor:
    return parameter.reshape([-1 if at == axis % x.dim() else 1 for at in range(x.dim())])


def _narrow(scale: Any) -> Any:
    """Casts a scale to float32. Scales often come as float64, which would take the tensor out of the engine."""
    return scale.float() if isinstance(scale, Tensor) else scale


def _steps(x: Tensor, scale: Any, zero: Any) -> Tensor:
    return (x.float() * _narrow(1 / scale)).round() + zero


def _quantize(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype) -> Any:
    fits = dtype == _FLOAT8 or not dtype.is_floating_point
    return _steps(x, scale, zero).clamp(low, high).to(dtype) if fits else NotImplemented


def _dequantize(x: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: torch.dtype | None = None) -> Tensor:
    return ((x.float() - zero) * _narrow(scale)).to(out_dtype or torch.float32)


def _fake_quantize(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    steps = _steps(x, scale, zero)
    return ((steps.clamp(low, high) - zero) * scale).to(x.dtype), (steps >= low) & (steps <= high)


def _fake_quantize_if(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    rounded, inside = _fake_quantize(x, scale.reshape(()), zero.reshape(()), low, high)
    off = enabled.reshape(()) < 1
    return torch.where(off, x, rounded), inside | off


def _per_channel(rule: Callable[..., Any]) -> Callable[..., Any]:
    def along_axis(x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *rest: Any, **named: Any) -> Any:
        if zeros is not None and zeros.is_floating_point():  # which PyTorch adds before it rounds
            return NotImplemented
        return rule(x, _along(scales, axis, x), 0 if zeros is None else _along(zeros, axis, x), *rest, **named)

    return along_axis


def _model_optimizer(
    x: Tensor,
    amax: Tensor | None,
    bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
    *_: Any,
    **__: Any,
) -> Any:
    """A quantiser of NVIDIA's Model Optimizer, which brings `amax` to the type's largest number."""
    is_float8 = (bits, exponent_bits) == (8, 4)
    if amax is None or (exponent_bits and not is_float8):
        return NotImplemented
    high = _LARGEST_FLOAT8 if is_float8 else 2 ** (bits - 1 + unsigned) - 1
    low = -high if is_float8 else 0 if unsigned else -high - (not narrow_range)
    # A channel that calibration found empty has the scale of an amax of 1 in float8, and gives zeros otherwise.
    is_empty = amax.float() <= (high / torch.finfo(torch.float32).max if is_float8 else 2**-24)
    scale = high / amax.float().masked_fill(is_empty, 1)
    if is_float8:
        return ((x.float() * scale).clamp(low, high).to(_FLOAT8).float() * (1 / scale)).to(x.dtype)
    return ((x.float() * scale.masked_fill(is_empty, 0)).round().clamp(low, high) / scale).to(x.dtype)


def _scaled_product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Any:
    """A product of float8 matrices, with a scale for each or for each of their rows and columns."""
    by_rows = all(x.dtype == torch.float32 for x in (scale_a, scale_b)) and scale_a.shape[1:] + scale_b.shape[:-1] in (
        (),
        (1, 1),
    )
    if not (by_rows and a.dtype == b.dtype == _FLOAT8 and out_dtype and out_dtype.itemsize > 1):
        return NotImplemented
    # Both types hold float8 exactly, and neither overflows.
    wide = torch.float32 if out_dtype == torch.float32 else torch.bfloat16
    product = (a.to(wide) @ b.to(wide)).float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype)


_DECOMPOSED = {
    "quantize_per_tensor": _quantize,
    "dequantize_per_tensor": _dequantize,
    "quantize_per_channel": _per_channel(_quantize),
    "dequantize_per_channel": _per_channel(_dequantize),
}


def rules() -> dict[Any, Callable[..., Any]]:
    """Returns the decompositions for the quantisation operators that exist now.

    Those of `quantized_decomposed` and Model Optimizer exist only once something has imported them.
    """
    found: dict[Any, Callable[..., Any]] = {
        aten.fake_quantize_per_tensor_affine_cachemask.default: _fake_quantize,
        aten.fake_quantize_per_channel_affine_cachemask.default: _per_channel(_fake_quantize),
        aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _fake_quantize_if,
        aten._scaled_mm.default: _scaled_product,
    }
    if (packet := getattr(torch.ops.tensorrt, "quantize_op", None)) is not None:
        found[packet.default] = _model_optimizer
    for name, rule in _DECOMPOSED.items():
        if (packet := getattr(torch.ops.quantized_decomposed, name, None)) is not None:
            found |= {getattr(packet, overload): rule for overload in packet.overloads()}
    return found


def restore_signed_products(graph: torch.fx.Graph) -> None:
    """Rewrites `(a + 128) @ b - 128 * b.sum(0)` as the product of int8 matrices that it equals.

    torchao takes that way through uint8 on some CPUs, and no GPU has such a product.
    """
    for product in graph.find_nodes(op="call_function", target=aten._int_mm.default):
        shifted, b = product.args
        a = _operand(_operand(_operand(shifted, "_to_copy", torch.uint8), "add", 128), "_to_copy", torch.int32)
        if a is None or a.meta["val"].dtype != torch.int8 or len(product.users) != 1:
            continue
        (result,) = product.users
        excess = result.args[-1]
        is_undone = _operand(_operand(excess, "mul", 128), "sum", [0], True, torch.int32) is b
        if is_undone and _operand(result, "sub", excess) is product and result.meta["val"].dtype == torch.int32:
            result.target, result.args = product.target, (a, b)
            graph.erase_node(product)


def _operand(node: Any, name: str, *others: Any) -> Any:
    """Returns a node's first argument if it calls this operator with these other arguments, or else None."""
    return node.args[0] if aten_name(node) == name and (*node.args[1:], *node.kwargs.values()) == others else None


def widen_narrow_operands(graph: torch.fx.Graph, inputs: Iterable[Node], in_torch: Container[Node]) -> None:
    """Rewrites float8 tensors and products of int8, which engines lack, in float types that hold the same values.

    Only what depends on `inputs` is rewritten, since the rest is folded.
    """
    for node in sorted(closure(inputs, lambda each: each.users)):
        if node in in_torch:
            continue
        if aten_name(node) == "_to_copy" and node.meta["val"].dtype == _FLOAT8:
            _round_in_float32(node)
        elif node.target is aten._int_mm.default or (getattr(node.target, "__name__", "") == "out_dtype"):
            _multiply_as_floats(node)
    graph.eliminate_dead_code()


def _writer(at: Node) -> Callable[..., Node]:
    """Returns a function that adds a call in place of `at`, with a result of its first operand's shape."""

    def call(target: Any, first: Node, *args: Any, **kwargs: Any) -> Node:
        with at.graph.inserting_before(at):
            node = at.graph.call_function(target, (first, *args), kwargs)
        example = first.meta["val"]
        node.meta = at.meta | {"val": example.to(kwargs.get("dtype", example.dtype))}
        return node

    return call


def _is_float_cast(node: Node) -> bool:
    return aten_name(node) == "_to_copy" and node.meta["val"].dtype in (torch.float32, torch.float16, torch.bfloat16)


def _round_in_float32(cast: Node) -> None:
    """Replaces a cast to float8 by arithmetic, if the values are known to be in range and are only cast back."""
    source = limited = cast.all_input_nodes[0]
    while getattr(limited.target, "is_view", False):
        limited = limited.all_input_nodes[0]
    limits = limited.args[1:] if aten_name(limited) == "clamp" else ()
    if len(limits) != 2 or not all(isinstance(x, int | float) and abs(x) <= _LARGEST_FLOAT8 for x in limits):
        return
    moves = closure([cast], lambda node: (x for x in node.users if aten_name(x) in ("clone", "permute", "view")))
    if not all(user in moves or _is_float_cast(user) for node in moves for user in node.users):
        return
    call = _writer(cast)
    x = call(aten._to_copy.default, source, dtype=torch.float32)
    # Float8 has eight steps between two powers of 2. A logarithm that is off at a power gives the same result.
    exponent = call(aten.floor.default, call(aten.log2.default, call(aten.abs.default, x)))
    step = call(aten.exp2.default, call(aten.clamp.default, call(aten.sub.Tensor, exponent, 3), -9, 5))
    rounded = call(aten.mul.Tensor, call(aten.round.default, call(aten.div.Tensor, x, step)), step)
    rounded.meta[IS_FLOAT8] = True
    for node in moves:
        node.meta["val"] = node.meta["val"].float()
    cast.replace_all_uses_with(rounded)


def _multiply_as_floats(product: Node) -> None:
    """Replaces a product of int8 matrices by one of floats, if its result is only cast to that type."""
    *how, a, b = product.args
    if how not in ([], [aten.mm.default, torch.int32]) or len(product.users) != 1:
        return
    (cast,) = product.users
    if _is_float_cast(cast) and all(isinstance(x, Node) and x.meta["val"].dtype == torch.int8 for x in (a, b)):
        call, dtype = _writer(product), cast.meta["val"].dtype
        # The cast becomes the product, since calibration has noted the size of its results under that node's name.
        operands = tuple(call(aten._to_copy.default, x, dtype=dtype) for x in (a, b))
        cast.target, cast.args, cast.kwargs = aten.mm.default, operands, {}


def _fake_quantize_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Tensor:
    scale, zero_point = (x.reshape(()) if isinstance(x, Tensor) else x for x in (scale, zero_point))
    return _fake_quantize(input, scale, zero_point, quant_min, quant_max)[0]


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Any:
    results = _per_channel(_fake_quantize)(input, scale, zero_point, axis, quant_min, quant_max)
    return results if results is NotImplemented else results[0]


class FakeQuantizeOfAnySize(TorchFunctionMode):
    """A mode that decomposes fake quantisation of a dynamic shape, which PyTorch cannot trace."""

    _RULES: ClassVar[dict[Any, Callable[..., Any]]] = {
        torch.fake_quantize_per_tensor_affine: _fake_quantize_tensor,
        aten.fake_quantize_per_tensor_affine: _fake_quantize_tensor,
        torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
        aten.fake_quantize_per_channel_affine: _fake_quantize_channels,
    }

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # as in the branches of torch.cond, where this mode is traced too
            return func(*args, **kwargs)
        if rule := self._RULES.get(getattr(func, "overloadpacket", func)):
            named = {"input" if name == "self" else name: value for name, value in kwargs.items()}
            changes = not all(isinstance(size, int) for size in (args[0] if args else named["input"]).shape)
            if changes and (result := rule(*args, **named)) is not NotImplemented:
                return result
        return func(*args, **kwargs)
