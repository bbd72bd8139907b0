// The layers that quantise and dequantise. TensorRT multiplies in 8 bits where both operands come straight from them.
#pragma once

#include "common/quantize.h"
#include "network/layers.h"

namespace trtcore::net {

// Elements as `quantize` gives them, times their scales, whose type the result has. There is one scale, or one for each
// index of the axis, or for a matrix of int4 one for each block along the axis.
Tensor dequantized_constant(const Weights& elements, const Ints& shape, const Tensor& scale, int axis);
// Rounds to int8 or float8, saturating, and gives the elements in `dtype`.
Tensor round_to(const Tensor& x, Stored stored, DType dtype);

}  // namespace trtcore::net
