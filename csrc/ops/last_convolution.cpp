// The operator for a half convolution with few filters. Its kernel needs Ampere or later, and other devices compute the
// same in PyTorch's operators.
#include "kernels/last_convolution.h"

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor last_convolution(Tensor input, Tensor weight, std::optional<Tensor> bias, Ints padding) {
  const DType dtype = dtype_of(input);
  const Ints image = shape_with_channels_first(input);
  const Ints kernel = shape_with_channels_first(weight);
  if (!is_image(input) || !has_last_convolution_kernel(dtype, image, kernel, padding) ||
      (bias && bias->numel() != kernel[0])) {
    throw InputError("trtcore's kernel does not take this image with these weights");
  }
  const Device device = device_of(input).value_or(Device{});
  if (capability_of(device) < kAmpere) {
    const auto planes = [&](const Tensor& x) { return aten("permute", x, Ints{0, 3, 1, 2}); };
    return convolved_in_pytorch(planes(input), planes(weight), bias, {1, 1}, padding);
  }
  const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
  const auto side = [&](int axis) { return narrow(image[axis + 2] + (2 * padding[axis]) - kernel[axis + 2] + 1); };
  // Tall strips read fewer pixels twice, but their sums must fit the registers, and a large GPU needs many strips.
  constexpr std::int64_t kEnoughStrips = 2048;
  constexpr std::int64_t kMostSums = 12;
  const std::int64_t across = divided_up(side(1), kernels::kStripWidth - kernel[3] + 1);
  int rows = 4;
  const auto strips = [&] { return image[0] * divided_up(side(0), rows) * across; };
  while (rows > 1 && (rows * kernel[3] > kMostSums || strips() < kEnoughStrips)) rows /= 2;
  const auto pixels = readable(input, dtype, device);
  const auto weights = readable(weight, dtype, device);
  const auto terms = readable(bias, DType::Float32, device);
  Tensor result = allocate({image[0], kernel[0], side(0), side(1)}, dtype, device);
  kernels::LastConvolution job{pixels.get(),      weights.get(),      static_cast<float*>(terms.get()),
                               result.data_ptr(), narrow(strips()),   narrow(kernel[0]),
                               narrow(image[2]),  narrow(image[3]),   side(0),
                               side(1),           narrow(padding[0]), narrow(padding[1])};
  launch(text("extern \"C\" __global__ void __launch_bounds__(kStripThreads, 4) run(const LastConvolution job) { "
              "convolve_last<",
              dtype, ",", kernel[1], ",", kernel[2], ",", kernel[3], ",", rows, ">(job); }"),
         device, {divided_up(strips() * kernels::kWarp, kernels::kStripThreads), kernels::kStripThreads}, {&job});
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def("last_convolution(Tensor input, Tensor weight, Tensor? bias, int[] padding) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("last_convolution", TORCH_BOX(&last_convolution));
}

}  // namespace trtcore::ops
