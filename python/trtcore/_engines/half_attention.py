"""Writes float16 attention as layers that TensorRT fuses into a kernel that accumulates in float32.

TensorRT's attention layer accumulates float16 in float16, and TensorRT-RTX 1.6.1 crashes if that layer is put between
casts. Two matrix multiplications that each lie between casts, with a float16 softmax, fuse into the same kernel with
float32 accumulation.
"""

from typing import Any

import numpy as np

# TensorRT borrows the memory of constants, so these must outlive every build.
_ZERO, _ONE = np.zeros(1, np.int32), np.ones(1, np.int32)
_HIDDEN = np.full(1, -np.inf, np.float16)
_LENGTH_AXIS, _KEY_AXIS = 2, 3


class HalfAttention:
    """Adds the layers of float16 attention to one TensorRT network definition."""

    def __init__(self, api: Any, definition: Any) -> None:
        self._api = api
        self._net = definition

    def add(self, query: Any, key: Any, value: Any, mask: Any, causal: bool) -> Any:
        """Adds one attention and returns its last layer. The keys and values must have as many heads as the queries."""
        net, api = self._net, self._api
        scores = self._product(query, key, api.MatrixOperation.TRANSPOSE).get_output(0)
        if mask is not None:
            scores = net.add_elementwise(scores, mask, api.ElementWiseOperation.SUM).get_output(0)
        if causal:
            # TensorRT recognises this comparison of two ranges as a causal mask, and skips the tiles that it hides.
            rows, columns = self._places(query, (1, 1, -1, 1)), self._places(key, (1, 1, 1, -1))
            future = net.add_elementwise(rows, columns, api.ElementWiseOperation.LESS).get_output(0)
            scores = net.add_select(future, self._constant((1, 1, 1, 1), _HIDDEN), scores).get_output(0)
        softmax = net.add_softmax(scores)
        softmax.axes = 1 << _KEY_AXIS
        return self._product(softmax.get_output(0), value, api.MatrixOperation.NONE)

    def _product(self, a: Any, b: Any, operation: Any) -> Any:
        a, b = (self._net.add_cast(each, self._api.float32).get_output(0) for each in (a, b))
        wide = self._net.add_matrix_multiply(a, self._api.MatrixOperation.NONE, b, operation)
        return self._net.add_cast(wide.get_output(0), self._api.float16)

    def _constant(self, shape: tuple[int, ...], values: np.ndarray) -> Any:
        return self._net.add_constant(shape, values).get_output(0)

    def _places(self, x: Any, shape: tuple[int, ...]) -> Any:
        """Returns the positions 0, 1, ... along the sequence axis of `x`, as a tensor of this shape."""
        net, length = self._net, x.shape[_LENGTH_AXIS]
        places = net.add_fill([max(length, 1)], self._api.FillOperation.LINSPACE, self._api.int32)
        if length < 0:
            places.set_input(0, net.add_slice(net.add_shape(x).get_output(0), [_LENGTH_AXIS], [1], [1]).get_output(0))
        places.set_input(1, self._constant((), _ZERO))
        places.set_input(2, self._constant((1,), _ONE))
        shaped = net.add_shuffle(places.get_output(0))
        shaped.reshape_dims = shape
        return shaped.get_output(0)
