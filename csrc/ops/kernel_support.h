// What the operators that run trtcore's own kernels share. Their schemas are frozen, since saved files hold them.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <limits>

#include "kernels/elements.h"
#include "ops/tensors.h"
#include "runtime/cuda.h"

namespace trtcore::ops {

inline constexpr int kAmpere = 80;
inline constexpr int kHopper = 90;
// The compute capability as one number, or 0 for the CPU.
int capability_of(runtime::Device device);
// Whether the tensor is an image (batch, height, width, channels) of a type and on a device that the kernels take.
bool is_image(const Tensor& tensor);
// The shape of such an image, or of weights like it, as (batch, channels, height, width). Empty for another rank.
Ints shape_with_channels_first(const Tensor& tensor);
// The elements in this type and on this device, contiguous and aligned for the widest load. Null for no tensor.
std::shared_ptr<void> readable(const std::optional<Tensor>& tensor, DType dtype, runtime::Device device);
// The most channels that a thread can take, up to `wanted`, which is a power of two.
int lanes_for(std::int64_t channels, int wanted);
inline std::int64_t divided_up(std::int64_t a, std::int64_t b) { return ((a - 1) / b) + 1; }
// "" stands for none.
kernels::Activation activation_named(const std::string& name);
// The same activation in PyTorch's operators, for a device that has no kernel.
Tensor activated_in_pytorch(const Tensor& x, kernels::Activation activation);
// Likewise a convolution of one group, in the input's type and with the channels first.
Tensor convolved_in_pytorch(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                            const Ints& stride, const Ints& padding);

// Whether the device can run the clusters of such a kernel as `launch` takes.
bool admits_clusters(const std::string& source, runtime::Device device, const runtime::cuda::Grid& grid);
// Launches the function `run` of CUDA source that follows the text of csrc/kernels, on PyTorch's current stream.
void launch(const std::string& source, runtime::Device device, runtime::cuda::Grid grid, std::vector<void*> arguments);

template <class T>
struct OnHost {
  using Element = T;
  template <class Elements>
  static Elements choose(bool reads, const Elements* from, long long at, Elements otherwise) {
    return reads ? from[at] : otherwise;
  }
  static float infinity() { return std::numeric_limits<float>::infinity(); }
  static float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
  static float tanh(float x) { return std::tanh(x); }
  static float maximum(float a, float b) { return b > a || std::isnan(b) ? b : a; }
  static Element padding(bool lowest) { return lowest ? -infinity() : 0; }
  static float widened(Element x) { return x; }
  static Element narrowed(float x) { return x; }
};

// Calls `work` with the OnHost for a dtype.
template <class Work>
void on_host(DType dtype, const Work& work) {
  if (dtype == DType::Float32) return work(OnHost<float>{});
  if (dtype == DType::Float16) return work(OnHost<c10::Half>{});
  work(OnHost<c10::BFloat16>{});
}

}  // namespace trtcore::ops
