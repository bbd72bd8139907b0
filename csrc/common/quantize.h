// Rounds a layer's weights to eight or four bits, with scales and no zero point.
#pragma once

#include <span>
#include <vector>

#include "common/size.h"
#include "common/weights.h"

namespace trtcore {

// The type of a quantised tensor's elements.
enum class Stored : std::uint8_t { None, Int8, Int4, Float8 };

// The magnitude to which a scale brings the largest value.
float largest_element(Stored stored);

// The weights of a layer, as a row for each output channel. `axis` is that of the channels: the first, or a matrix's
// second.
std::vector<float> rows_of(const Weights& weights, const Ints& shape, int axis);

// A scale for each run of `block` values, which must be finite. `dtype` holds each scale exactly.
std::vector<float> choose_scales(std::span<const float> values, std::int64_t block, Stored stored, DType dtype);

// Each value divided by the scale of its run, and rounded. Int4 comes as uint8, with the first of two in the low half.
Weights quantize(std::vector<float> values, std::span<const float> scales, Stored stored);

// For each feature of a layer's input, the factor by which it is made smaller and its weights larger. It is 1 but for
// features whose `peaks` stand out, which would leave the rest of a row few steps of int8, and magnify the errors of
// their weights.
std::vector<float> smoothing_factors(std::span<const float> peaks);

}  // namespace trtcore
