#include "convert/pixels.h"

#include <algorithm>
#include <cmath>

#include "convert/windows.h"

namespace trtcore::convert {
namespace {

// The weight of each input pixel in one output pixel.
using Taps = std::map<std::int64_t, double>;

double weight_at(double offset, const PixelFilter& filter) {
  const double distance = std::abs(offset);
  if (distance >= filter.radius) return 0;
  if (filter.radius == 1) return 1 - distance;
  const double sharpness = filter.antialias ? -0.5 : -0.75;
  return distance < 1 ? ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
                      : (((distance - 5) * distance + 8) * distance - 4) * sharpness;
}

std::int64_t floored(double value) { return static_cast<std::int64_t>(std::floor(value)); }

Taps plain_taps(double sample, double step, std::int64_t pixels, const PixelFilter& filter) {
  const double source = filter.align_corners ? step * sample : step * (sample + 0.5) - 0.5;
  Taps taps;
  for (std::int64_t place = floored(source) - filter.radius + 1; place <= floored(source) + filter.radius; ++place) {
    taps[std::clamp<std::int64_t>(place, 0, pixels - 1)] += weight_at(static_cast<double>(place) - source, filter);
  }
  return taps;
}

Taps antialiased_taps(double sample, double step, std::int64_t pixels, const PixelFilter& filter) {
  const double centre = step * (sample + 0.5);
  const double width = std::max(step, 1.0);
  const std::int64_t end = std::min(floored(centre + width * filter.radius + 0.5), pixels);
  Taps taps;
  double total = 0;
  for (auto place = std::max<std::int64_t>(floored(centre - width * filter.radius + 0.5), 0); place < end; ++place) {
    total += taps[place] = weight_at((static_cast<double>(place) - centre + 0.5) / width, filter);
  }
  for (auto& [place, weight] : taps) weight /= total;
  return taps;
}

// The most binary places with which the largest weight fits int16.
int precision_for(double largest) {
  constexpr int kMost = 22;
  int precision = 0;
  while (precision < kMost && std::lround(std::ldexp(largest, precision + 1)) < (1 << 15)) ++precision;
  return precision;
}

}  // namespace

Tensor interpolate_pixels(const Tensor& x, int axis, std::int64_t length, double factor, const PixelFilter& filter) {
  const std::int64_t pixels = x.size(axis).value();
  if (pixels == length) return x;
  const auto quotient = [](std::int64_t a, std::int64_t b) {
    return b == 0 ? 0 : static_cast<double>(a) / static_cast<double>(b);
  };
  const double step = factor > 0             ? 1 / factor
                      : filter.align_corners ? quotient(pixels - 1, length - 1)
                                             : quotient(pixels, length);
  std::vector<Taps> rows;
  std::int64_t longest = 0;
  double largest = 0;
  for (std::int64_t sample = 0; sample < length; ++sample) {
    rows.push_back(
        (filter.antialias ? antialiased_taps : plain_taps)(static_cast<double>(sample), step, pixels, filter));
    longest = std::max<std::int64_t>(longest, std::ssize(rows.back()));
    for (const auto& [place, weight] : rows.back()) largest = std::max(largest, weight);
  }

  const int precision = precision_for(largest);
  Ints places;
  Ints weights;
  for (const Taps& taps : rows) {
    const std::size_t end = places.size() + longest;
    for (const auto& [place, weight] : taps) {
      places.push_back(place);
      weights.push_back(std::lround(std::ldexp(weight, precision)));
    }
    places.resize(end);
    weights.resize(end);
  }
  const auto table = [&](const Ints& values) {
    return x.builder->constant(Weights::of(DType::Int32, values), {length, longest});
  };
  const Tensor terms = gather(x, table(places), axis) * per_window(table(weights), x, axis);
  const Tensor rounded = (reduce("SUM", terms, {axis + 1}, false) + (1 << precision) / 2) / (1 << precision);
  return elementwise("MIN", elementwise("MAX", rounded, like(x, 0)), like(x, 255));
}

}  // namespace trtcore::convert
