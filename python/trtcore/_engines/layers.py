"""Adds a network's layers to a TensorRT network definition, with one method for each kind of layer."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

from trtcore._base import _C
from trtcore._engines.half_attention import HalfAttention
from trtcore._engines.network import ABSENT, Layer, Network
from trtcore._engines.release import FLOAT32_PRODUCT, FULL_FLOAT32, TensorRT
from trtcore._engines.sketch import Sketch, Value
from trtcore._engines.substitutes import Substitute, substitutes_for


def layer_name(layer: Layer | _C.Layer, index: int) -> str:
    return f"{layer.kind}_{index}"


def _mask(axes: Sequence[int]) -> int:
    return sum(1 << axis for axis in axes)


def _set(layer: Any, **attributes: Any) -> Any:
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def _feed(layer: Any, first: int, *tensors: Any) -> Any:
    """Sets a layer's optional inputs from index `first` on, skipping any that are None, and returns the layer."""
    for index, tensor in enumerate(tensors, first):
        if tensor is not None:
            layer.set_input(index, tensor)
    return layer


@dataclasses.dataclass
class _Boundary:
    """The layers at the start or the end of a loop, presented as one layer with an output from each."""

    layers: list[Any]
    name: str = ""
    metadata: str = ""

    def get_output(self, index: int) -> Any:
        return self.layers[index].get_output(0)


@dataclasses.dataclass
class _Same:
    """A stand-in for a layer, where TensorRT needs only a setting on a tensor."""

    tensor: Any
    name: str = ""
    metadata: str = ""

    def get_output(self, index: int) -> Any:
        return self.tensor


class Replay:
    """Adds the layers of one network to a TensorRT network definition.

    Each method from `constant` on is named for a kind of layer. It takes that layer's inputs and attributes, and
    returns TensorRT's layer. `lacks` says which layers get a substitute, besides `substitutes`.
    """

    def __init__(
        self,
        tensorrt: TensorRT,
        definition: Any,
        network: Network,
        lacks: Set[str],
        substitutes: Sequence[Substitute] = (),
    ) -> None:
        self._tensorrt = tensorrt
        self._api = tensorrt.api
        self._net = definition
        self._sketch = Sketch()
        self.weights = collections.ChainMap(network.weights, self._sketch.weights)
        self._substitutes = [*substitutes, *substitutes_for(network, lacks)]
        self._cast_to_half = {x.inputs[0] for x in network.layers if x.kind == "cast" and x.dtype == "float16"}
        # The layer that computes each tensor.
        self._sources: dict[int, Layer] = {}
        self._constants: dict[Any, Any] = {}
        self._dtype: Any = None
        self._loops: dict[Any, tuple[Any, Any, list[Any], bool]] = {}
        self.tensors: dict[int, Any] = {ABSENT: None}

    def add(self, layer: Layer, name: str) -> None:
        first = self._net.num_layers
        added = self._add_or_substitute(layer, self._substitutes)
        added.name = name
        # One layer may become several in TensorRT, and a fused kernel may keep the label of any of them.
        for each in (added, *map(self._net.get_layer, range(first, self._net.num_layers))):
            # The attention of TensorRT 10.14 has no label.
            if hasattr(each, "metadata"):
                each.metadata = name

    def _add_or_substitute(self, layer: Layer, substitutes: Sequence[Substitute]) -> Any:
        for at, each in enumerate(substitutes):
            if each.kind == layer.kind and each.applies(layer) and self._needs(each.lack, layer):
                result = each.write(*self._operands(layer), **layer.attributes)
                return [self._add_or_substitute(x, substitutes[at + 1 :]) for x in self._sketch.take(result, layer)][-1]
        return self._add(layer)

    def _add(self, layer: Layer) -> Any:
        self._dtype = self._tensorrt.dtype(layer.dtype)
        method: Callable[..., Any] = getattr(self, layer.kind)
        added = method(*(self.tensors[tensor] for tensor in layer.inputs), **layer.attributes)
        for index, tensor in enumerate(layer.outputs):
            self.tensors[tensor], self._sources[tensor] = added.get_output(index), layer
        return added

    def _operands(self, layer: Layer) -> list[Any]:
        """A layer's inputs, as its substitute takes them."""
        values = [
            None if each == ABSENT else Value(self._sketch, each, self._dtype_of(each), list(self.tensors[each].shape))
            for each in layer.inputs
        ]
        if layer.kind == "cumulative":
            return [values[0], self.weights[self._sources[layer.inputs[1]].attributes["weights"]].view("int32").item()]
        return values

    def _dtype_of(self, tensor: int) -> str:
        return str(self._tensorrt.dtype_name(self.tensors[tensor].dtype))

    def _needs(self, lack: str, layer: Layer) -> bool:
        """Whether a layer needs what TensorRT lacks, as far as that depends on the layers around it."""
        if lack == FULL_FLOAT32:
            return self._is_wide(layer) and not self._is_quantized(layer.inputs[0])
        return lack != FLOAT32_PRODUCT or self._is_wide(layer)

    def _is_wide(self, layer: Layer) -> bool:
        """Whether a layer computes in float32, which one does not if casts from and to float16 touch it all round."""
        sources = [self._sources.get(each) for each in layer.inputs[:2]]
        from_half = all(x and x.kind == "cast" and self._dtype_of(x.inputs[0]) == "float16" for x in sources)
        return layer.dtype == "float32" and not (from_half and layer.outputs[0] in self._cast_to_half)

    def _is_quantized(self, tensor: int) -> bool:
        source = self._sources.get(tensor)
        if source is not None and source.kind in ("reshape", "permute"):
            return self._is_quantized(source.inputs[0])
        return source is not None and source.kind.startswith("round_to")

    def _named_constant(self, shape: list[int], values: Any, name: str) -> Any:
        layer = self._net.add_constant(shape, values)
        if values.size:
            self._net.set_weights_name(values, name)
        return layer

    def constant(self, *, shape: list[int], weights: str) -> Any:
        data, count = self.weights[weights], math.prod(shape)
        values = self._api.Weights(self._dtype, data.ctypes.data, count) if count else self._api.Weights(self._dtype)
        layer = self._named_constant(shape, values, weights)
        self._constants[layer.get_output(0)] = values
        return layer

    def dequantized_constant(self, scale: Any, *, shape: list[int], axis: int, stored: str, weights: str) -> Any:
        values = self._api.Weights(self._tensorrt.dtype(stored), self.weights[weights].ctypes.data, math.prod(shape))
        elements = self._named_constant(shape, values, weights)
        return _set(self._net.add_dequantize(elements.get_output(0), scale, self._dtype), axis=axis)

    def round_to_float8(self, x: Any, scale: Any) -> Any:
        rounded = self._net.add_quantize(x, scale, self._tensorrt.dtype("float8_e4m3fn"))
        return self._net.add_dequantize(rounded.get_output(0), scale, self._dtype)

    def round_to_int8(self, x: Any, scale: Any) -> Any:
        rounded = self._net.add_quantize(x, scale, self._tensorrt.dtype("int8"))
        return self._net.add_dequantize(rounded.get_output(0), scale, self._dtype)

    def identity(self, x: Any) -> Any:
        return self._net.add_identity(x)

    def shape(self, x: Any) -> Any:
        return self._net.add_shape(x)

    def from_channels_last(self, x: Any) -> _Same:
        x.allowed_formats = 1 << int(self._api.TensorFormat.HWC8)
        return _Same(x)

    def to_channels_last(self, x: Any) -> _Same:
        self._net.mark_output(x)
        return self.from_channels_last(x)

    def cast(self, x: Any) -> Any:
        return self._net.add_cast(x, self._dtype)

    def elementwise(self, a: Any, b: Any, *, operation: str) -> Any:
        return self._net.add_elementwise(a, b, getattr(self._api.ElementWiseOperation, operation))

    def unary(self, x: Any, *, operation: str) -> Any:
        return self._net.add_unary(x, getattr(self._api.UnaryOperation, operation))

    def activation(self, x: Any, *, function: str, alpha: float, beta: float) -> Any:
        return _set(self._net.add_activation(x, getattr(self._api.ActivationType, function)), alpha=alpha, beta=beta)

    def select(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return self._net.add_select(condition, then, otherwise)

    def softmax(self, x: Any, *, axis: int) -> Any:
        return _set(self._net.add_softmax(x), axes=1 << axis)

    def reduce(self, x: Any, *, operation: str, axes: list[int], keep: bool) -> Any:
        return self._net.add_reduce(x, getattr(self._api.ReduceOperation, operation), _mask(axes), keep)

    def cumulative(self, x: Any, axis: Any) -> Any:
        return self._net.add_cumulative(x, axis, self._api.CumulativeOperation.SUM, False, False)

    def top_k(self, x: Any, computed_k: Any, *, k: int, axis: int, largest: bool) -> Any:
        operation = self._api.TopKOperation.MAX if largest else self._api.TopKOperation.MIN
        return _feed(self._net.add_topk(x, operation, k, 1 << axis), 1, computed_k)

    def matmul(self, a: Any, b: Any, *, transpose_b: bool) -> Any:
        plain, transposed = self._api.MatrixOperation.NONE, self._api.MatrixOperation.TRANSPOSE
        return self._net.add_matrix_multiply(a, plain, b, transposed if transpose_b else plain)

    def linspace(self, shape: Any, start: Any, step: Any) -> Any:
        return _feed(self._net.add_fill([1], self._api.FillOperation.LINSPACE, self._dtype), 0, shape, start, step)

    def reshape(self, x: Any, computed: Any = None, *, shape: list[int] | None = None) -> Any:
        layer = _set(self._net.add_shuffle(x), zero_is_placeholder=False)
        return _feed(layer, 1, computed) if shape is None else _set(layer, reshape_dims=shape)

    def permute(self, x: Any, *, order: list[int]) -> Any:
        return _set(self._net.add_shuffle(x), first_transpose=order)

    def slice(self, x: Any, *computed: Any, start: list[int], size: list[int], stride: list[int], mode: str) -> Any:
        layer = _set(self._net.add_slice(x, start, size, stride), mode=getattr(self._api.SampleMode, mode))
        return _feed(layer, 1, *computed)

    def concat(self, *parts: Any, axis: int) -> Any:
        return _set(self._net.add_concatenation(list(parts)), axis=axis)

    def gather(self, x: Any, indices: Any, *, axis: int) -> Any:
        return self._net.add_gather(x, indices, axis)

    def gather_elements(self, x: Any, indices: Any, *, axis: int) -> Any:
        return _set(self._net.add_gather_v2(x, indices, self._api.GatherMode.ELEMENT), axis=axis)

    def scatter_elements(self, x: Any, indices: Any, updates: Any, *, axis: int) -> Any:
        return _set(self._net.add_scatter(x, indices, updates, self._api.ScatterMode.ELEMENT), axis=axis)

    def scatter_nd(self, x: Any, indices: Any, updates: Any) -> Any:
        return self._net.add_scatter(x, indices, updates, self._api.ScatterMode.ND)

    def _convolve(
        self,
        add: Callable[..., Any],
        x: Any,
        kernel: Any,
        bias: Any,
        *,
        channels: int,
        size: list[int],
        groups: int,
        stride: list[int],
        pad_before: list[int],
        pad_after: list[int],
        dilation: list[int],
    ) -> Any:
        # TensorRT fuses best when constants are passed as weights. Any other tensor is passed as an input.
        constant = kernel in self._constants and (bias is None or bias in self._constants)
        weights = [
            self._constants[each] if constant and each else self._api.Weights(x.dtype) for each in (kernel, bias)
        ]
        layer = add(x, channels, size, *weights)
        if not constant:
            _feed(layer, 1, kernel, bias)
        return _set(
            layer,
            num_groups=groups,
            stride_nd=stride,
            pre_padding=pad_before,
            post_padding=pad_after,
            dilation_nd=dilation,
        )

    def convolution(self, *inputs: Any, **attributes: Any) -> Any:
        return self._convolve(self._net.add_convolution_nd, *inputs, **attributes)

    def deconvolution(self, *inputs: Any, **attributes: Any) -> Any:
        return self._convolve(self._net.add_deconvolution_nd, *inputs, **attributes)

    def pooling(self, x: Any, *, type: str, size: list[int], **window: list[int]) -> Any:
        return _set(
            self._net.add_pooling_nd(x, getattr(self._api.PoolingType, type), size),
            stride_nd=window["stride"],
            pre_padding=window["pad_before"],
            post_padding=window["pad_after"],
            average_count_excludes_padding=False,
        )

    def normalization(self, x: Any, scale: Any, bias: Any, *, axes: list[int], epsilon: float) -> Any:
        return _set(self._tensorrt.add_normalization(self._net, x, scale, bias, _mask(axes)), epsilon=epsilon)

    def group_normalization(self, x: Any, scale: Any, bias: Any, *, groups: int, epsilon: float) -> Any:
        layer = self._net.add_normalization_v2(x, scale, bias, _mask((2, 3)))
        return _set(layer, num_groups=groups, epsilon=epsilon)

    def resize(self, x: Any, shape: Any, *, mode: str, coordinates: str) -> Any:
        return _set(
            _feed(self._net.add_resize(x), 1, shape),
            resize_mode=getattr(self._api.InterpolationMode, mode),
            coordinate_transformation=getattr(self._api.ResizeCoordinateTransformation, coordinates),
            nearest_rounding=self._api.ResizeRoundMode.FLOOR,
            # With aligned corners, the formula for a single pixel divides by zero.
            selector_for_single_pixel=getattr(
                self._api.ResizeSelector, "UPPER" if coordinates == "ALIGN_CORNERS" else "FORMULA"
            ),
        )

    def grid_sample(self, x: Any, grid: Any, *, mode: str, outside: str, align_corners: bool) -> Any:
        return _set(
            self._net.add_grid_sample(x, grid),
            interpolation_mode=getattr(self._api.InterpolationMode, mode),
            sample_mode=getattr(self._api.SampleMode, outside),
            align_corners=align_corners,
        )

    grid_sample_3d = grid_sample

    def attention(self, query: Any, key: Any, value: Any, mask: Any, *, causal: bool) -> Any:
        if query.dtype == self._api.float16 and query.shape[1] == key.shape[1]:
            return HalfAttention(self._api, self._net).add(query, key, value, mask, causal)
        layer = _set(self._tensorrt.add_attention(self._net, query, key, value, causal), decomposable=True)
        return layer if mask is None else _set(layer, mask=mask)

    def rotary_embedding(self, x: Any, cos: Any, sin: Any) -> Any:
        return self._net.add_rotary_embedding(x, cos, sin, False, 0)

    def loop(self, sequence: Any, count: Any, *initial: Any, reverse: bool) -> _Boundary:
        loop = self._net.add_loop()
        loop.add_trip_limit(count, self._api.TripLimit.COUNT)
        states = [loop.add_recurrence(each) for each in initial]
        start = _Boundary([loop.add_iterator(sequence, 0, reverse), *states])
        self._loops[start.get_output(0)] = loop, count, states, reverse
        return start

    def loop_end(self, element: Any, *updated: Any) -> _Boundary:
        loop, count, states, reverse = self._loops.pop(element)
        kinds = self._api.LoopOutput
        # Without an identity, TensorRT cannot infer the type of what is fed back.
        fed_back = [self._net.add_identity(each).get_output(0) for each in updated]
        for state, value in zip(states, fed_back, strict=True):
            state.set_input(1, value)
        history = _feed(loop.add_loop_output(fed_back[0], kinds.REVERSE if reverse else kinds.CONCATENATE, 0), 1, count)
        return _Boundary([history, *(loop.add_loop_output(each.get_output(0), kinds.LAST_VALUE) for each in states)])
