// The operators for the mean and the maximum over an image's pixels. A CPU computes the same in PyTorch's operators.
#include "kernels/global_pooling.h"

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

enum class Way : std::uint8_t { Mean, Maximum };

// A few large images are divided into chunks, since a block for each would leave most of the GPU idle.
std::int64_t chunks_for(std::int64_t batch, std::int64_t pixels) {
  constexpr std::int64_t kMostPixelsOfWhole = 1 << 14;
  constexpr std::int64_t kLeastPixelsOfChunk = 1 << 10;
  constexpr std::int64_t kMostChunks = 256;
  return pixels <= kMostPixelsOfWhole ? 1 : std::min(pixels / kLeastPixelsOfChunk, divided_up(kMostChunks, batch));
}

void run_on_gpu(Way way, const void* input, void* output, const Ints& image, DType dtype, Device device) {
  kernels::GlobalPooling job{};
  job.input = input;
  job.output = output;
  job.pixels = static_cast<int>(image[2] * image[3]);
  job.chunks = static_cast<int>(chunks_for(image[0], job.pixels));
  job.runs = static_cast<int>(image[1] / kernels::kPoolingLanes);
  job.runs_in_block = kernels::kWarp;
  // A block with more channels reads longer stretches of memory, but a large GPU needs about this many.
  constexpr std::int64_t kEnoughBlocks = 64;
  const auto blocks = [&] { return image[0] * job.chunks * divided_up(job.runs, job.runs_in_block); };
  while (job.runs_in_block > 1 && (blocks() < kEnoughBlocks || job.runs_in_block >= 2 * job.runs))
    job.runs_in_block /= 2;
  const auto run = [&](std::string_view function, std::int64_t count, unsigned threads) {
    launch(text("extern \"C\" __global__ void __launch_bounds__(", threads, ") run(const GlobalPooling job) { ",
                function, "<", dtype, way == Way::Mean ? ", Mean" : ", Maximum", ">(job); }"),
           device, {count, threads}, {&job});
  };
  if (job.chunks == 1) return run("pool_pixels", blocks(), kernels::kPoolingThreads);
  const Tensor of_chunks = allocate({image[0], job.chunks, image[1]}, DType::Float32, device);
  job.of_chunks = static_cast<float*>(of_chunks.data_ptr());
  run("pool_pixels", blocks(), kernels::kPoolingThreads);
  run("pool_chunks", image[0] * image[1], kernels::kWarp);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
template <Way way>
Tensor pool(Tensor input) {
  const DType dtype = dtype_of(input);
  const Ints image = shape_with_channels_first(input);
  if (!is_image(input) || !has_global_pooling_kernel(dtype, image)) {
    throw InputError("trtcore's kernel does not take this image");
  }
  const Device device = device_of(input).value_or(Device{});
  const Ints shape{image[0], image[1]};
  if (device.type != Device::Type::Cuda) {
    const Tensor planes = aten("permute", input, Ints{0, 3, 1, 2});
    const Tensor pooled =
        way == Way::Mean ? aten("adaptive_avg_pool2d", planes, Ints{1, 1}) : aten("amax", planes, Ints{2, 3}, false);
    return aten("view", conform(pooled, dtype, device), shape);
  }
  const auto pixels = readable(input, dtype, device);
  Tensor result = allocate(shape, dtype, device);
  run_on_gpu(way, pixels.get(), result.data_ptr(), image, dtype, device);
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def("pixel_mean(Tensor input) -> Tensor");
  library.def("pixel_max(Tensor input) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("pixel_mean", TORCH_BOX(&pool<Way::Mean>));
  library.impl("pixel_max", TORCH_BOX(&pool<Way::Maximum>));
}

}  // namespace trtcore::ops
