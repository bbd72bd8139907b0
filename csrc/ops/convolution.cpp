// The operator for a convolution with its bias and ReLU in one of cuDNN's kernels. ATen's own runs only on a GPU, and a
// saved module must run on a CPU too.
#include <torch/csrc/stable/library.h>

#include "ops/dispatcher.h"

namespace trtcore::ops {
namespace {

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor convolution_relu(Tensor input, Tensor weight, std::optional<Tensor> bias, Ints stride, Ints padding,
                        Ints dilation, std::int64_t groups) {
  if (input.is_cuda()) return aten("cudnn_convolution_relu", input, weight, bias, stride, padding, dilation, groups);
  const Ints none(stride.size(), 0);
  return aten("relu", aten("convolution", input, weight, bias, stride, padding, dilation, false, none, groups));
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "convolution_relu(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
      "int groups) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("convolution_relu", TORCH_BOX(&convolution_relu));
}

}  // namespace trtcore::ops
