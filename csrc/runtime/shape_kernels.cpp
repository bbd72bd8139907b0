#include "runtime/shape_kernels.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/lane.h"

namespace trtcore::runtime {
namespace {

// Rounding in bfloat16 stays well below this share of an element. A wrong kernel is off by all of it.
constexpr double kTolerance = 0.125;
constexpr std::int64_t kMostCompared = std::int64_t{1} << 20;

std::vector<double> sample_of(const Weights& result) {
  // An odd step does not keep to one column.
  const std::int64_t step = (result.count() / kMostCompared) | 1;
  std::vector<double> sample;
  for (std::int64_t at = 0; at < result.count(); at += step) sample.push_back(result.at(at).real());
  return sample;
}

// The median is not moved by the huge values of a mask, nor here by the zeros of a ReLU.
double typical_magnitude(std::vector<double> values) {
  std::erase_if(values, [](double value) { return value == 0 || !std::isfinite(value); });
  if (values.empty()) return 0;
  const auto middle = values.begin() + ((std::ssize(values) - 1) / 2);
  std::ranges::nth_element(values, middle, {}, [](double value) { return std::abs(value); });
  return std::abs(*middle);
}

std::vector<Weights> results_of(const Call& bound, Stream stream) {
  std::vector<Weights> results;
  for (const Buffer& output : std::span(bound.outputs).first(bound.outputs.size() - (bound.has_flag ? 1 : 0))) {
    const DType dtype = output.binding->dtype;
    const auto bytes = std::make_shared<std::vector<std::byte>>(output.bytes());
    if (!bytes->empty()) cuda::read(bytes->data(), output.address, bytes->size(), stream);
    results.emplace_back(dtype, bytes->size() / item_size(dtype), std::shared_ptr<const void>(bytes, bytes->data()));
  }
  return results;
}

}  // namespace

bool agree(const Weights& a, const Weights& b) {
  const std::vector<double> first = sample_of(a);
  const double tolerance = is_float(a.dtype()) ? kTolerance : 0;
  const double floor = 2 * typical_magnitude(first);
  return std::ranges::equal(first, sample_of(b), [&](double x, double y) {
    if (!std::isfinite(x) || !std::isfinite(y)) return x == y || (std::isnan(x) && std::isnan(y));
    return std::abs(x - y) <= tolerance * (std::abs(x) + floor);
  });
}

std::unique_ptr<DriverContext> confirmed(std::unique_ptr<DriverContext> specialized, Driver& engine,
                                         std::size_t profile, const Call& bound, void* scratch, Stream stream) {
  const std::vector<Weights> found = results_of(bound, stream);
  std::unique_ptr<DriverContext> general = engine.create_context(profile, Use::Staged, stream);
  bind_checked(*general, bound, scratch);
  // It must have finished before it can go.
  then_always([&] { general->enqueue(stream); }, [&] { cuda::finish(stream); });
  return std::move(std::ranges::equal(results_of(bound, stream), found, agree) ? specialized : general);
}

}  // namespace trtcore::runtime
