// The operator for a half convolution of an image with few channels. Its kernel needs Ampere or later, and other
// devices compute the same in PyTorch's operators.
#include "kernels/first_convolution.h"

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor first_convolution(Tensor input, Tensor weight, std::optional<Tensor> bias, Ints stride, Ints padding,
                         std::string activation) {
  const DType dtype = dtype_of(input);
  const Ints image(input.sizes().begin(), input.sizes().end());
  const Ints kernel(weight.sizes().begin(), weight.sizes().end());
  if (!is_image(input) || !has_first_convolution_kernel(dtype, image, kernel, stride, padding) ||
      (bias && bias->numel() != kernel[0])) {
    throw InputError("trtcore's kernel does not take this image with these weights");
  }
  const Device device = device_of(input).value_or(Device{});
  const kernels::Activation named = activation_named(activation);
  if (capability_of(device) < kAmpere) {
    const Tensor sums = convolved_in_pytorch(input, weight, bias, stride, padding);
    return conform(aten("permute", activated_in_pytorch(sums, named), Ints{0, 2, 3, 1}), dtype, device);
  }
  const auto side = [&](int axis) {
    return static_cast<int>(((image[axis + 2] + (2 * padding[axis]) - kernel[axis + 2]) / stride[axis]) + 1);
  };
  const auto pixels = readable(input, dtype, device);
  const auto weights = readable(weight, dtype, device);
  const auto terms = readable(bias, DType::Float32, device);
  Tensor result = allocate({image[0], side(0), side(1), kernel[0]}, dtype, device);
  kernels::FirstConvolution job{pixels.get(),
                                weights.get(),
                                static_cast<float*>(terms.get()),
                                result.data_ptr(),
                                static_cast<int>(image[0]),
                                static_cast<int>(image[2]),
                                static_cast<int>(image[3]),
                                side(0),
                                side(1),
                                static_cast<int>(padding[0]),
                                static_cast<int>(padding[1])};
  const std::int64_t squares =
      image[0] * divided_up(side(0), kernels::kSquareSide) * divided_up(side(1), kernels::kSquareSide);
  // With more weights than this, one block needs all of a multiprocessor's registers.
  constexpr std::int64_t kFewWeights = 2048;
  const std::int64_t together = kernel[0] <= 64 && weight.numel() <= kFewWeights ? 2 : 1;
  launch(
      text("extern \"C\" __global__ void __launch_bounds__(kSquareThreads, ", together,
           ") run(const FirstConvolution job) { convolve_first<", dtype, ",", kernel[0], ",", kernel[1], ",", kernel[2],
           ",", kernel[3], ",", stride[0], ",", stride[1], ",Activation(", static_cast<int>(named), ")>(job); }"),
      device,
      {std::min(squares, together * runtime::cuda::multiprocessors(device.index)), kernels::kSquareThreads, 0, true},
      {&job});
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "first_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, str activation) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("first_convolution", TORCH_BOX(&first_convolution));
}

}  // namespace trtcore::ops
