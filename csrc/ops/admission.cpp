#include "ops/admission.h"

#include <torch/csrc/stable/ops.h>

#include <array>

#include "common/errors.h"
#include "ops/hooks.h"
#include "runtime/overlap.h"

namespace trtcore::ops {
namespace {

template <class Result, class... Tensors>
Result call(const char* name, const Tensors&... tensors) {
  std::array<StableIValue, sizeof...(Tensors)> stack{torch::stable::detail::from(tensors)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Result>(stack[0]);
}

bool is_complex(DType dtype) {
  return dtype == DType::Complex32 || dtype == DType::Complex64 || dtype == DType::Complex128;
}

bool is_unsigned(DType dtype) {
  return dtype == DType::Bool || dtype == DType::UInt8 || dtype == DType::UInt16 || dtype == DType::UInt32 ||
         dtype == DType::UInt64;
}

bool is_whole(DType dtype) { return is_unsigned(dtype) || is_integer(dtype); }

// The finite values of the type are smaller in magnitude than 2 to this power.
int magnitude(DType dtype) {
  if (dtype == DType::Bool) return 1;
  if (is_whole(dtype)) return (static_cast<int>(item_size(dtype)) * 8) - (is_unsigned(dtype) ? 0 : 1);
  if (dtype == DType::Float8E4M3) return 9;
  if (dtype == DType::Float16 || dtype == DType::Complex32 || dtype == DType::Float8E5M2) return 16;
  return dtype == DType::Float64 || dtype == DType::Complex128 ? 1024 : 128;
}

bool always_fits(DType from, DType to) {
  if (is_whole(to)) return is_whole(from) && magnitude(from) < magnitude(to) && (is_unsigned(from) || !is_unsigned(to));
  return magnitude(from) < magnitude(to) || (magnitude(from) == magnitude(to) && item_size(from) < item_size(to));
}

bool values_fit(const Tensor& input, DType dtype, runtime::Device device) {
  const auto as = [&](const Tensor& x, DType type) { return conform(x, type, device); };
  const auto equal = [](const Tensor& a, const Tensor& b) { return call<bool>("aten::equal", a, b); };
  const Tensor converted = as(input, dtype);
  const DType own = dtype_of(input);
  if (!is_whole(dtype)) {
    // PyTorch can tell little about the 8-bit floats.
    const auto finite = [&](const Tensor& x) {
      return call<Tensor>("aten::isfinite", item_size(dtype_of(x)) == 1 ? as(x, DType::Float32) : x);
    };
    return equal(finite(converted), finite(input));
  }
  // float64 shows fractions and changes of sign, and the way back shows the last digits of large integers.
  return equal(as(converted, DType::Float64), as(input, DType::Float64)) &&
         (!is_whole(own) || equal(as(converted, own), input));
}

runtime::Footprint footprint(const Tensor& x) {
  const auto sizes = x.sizes();
  const auto strides = x.strides();
  return {reinterpret_cast<std::uintptr_t>(x.data_ptr()), item_size(dtype_of(x)), Ints(sizes.begin(), sizes.end()),
          Ints(strides.begin(), strides.end())};
}

}  // namespace

void require_convertible(const Tensor& input, DType dtype, const std::string& name) {
  const DType own = dtype_of(input);
  const auto refuse = [&](const char* why) {
    throw InputError("input '", name, "' is ", own, ", and cast_inputs cannot make it ", dtype, ": ", why,
                     ". Convert it yourself, or compile for ", own, ".");
  };
  if (own == dtype) return;
  if (own == DType::Other || dtype == DType::Other) refuse("there is no such conversion");
  if (is_complex(own) && !is_complex(dtype)) refuse("it would lose its imaginary part");
  if (always_fits(own, dtype)) return;
  const auto device = device_of(input);
  if (device && device->type == runtime::Device::Type::Cuda) {
    const runtime::cuda::DeviceScope scope(device->index);
    if (runtime::cuda::is_capturing(current_stream(*device))) refuse("a CUDA graph cannot check that its values fit");
  }
  if (!values_fit(input, dtype, device.value_or(runtime::Device{}))) {
    refuse(is_whole(dtype) && !is_whole(own) ? "a value has a fraction, or is out of range"
                                             : "a value is out of range");
  }
}

void require_writable(const runtime::Signature& signature, const std::vector<Tensor>& inputs) {
  if (signature.written.empty()) return;
  std::vector<runtime::Footprint> footprints;
  footprints.reserve(inputs.size());
  for (const Tensor& input : inputs) footprints.push_back(footprint(input));
  for (const std::size_t index : signature.written) {
    const runtime::Binding& binding = signature.inputs[index];
    const auto refuse = [&](const auto&... why) {
      throw InputError("the model changes input '", binding.name, "' in place, but ", why...);
    };
    if (const DType own = dtype_of(inputs[index]); own != binding.dtype && !always_fits(binding.dtype, own)) {
      refuse("it is ", own, ", which may not hold the new values. Convert it with .to(torch.", binding.dtype, ").");
    }
    if (overlaps_itself(footprints[index])) {
      refuse("some of its elements share their memory, as after .expand(). Pass a .clone() of it.");
    }
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (other == index || !overlap(footprints[index], footprints[other])) continue;
      refuse("it shares memory with input '", signature.inputs[other].name, "'. Pass a .clone() of one of them.");
    }
  }
}

}  // namespace trtcore::ops
