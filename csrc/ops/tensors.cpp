#include "ops/tensors.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>

#include "common/errors.h"
#include "ops/hooks.h"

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
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  Ints strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;)
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(shape[axis], 1);
  // Unlike torch::stable::empty, this does not look the operator up by name in every call.
  const bool on_gpu = device.type == Device::Type::Cuda;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          std::ssize(shape), shape.data(), strides.data(), to<std::int32_t>(from(scalar_type(dtype))),
          on_gpu ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(), device.index, &handle) != 0) {
    throw Error("OutOfMemoryError", text("cannot allocate ", dtype, to_shape(shape), " on ", device));
  }
  return Tensor(handle);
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
