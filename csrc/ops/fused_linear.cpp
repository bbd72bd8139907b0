// The operator for a half linear layer with a residual and an activation. Its kernel is for Hopper, and other devices
// compute the same in PyTorch's operators.
#include <torch/csrc/stable/ops.h>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/tiles.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

// The stable ABI cannot pass the scalar that `add` takes.
Tensor added(const Tensor& a, const Tensor& b) { return torch::stable::subtract(a, b, -1); }

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor fused_linear(Tensor input, Tensor weight, std::optional<Tensor> bias, std::optional<Tensor> residual,
                    std::string activation) {
  const std::optional<Device> device = device_of(input);
  const DType dtype = dtype_of(input);
  if (!device || input.dim() != 2 || weight.dim() != 2 || input.size(1) != weight.size(1) ||
      !has_fused_kernel(dtype, input.size(0), weight.size(0), weight.size(1)) ||
      (bias && bias->numel() != weight.size(0)) ||
      (residual &&
       (residual->dim() != 2 || residual->size(0) != input.size(0) || residual->size(1) != weight.size(0)))) {
    throw InputError("trtcore's kernel does not take these rows with these weights");
  }
  const auto named = activation_named(activation);
  if (capability_of(*device) != kHopper) {
    const auto own = [&](const Tensor& x) { return conform(x, dtype, *device); };
    const Tensor sums = aten("linear", input, own(weight), bias ? std::optional(own(*bias)) : std::nullopt);
    return activated_in_pytorch(residual ? added(sums, own(*residual)) : sums, named);
  }
  const auto rows = readable(input, dtype, *device);
  const auto weights = readable(weight, dtype, *device);
  const auto of_columns = readable(bias, DType::Float32, *device);
  const auto of_elements = readable(residual, dtype, *device);
  return product_in_tiles({.elements = rows.get(),
                           .weights = weights.get(),
                           .residual = of_elements.get(),
                           .bias = static_cast<float*>(of_columns.get()),
                           .rows = static_cast<int>(input.size(0)),
                           .columns = static_cast<int>(weight.size(0)),
                           .terms = static_cast<int>(weight.size(1)),
                           .stored = dtype,
                           .dtype = dtype,
                           .activation = named},
                          *device);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def("fused_linear(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, str activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("fused_linear", TORCH_BOX(&fused_linear));
}

}  // namespace trtcore::ops
