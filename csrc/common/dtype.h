#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace trtcore {

// PyTorch's element types. Engines hold only those for which `fits_engine` is true.
enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex32,
  Complex64,
  Complex128,
  UInt16,
  UInt32,
  UInt64,
  Float8E4M3,
  Float8E5M2,
  Other,
};

// PyTorch's name for the type, without "torch.".
std::string_view name(DType dtype);
// The inverse of `name`; DType::Other for a name that is not listed.
DType parse_dtype(std::string_view name);
// Bytes in one element.
std::size_t item_size(DType dtype);

// float16, bfloat16, float32 or float64.
bool is_float(DType dtype);
// float16 or bfloat16.
bool is_half(DType dtype);
// uint8 or a signed integer.
bool is_integer(DType dtype);
// Whether an engine can take and return tensors of this type.
bool fits_engine(DType dtype);

std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace trtcore
