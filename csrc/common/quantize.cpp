#include "common/quantize.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace trtcore {
namespace {

constexpr double kLargestInt8 = 127;
constexpr double kLargestFloat8 = 448;
// Float8 has exponents to spare, so room for inputs beyond the calibration's costs next to nothing.
constexpr double kActivationHeadroom = 4;

// A GPU may flush a subnormal scale to zero.
double usable(double scale, DType dtype) {
  return rounded_to(dtype, std::max(scale, dtype == DType::Float16 ? 0x1p-14 : 0x1p-100)).real();
}

}  // namespace

Quantized quantize(const Weights& weights, const Ints& shape, int axis, DType elements, DType scales) {
  const std::int64_t run = std::reduce(shape.begin() + axis + 1, shape.end(), std::int64_t{1}, std::multiplies());
  const auto channel = [&](std::int64_t index) { return index / run % shape[axis]; };
  const double largest = elements == DType::Int8 ? kLargestInt8 : kLargestFloat8;
  std::vector<double> scale(shape.at(axis));
  for (std::int64_t i = 0; i < weights.count(); ++i) {
    double& peak = scale[channel(i)];
    peak = std::max(peak, std::abs(weights.at(i).real()));
  }
  for (double& each : scale) each = usable(each / largest, scales);
  std::vector<float> scaled(weights.count());
  for (std::int64_t i = 0; i < weights.count(); ++i) {
    const double value = std::clamp(weights.at(i).real() / scale[channel(i)], -largest, largest);
    scaled[i] = static_cast<float>(elements == DType::Int8 ? std::nearbyint(value) : value);
  }
  return {Weights::of(elements, scaled), Weights::of(scales, scale)};
}

double activation_scale(double peak, DType dtype) { return usable(peak * kActivationHeadroom / kLargestFloat8, dtype); }

}  // namespace trtcore
