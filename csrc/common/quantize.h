#pragma once

#include "common/size.h"
#include "common/weights.h"

namespace trtcore {

// The weights are elements * scales, with a scale for each index of one axis.
struct Quantized {
  Weights elements;
  Weights scales;
};

// Symmetric, to Int8 or Float8E4M3. The weights must be finite.
Quantized quantize(const Weights& weights, const Ints& shape, int axis, DType elements, DType scales);

// The scale for rounding to float8 a tensor whose magnitudes have reached `peak`.
double activation_scale(double peak, DType dtype);

}  // namespace trtcore
