#include "ops/tensors.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>

#include "common/errors.h"

namespace trtcore::ops {
namespace {

using runtime::Device;
using torch::headeronly::DeviceType;
using torch::headeronly::ScalarType;

// In the order of DType.
constexpr std::array kScalarTypes{
    ScalarType::Bool,          ScalarType::Byte,        ScalarType::Char,        ScalarType::Short,
    ScalarType::Int,           ScalarType::Long,        ScalarType::Half,        ScalarType::BFloat16,
    ScalarType::Float,         ScalarType::Double,      ScalarType::ComplexHalf, ScalarType::ComplexFloat,
    ScalarType::ComplexDouble, ScalarType::UInt16,      ScalarType::UInt32,      ScalarType::UInt64,
    ScalarType::Float8_e4m3fn, ScalarType::Float8_e5m2,
};
static_assert(kScalarTypes.size() == static_cast<std::size_t>(DType::Other));

ScalarType scalar_type(DType dtype) { return kScalarTypes.at(static_cast<std::size_t>(dtype)); }

torch::stable::Device torch_device(Device device) {
  if (device.type == Device::Type::Cpu) return {DeviceType::CPU};
  return {DeviceType::CUDA, device.index};
}

}  // namespace

DType dtype_of(const Tensor& tensor) {
  return static_cast<DType>(std::ranges::find(kScalarTypes, tensor.scalar_type()) - kScalarTypes.begin());
}

std::optional<Device> device_of(const Tensor& tensor) {
  if (tensor.is_cuda()) return Device{Device::Type::Cuda, tensor.get_device_index()};
  return tensor.is_cpu() ? std::optional(Device{}) : std::nullopt;
}

Tensor conform(const Tensor& tensor, DType dtype, Device device) {
  const bool fits = dtype_of(tensor) == dtype && device_of(tensor) == device;
  const Tensor moved =
      fits ? tensor : torch::stable::to(tensor, scalar_type(dtype), std::nullopt, torch_device(device));
  return moved.is_contiguous() ? moved : torch::stable::contiguous(moved);
}

Tensor allocate(const Ints& shape, DType dtype, Device device) {
  try {
    return torch::stable::empty(shape, scalar_type(dtype), std::nullopt, torch_device(device));
  } catch (const std::runtime_error& cause) {
    throw Error("OutOfMemoryError",
                text("cannot allocate ", dtype, to_shape(shape), " on ", device, ": ", cause.what()));
  }
}

runtime::Allocator allocator(Device device) {
  return [device](std::size_t bytes) {
    const auto owner = std::make_shared<Tensor>(allocate({static_cast<std::int64_t>(bytes)}, DType::UInt8, device));
    return std::shared_ptr<void>(owner, owner->data_ptr());
  };
}

runtime::Stream current_stream(Device device) {
  if (device.type == Device::Type::Cpu) return nullptr;
  // Looked up, not linked, since a CPU-only PyTorch has no such library.
  static const auto get_stream = [] {
    void* const library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* const symbol = library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw LoadError("this PyTorch has no CUDA support; install a CUDA build of torch");
    return reinterpret_cast<std::int32_t (*)(std::int32_t, void**)>(symbol);
  }();
  runtime::Stream stream = nullptr;
  if (get_stream(device.index, &stream) != 0) throw ExecutionError("PyTorch has no stream on ", device);
  return stream;
}

}  // namespace trtcore::ops
