// The operator for a linear layer whose weights alone are int8 or int4.
#include "kernels/quantized_weights.h"

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using kernels::QuantizedWeights;
using runtime::Device;

// Every block reads all rows, so with more of them it is quicker to write the weights out.
constexpr std::int64_t kMostRows = 32;
constexpr std::int64_t kMostWarps = 16;
constexpr std::int64_t kWritingThreads = 256;

// The weights, and what selects the kernels for them.
struct Layer {
  QuantizedWeights weights;
  int bits;
  DType dtype;
  Device device;

  std::string parameters() const { return text(dtype, ",", bits); }
};

Tensor written_out(Layer layer) {
  Tensor matrix = allocate({layer.weights.channels, layer.weights.terms}, layer.dtype, layer.device);
  void* address = matrix.data_ptr();
  const std::int64_t runs = matrix.numel() / kernels::kWeightsInRun;
  if (layer.device.type == Device::Type::Cuda) {
    launch(text("extern \"C\" __global__ void run(const QuantizedWeights weights, void* matrix) { write_out<",
                layer.parameters(), ">(weights, matrix, 1LL * blockIdx.x * blockDim.x + threadIdx.x); }"),
           layer.device, {divided_up(runs, kWritingThreads), kWritingThreads},
           {&layer.weights, static_cast<void*>(&address)});
    return matrix;
  }
  on_host(layer.dtype, [&]<class Type>(Type) {
    const auto write = layer.bits == 4 ? kernels::write_out<Type, 4> : kernels::write_out<Type, 8>;
    for (std::int64_t at = 0; at < runs; ++at) write(layer.weights, address, at);
  });
  return matrix;
}

Tensor times_few_rows(const Layer& layer, const Tensor& input, const std::optional<Tensor>& bias, std::int64_t rows) {
  const QuantizedWeights& weights = layer.weights;
  Ints shape(input.sizes().begin(), input.sizes().end());
  shape.back() = weights.channels;
  Tensor result = allocate(shape, layer.dtype, layer.device);
  const auto given = readable(input, layer.dtype, layer.device);
  const auto terms = readable(bias, layer.dtype, layer.device);
  kernels::FewRows job{weights, given.get(), terms.get(), result.data_ptr(), static_cast<int>(rows)};
  // Each thread should have two runs of each channel under way.
  const auto warps =
      std::min(divided_up(weights.terms, 2L * kernels::kThreadsOfChannel * kernels::kWeightsInRun), kMostWarps);
  launch(text("extern \"C\" __global__ void __launch_bounds__(", warps * kernels::kWarp,
              ") run(const FewRows job) { multiply_few_rows<", layer.parameters(), ",", weights.terms, ",",
              weights.blocks, ",", divided_up(rows, kernels::kRowsOfTile), ",", warps, ">(job); }"),
         layer.device, {divided_up(weights.channels, kernels::kChannelsOfTile), warps * kernels::kWarp}, {&job});
  return result;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor linear_of_quantized_weights(Tensor input, Tensor weight, Tensor scale, std::optional<Tensor> bias) {
  const std::optional<Device> device = device_of(input);
  const DType stored = dtype_of(weight);
  const int bits = stored == DType::UInt8 ? 4 : 8;
  const std::int64_t terms = input.dim() > 0 ? input.size(input.dim() - 1) : 0;
  if (!device || weight.dim() != 2 || scale.dim() != 2 || weight.size(1) * 8 != terms * bits ||
      !has_kernel_for_weights(dtype_of(input), stored, weight.size(0), terms, scale.size(1)) ||
      scale.size(0) != weight.size(0) || (bias && (bias->dim() != 1 || bias->numel() != weight.size(0)))) {
    throw InputError("trtcore's kernel does not take these rows with these weights");
  }
  const auto elements = readable(weight, stored, *device);
  const auto scales = readable(scale, DType::Float32, *device);
  const QuantizedWeights weights{elements.get(), static_cast<float*>(scales.get()), static_cast<int>(weight.size(0)),
                                 static_cast<int>(terms), static_cast<int>(scale.size(1))};
  const Layer layer{weights, bits, dtype_of(input), *device};
  const std::int64_t rows = input.numel() / terms;
  if (rows > 0 && rows <= kMostRows && capability_of(*device) >= kAmpere) {
    return times_few_rows(layer, input, bias, rows);
  }
  return aten("linear", input, written_out(layer), bias ? std::optional(conform(*bias, layer.dtype, *device)) : bias);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def("linear_of_quantized_weights(Tensor input, Tensor weight, Tensor scale, Tensor? bias) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("linear_of_quantized_weights", TORCH_BOX(&linear_of_quantized_weights));
}

}  // namespace trtcore::ops
