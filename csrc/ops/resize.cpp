// The operator for bilinear resizing.
#include "kernels/resize.h"

#include <torch/csrc/stable/library.h>

#include "common/errors.h"
#include "common/kernel_limits.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using kernels::ResizedAxis;
using runtime::Device;

constexpr unsigned kThreadsPerBlock = 256;

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor bilinear_resize(Tensor input, Ints output_size, bool align_corners) {
  if (!is_image(input) || !has_resize_kernel(shape_with_channels_first(input), output_size)) {
    throw InputError("trtcore's kernel does not take this image with this size");
  }
  const DType dtype = dtype_of(input);
  const Device device = device_of(input).value_or(Device{});
  const auto along = [&](int axis) {
    return ResizedAxis(static_cast<int>(input.size(axis + 1)), static_cast<int>(output_size[axis]), align_corners);
  };
  const auto channels = static_cast<int>(input.size(3));
  const auto pixels = readable(input, dtype, device);
  Tensor result = allocate({input.size(0), output_size[0], output_size[1], channels}, dtype, device);
  void* from = pixels.get();
  void* to = result.data_ptr();
  if (device.type != Device::Type::Cuda) {
    on_host(dtype, [&]<class Type>(Type) {
      for (unsigned at = 0; at < result.numel(); ++at)
        kernels::resize<Type, 1, 1>(along(0), along(1), channels, from, to, at);
    });
    return result;
  }
  const int written = lanes_for(output_size[1] * channels, 8);
  const int lanes = lanes_for(channels, written);
  const auto initialiser = [&](int axis) {
    return text("{", along(axis).length, ",", along(axis).results, ", bool(", align_corners, ")}");
  };
  auto threads = static_cast<unsigned>(result.numel() / written);
  launch(text("extern \"C\" __global__ void run(const void* __restrict__ input, void* __restrict__ output, "
              "unsigned threads) {\nconst unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;\n"
              "if (thread < threads) resize<",
              dtype, ",", lanes, ",", written / lanes, ">(", initialiser(0), ",", initialiser(1), ",", channels,
              ", input, output, thread);\n}"),
         device, {divided_up(threads, kThreadsPerBlock), kThreadsPerBlock},
         {static_cast<void*>(&from), static_cast<void*>(&to), &threads});
  return result;
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def("bilinear_resize(Tensor input, int[] output_size, bool align_corners) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("bilinear_resize", TORCH_BOX(&bilinear_resize));
}

}  // namespace trtcore::ops
