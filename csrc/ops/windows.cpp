// The operators for depthwise convolutions and max pooling.
#include <torch/csrc/stable/library.h>

#include "common/errors.h"
#include "common/kernel_limits.h"
#include "kernels/window.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using kernels::Activation;
using kernels::Window;
using kernels::WindowAxis;
using runtime::Device;

constexpr unsigned kThreadsPerBlock = 128;

// The addresses of a call, in the kernel's order.
struct Operands {
  void* input;
  void* weights;
  void* bias;
  void* output;
};

std::int64_t threads_for(const Window& window, std::int64_t batch, int lanes) {
  const auto tiles = [](const WindowAxis& axis) { return (axis.results + axis.tile - 1) / axis.tile; };
  return batch * tiles(window.rows) * tiles(window.columns) * (window.channels / lanes);
}

// Chooses how much one thread computes, and returns its number of channels. Large windows are bound by arithmetic, and
// gain from large tiles. Small ones are bound by memory, and gain from wide loads.
int divide_work(Window& window, std::int64_t batch) {
  // With fewer, a large GPU would stand partly idle.
  constexpr std::int64_t kEnoughThreads = 1 << 15;
  const bool is_large = window.rows.size * window.columns.size > 9;
  const int lanes = lanes_for(window.channels, is_large ? 2 : 4);
  const int wide = window.columns.results % 7 == 0 ? 7 : 8;
  window.columns.tile = is_large ? wide : 2;
  window.rows.tile = 2;
  for (int* tile : {&window.rows.tile, &window.columns.tile}) {
    while (*tile > 1 && threads_for(window, batch, lanes) < kEnoughThreads) *tile = (*tile + 1) / 2;
  }
  return lanes;
}

template <class Type>
void run_on_host(const Window& window, std::int64_t batch, const Operands& at) {
  using Work = kernels::Tile<Type, 1>;
  for (unsigned thread = 0; thread < threads_for(window, batch, 1); ++thread) {
    Work(window, thread)
        .compute(static_cast<typename Work::Elements*>(at.input), static_cast<typename Work::Floats*>(at.weights),
                 static_cast<typename Work::Floats*>(at.bias), static_cast<typename Work::Elements*>(at.output));
  }
}

std::string initialiser(const WindowAxis& axis) {
  return text("{", axis.length, ",", axis.results, ",", axis.size, ",", axis.stride, ",", axis.padding, ",", axis.tile,
              "}");
}

// Every size but the batch is a constant of the kernel, so that its loops are unrolled.
void run_on_gpu(const Window& window, std::int64_t batch, int lanes, DType dtype, Device device, Operands at) {
  const std::string source = text(
      "using Work = Tile<", dtype, ",", lanes, ">;\n", "extern \"C\" __global__ void __launch_bounds__(",
      kThreadsPerBlock, ") run(", "const Work::Elements* __restrict__ input, const Work::Floats* __restrict__ weights,",
      "const Work::Floats* __restrict__ bias, Work::Elements* __restrict__ output, unsigned threads) {\n",
      "constexpr Window window{", initialiser(window.rows), ",", initialiser(window.columns), ",", window.channels,
      ", bool(", window.pools, "), Activation(", static_cast<int>(window.activation), ")};\n",
      "const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;\n",
      "if (thread < threads) Work(window, thread).compute(input, weights, bias, output);\n}");
  auto threads = static_cast<unsigned>(threads_for(window, batch, lanes));
  launch(source, device, {divided_up(threads, kThreadsPerBlock), kThreadsPerBlock},
         {static_cast<void*>(&at.input), static_cast<void*>(&at.weights), static_cast<void*>(&at.bias),
          static_cast<void*>(&at.output), &threads});
}

// The arguments of a window, each for the height and the width.
struct Geometry {
  Ints size;
  Ints stride;
  Ints padding;
  // If empty, every place where the window fits gives a result.
  Ints results;
};

Window window_for(const Tensor& image, Geometry geometry, bool pools, Activation activation) {
  const auto& [size, stride, padding, results] = geometry;
  const auto is_pair = [](const Ints& pair, std::int64_t least) {
    return pair.size() == 2 && std::ranges::min(pair) >= least && std::ranges::max(pair) < (1 << 29);
  };
  const bool fits = is_image(image) && is_pair(size, 1) && is_pair(stride, 1) && is_pair(padding, 0) &&
                    has_window_kernel(shape_with_channels_first(image), size, stride);
  for (int axis = 0; fits && std::ssize(results) == axis && axis < 2; ++axis) {
    geometry.results.push_back(
        floor_div(Size(image.size(axis + 1) + (2 * padding[axis]) - size[axis]), stride[axis]).value() + 1);
  }
  if (!fits || !is_pair(results, 1)) throw InputError("trtcore's kernel does not take this image with this window");
  const auto along = [&](int axis) {
    const auto narrow = [](std::int64_t value) { return static_cast<int>(value); };
    return WindowAxis{narrow(image.size(axis + 1)),  narrow(geometry.results[axis]), narrow(geometry.size[axis]),
                      narrow(geometry.stride[axis]), narrow(geometry.padding[axis]), 1};
  };
  return {along(0), along(1), static_cast<int>(image.size(3)), pools, activation};
}

Tensor slide(const Tensor& image, Window window, const std::optional<Tensor>& weights,
             const std::optional<Tensor>& bias) {
  const DType dtype = dtype_of(image);
  const Device device = device_of(image).value_or(Device{});
  const std::int64_t batch = image.size(0);
  const int lanes = divide_work(window, batch);
  if (threads_for(window, batch, 1) > std::numeric_limits<unsigned>::max())
    throw InputError("the image is too large for trtcore's kernel");
  const auto pixels = readable(image, dtype, device);
  const auto factors = readable(weights, DType::Float32, device);
  const auto terms = readable(bias, DType::Float32, device);
  Tensor result = allocate({batch, window.rows.results, window.columns.results, window.channels}, dtype, device);
  const Operands at{pixels.get(), factors.get(), terms.get(), result.data_ptr()};
  if (device.type == Device::Type::Cuda) {
    run_on_gpu(window, batch, lanes, dtype, device, at);
  } else {
    on_host(dtype, [&]<class Type>(Type) { run_on_host<Type>(window, batch, at); });
  }
  return result;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
// `weight` is (1, height, width, channels).
Tensor depthwise_convolution(Tensor input, Tensor weight, std::optional<Tensor> bias, Ints stride, Ints padding,
                             std::string activation) {
  const bool fits = input.dim() == 4 && weight.dim() == 4 && weight.size(0) == 1 && weight.size(3) == input.size(3) &&
                    (!bias || bias->numel() == input.size(3));
  if (!fits) throw InputError("the weights do not fit a depthwise convolution of this image");
  const Geometry geometry{{weight.size(1), weight.size(2)}, stride, padding, {}};
  return slide(input, window_for(input, geometry, false, activation_named(activation)), weight, bias);
}

Tensor max_pool(Tensor input, Ints size, Ints stride, Ints padding, Ints output_size) {
  return slide(input, window_for(input, {size, stride, padding, output_size}, true, Activation::None), {}, {});
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "depthwise_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, str activation) "
      "-> Tensor");
  library.def("max_pool(Tensor input, int[] size, int[] stride, int[] padding, int[] output_size) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("depthwise_convolution", TORCH_BOX(&depthwise_convolution));
  library.impl("max_pool", TORCH_BOX(&max_pool));
}

}  // namespace trtcore::ops
