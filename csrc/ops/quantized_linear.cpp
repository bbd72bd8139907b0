// The operator for a linear layer in int8 or float8. Its kernels are for Hopper. A saved module must run anywhere, so
// other devices compute the same in PyTorch's operators.
#include "kernels/quantized_linear.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/tiles.h"

namespace trtcore::ops {
namespace {

namespace cuda = runtime::cuda;
using kernels::Activation;
using runtime::Device;

// The operator's arguments, and the device on which it runs.
struct Layer {
  Tensor input;
  Tensor weight;
  Tensor scale;
  std::optional<Tensor> bias;
  std::optional<Tensor> smoothing;
  double step;
  Activation activation;
  Device device;
};

Tensor in_pytorch(const Layer& layer) {
  const DType dtype = dtype_of(layer.input);
  const DType narrow = dtype_of(layer.weight);
  const auto as = [&](const Tensor& x, DType type) { return conform(x, type, layer.device); };
  const auto wide = [&](const Tensor& x) { return as(x, DType::Float32); };
  const auto number = [&](double value) {
    return torch::stable::fill_(allocate({}, DType::Float32, layer.device), value);
  };
  const double largest = narrow == DType::Int8 ? 127 : 448;
  const Tensor x = layer.smoothing ? aten("mul.Tensor", wide(layer.input), wide(*layer.smoothing)) : wide(layer.input);
  const Tensor peaks = aten("maximum", torch::stable::amax(aten("abs", x), 1, true), number(kernels::kSmallestPeak));
  const Tensor steps = layer.step > 0 ? number(layer.step) : aten("div.Tensor", peaks, number(largest));
  const Tensor lowest = number(narrow == DType::Int8 ? -largest - 1 : -largest);
  const Tensor within = aten("minimum", aten("maximum", aten("div.Tensor", x, steps), lowest), number(largest));
  const Tensor elements = narrow == DType::Int8 ? aten("round", within) : wide(as(within, narrow));
  const Tensor scales = torch::stable::reshape(wide(layer.scale), {-1, 1});
  const Tensor sums = aten("linear", as(aten("mul.Tensor", elements, steps), dtype),
                           as(aten("mul.Tensor", wide(as(layer.weight, narrow)), scales), dtype),
                           layer.bias ? std::optional(as(*layer.bias, dtype)) : std::nullopt);
  return activated_in_pytorch(sums, layer.activation);
}

Tensor on_hopper(const Layer& layer) {
  const Device device = layer.device;
  const DType dtype = dtype_of(layer.input);
  const DType narrow = dtype_of(layer.weight);
  const auto rows = static_cast<int>(layer.input.size(0));
  const auto columns = static_cast<int>(layer.weight.size(0));
  const auto terms = static_cast<int>(layer.weight.size(1));
  const auto input = readable(layer.input, dtype, device);
  const auto weight = readable(layer.weight, narrow, device);
  const auto scale = readable(layer.scale, DType::Float32, device);
  const auto bias = readable(layer.bias, DType::Float32, device);
  const auto smoothing = readable(layer.smoothing, DType::Float32, device);
  const Tensor elements = allocate({rows, terms}, narrow, device);
  const Tensor steps = allocate({rows}, DType::Float32, device);
  const auto floats = [](void* address) { return static_cast<float*>(address); };

  kernels::Rounding rounding{input.get(),
                             floats(smoothing.get()),
                             elements.data_ptr(),
                             floats(steps.data_ptr()),
                             static_cast<float>(layer.step),
                             rows,
                             terms};
  const auto warps = divided_up(terms, std::int64_t{kernels::kWarp} * kernels::kRunsOfThread * kernels::kTermsInRun);
  const std::int64_t together = std::max<std::int64_t>(kernels::kWarpsOfBlock / warps, 1);
  const cuda::Grid grid{divided_up(rows, together), together * warps * kernels::kWarp, 0, true};
  launch(text("extern \"C\" __global__ void __launch_bounds__(1024) run(const Rounding job) { round_rows<", dtype, ",",
              narrow, ",", together, ",", warps, ">(job); }"),
         device, grid, {&rounding});

  return product_in_tiles({.elements = rounding.elements,
                           .weights = weight.get(),
                           .steps = rounding.steps,
                           .scales = floats(scale.get()),
                           .bias = floats(bias.get()),
                           .rows = rows,
                           .columns = columns,
                           .terms = terms,
                           .stored = narrow,
                           .dtype = dtype,
                           .activation = layer.activation},
                          device);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor quantized_linear(Tensor input, Tensor weight, Tensor scale, std::optional<Tensor> bias,
                        std::optional<Tensor> smoothing, double step, std::string activation) {
  const auto fits = [&](const std::optional<Tensor>& each, int axis) {
    return !each || each->numel() == weight.size(axis);
  };
  const std::optional<Device> device = device_of(input);
  if (!device || input.dim() != 2 || weight.dim() != 2 || input.size(1) != weight.size(1) ||
      !has_quantized_kernel(dtype_of(input), dtype_of(weight), input.size(0), weight.size(0), weight.size(1)) ||
      !fits(scale, 0) || !fits(bias, 0) || !fits(smoothing, 1)) {
    throw InputError("trtcore's kernel does not take these rows with these weights");
  }
  const Layer layer{input, weight, scale, bias, smoothing, step, activation_named(activation), *device};
  return capability_of(*device) == kHopper ? on_hopper(layer) : in_pytorch(layer);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "quantized_linear(Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor? smoothing, float step, "
      "str activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("quantized_linear", TORCH_BOX(&quantized_linear));
}

}  // namespace trtcore::ops
