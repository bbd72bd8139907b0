// The operator for a group norm and its activation.
#include "kernels/group_norm.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "common/errors.h"
#include "common/kernel_limits.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using kernels::Activation;
using kernels::GroupNorm;
using runtime::Device;

template <class Type>
void run_on_host(const GroupNorm& norm, std::int64_t batch, Activation activation) {
  const auto* input = static_cast<const typename Type::Element*>(norm.input);
  auto* output = static_cast<typename Type::Element*>(norm.output);
  const std::int64_t size = norm.channels / norm.groups;
  const auto count = static_cast<double>(size * norm.pixels);
  for (std::int64_t group = 0; group < batch * norm.groups; ++group) {
    const auto each_element = [&](const auto& visit) {
      for (std::int64_t at = 0; at < size * norm.pixels; ++at) {
        const std::int64_t channel = (group % norm.groups * size) + (at % size);
        const std::int64_t place = ((group / norm.groups * norm.pixels + at / size) * norm.channels) + channel;
        visit(double{Type::widened(input[place])}, channel, place);
      }
    };
    double mean = 0;
    double variance = norm.epsilon;
    each_element([&](double x, auto...) { mean += x / count; });
    each_element([&](double x, auto...) { variance += (x - mean) * (x - mean) / count; });
    each_element([&](double x, std::int64_t channel, std::int64_t place) {
      const double scaled = (x - mean) / std::sqrt(variance) * (norm.weight != nullptr ? norm.weight[channel] : 1);
      const auto shifted = static_cast<float>(scaled + (norm.bias != nullptr ? norm.bias[channel] : 0));
      output[place] = Type::narrowed(kernels::activated<Type>(shifted, activation));
    });
  }
}

void run_on_gpu(GroupNorm norm, std::int64_t batch, Activation activation, DType dtype, Device device) {
  // This many blocks fill a large GPU once, and a thread with fewer pixels would spend its time merging moments.
  constexpr std::int64_t kMostBlocks = 256;
  constexpr std::int64_t kLeastPixelsOfThread = 4;
  const int lanes = lanes_for(norm.channels, 8);
  const std::int64_t least = kLeastPixelsOfThread * (kernels::kNormThreads / (norm.channels / lanes));
  norm.pixels_in_chunk = static_cast<int>(std::max(least, divided_up(norm.pixels, divided_up(kMostBlocks, batch))));
  norm.chunks = static_cast<int>(divided_up(norm.pixels, norm.pixels_in_chunk));
  const Tensor moments = allocate({batch, norm.groups, norm.chunks, 3}, DType::Float32, device);
  const Tensor factors = allocate({2, batch, norm.channels}, DType::Float32, device);
  norm.moments = static_cast<kernels::Moments*>(moments.data_ptr());
  norm.scales = static_cast<float*>(factors.data_ptr());
  norm.shifts = norm.scales + (batch * norm.channels);
  const auto run = [&](const std::string& call, std::int64_t blocks, unsigned threads) {
    launch(text("extern \"C\" __global__ void __launch_bounds__(", threads, ", 2) run(const GroupNorm norm) { ", call,
                "; }"),
           device, {blocks, threads, 0, true}, {&norm});
  };
  const std::string types = text("<", dtype, ",", lanes, ">");
  run(text("find_moments", types, "(norm)"), batch * norm.chunks, kernels::kNormThreads);
  run("find_scales(norm)", batch * norm.groups, kernels::kWarp);
  run(text("apply_scales", types, "(norm, Activation(", static_cast<int>(activation), "))"), batch * norm.chunks,
      kernels::kNormThreads);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor group_norm(Tensor input, std::optional<Tensor> weight, std::optional<Tensor> bias, std::int64_t groups,
                  double eps, std::string activation) {
  const auto fits = [&](const std::optional<Tensor>& each) { return !each || each->numel() == input.size(3); };
  if (!is_image(input) || !has_group_norm_kernel({input.size(0), input.size(3), input.size(1), input.size(2)}) ||
      groups < 1 || input.size(3) % groups != 0 || !fits(weight) || !fits(bias)) {
    throw InputError("trtcore's kernel does not take this image with these groups and weights");
  }
  const DType dtype = dtype_of(input);
  const Device device = device_of(input).value_or(Device{});
  const auto pixels = readable(input, dtype, device);
  const auto factors = readable(weight, DType::Float32, device);
  const auto terms = readable(bias, DType::Float32, device);
  Tensor result = allocate({input.sizes().begin(), input.sizes().end()}, dtype, device);
  GroupNorm norm{};
  norm.input = pixels.get();
  norm.weight = static_cast<float*>(factors.get());
  norm.bias = static_cast<float*>(terms.get());
  norm.output = result.data_ptr();
  norm.pixels = static_cast<int>(input.size(1) * input.size(2));
  norm.channels = static_cast<int>(input.size(3));
  norm.groups = static_cast<int>(groups);
  norm.epsilon = static_cast<float>(eps);
  if (device.type == Device::Type::Cuda) {
    run_on_gpu(norm, input.size(0), activation_named(activation), dtype, device);
  } else {
    on_host(dtype, [&]<class Type>(Type) { run_on_host<Type>(norm, input.size(0), activation_named(activation)); });
  }
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "group_norm(Tensor input, Tensor? weight, Tensor? bias, int groups, float eps, str activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("group_norm", TORCH_BOX(&group_norm));
}

}  // namespace trtcore::ops
