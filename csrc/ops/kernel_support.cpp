#include "ops/kernel_support.h"

#include <torch/csrc/stable/ops.h>

#include <map>

#include "common/errors.h"
#include "kernel_text.h"
#include "ops/dispatcher.h"
#include "ops/hooks.h"
#include "ops/nvrtc.h"

namespace trtcore::ops {

constexpr std::size_t kWidestLoad = 16;

int capability_of(runtime::Device device) {
  return device.type == runtime::Device::Type::Cuda ? runtime::cuda::capability(device.index) : 0;
}

bool is_image(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  return tensor.dim() == 4 && tensor.numel() > 0 && (is_half(dtype) || dtype == DType::Float32) && device_of(tensor);
}

Ints shape_with_channels_first(const Tensor& tensor) {
  return tensor.dim() == 4 ? Ints{tensor.size(0), tensor.size(3), tensor.size(1), tensor.size(2)} : Ints{};
}

std::shared_ptr<void> readable(const std::optional<Tensor>& tensor, DType dtype, runtime::Device device) {
  if (!tensor) return nullptr;
  const auto dense = std::make_shared<Tensor>(conform(*tensor, dtype, device));
  if (reinterpret_cast<std::uintptr_t>(dense->data_ptr()) % kWidestLoad != 0) *dense = torch::stable::clone(*dense);
  return {dense, dense->data_ptr()};
}

int lanes_for(std::int64_t channels, int wanted) {
  while (channels % wanted != 0) wanted /= 2;
  return wanted;
}

kernels::Activation activation_named(const std::string& name) {
  using kernels::Activation;
  static const std::map<std::string, Activation> all{
      {"", Activation::None},          {"relu", Activation::Relu},           {"relu6", Activation::Relu6},
      {"silu", Activation::Silu},      {"hardswish", Activation::Hardswish}, {"gelu", Activation::TanhGelu},
      {"exact_gelu", Activation::Gelu}};
  if (!all.contains(name)) throw InputError("trtcore's kernel has no activation '", name, "'");
  return all.at(name);
}

Tensor activated_in_pytorch(const Tensor& x, kernels::Activation activation) {
  using kernels::Activation;
  static const std::map<Activation, std::string> names{{Activation::Relu, "relu"},
                                                       {Activation::Relu6, "relu6"},
                                                       {Activation::Silu, "silu"},
                                                       {Activation::Hardswish, "hardswish"}};
  if (activation == Activation::None) return x;
  if (names.contains(activation)) return aten(names.at(activation), x);
  return aten("gelu", x, std::string(activation == Activation::TanhGelu ? "tanh" : "none"));
}

Tensor convolved_in_pytorch(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                            const Ints& stride, const Ints& padding) {
  const auto own = [&](const Tensor& x) {
    return conform(x, dtype_of(input), device_of(input).value_or(runtime::Device{}));
  };
  return aten("convolution", own(input), own(weight), bias ? std::optional(own(*bias)) : std::nullopt, stride, padding,
              Ints{1, 1}, false, Ints{0, 0}, std::int64_t{1});
}

bool admits_clusters(const std::string& source, runtime::Device device, const runtime::cuda::Grid& grid) {
  const runtime::cuda::DeviceScope scope(device.index);
  return runtime::cuda::admit_clusters(compiled_kernel(kKernelText, source, device.index), grid);
}

void launch(const std::string& source, runtime::Device device, runtime::cuda::Grid grid, std::vector<void*> arguments) {
  grid.starts_early = grid.starts_early && capability_of(device) >= kHopper;
  const runtime::cuda::DeviceScope scope(device.index);
  runtime::cuda::launch_kernel(compiled_kernel(kKernelText, source, device.index), grid, arguments.data(),
                               current_stream(device));
}

}  // namespace trtcore::ops
