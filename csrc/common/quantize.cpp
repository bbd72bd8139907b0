#include "common/quantize.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace trtcore {
namespace {

// A GPU may flush a subnormal scale to zero.
float usable(float scale, DType dtype) {
  const float normal = std::max(scale, dtype == DType::Float16 ? 0x1p-14F : 0x1p-100F);
  return dtype == DType::Float32 ? normal : static_cast<float>(rounded_to(dtype, normal).real());
}

// The sum leaves no digits for a fraction. Unlike a call of `nearbyint`, this is vectorised on every processor.
inline float nearest_integer(float value, float low, float high) {
  constexpr float kNoFraction = 0x1.8p23F;
  return (std::min(std::max(value, low), high) + kNoFraction) - kNoFraction;
}

}  // namespace

float largest_element(Stored stored) {
  if (stored == Stored::Float8) return 448;
  return stored == Stored::Int4 ? 7 : 127;
}

std::vector<float> rows_of(const Weights& weights, const Ints& shape, int axis) {
  std::vector<float> values = weights.floats();
  if (axis == 0) return values;
  std::vector<float> rows(values.size());
  for (std::int64_t term = 0; term < shape[0]; ++term) {
    for (std::int64_t row = 0; row < shape[1]; ++row) rows[(row * shape[0]) + term] = values[(term * shape[1]) + row];
  }
  return rows;
}

std::vector<float> choose_scales(std::span<const float> values, std::int64_t block, Stored stored, DType dtype) {
  std::vector<float> scales(values.size() / block);
  for (std::size_t at = 0; at < scales.size(); ++at) {
    const auto run = values.subspan(at * block, block);
    float peak = 0;
    for (const float value : run) peak = std::max(peak, std::abs(value));
    // For int4, clipping the largest weights lowers their squared error, but was found to raise perplexity.
    scales[at] = usable(peak / largest_element(stored), dtype);
  }
  return scales;
}

Weights quantize(std::vector<float> values, std::span<const float> scales, Stored stored) {
  const std::size_t block = values.size() / scales.size();
  const float high = largest_element(stored);
  for (std::size_t at = 0; at < scales.size(); ++at) {
    const float scale = scales[at];
    for (float& x : std::span(values).subspan(at * block, block)) {
      x = stored == Stored::Float8 ? std::clamp(x / scale, -high, high) : nearest_integer(x / scale, -high - 1, high);
    }
  }
  if (stored == Stored::Float8) return Weights::of(DType::Float8E4M3, values);
  const bool packs = stored == Stored::Int4;
  const auto bytes = std::make_shared<std::vector<std::uint8_t>>(values.size() / (packs ? 2 : 1));
  const auto bits = [&](std::size_t at) { return static_cast<unsigned>(static_cast<int>(values[at])); };
  for (std::size_t at = 0; at < bytes->size(); ++at) {
    (*bytes)[at] = packs ? (bits(2 * at) & 0xfU) | (bits((2 * at) + 1) << 4U) : bits(at);
  }
  return {packs ? DType::UInt8 : DType::Int8, std::ssize(*bytes), {bytes, bytes->data()}};
}

std::vector<float> smoothing_factors(std::span<const float> peaks) {
  // The root shares an outlier evenly between the input and the weights. No feature is made larger, so one that
  // calibration never saw active does no harm later.
  const double usual = std::reduce(peaks.begin(), peaks.end(), 0.0) / static_cast<double>(peaks.size());
  std::vector<float> factors;
  for (const float peak : peaks) factors.push_back(peak > usual ? static_cast<float>(std::sqrt(peak / usual)) : 1);
  return factors;
}

}  // namespace trtcore
