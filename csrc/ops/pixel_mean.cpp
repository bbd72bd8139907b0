// The operator for the mean over an image's pixels. A CPU computes the same in PyTorch's operators.
#include "kernels/pixel_mean.h"

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor pixel_mean(Tensor input) {
  const DType dtype = dtype_of(input);
  const Ints image = shape_with_channels_first(input);
  if (!is_image(input) || !has_mean_kernel(dtype, image)) throw InputError("trtcore's kernel does not take this image");
  const Device device = device_of(input).value_or(Device{});
  const Ints shape{image[0], image[1]};
  if (device.type != Device::Type::Cuda) {
    const Tensor means = aten("adaptive_avg_pool2d", aten("permute", input, Ints{0, 3, 1, 2}), Ints{1, 1});
    return aten("view", conform(means, dtype, device), shape);
  }
  const auto pixels = readable(input, dtype, device);
  Tensor result = allocate(shape, dtype, device);
  kernels::PixelMean job{pixels.get(), result.data_ptr(), static_cast<int>(image[2] * image[3]),
                         static_cast<int>(image[1] / kernels::kMeanLanes), kernels::kWarp};
  // A block with more channels reads longer stretches of memory, but a large GPU needs about this many.
  constexpr std::int64_t kEnoughBlocks = 64;
  const auto blocks = [&] { return image[0] * divided_up(job.runs, job.runs_in_block); };
  while (job.runs_in_block > 1 && (blocks() < kEnoughBlocks || job.runs_in_block >= 2 * job.runs))
    job.runs_in_block /= 2;
  launch(text("extern \"C\" __global__ void __launch_bounds__(kMeanThreads) run(const PixelMean job) { average_pixels<",
              dtype, ">(job); }"),
         device, {blocks(), kernels::kMeanThreads}, {&job});
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) { library.def("pixel_mean(Tensor input) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("pixel_mean", TORCH_BOX(&pixel_mean));
}

}  // namespace trtcore::ops
