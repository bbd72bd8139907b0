// Translates between PyTorch's tensors and the runtime's terms.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "runtime/lane.h"

namespace trtcore::ops {

using torch::stable::Tensor;

DType dtype_of(const Tensor& tensor);
// Nothing for a device that is neither the CPU nor a GPU.
std::optional<runtime::Device> device_of(const Tensor& tensor);
// The tensor itself if it has this dtype and device and is contiguous, else a copy that does.
Tensor conform(const Tensor& tensor, DType dtype, runtime::Device device);
Tensor allocate(const Ints& shape, DType dtype, runtime::Device device);
// Takes memory from PyTorch's caching allocator, so that the two do not compete for it.
runtime::Allocator allocator(runtime::Device device);

}  // namespace trtcore::ops
